"""A uniform view of weighted layers: one row of weights per output channel."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir import traits
from zooquant.ir.graph import get_attributes, get_constant, get_input, get_static_shape, is_constant

MIN_EMBEDDING_SIZE, MIN_EMBEDDING_WIDTH = 2**14, 16
"""Smaller tables save little, and narrower ones may hold exact values such as anchors."""
UNROLLED_KEY = "zooquant.unrolled"
"""Metadata key of a graph."""


def mark_unrolled(graph: ir.Graph) -> None:
    graph.metadata_props[UNROLLED_KEY] = "1"


def is_unrolled(graph: ir.Graph | ir.Function | None) -> bool:
    return graph is not None and UNROLLED_KEY in graph.metadata_props


def has_tied_weights(node: ir.Node) -> bool:
    """Whether other iterations of an unrolled loop read its weights. They must stay equal, to be stored once."""
    weight = get_input(node, 1)
    return is_unrolled(node.graph) and has_weights(node) and weight is not None and len(weight.uses()) > 1


def get_embedding_table(node: ir.Node) -> Array | None:
    """The constant float matrix whose rows a Gather selects by computed indices."""
    table = get_constant(node.inputs[0]) if node.op_type == "Gather" and not get_attributes(node).get("axis") else None
    if table is None or table.ndim != 2 or table.dtype != np.float32:
        return None
    return table if table.size >= MIN_EMBEDDING_SIZE and table.shape[1] >= MIN_EMBEDDING_WIDTH else None


def is_lookup_in(node: ir.Node, matrix: Array) -> bool:
    """Whether `node` reads an embedding table that equals `matrix`."""
    return (table := get_embedding_table(node)) is not None and np.array_equal(table, matrix)


def shares_embedding_table(node: ir.Node) -> bool:
    """Whether a layer's weights equal an embedding table, as the last layer's do in many language models."""
    weight = get_constant(node.inputs[1]) if node.op_type in traits.FULLY_CONNECTED else None
    return weight is not None and any(is_lookup_in(other, weight) for other in node.graph or ())


def has_weights(node: ir.Node) -> bool:
    """Whether input 1 is a constant weight, and input 2, if any, a constant bias per channel."""
    weight, bias = get_input(node, 1), get_input(node, 2)
    if node.op_type not in traits.WEIGHTED or not is_constant(weight) or (bias and not is_constant(bias)):
        return False
    if node.op_type != "Gemm":
        return True
    attrs = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0} | get_attributes(node)
    is_canonical = attrs == {"alpha": 1, "beta": 1, "transA": 0, "transB": 1}
    return is_canonical and (bias is None or get_static_shape(bias) == (get_static_shape(weight) or ())[:1])


def is_product(node: ir.Node) -> bool:
    """Whether `node` is a convolution or a matrix product."""
    return node.op_type in traits.WEIGHTED or node.op_type == "MatMul"


def get_channel_axis(node: ir.Node) -> int:
    """The channel axis of a layer's input and output."""
    return 1 if node.op_type in traits.CONVOLUTIONS else -1


def get_group_count(node: ir.Node) -> int:
    return int(get_attributes(node).get("group", 1))


def to_rows(node: ir.Node, weight: Array) -> Array:
    """[output channel, input channel within the group * kernel positions]"""
    if node.op_type == "ConvTranspose":  # stored as [group * input, output within the group, ...]
        grouped = weight.reshape(get_group_count(node), -1, *weight.shape[1:]).swapaxes(1, 2)
        return grouped.reshape(get_group_count(node) * weight.shape[1], -1)
    return weight.reshape(len(weight), math.prod(weight.shape[1:]))


def from_rows(node: ir.Node, rows: Array, shape: Sequence[int]) -> Array:
    if node.op_type == "ConvTranspose":
        rows = rows.reshape(get_group_count(node), shape[1], -1, *shape[2:]).swapaxes(1, 2)
    return rows.reshape(shape)


def count_macs(node: ir.Node, inputs: Sequence[Sequence[int]], output: Sequence[int]) -> int:
    """The multiply-accumulate count of one inference, given the input and output shapes."""
    match node.op_type:
        case "Conv" | "Linear":
            return math.prod(output) * math.prod(inputs[1][1:])
        case "ConvTranspose":
            return math.prod(inputs[0]) * math.prod(inputs[1][1:])
        case "Gemm" | "MatMul":
            return math.prod(output) * inputs[0][0 if get_attributes(node).get("transA") else -1]
        case "LSTM" | "GRU" | "RNN":
            return math.prod(inputs[0][:2]) * (math.prod(inputs[1]) + math.prod(inputs[2]))
        case "ByteLstm":
            return math.prod(inputs[0][:-1]) * sum(math.prod(shape) for shape in inputs[3:] if len(shape) == 2)
        case "ByteSvdf":
            return inputs[0][0] * (math.prod(inputs[2]) + math.prod(inputs[3]))
        case "Einsum" if len(inputs) == 2:  # each index is in two of the three tensors, or in all
            return math.isqrt(math.prod(inputs[0]) * math.prod(inputs[1]) * math.prod(output))
    return 0


def count_static_macs(node: ir.Node) -> int:
    """The multiply-accumulate count from static shapes; 0 if a shape depends on the data."""
    shapes, output = (
        [get_static_shape(value) if value else () for value in node.inputs],
        get_static_shape(node.outputs[0]),
    )
    static_shapes = [shape for shape in shapes if shape is not None]
    return count_macs(node, static_shapes, output) if output is not None and len(static_shapes) == len(shapes) else 0
