"""A quantized model as a .tflite file."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import cast

import numpy as np
import onnx_ir as ir

from zooquant.backends.tflite import TfliteTarget
from zooquant.backends.tflite.builder import GraphBuilder, UnsupportedError, make_constant
from zooquant.backends.tflite.emitters.context import DYNAMIC_OPERATORS, EMITTERS, EmitContext, get_dtype_name
from zooquant.backends.tflite.flatbuffer import Operator, Tensor, TensorType, list_tensors, serialize_graph
from zooquant.backends.tflite.layout import NHWC, Order, View, choose_interface_order
from zooquant.ir.graph import (
    DOMAIN,
    SOURCE_ORDER,
    get_constant,
    get_name,
    get_static_shape,
    is_constant,
    is_float,
    iter_inputs,
)
from zooquant.ir.operators.custom import CustomAttributes, get_operation_name
from zooquant.ir.operators.tflite import DENORMALIZE
from zooquant.ir.table import QuantizationTable
from zooquant.simulator.model import QuantizedModel
from zooquant.simulator.registry import KernelContext

CUSTOM_NAMES = {"DetectionPostProcess": "TFLite_Detection_PostProcess"}
"""The custom operators that the runtimes themselves provide."""
DTYPES = {"bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"}


@dataclass(frozen=True)
class TfliteFile:
    content: bytes
    operators: Sequence[Operator]
    tensor_locations: dict[str, tuple[int, Order]]
    """By IR name: the index of the tensor in the file, and its axis order."""
    custom_nodes: dict[ir.Node, str]
    """Each node that is written as a custom operator, with the reason."""


class Writer:
    def __init__(self, target: TfliteTarget, table: QuantizationTable) -> None:
        self.builder, self.table = cast(GraphBuilder, resolve_name(target.builder_class)(target)), table
        self.views: dict[ir.Value, View] = {}
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.custom_nodes: dict[ir.Node, str] = {}

    def add_input(self, value: ir.Value, order: Order | None = None, name: str | None = None) -> None:
        view = self._create_view(value, self._get_type(value), order)
        view.tensor.name, self.views[value] = name or get_name(value), view
        self.inputs.append(view.tensor)

    def add_output(self, value: ir.Value, order: Order | None = None) -> None:
        view = self.get_view(value)
        if view.tensor.is_variable:
            self.inputs.remove(view.tensor)
            return
        order = order or tuple(range(len(view.order)))
        tensor = view.tensor if -1 in view.shape else view.materialize(self.builder, order)
        if tensor.name or not tensor.producer:  # an input, a constant or another output
            tensor = self.builder.copy(tensor, tensor.shape)
        tensor.name, self.views[value] = get_name(value), View(tensor, view.order if -1 in view.shape else order)
        self.outputs.append(tensor)

    def get_view(self, value: ir.Value) -> View:
        if value not in self.views:
            dtype = self.builder.narrow_type(get_dtype_name(value))
            self.views[value] = View.from_tensor(make_constant(get_constant(value), dtype))
        return self.views[value]

    def emit_builtin(self, node: ir.Node, kernel: KernelContext | None) -> None:
        """Raises `UnsupportedError` if the runtime's builtin operators cannot compute `node`."""
        if node.domain not in ("", DOMAIN) or node.op_type not in EMITTERS:
            raise UnsupportedError("no builtin operator computes it")
        for value in (*iter_inputs(node), *(() if node.op_type in DYNAMIC_OPERATORS else node.outputs)):
            shape = get_static_shape(value)
            if not isinstance(value.type, ir.TensorType) or get_dtype_name(value) not in DTYPES:
                raise UnsupportedError(f"'{value.name}' has the type {value.type}")
            if shape is None or (0 in shape and not (is_constant(value) and len(shape) == 1)):
                raise UnsupportedError(f"'{value.name}' is empty, or its shape depends on the data")
        results = EMITTERS[node.op_type](EmitContext(self.builder, node, kernel, self.get_view))
        self._store_outputs(node, kernel, [results] if isinstance(results, View) else results)

    def emit_node(self, node: ir.Node, kernel: KernelContext | None) -> None:
        try:
            self.emit_builtin(node, kernel)
        except UnsupportedError as error:
            self.custom_nodes[node] = str(error)
            self._emit_custom(EmitContext(self.builder, node, kernel, self.get_view))

    def serialize(self) -> TfliteFile:
        operators = self.builder.list_live_operators(self.outputs)
        indices = {tensor: index for index, tensor in enumerate(list_tensors(operators, self.inputs, self.outputs))}
        views = {value: view for value, view in self.views.items() if view.tensor in indices and not is_constant(value)}
        for value, view in views.items():
            view.tensor.name = view.tensor.name or _format_tensor_name(value, view.order)
        locations = {get_name(value): (indices[view.tensor], view.order) for value, view in views.items()}
        return TfliteFile(
            serialize_graph(operators, self.inputs, self.outputs), operators, locations, self.custom_nodes
        )

    def _emit_custom(self, context: EmitContext) -> None:
        """Its tensors have the IR's layout, and its options are the node's attributes."""
        node, plugin = context.node, CustomAttributes.from_node(context.node)
        inputs = [None if value is None else context.read(index) for index, value in enumerate(node.inputs)]
        inputs += [self.get_view(value).tensor for value in iter_inputs(node) if value not in node.inputs]
        views = [self._create_view(value, context.get_output_type(index)) for index, value in enumerate(node.outputs)]
        attributes = dict(plugin.keywords if plugin else context.attributes)
        if node.op_type == "DetectionPostProcess":
            attributes |= zip(("y_scale", "x_scale", "h_scale", "w_scale"), attributes.pop("scales"), strict=True)
        options = {key: value for key, value in attributes.items() if _is_serializable(value)}
        outputs = [view.tensor for view in views]
        self.builder.add_operator(Operator(get_custom_name(node), inputs, outputs, options, is_custom=True))
        clamp = context.kernel.clamp if context.kernel else None
        clamped = [View(context.clamp(view.tensor, clamp), view.order) for view in views] if clamp else views
        self._store_outputs(node, context.kernel, clamped)

    def _store_outputs(self, node: ir.Node, kernel: KernelContext | None, views: Iterable[View]) -> None:
        for value, view in zip(((kernel and kernel.activation) or node).outputs, views, strict=True):
            tensor, stored_type = view.tensor, self._get_type(value)
            if not tensor.parameters and not isinstance(stored_type, str) and tensor not in self.inputs:
                # QUANTIZE casts to int32 before it saturates, so infinities and masks would wrap around.
                tensor = self.builder.clamp(tensor, *stored_type.dequantize(np.array(stored_type.limits)).tolist())
            self.views[value] = View(self.builder.convert(tensor, stored_type), view.order)

    def _get_type(self, value: ir.Value) -> TensorType:
        parameters = self.table.activations.get(get_name(value)) if is_float(value) else None
        return parameters or get_dtype_name(value)

    def _create_view(self, value: ir.Value, tensor_type: TensorType, order: Order | None = None) -> View:
        shape = [-1] if value.shape is None else [length if isinstance(length, int) else -1 for length in value.shape]
        order = order or tuple(range(len(shape)))
        return View(Tensor(tuple(shape[axis] for axis in order), self.builder.narrow_type(tensor_type)), order)


def write_model(model: QuantizedModel, is_source_channels_last: bool = False) -> TfliteFile:
    assert isinstance(model.target, TfliteTarget)
    writer = Writer(model.target, model.table)

    def choose_order(value: ir.Value) -> Order | None:
        can_transpose = writer.builder.supports("TRANSPOSE", get_dtype_name(value))
        return choose_interface_order(value, is_source_channels_last) if can_transpose else None

    for value in model.graph.inputs:
        pixels = next((node.outputs[0] for node in value.consumers() if node.op_type == DENORMALIZE), value)
        writer.add_input(pixels, choose_order(pixels), value.name)
    for layer in (layer for layer in model.layers if layer.node.op_type != DENORMALIZE):
        kernel = model.get_kernel_context(layer)
        for node in [layer.node] if kernel else layer.nodes:
            writer.emit_node(node, kernel)
    for output in model.graph.outputs:
        for value in list_output_parts(output) if model.target.interface.split_outputs else [output]:
            writer.add_output(value, choose_order(value))
    return writer.serialize()


def list_output_parts(value: ir.Value) -> list[ir.Value]:
    """The tensors that `value` concatenates, past any conversions; otherwise `value` itself."""
    source = value
    while (node := source.producer()) and node.op_type == "Identity" and node.inputs[0]:
        source = node.inputs[0]
    if not node or node.op_type != "Concat":
        return [value]
    return [part for operand in filter(None, node.inputs) for part in list_output_parts(operand)]


def write_node(node: ir.Node, kernel: KernelContext | None, target: TfliteTarget, table: QuantizationTable) -> Writer:
    """A graph of one layer. Raises `UnsupportedError` unless builtin operators compute it."""
    writer = Writer(target, table)
    for value in dict.fromkeys(value for value in iter_inputs(node) if not is_constant(value)):
        writer.add_input(value)
    writer.emit_builtin(node, kernel)
    return writer


def get_custom_name(node: ir.Node) -> str:
    return CUSTOM_NAMES.get(node.op_type) or get_operation_name(node)


def _format_tensor_name(value: ir.Value, order: Order) -> str:
    """The IR's name if the layout is the source's or NHWC; otherwise the axis order is appended."""
    text = ",".join(map(str, order))
    source_text = value.metadata_props.get(SOURCE_ORDER, ",".join(map(str, sorted(order))))
    return get_name(value) if text == source_text or order == NHWC else f"{value.name}@{text}"


def _is_serializable(value: object) -> bool:
    return (
        all(map(_is_serializable, value)) if isinstance(value, list | tuple) else isinstance(value, int | float | str)
    )
