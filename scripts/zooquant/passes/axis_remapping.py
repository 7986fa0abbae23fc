"""Remaps the axes and parameters of layout-independent operators from channels-last to channels-first."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir import traits
from zooquant.ir.graph import get_attributes, get_constant, get_input, get_static_shape, is_constant

DEFAULT_AXIS = {"Concat": 0, "Split": 0, "Softmax": -1, "LogSoftmax": -1, "LpNormalization": -1}


@dataclass(frozen=True)
class RemappedNode:
    op_type: str
    data: list[ir.Value | None]
    """The leading inputs, which must be transposed too."""
    parameters: list[ir.Value | Array | None]
    attributes: dict[str, Any]


def get_channels_first_permutation(tensor_rank: int) -> list[int]:
    """The permutation from channels-last to channels-first."""
    return [0, tensor_rank - 1, *range(1, tensor_rank - 1)] if tensor_rank > 2 else list(range(tensor_rank))


def get_channels_last_permutation(tensor_rank: int) -> list[int]:
    return [0, *range(2, tensor_rank), 1] if tensor_rank > 2 else list(range(tensor_rank))


def remap_node(node: ir.Node) -> RemappedNode | None:
    """The equivalent of `node` on channels-first tensors; None if it has none."""
    shapes = [get_static_shape(value) for value in (*node.inputs, *node.outputs) if value is not None]
    input_shape, output_shape = get_static_shape(get_input(node, 0)), get_static_shape(node.outputs[0])
    if None in shapes or input_shape is None or output_shape is None or max(len(input_shape), len(output_shape)) < 3:
        return None
    op_type, attrs, inputs = node.op_type, get_attributes(node), list(node.inputs)
    per_tensor = op_type in ("QuantizeLinear", "DequantizeLinear") and get_static_shape(inputs[1]) == ()
    if op_type in traits.LAYOUT_AGNOSTIC or per_tensor:
        return RemappedNode(op_type, inputs, [], attrs)
    if op_type == "Reshape" or op_type in traits.SQUEEZES:
        if min(len(input_shape), len(output_shape)) < 2 or any(input_shape[i] != output_shape[i] for i in (0, -1)):
            return None  # the batch or the channel dimension changes
        shape = np.array(output_shape)[get_channels_first_permutation(len(output_shape))]
        return RemappedNode("Reshape", inputs[:1], [shape], {})
    if op_type in DEFAULT_AXIS:
        count = len(inputs) if op_type == "Concat" else 1
        axis = _get_axis_map(len(input_shape))[attrs.get("axis", DEFAULT_AXIS[op_type])]
        return RemappedNode(op_type, inputs[:count], [*inputs[count:]], attrs | {"axis": int(axis)})
    if not all(value is None or is_constant(value) for value in inputs[1:]):
        return None
    parameters = _remap_parameters(node, len(input_shape), attrs)
    return None if parameters is None else RemappedNode(op_type, inputs[:1], parameters, attrs)


def _get_axis_map(tensor_rank: int) -> Array:
    """The channels-first index of each channels-last axis."""
    return np.array(get_channels_last_permutation(tensor_rank), np.int64)


def _remap_parameters(node: ir.Node, tensor_rank: int, attrs: dict[str, Any]) -> list[ir.Value | Array | None] | None:
    """Remap the constant inputs that hold axis indices, or one entry per axis."""
    axis_map, order = _get_axis_map(tensor_rank), get_channels_first_permutation(tensor_rank)
    first, second, third = (get_constant(get_input(node, index)) for index in (1, 2, 3))
    match node.op_type:
        case "Slice" if first is not None:
            return [*node.inputs[1:3], axis_map[np.arange(len(first)) if third is None else third], *node.inputs[4:]]
        case "Pad" if third is not None:
            return [*node.inputs[1:3], axis_map[third]]
        case "Pad" if first is not None:
            return [first.reshape(2, tensor_rank)[:, order].ravel(), *node.inputs[2:3]]
        case "Tile" if first is not None:
            return [first[order]]
        case "Resize" if "axes" not in attrs and (first is None or not first.size):
            factors = [None if array is None or not array.size else array[order] for array in (second, third)]
            return [None, *factors[: len(node.inputs) - 2]]
        case op_type if op_type.startswith("Reduce") and first is not None and first.size:
            keeps_batch_and_channels = attrs.get("keepdims", 1) or axis_map[first].min() > 1
            return [np.sort(axis_map[first])] if keeps_batch_and_channels else None
    return None
