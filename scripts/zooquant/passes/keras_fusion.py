"""Fuses the subgraphs that Keras emits for Dense and LayerNormalization, in any file format."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.builder import Builder
from zooquant.ir.graph import (
    get_attributes,
    get_constant,
    get_input,
    get_rank,
    get_sole_consumer,
    get_static_shape,
    is_constant,
    is_float,
)
from zooquant.passes.activation_fusion import NUMPY_FUNCTIONS

MAX_SEARCH_DEPTH = 12
EVALUATORS: dict[str, Callable[..., Any]] = {
    **{key: NUMPY_FUNCTIONS[key] for key in ("Add", "Sub", "Mul", "Neg", "Max", "Relu")},
    "Rsqrt": lambda x: x**-0.5,
    "SquaredDifference": lambda a, b: (a - b) ** 2,
    "ReduceMean": lambda x, axes: x.mean(-1, keepdims=True),
}


def fuse_keras_dense(builder: Builder, node: ir.Node) -> ir.Value | None:
    """Reshape(MatMul(Reshape(x), w)) -> MatMul(x, w), if the reshapes only merge and split the leading axes."""
    product = _match_producer(node, "Reshape", "MatMul")
    flatten = _match_producer(product, "MatMul", "Reshape") if product else None
    if product is None or flatten is None or not is_constant(product.inputs[1]):
        return None
    input_shape, output_shape, weight = map(get_static_shape, (flatten.inputs[0], node.outputs[0], product.inputs[1]))
    if not input_shape or not output_shape:
        return None
    shapes_match = input_shape[:-1] == output_shape[:-1] and weight == (input_shape[-1], output_shape[-1])
    return builder.op("MatMul", flatten.inputs[0], product.inputs[1]) if shapes_match else None


def fuse_keras_layer_norm(builder: Builder, node: ir.Node) -> ir.Value | None:
    """Keras versions decompose it differently around one Rsqrt, so the subgraph is evaluated on probe values."""
    shape = get_static_shape(node.outputs[0])
    if node.op_type not in ("Add", "Mul") or not shape or not is_float(node.outputs[0]):
        return None
    for root in _find_ancestors(node, "Rsqrt", 4):
        shifted = root.inputs[0].producer() if root.inputs[0] else None
        epsilons = [array for array in map(get_constant, shifted.inputs if shifted else ()) if array is not None]
        if len(epsilons) == 1 and epsilons[0].size == 1 and epsilons[0].item() > 0:
            for x in (mean.inputs[0] for mean in _find_ancestors(root, "ReduceMean", MAX_SEARCH_DEPTH)):
                if (
                    x
                    and get_static_shape(x) == shape
                    and (affine := _fit_affine(node, x, shape[-1], epsilons[0].item()))
                ):
                    return builder.op("LayerNormalization", x, *affine, axis=-1, epsilon=epsilons[0].item())
    return None


def _match_producer(node: ir.Node, consumer_type: str, op_type: str) -> ir.Node | None:
    x = get_input(node, 0) if node.op_type == consumer_type else None
    source = x.producer() if x and get_sole_consumer(x) else None
    return source if source and source.op_type == op_type else None


def _is_evaluable(node: ir.Node) -> bool:
    if node.op_type != "ReduceMean":
        return node.op_type in EVALUATORS
    axes = get_constant(get_input(node, 1))
    is_last = axes is not None and axes.tolist() in ([-1], [(get_rank(node.inputs[0]) or 0) - 1])
    return is_last and bool(get_attributes(node).get("keepdims", 1))


def _find_ancestors(node: ir.Node, op_type: str, depth: int) -> list[ir.Node]:
    """The `op_type` nodes among the evaluable ancestors of `node` within `depth`, nearest first."""
    matches, level = [], [node]
    for _ in range(depth):
        sources = (value.producer() for ancestor in level for value in ancestor.inputs if value is not None)
        level = [ancestor for ancestor in dict.fromkeys(sources) if ancestor and _is_evaluable(ancestor)]
        matches += [ancestor for ancestor in level if ancestor.op_type == op_type]
    return list(dict.fromkeys(matches))


def _fit_affine(node: ir.Node, x: ir.Value, length: int, epsilon: float) -> list[Array] | None:
    """The gain and offset with which a layer normalization of `x` equals the output of `node`, if they exist."""
    magnitudes = np.array([0, 1, 1, 30, math.sqrt(epsilon)])[:, None]
    probe = np.random.default_rng(0).normal(0.5, 1, (len(magnitudes), length)) * magnitudes
    evaluated: dict[ir.Value | None, Array] = {x: probe}

    def evaluate(value: ir.Value | None, depth: int) -> Array:
        producer, array = value.producer() if value else None, get_constant(value)
        if value not in evaluated:
            if array is not None and array.size == (array.shape or (1,))[-1]:
                evaluated[value] = array.ravel()
            elif producer and depth and _is_evaluable(producer):
                operands = (evaluate(operand_value, depth - 1) for operand_value in producer.inputs)
                evaluated[value] = EVALUATORS[producer.op_type](*operands)
            else:
                raise LookupError("it depends on more than x")
        return evaluated[value]

    with np.errstate(all="ignore"):
        try:
            y = evaluate(node.outputs[0], 2 * MAX_SEARCH_DEPTH)
        except LookupError:
            return None
        normalized = (probe - probe.mean(-1, keepdims=True)) / np.sqrt(probe.var(-1, keepdims=True) + epsilon)
        gain = ((y - y[0]) * normalized).sum(0) / (normalized**2).sum(0)
        return [gain.astype("f"), y[0].astype("f")] if np.allclose(y, normalized * gain + y[0], 1e-7, 1e-9) else None
