"""Activations, arithmetic and reductions."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.frontends.conversion import SourceNode
from zooquant.frontends.nchw_ops import get_shape, reshape, scale_and_shift, to_ints
from zooquant.frontends.paddle.operands import (
    OPERATORS,
    TensorList,
    cast,
    check_attributes,
    get_int_list,
    make_constant_like,
    require_constant,
)
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_rank, is_constant, is_float

_SAME_NAME = ("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Reciprocal", "Relu", "Sigmoid", "Sign", "Sin")
UNARY = {op_type.lower(): op_type for op_type in (*_SAME_NAME, "Softsign", "Sqrt", "Tanh", "Rsqrt", "Where")}
UNARY |= {"silu": "Swish", "logical_not": "Not", "bitwise_not": "Not"}
BINARY = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "maximum": "Max", "minimum": "Min",
    "elementwise_pow": "Pow", "equal": "Equal", "greater_than": "Greater", "greater_equal": "GreaterOrEqual",
    "less_than": "Less", "less_equal": "LessOrEqual", "logical_and": "And", "logical_or": "Or", "logical_xor": "Xor",
    "bitwise_and": "And", "bitwise_or": "Or",
}  # fmt: skip
REDUCTIONS = {"mean": "ReduceMean", "sum": "ReduceSum", "max": "ReduceMax", "min": "ReduceMin", "prod": "ReduceProd"}


@OPERATORS.register(*UNARY)
def convert_direct(builder: Builder, *xs: ir.Value, node: SourceNode) -> ir.Value:
    return builder.op(UNARY[node.op_type], *xs)


def _register_binary(key: str, op_type: str) -> None:
    @OPERATORS.register(key)
    def convert_binary(builder: Builder, x: ir.Value, y: ir.Value, *, axis: int = -1) -> ir.Value:
        return builder.op(op_type, *_align_operands(builder, x, y, axis))


def _align_operands(builder: Builder, x: ir.Value, y: ir.Value, axis: int) -> list[ir.Value]:
    """Casts `x` and `y` to one dtype, and aligns the lower-rank shape at `axis` of the higher-rank one."""
    max_rank = max(get_rank(x) or 0, get_rank(y) or 0)
    if x.dtype != y.dtype:
        dtype = (y if is_float(y) or (is_constant(x) and not is_float(x)) else x).dtype
        x, y = (builder.op("Cast", operand, to=dtype) for operand in (x, y))
    gaps = [0 if axis == -1 else max_rank - axis - (get_rank(operand) or 0) for operand in (x, y)]
    return [
        reshape(builder, v, [*get_shape(v), *[1] * gap]) if gap > 0 else v for v, gap in zip((x, y), gaps, strict=True)
    ]


@OPERATORS.register("not_equal")
def convert_not_equal(builder: Builder, x: ir.Value, y: ir.Value, *, axis: int = -1) -> ir.Value:
    return builder.op("Not", builder.op("Equal", *_align_operands(builder, x, y, axis)))


@OPERATORS.register("floor_divide")
def convert_floor_divide(builder: Builder, x: ir.Value, y: ir.Value, *, axis: int = -1) -> ir.Value:
    x, y = _align_operands(builder, x, y, axis)
    if is_float(x):
        return builder.op("Floor", builder.op("Div", x, y))
    return builder.op("Div", builder.op("Sub", x, builder.op("Mod", x, y)), y)


@OPERATORS.register("remainder")
def convert_remainder(builder: Builder, x: ir.Value, y: ir.Value, *, axis: int = -1) -> ir.Value:
    x, y = _align_operands(builder, x, y, axis)
    return builder.op("Sub", x, builder.op("Mul", convert_floor_divide(builder, x, y), y))


@OPERATORS.register("add_n")
def convert_add_n(builder: Builder, terms: TensorList) -> ir.Value:
    return reduce(lambda a, b: builder.op("Add", a, b), terms.members)


@OPERATORS.register("scale")
def convert_scale(
    builder: Builder, x: ir.Value, multiplier: ir.Value, *, bias: float = 0, bias_after_scale: bool = True
) -> ir.Value:
    if not is_constant(multiplier):
        check_attributes(bias=(bias, 0))
        return builder.op("Mul", *_align_operands(builder, x, multiplier, -1))
    factor = require_constant(multiplier).item()
    shift = bias if bias_after_scale else bias * factor
    if is_float(x):
        return scale_and_shift(builder, x, factor, shift)
    return builder.op("Add", builder.op("Mul", x, make_constant_like(x, factor)), make_constant_like(x, shift))


@OPERATORS.register("pow")
def convert_power(builder: Builder, x: ir.Value, factor: ir.Value | None = None, *, y: float = 1) -> ir.Value:
    return builder.op("Pow", x, make_constant_like(x, require_constant(factor).item() if factor else y))


@OPERATORS.register("square")
def convert_square(builder: Builder, x: ir.Value) -> ir.Value:
    return convert_power(builder, x, y=2)


@OPERATORS.register("log2", "log10")
def convert_logarithm(builder: Builder, x: ir.Value, *, node: SourceNode) -> ir.Value:
    return scale_and_shift(builder, builder.op("Log", x), 1 / math.log(int(node.op_type.removeprefix("log"))), 0)


@OPERATORS.register("round")
def convert_round(builder: Builder, x: ir.Value, *, decimals: int = 0) -> ir.Value:
    """Rounds half to even, as in version 3. Older versions round half away from zero."""
    check_attributes(decimals=(decimals, 0))
    return builder.op("Round", x)


@OPERATORS.register("clip")
def convert_clip(builder: Builder, x: ir.Value, *bounds: ir.Value) -> ir.Value:
    return builder.op("Clip", x, *(reshape(builder, builder.op("Cast", operand, to=x.dtype), []) for operand in bounds))


@OPERATORS.register("hardtanh")
def convert_hardtanh(builder: Builder, x: ir.Value, *, t_min: float = 0, t_max: float = 24) -> ir.Value:
    return builder.op("Clip", x, make_constant_like(x, t_min), make_constant_like(x, t_max))


@OPERATORS.register("relu6")
def convert_relu6(builder: Builder, x: ir.Value, *, threshold: float = 6) -> ir.Value:
    return convert_hardtanh(builder, x, t_max=threshold)


@OPERATORS.register("leaky_relu")
def convert_leaky_relu(builder: Builder, x: ir.Value, *, negative_slope: float = 0.02) -> ir.Value:
    return builder.op("LeakyRelu", x, alpha=float(negative_slope))


@OPERATORS.register("elu", "selu", "celu")
def convert_elu(
    builder: Builder, x: ir.Value, *, node: SourceNode, alpha: float, scale: float | None = None
) -> ir.Value:
    return builder.op(node.op_type.title(), x, alpha=float(alpha), gamma=scale)


@OPERATORS.register("gelu")
def convert_gelu(builder: Builder, x: ir.Value, *, approximate: bool = False) -> ir.Value:
    return builder.op("Gelu", x, approximate="tanh" if approximate else None)


@OPERATORS.register("hardsigmoid")
def convert_hardsigmoid(builder: Builder, x: ir.Value, *, slope: float = 0.2, offset: float = 0.5) -> ir.Value:
    return builder.op("HardSigmoid", x, alpha=float(slope), beta=float(offset))


@OPERATORS.register("hardswish")
def convert_hardswish(
    builder: Builder, x: ir.Value, *, threshold: float = 6, scale: float = 6, offset: float = 3
) -> ir.Value:
    gate = convert_hardtanh(builder, scale_and_shift(builder, x, 1, offset), t_max=threshold)
    is_standard = (threshold, scale, offset) == (6, 6, 3)
    return (
        builder.op("HardSwish", x)
        if is_standard
        else builder.op("Mul", x, scale_and_shift(builder, gate, 1 / scale, 0))
    )


@OPERATORS.register("swish")
def convert_swish(builder: Builder, x: ir.Value, *, beta: float = 1) -> ir.Value:
    return builder.op("Mul", x, builder.op("Sigmoid", scale_and_shift(builder, x, beta, 0)))


@OPERATORS.register("softplus", "mish")
def convert_softplus(
    builder: Builder, x: ir.Value, *, node: SourceNode, beta: float = 1, **thresholds: float
) -> ir.Value:
    """Paddle returns x above `threshold` or `lambda`; for a limit of 15 or more, float32 softplus equals x there."""
    check_attributes(
        **{
            key: (limit, max(limit, 15) if key in ("threshold", "lambda") else None)
            for key, limit in thresholds.items()
        }
    )
    return scale_and_shift(builder, builder.op(node.op_type.title(), scale_and_shift(builder, x, beta, 0)), 1 / beta, 0)


@OPERATORS.register("softmax", "log_softmax")
def convert_softmax(builder: Builder, x: ir.Value, *, node: SourceNode, axis: int = -1) -> ir.Value:
    return builder.op("Softmax" if node.op_type == "softmax" else "LogSoftmax", x, axis=axis)


def _register_reduction(key: str, op_type: str) -> None:
    @OPERATORS.register(key)
    def convert_reduction(
        builder: Builder,
        x: ir.Value,
        axes: ir.Value | None = None,
        *,
        axis: Sequence[int] = (),
        keepdim: bool = False,
        reduce_all: bool = False,
        in_dtype: int = -1,
        out_dtype: int = -1,
        dtype: str = "Undefined",
    ) -> ir.Value:
        if out_dtype != -1 or not dtype.startswith("Undefined"):
            x = cast(builder, x, dtype if out_dtype == -1 else out_dtype)
        x = cast(builder, x, "int64") if x.dtype == ir.DataType.BOOL else x
        return builder.op(op_type, x, to_ints([] if reduce_all else get_int_list(axes) or axis), keepdims=int(keepdim))


@OPERATORS.register("argmax", "argmin")
def convert_arg_reduction(
    builder: Builder,
    x: ir.Value,
    axis: ir.Value,
    *,
    node: SourceNode,
    keepdims: bool = False,
    flatten: bool = False,
    dtype: int | str = -1,
) -> ir.Value:
    x, reduced_axis = (reshape(builder, x, [-1]), 0) if flatten else (x, get_int_list(axis)[0])
    y = builder.op("ArgMax" if node.op_type.endswith("max") else "ArgMin", x, axis=reduced_axis, keepdims=int(keepdims))
    return y if dtype == -1 else cast(builder, y, dtype)


@OPERATORS.register("topk")
def convert_topk(
    builder: Builder, x: ir.Value, k: ir.Value, *, axis: int = -1, largest: bool = True, sorted: bool = True
) -> list[ir.Value]:
    return builder.ops("TopK", 2, x, to_ints(get_int_list(k)), axis=axis, largest=int(largest))


@OPERATORS.register("argsort")
def convert_argsort(
    builder: Builder, x: ir.Value, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> list[ir.Value]:
    return builder.ops("TopK", 2, x, to_ints(get_shape(x)[axis]), axis=axis, largest=int(descending))


@OPERATORS.register("cumsum")
def convert_cumsum(
    builder: Builder, x: ir.Value, axis: ir.Value, *, flatten: bool = False, exclusive: Any = 0, reverse: Any = 0
) -> ir.Value:
    x = reshape(builder, x, [-1]) if flatten else x
    return builder.op("CumSum", x, np.int64(get_int_list(axis)[0]), exclusive=int(exclusive), reverse=int(reverse))


for _key, _op_type in BINARY.items():
    _register_binary(_key, _op_type)
for _key, _op_type in REDUCTIONS.items():
    _register_reduction(_key, _op_type)
