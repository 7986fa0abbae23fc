"""Annotations with which a front end records the quantization of its source model.

The graph stays float: it is the dequantized model. Annotations on its values hold the source's parameters
and integers, from which the table is extracted. A conversion between float and integers, or between two
scales, is an Identity whose input and output are annotated differently.
"""

import json
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.errors import ZooError
from zooquant.ir import traits
from zooquant.ir.graph import get_attributes, get_constant, get_input, get_name, get_sole_consumer, is_float
from zooquant.ir.table import QuantizationParameters, QuantizationTable, QuantizedConstant
from zooquant.ir.weights import has_weights, to_rows

ANNOTATION_KEY = "zooquant.quant"
"""In an activation's `metadata_props`, which are saved with the graph; in a constant's `meta`."""


@dataclass(frozen=True, eq=False)
class SourceConstant:
    """A constant as its source stores it."""

    values: Array
    scale: Array
    """float32: a scalar, or one for each value."""
    zero_point: int = 0

    @classmethod
    def from_axis(cls, values: Array, scale: Any, zero_point: Any = 0, axis: int = 0) -> Self:
        """`scale` and `zero_point` are each one number, or one for each index along `axis`."""
        scale, zero_point = np.asarray(scale, np.float32).ravel(), np.asarray(zero_point, np.int64).ravel()
        broadcast_shape = [length if other == axis % values.ndim else 1 for other, length in enumerate(values.shape)]
        if not {scale.size, zero_point.size} <= {1, max(broadcast_shape, default=1)}:
            raise ZooError(f"{scale.size} scales do not fit axis {axis} of shape {list(values.shape)}")
        if np.ptp(zero_point):  # the table holds a single zero point
            values, zero_point = (values - zero_point.reshape(broadcast_shape)).astype(np.int16), np.zeros(1, np.int64)
        broadcast_scale = (
            scale.reshape(()) if scale.size == 1 else np.broadcast_to(scale.reshape(broadcast_shape), values.shape)
        )
        return cls(values, broadcast_scale, int(zero_point[0]))

    def dequantize(self) -> Array:
        return np.asarray(np.subtract(self.values, self.zero_point, dtype=np.float32) * self.scale)


def annotate(value: ir.Value, stored: QuantizationParameters | SourceConstant) -> ir.Value:
    """Annotates an activation with its parameters, or a dequantized constant with its integers."""
    if isinstance(stored, SourceConstant):
        value.meta[ANNOTATION_KEY] = stored
    elif (real := get_constant(value)) is None:
        value.metadata_props[ANNOTATION_KEY] = json.dumps(vars(stored))
    else:  # an activation that was folded
        steps = np.clip(np.rint(real / np.float32(stored.scale)) + stored.zero_point, *stored.limits)
        integers = value.meta[ANNOTATION_KEY] = SourceConstant.from_axis(
            np.asarray(steps, stored.dtype), stored.scale, stored.zero_point
        )
        value.const_value = ir.tensor(integers.dequantize(), name=value.name)
    return value


def get_source_parameters(value: ir.Value | None) -> QuantizationParameters | None:
    return (
        QuantizationParameters(**json.loads(value.metadata_props[ANNOTATION_KEY]))
        if value and ANNOTATION_KEY in value.metadata_props
        else None
    )


def get_source_constant(value: ir.Value | None) -> SourceConstant | None:
    return value.meta.get(ANNOTATION_KEY) if value else None


def find_parameters(value: ir.Value | None) -> QuantizationParameters | None:
    """The parameters of an activation, or of a constant with one scale."""
    if (stored := get_source_constant(value)) and not stored.scale.ndim:
        return QuantizationParameters(stored.values.dtype.name, float(stored.scale), stored.zero_point)
    return get_source_parameters(value)


def propagate_to_folded(node: ir.Node, folded: ir.Value, shape: tuple[int, ...]) -> None:
    """A constant that is only reshaped or transposed keeps its integers."""
    stored = get_source_constant(get_input(node, 0))
    if stored and node.op_type in traits.PERMUTATIONS:

        def rearrange(x: Array) -> Array:
            return x.transpose(get_attributes(node).get("perm")) if node.op_type == "Transpose" else x.reshape(shape)

        scale = rearrange(stored.scale) if stored.scale.ndim else stored.scale
        annotate(folded, SourceConstant(rearrange(stored.values), scale, stored.zero_point))


def is_quantized(graph: ir.Graph) -> bool:
    """Quantized weights alone do not count: such a model computes in float."""
    return any(map(get_source_parameters, _list_activations(graph)))


def extract_table(graph: ir.Graph) -> QuantizationTable:
    """A data movement node has one scale, so an annotation on its input or its output covers both."""
    parameters = {value: item for value in _list_activations(graph) if (item := get_source_parameters(value))}
    data_movements = [
        (x, node.outputs[0]) for node in graph if node.op_type in traits.SCALE_PRESERVING and (x := node.inputs[0])
    ]
    for x, y in data_movements:
        if x in parameters and not y.is_graph_output():
            parameters.setdefault(y, parameters[x])
    for x, y in reversed(data_movements):
        if y in parameters and x.producer() and get_sole_consumer(x):
            parameters.setdefault(x, parameters[y])
    constants = {
        (get_name(node), index): constants_by_input
        for node in graph
        for index, constants_by_input in _extract_constants(node, parameters).items()
    }
    return QuantizationTable(
        {get_name(value): parameters[value] for value in _list_activations(graph) if value in parameters}, constants
    )


def _list_activations(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *(value for node in graph for value in node.outputs if is_float(value))]


def _extract_constants(
    node: ir.Node, parameters: dict[ir.Value, QuantizationParameters]
) -> dict[int, QuantizedConstant]:
    constants_by_input = {}
    for index, stored in enumerate(map(get_source_constant, node.inputs)):
        if stored is None:
            continue
        scale = stored.scale
        if scale.ndim:  # only a layer's output channels can differ in scale
            rows = to_rows(node, scale) if index == 1 else scale.reshape(-1, 1)
            if not (index and has_weights(node)) or (rows != rows[:, :1]).any():
                continue
            scale = rows[:, 0].copy()
        constants_by_input[index] = QuantizedConstant(np.asarray(stored.values, order="C"), scale, stored.zero_point)
    if has_weights(node) and 2 not in constants_by_input and (bias := get_constant(get_input(node, 2))) is not None:
        if 1 not in constants_by_input or (x := node.inputs[0]) not in parameters:
            return {}
        scale, is_wide = (
            np.asarray(constants_by_input[1].scale * np.float32(parameters[x].scale)),
            parameters[x].bits > 8,
        )
        constants_by_input[2] = QuantizedConstant(
            np.rint(bias / scale).astype(np.int64 if is_wide else np.int32), scale
        )
    return constants_by_input
