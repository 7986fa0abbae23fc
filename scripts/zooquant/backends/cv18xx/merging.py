"""tpu-mlir folds a 1x1 convolution into the next one, so its tables have no threshold between them."""

from collections.abc import Container

import numpy as np
import onnx_ir as ir

from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_attributes, get_constant, get_input, get_name, get_rank, get_sole_consumer
from zooquant.ir.weights import get_group_count, has_weights
from zooquant.ir.windows import has_explicit_padding
from zooquant.passes import simplify
from zooquant.passes.rewrite import RewritePass

MAX_WEIGHT_GROWTH = 20


def merge_pointwise_convolutions(graph: ir.Graph, preserved_names: Container[str]) -> None:
    """Except for the tensors and nodes in `preserved_names`."""

    def rewrite(builder: Builder, node: ir.Node) -> ir.Value | None:
        intermediate = node.inputs[0] if _is_unpadded_convolution(node) else None
        first = intermediate.producer() if intermediate and get_sole_consumer(intermediate) else None
        if (
            first is None
            or not _is_unpadded_convolution(first)
            or get_name(intermediate) in preserved_names
            or get_name(first) in preserved_names
        ):
            return None
        merged = _merge_convolutions(builder, first, node)
        if merged and (producer := merged.producer()):
            producer.name = node.name
        return merged

    simplify(graph, [RewritePass(rewrite)])


def _is_unpadded_convolution(node: ir.Node) -> bool:
    is_convolution = node.op_type == "Conv" and has_weights(node) and has_explicit_padding(node)
    return (
        is_convolution
        and get_rank(node.inputs[1]) == 4
        and get_group_count(node) == 1
        and not any(get_attributes(node).get("pads", ()))
    )


def _merge_convolutions(builder: Builder, first: ir.Node, second: ir.Node) -> ir.Value | None:
    inner, outer = get_constant(first.inputs[1]), get_constant(second.inputs[1])
    inner_bias, outer_bias = get_constant(get_input(first, 2)), get_constant(get_input(second, 2))
    assert inner is not None and outer is not None
    if inner.shape[2:] != (1, 1) or max(get_attributes(first).get("strides", [1])) > 1:
        return None
    if outer[:, 0].size * inner.shape[1] > MAX_WEIGHT_GROWTH * (inner.size + outer.size):
        return None
    weight = np.zeros((len(outer), inner.shape[1], *outer.shape[2:]), np.float32)
    for channel, row in enumerate(inner):  # sequential float32 sums, as in the compiler
        weight += outer[:, channel, None] * row
    bias = np.zeros(len(outer), np.float32) if outer_bias is None else outer_bias
    if inner_bias is not None:
        bias = bias + (outer * inner_bias[:, None, None]).reshape(len(outer), -1).cumsum(1)[:, -1]
    return builder.op("Conv", first.inputs[0], weight, bias, **get_attributes(second))
