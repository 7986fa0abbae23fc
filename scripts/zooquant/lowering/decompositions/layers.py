"""Products, pools and normalizations."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.builder import Builder, Operand
from zooquant.ir.graph import get_attributes, get_input, get_static_shape, is_float
from zooquant.ir.runner import apply_chain
from zooquant.ir.windows import Window, has_explicit_padding
from zooquant.lowering.decompositions.registry import register_decomposition

F32 = np.float32
MAX_VARIANCE_RATIO = 32  # of the rows that an int16 Rsqrt, a table of 256 segments, inverts accurately
MAX_PEAK_TO_VARIANCE = 1500  # so that the squares in the row of least variance keep 3 of 15 bits
MIN_RELATIVE_VARIANCE = 1 / 64  # two segments of that table; smaller squares underflow
MAX_COMPRESSION_COUNT = 3


@register_decomposition("Gemm")
def decompose_gemm(builder: Builder, node: ir.Node) -> ir.Value | None:
    attributes, bias = get_attributes(node), get_input(node, 2)
    if not is_float(node.inputs[0]):
        return None
    flags = zip(node.inputs, ("transA", "transB"), strict=False)
    y = builder.op("MatMul", *(builder.op("Transpose", x) if attributes.get(flag) else x for x, flag in flags))
    y = y if attributes.get("alpha", 1) == 1 else builder.op("Mul", y, F32(attributes["alpha"]))
    return builder.op("Add", y, builder.op("Mul", bias, F32(attributes.get("beta", 1)))) if bias else y


@register_decomposition("AveragePool")
def decompose_average_pool(builder: Builder, node: ir.Node) -> ir.Value | None:
    """A depthwise sum, divided by the number of elements that each window counts."""
    shape, window = get_static_shape(node.inputs[0]), Window.from_node(node)
    if not shape or not has_explicit_padding(node) or not is_float(node.inputs[0]):
        return None
    attributes = {"strides": window.strides, "dilations": window.dilations, "pads": window.begins + window.ends}
    kernel = np.ones((shape[1], 1, *window.kernel), F32)
    sums = builder.op("Conv", node.inputs[0], kernel, group=shape[1], **attributes)
    if get_attributes(node).get("count_include_pad"):
        return builder.op("Div", sums, F32(math.prod(window.kernel)))
    counts = builder.op("Conv", np.ones((1, 1, *shape[2:]), F32), kernel[:1], **attributes)
    return builder.op("Div", sums, builder.op("Max", counts, F32(1)))


@register_decomposition("Resize")
def decompose_resize(builder: Builder, node: ir.Node) -> ir.Value | None:
    """Every interpolation is a matrix per axis, which resizing each unit impulse reveals."""
    x, shape, output_shape = node.inputs[0], get_static_shape(node.inputs[0]), get_static_shape(node.outputs[0])
    is_fixed = all(value is None or value.const_value is not None for value in node.inputs[1:])
    if not (x and shape and output_shape and is_fixed and is_float(x)) or get_attributes(node).get(
        "extrapolation_value"
    ):
        return None
    for axis in (axis for axis, length in enumerate(shape) if length > 1 or output_shape[axis] > 1):
        if shape[axis] == output_shape[axis] and axis < 2:
            continue
        middle = tuple(slice(None) if other == axis else length // 2 for other, length in enumerate(output_shape))
        impulses = np.eye(shape[axis], dtype=F32).reshape(shape[axis], -1, *[1] * (len(shape) - axis - 1))
        matrix = np.stack([apply_chain([node], np.broadcast_to(row, shape).copy())[middle] for row in impulses])
        order = [*(other for other in range(len(shape)) if other != axis), axis]
        resized = builder.op("MatMul", builder.op("Transpose", x, perm=order), matrix)
        x = builder.op("Transpose", resized, perm=np.argsort(order).tolist())
    return x


@register_decomposition("InstanceNormalization")
def decompose_instance_norm(builder: Builder, node: ir.Node) -> ir.Value | None:
    x, shape = node.inputs[0], get_static_shape(node.inputs[0])
    if not x or not shape or not is_float(x):
        return None
    gain, bias = (builder.op("Reshape", v, np.array([-1] + [1] * (len(shape) - 2))) for v in node.inputs[1:])
    normalized = _normalize(builder, x, range(2 - len(shape), 0), get_attributes(node).get("epsilon", 1e-5), [])
    return builder.op("Add", builder.op("Mul", normalized, gain), bias)


@register_decomposition("LpNormalization")
def decompose_lp_normalization(builder: Builder, node: ir.Node) -> ir.Value | None:
    x, attributes = node.inputs[0], get_attributes(node)
    norm = builder.op(f"ReduceL{attributes.get('p', 2)}", x, np.array([attributes.get("axis", -1)]))
    return builder.op("Div", x, builder.op("Max", norm, np.finfo(F32).tiny)) if is_float(x) else None


@register_decomposition("LayerNormalization")
def decompose_layer_norm(builder: Builder, node: ir.Node, examples: Array | None = None) -> ir.Value | None:
    """With `examples` of its input, stacked along a new axis, the result stays accurate in int16."""
    x, shape, attributes = node.inputs[0], get_static_shape(node.inputs[0]), get_attributes(node)
    if not x or not shape or len(node.outputs) > 1 or not is_float(x):
        return None
    axes, epsilon = range(attributes.get("axis", -1) % len(shape) - len(shape), 0), attributes.get("epsilon", 1e-5)
    offsets = [] if examples is None else _plan_compressions(examples, tuple(axes), epsilon)
    y = builder.op("Mul", _normalize(builder, x, axes, epsilon, offsets), node.inputs[1])
    return builder.op("Add", y, bias) if (bias := get_input(node, 2)) else y


def _normalize(
    builder: Builder, x: ir.Value, axes: Sequence[int], epsilon: float, offsets: Sequence[float]
) -> ir.Value:
    """(x - mean) / sqrt(variance + epsilon).

    Scaling a row does not change the result if epsilon is scaled with it. So each of the `offsets` divides the rows
    by sqrt(variance + offset), which narrows the span of their variances even if that variance is inaccurate.
    """

    def add_mean(value: ir.Value) -> ir.Value:
        return builder.op("ReduceMean", value, np.array(axes))

    def add_inverse_root(value: ir.Value, offset: Operand) -> ir.Value:
        return builder.op("Rsqrt", builder.op("Relu", builder.op("Add", value, offset)))

    centered = builder.op("Sub", x, add_mean(x))
    scaled_epsilon: Operand = F32(epsilon)
    for offset in offsets:
        factor = add_inverse_root(add_mean(builder.op("Mul", centered, centered)), F32(offset))
        centered = builder.op("Mul", centered, factor)
        scaled_epsilon = builder.op("Mul", builder.op("Mul", factor, scaled_epsilon), factor)
    variance = add_mean(builder.op("Mul", centered, centered))
    return builder.op("Mul", centered, add_inverse_root(variance, scaled_epsilon))


def _plan_compressions(examples: Array, axes: tuple[int, ...], epsilon: float) -> list[float]:
    """The offsets of as many compressions as the variances of the rows in `examples` need."""
    centered, offsets = examples - examples.mean(axes, keepdims=True), list[float]()
    scaled_epsilon = np.full_like(centered.mean(axes, keepdims=True), epsilon)
    while len(offsets) < MAX_COMPRESSION_COUNT:
        squares = np.square(centered)
        variances = squares.mean(axes, keepdims=True) + scaled_epsilon
        # A constant row gives 0 at any scale.
        lowest = variances.min(where=squares.max(axes, keepdims=True) > 0, initial=np.inf)
        if variances.max() <= MAX_VARIANCE_RATIO * lowest and squares.max() <= MAX_PEAK_TO_VARIANCE * lowest:
            break
        offsets.append(float(variances.max()) * MIN_RELATIVE_VARIANCE)
        divisors = squares.mean(axes, keepdims=True) + offsets[-1]
        centered, scaled_epsilon = centered / np.sqrt(divisors), scaled_epsilon / divisors
    return offsets
