"""Fuses a decomposed layer normalization into one operator."""

import numpy as np
import onnx_ir as ir

from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_attributes, get_constant, get_input, get_static_shape, is_float


def fuse_layer_norm(builder: Builder, node: ir.Node) -> ir.Value | None:
    """d / sqrt(mean(d * d) + epsilon) with d = x - mean(x), over the last axes.

    The scale and offset that usually follow are folded in afterwards.
    """
    if node.op_type == "Div":
        return _match_normalization(builder, *node.inputs)
    for centred, factor in (node.inputs, node.inputs[::-1]) if node.op_type == "Mul" else ():
        if (inverse := _match_producer(factor, "Reciprocal")) and (
            fused := _match_normalization(builder, centred, inverse.inputs[0])
        ):
            return fused
    return None


def _match_normalization(builder: Builder, centred: ir.Value | None, deviation: ir.Value | None) -> ir.Value | None:
    x, root = _match_centring(centred), _match_producer(deviation, "Sqrt")
    shifted = _match_producer(root.inputs[0], "Add") if root else None
    shape = get_static_shape(x[0]) if x else None
    if x is None or shifted is None or shape is None or not is_float(centred):
        return None
    for variance, epsilon in (shifted.inputs, shifted.inputs[::-1]):
        mean, epsilon_value = _match_mean(variance), get_constant(epsilon)
        if (
            mean
            and mean[1] == x[1]
            and epsilon_value is not None
            and epsilon_value.size == 1
            and _match_centring(_match_square(mean[0])) == x
        ):
            ones = np.ones(shape[x[1] :], np.float32)
            return builder.op("LayerNormalization", x[0], ones, axis=x[1], epsilon=float(epsilon_value.item()))
    return None


def _match_producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = value.producer() if value else None
    return node if node and node.op_type == op_type else None


def _match_mean(value: ir.Value | None) -> tuple[ir.Value | None, int] | None:
    """x and its first averaged axis, counted from the end, if `value` is a mean over x's last axes."""
    node = _match_producer(value, "ReduceMean")
    axes, shape = (get_constant(get_input(node, 1)), get_static_shape(node.inputs[0])) if node else (None, None)
    if node is None or axes is None or not shape or not get_attributes(node).get("keepdims", 1):
        return None
    are_last_axes = sorted(axes % len(shape) - len(shape)) == list(range(-len(axes), 0))
    return (node.inputs[0], -len(axes)) if are_last_axes else None


def _match_centring(value: ir.Value | None) -> tuple[ir.Value | None, int] | None:
    node = _match_producer(value, "Sub")
    mean = _match_mean(node.inputs[1]) if node else None
    return mean if node and mean and mean[0] is node.inputs[0] else None


def _match_square(value: ir.Value | None) -> ir.Value | None:
    if (
        (power := _match_producer(value, "Pow"))
        and (exponent := get_constant(power.inputs[1])) is not None
        and np.all(exponent == 2)
    ):
        return power.inputs[0]
    product = _match_producer(value, "Mul")
    return product.inputs[0] if product and product.inputs[0] is product.inputs[1] else None
