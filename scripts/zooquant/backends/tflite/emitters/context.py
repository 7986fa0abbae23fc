"""What an emitter is given, and how it is registered."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
from ai_edge_litert.schema_py_generated import ActivationFunctionType

from zooquant.backends.tflite.builder import GraphBuilder, UnsupportedError, make_constant
from zooquant.backends.tflite.flatbuffer import Tensor, TensorType
from zooquant.backends.tflite.layout import Order, View
from zooquant.data.signature import Array
from zooquant.ir.graph import get_attributes, get_constant, get_input, get_static_shape, is_float
from zooquant.simulator.conversions import quantize
from zooquant.simulator.registry import KernelContext

type Emitter = Callable[[EmitContext], View | Sequence[View]]
EMITTERS: dict[str, Emitter] = {}
DYNAMIC_OPERATORS: set[str] = set()
"""Their emitters accept outputs whose shape depends on the data."""
FUSED_ACTIVATIONS = {
    ActivationFunctionType.RELU6: (0, 6),
    ActivationFunctionType.RELU_N1_TO_1: (-1, 1),
    ActivationFunctionType.RELU: (0, math.inf),
    ActivationFunctionType.NONE: (-math.inf, math.inf),
}


def register_emitter(*op_types: str, has_dynamic_outputs: bool = False) -> Callable[[Emitter], Emitter]:
    def register(emitter: Emitter) -> Emitter:
        EMITTERS.update(dict.fromkeys(op_types, emitter))
        DYNAMIC_OPERATORS.update(op_types if has_dynamic_outputs else ())
        return emitter

    return register


@dataclass(frozen=True)
class EmitContext:
    builder: GraphBuilder
    node: ir.Node
    kernel: KernelContext | None
    """None if the node does not run as a quantized layer."""
    get_stored_view: Callable[[ir.Value], View]

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return get_attributes(self.node)

    @property
    def output_type(self) -> TensorType:
        return self.get_output_type(0)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return get_static_shape(self.node.outputs[0]) or ()

    def get_output_type(self, index: int) -> TensorType:
        value = self.node.outputs[index]
        return self.kernel.outputs[index] if self.kernel and is_float(value) else get_dtype_name(value)

    def get_view(self, index: int) -> View:
        """An input in its stored order; dequantized unless the node runs as a quantized layer."""
        value = self.node.inputs[index]
        assert value is not None
        if self.kernel and (quantized := self.kernel.constants.get(index)):
            return View.from_tensor(make_constant(quantized.values, quantized.parameters))
        view = self.get_stored_view(value)
        if self.kernel or not view.tensor.parameters:
            return view
        return View(self.builder.convert(view.tensor, "float32"), view.order)

    def read(self, index: int, order: Sequence[int] | None = None) -> Tensor:
        """An input in `order`, by default the IR's."""
        view = self.get_view(index)
        return view.materialize(self.builder, range(len(view.order)) if order is None else order)

    def get_parameter(self, index: int) -> Array | None:
        """An optional input that the builtin operator needs as a constant."""
        value = get_input(self.node, index)
        if value is not None and get_constant(value) is None:
            raise UnsupportedError(f"input {index} is not a constant")
        return get_constant(value)

    def require_parameter(self, index: int) -> Array:
        array = self.get_parameter(index)
        assert array is not None
        return array

    def choose_order(self, input_count: int) -> Order:
        """The order of the largest computed input, which is the most expensive one to transpose."""
        rank, values = len(self.output_shape), filter(None, self.node.inputs[:input_count])
        views = [view for view in map(self.get_stored_view, values) if view.tensor.data is None]
        orders = [(math.prod(view.shape), view.order) for view in views if len(view.order) == rank]
        return max(orders, default=(0, tuple(range(rank))))[1]

    def get_stored_shape(self, order: Order) -> list[int]:
        return [self.output_shape[axis] for axis in order]

    def add(self, name: str, inputs: Sequence[Tensor | None], order: Order, **options: Any) -> View:
        """An operator that computes the node's output in `order`."""
        return View(self.builder.add(name, inputs, self.get_stored_shape(order), self.output_type, **options), order)

    def add_with_activation(
        self, name: str, inputs: Sequence[Tensor | None], shape: Sequence[int], **options: Any
    ) -> Tensor:
        """Fuses as much of the layer's clamp as the operator's options can express."""
        low, high = (self.kernel and self.kernel.clamp) or (-math.inf, math.inf)
        code, fused = next(item for item in FUSED_ACTIVATIONS.items() if item[1][0] <= low and high <= item[1][1])
        result = self.builder.add(name, inputs, shape, self.output_type, fusedActivationFunction=code, **options)
        return self.clamp(result, (low, high), fused)

    def clamp(
        self, x: Tensor, bounds: tuple[float, float] | None, applied: tuple[float, float] | None = None
    ) -> Tensor:
        """Enforces the real `bounds` that saturation and the `applied` bounds do not."""
        unbounded = -math.inf, math.inf
        limits = np.array([bounds or unbounded, applied or unbounded])
        required, enforced = (quantize(limits, x.parameters, self.builder.target) if x.parameters else limits).tolist()
        return self.builder.clamp(x, *(None if a == b else a for a, b in zip(required, enforced, strict=True)))


def get_dtype_name(value: ir.Value) -> str:
    return str(value.dtype.numpy().name) if value.dtype else "float32"
