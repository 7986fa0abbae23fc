"""TFLite operators that take several ONNX nodes. Each has its own integer kernel."""

import onnx_ir as ir

from zooquant.ir.operators import TensorType, define

LITERT_KERNEL_KEY = "zooquant.litert"
"""Metadata key of a node from a quantized TFLite file: selects a LiteRT kernel that calibrated models never use."""


def require_litert_kernel(value: ir.Value) -> ir.Value:
    if node := value.producer():
        node.metadata_props[LITERT_KERNEL_KEY] = "1"
    return value


def needs_litert_kernel(node: ir.Node) -> bool:
    return LITERT_KERNEL_KEY in node.metadata_props


def _infer_broadcast_types(node: ir.Node) -> list[TensorType]:
    a, b = node.inputs
    assert a is not None and b is not None
    if a.shape is None or b.shape is None:
        return [(a.dtype, None)]
    output_rank = max(len(a.shape), len(b.shape))
    first, second = ([*[1] * (output_rank - len(shape)), *shape] for shape in (a.shape, b.shape))
    return [(a.dtype, [q if p == 1 else p for p, q in zip(first, second, strict=True)])]


define("Rsqrt", body="(x) => (y) { root = Sqrt(x) y = Reciprocal(root) }")
define("SquaredDifference", _infer_broadcast_types, body="(a, b) => (y) { d = Sub(a, b) y = Mul(d, d) }")
define(
    "ScaledSoftmax",
    body="<beta> (x) => (y) { b = Constant<value_float: float = @beta>() z = Mul(x, b) y = Softmax(z) }",
)
# Along the last axis.
define(
    "UnitLength",
    body="""(x) => (y) {
        last = Constant<value_ints = [-1]>() least = Constant<value_float = 1e-6>()
        length = ReduceL2(x, last) divisor = Max(length, least) y = Div(x, divisor)
    }""",
)
# Dynamic-range quantization of a hybrid layer's float input, with one scale per index of the first axis.
define(
    "RoundToBytes",
    body="""<symmetric> (x) => (y) {
        mirror = Constant<value_float: float = @symmetric>() zero = Constant<value_float = 0.0>()
        all = Constant<value_float = 255.0>() tiny = Constant<value_float = 1e-30>()
        along = Constant<value_ints = [1]>() rows = Flatten(x)
        row_min = ReduceMin(rows, along) row_max = ReduceMax(rows, along)
        depth = Neg(row_min) depth_above = Mul(depth, mirror) max_below = Mul(row_max, mirror)
        below = Max(depth, max_below, zero) above = Max(row_max, depth_above, tiny)
        count = Sub(all, mirror) span = Add(below, above) gain = Div(count, span)
        exact_low = Mul(below, gain) low_steps = Round(exact_low) low = Neg(low_steps) high = Add(low, count)
        exact = Mul(rows, gain) whole = Round(exact) raised = Max(whole, low) steps = Min(raised, high)
        rounded = Div(steps, gain) shape = Shape(x) y = Reshape(rounded, shape)
    }""",
)
# The inverse of `preprocess`. It precedes the input of a file that takes raw pixels, and is not written.
DENORMALIZE = "Denormalize"
define(DENORMALIZE, body="(x, scale, offset) => (y) { shifted = Add(x, offset) y = Div(shifted, scale) }")
