"""Arithmetic, activations, comparisons and conversions."""

from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.data.specs.cases import Tensor
from zooquant.frontends.nnapi.common import ACTIVATIONS, decode_enum, decode_fused_activation, register_converter
from zooquant.frontends.tflite import OPERATORS as TFLITE
from zooquant.frontends.tflite.common import apply_activation, cast, make_constant_like
from zooquant.frontends.tflite.elementwise import convert_floor_div
from zooquant.ir.annotations import get_source_parameters
from zooquant.ir.builder import Builder
from zooquant.ir.graph import is_float

TFLITE_OP_TYPES = (
    "ABS", "DEQUANTIZE", "EQUAL", "EXP", "FLOOR", "HARD_SWISH", "LOG", "LOGICAL_AND", "LOGICAL_NOT", "LOGICAL_OR",
    "LOGISTIC", "MAXIMUM", "MINIMUM", "NEG", "NOT_EQUAL", "POW", "PRELU", "QUANTIZE", "RELU", "RELU6", "RSQRT",
    "SELECT", "SIN", "SQRT", "TANH",
)  # fmt: skip


def _define_arithmetic(op_type: str) -> None:
    @register_converter(op_type, data_count=2)
    def convert_arithmetic(builder: Builder, a: ir.Value, b: ir.Value, activation: int) -> Any:
        return TFLITE[op_type](builder, a, b, **decode_fused_activation(activation))


def _define_comparison(op_type: str) -> None:
    @register_converter(op_type, data_count=2)
    def convert_comparison(builder: Builder, a: ir.Value, b: ir.Value) -> Any:
        """ONNX has no ordered comparison of booleans, so non-float operands are cast to int32."""
        return TFLITE[op_type](builder, *(x if is_float(x) else cast(builder, x, np.int32) for x in (a, b)))


for _op_type in ("GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"):
    _define_comparison(_op_type)
for _op_type in TFLITE_OP_TYPES:
    register_converter(_op_type, data_count=None)(TFLITE[_op_type])
for _op_type in ("ADD", "SUB", "MUL"):
    _define_arithmetic(_op_type)
register_converter("RELU1")(TFLITE["RELU_N1_TO_1"])


@register_converter("DIV", data_count=2)
def convert_divide(builder: Builder, a: ir.Value, b: ir.Value, activation: int) -> Any:
    """Integer division rounds down, and returns 0 for a divisor of 0."""
    if is_float(a):
        return TFLITE["DIV"](builder, a, b, **decode_fused_activation(activation))
    undefined = builder.op("Equal", b, make_constant_like(b, 0))
    quotient = convert_floor_div(builder, a, builder.op("Where", undefined, make_constant_like(b, 1), b))
    y = builder.op("Where", undefined, make_constant_like(a, 0), quotient)
    return apply_activation(builder, y, decode_enum(activation, ACTIVATIONS, "activation"))


@register_converter("ELU")
def convert_elu(builder: Builder, x: ir.Value, alpha: float) -> ir.Value:
    return builder.op("Elu", x, alpha=float(alpha))


@register_converter("CAST")
def convert_cast(builder: Builder, x: ir.Value, *, result: Tensor) -> ir.Value:
    """CAST converts quantized values and ignores scales, whereas the graph holds dequantized values."""
    if quant := get_source_parameters(x):
        unshifted = builder.op("Round", builder.op("Div", x, make_constant_like(x, quant.scale)))
        x = builder.op("Add", unshifted, make_constant_like(x, quant.zero_point))
    if not result.is_quantized:
        return cast(builder, x, np.float32 if result.dtype.kind == "f" else result.dtype)
    limits = np.iinfo(result.dtype.name)
    x = builder.op("Clip", cast(builder, x, np.float32), np.float32(limits.min), np.float32(limits.max))
    truncated = cast(builder, cast(builder, x, np.int32), np.float32)
    return builder.op("Mul", builder.op("Sub", truncated, np.float32(result.zero_point)), np.float32(result.scale))
