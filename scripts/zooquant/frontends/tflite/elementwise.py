"""Arithmetic, activations, comparisons and conversions."""

from functools import reduce

import numpy as np
import onnx_ir as ir

from zooquant.frontends.conversion import Converter
from zooquant.frontends.tflite.common import CLIP_BOUNDS, OPERATORS, apply_activation, cast, make_constant_like
from zooquant.ir.annotations import get_source_parameters
from zooquant.ir.builder import Builder
from zooquant.ir.graph import is_float
from zooquant.ir.operators.tflite import require_litert_kernel

ONNX_OP_TYPES = {
    "ABS": "Abs", "CEIL": "Ceil", "COS": "Cos", "DEQUANTIZE": "Identity", "ELU": "Elu", "EQUAL": "Equal",
    "DENSIFY": "Identity", "EXP": "Exp", "FLOOR": "Floor", "GREATER": "Greater", "GREATER_EQUAL": "GreaterOrEqual",
    "HARD_SWISH": "HardSwish", "LESS": "Less", "LESS_EQUAL": "LessOrEqual", "LOG": "Log", "LOGICAL_AND": "And",
    "LOGICAL_NOT": "Not", "LOGICAL_OR": "Or", "LOGISTIC": "Sigmoid", "MAXIMUM": "Max", "MINIMUM": "Min",
    "NEG": "Neg", "POW": "Pow", "PRELU": "PRelu", "QUANTIZE": "Identity", "RELU": "Relu", "ROUND": "Round",
    "RSQRT": "Rsqrt", "SELECT_V2": "Where", "SIGN": "Sign", "SIN": "Sin", "SQRT": "Sqrt",
    "SQUARED_DIFFERENCE": "SquaredDifference", "TANH": "Tanh",
}  # fmt: skip


def _make_direct_converter(op_type: str) -> Converter:
    return lambda builder, *inputs: builder.op(op_type, *inputs)


def _make_clip_converter(function: str) -> Converter:
    return lambda builder, x: apply_activation(builder, x, function)


def _make_arithmetic_converter(op_type: str) -> Converter:
    def convert_arithmetic(
        builder: Builder, a: ir.Value, b: ir.Value, *, fused_activation_function: str = "NONE",
        pot_scale_int16: bool = False,
    ) -> ir.Value:  # fmt: skip
        y = builder.op(op_type, a, b)
        if (get_source_parameters(a) or get_source_parameters(b)) and (pot_scale_int16 or op_type == "Div"):
            require_litert_kernel(y)
        return apply_activation(builder, y, fused_activation_function)

    return convert_arithmetic


OPERATORS.update({key: _make_direct_converter(op_type) for key, op_type in ONNX_OP_TYPES.items()})
OPERATORS.update({key: _make_clip_converter(key) for key in CLIP_BOUNDS})
OPERATORS.update({key: _make_arithmetic_converter(key.title()) for key in ("ADD", "SUB", "MUL", "DIV")})


@OPERATORS.register("ADD_N")
def convert_add_n(builder: Builder, *terms: ir.Value) -> ir.Value:
    return reduce(lambda total, term: builder.op("Add", total, term), terms)


@OPERATORS.register("SQUARE")
def convert_square(builder: Builder, x: ir.Value) -> ir.Value:
    return builder.op("Mul", x, x)


@OPERATORS.register("FLOOR_MOD")
def convert_floor_mod(builder: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    if not is_float(a):
        return builder.op("Mod", a, b)
    return builder.op("Sub", a, builder.op("Mul", convert_floor_div(builder, a, b), b))


@OPERATORS.register("FLOOR_DIV")
def convert_floor_div(builder: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    if is_float(a):
        return builder.op("Floor", builder.op("Div", a, b))
    return builder.op("Div", builder.op("Sub", a, convert_floor_mod(builder, a, b)), b)


@OPERATORS.register("LEAKY_RELU")
def convert_leaky_relu(builder: Builder, x: ir.Value, *, alpha: float = 0.0) -> ir.Value:
    return builder.op("LeakyRelu", x, alpha=float(alpha))


@OPERATORS.register("GELU")
def convert_gelu(builder: Builder, x: ir.Value, *, approximate: bool = False) -> ir.Value:
    return builder.op("Gelu", x, approximate="tanh" if approximate else None)


@OPERATORS.register("NOT_EQUAL")
def convert_not_equal(builder: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.op("Not", builder.op("Equal", a, b))


@OPERATORS.register("SELECT")
def convert_select(builder: Builder, condition: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """A rank-1 `condition` selects along the first axis."""
    if len(condition.shape or ()) == 1 and len(a.shape or ()) > 1:
        condition = builder.op("Unsqueeze", condition, np.arange(1, len(a.shape or ())))
    return builder.op("Where", condition, a, b)


@OPERATORS.register("CAST")
def convert_cast(builder: Builder, x: ir.Value, *, out_data_type: str, in_data_type: str = "") -> ir.Value:
    """For a quantized input, casts the quantized values."""
    if quant := get_source_parameters(x):
        unshifted = builder.op("Round", builder.op("Div", x, np.float32(quant.scale)))
        x = builder.op("Add", unshifted, np.float32(quant.zero_point))
    return cast(builder, x, np.float32 if out_data_type == "FLOAT16" else out_data_type.lower())


@OPERATORS.register("FAKE_QUANT")
def convert_fake_quant(
    builder: Builder, x: ir.Value, *, min: float, max: float, num_bits: int, narrow_range: bool = False
) -> ir.Value:
    """Quantizes and dequantizes, with the range nudged so that zero is representable."""
    step_count = 2**num_bits - 1 - narrow_range
    scale = np.float32(max - min) / np.float32(step_count)
    zero_point = np.clip(np.floor(-min / scale + 0.5), 0, step_count)
    low, high = make_constant_like(x, -zero_point * scale), make_constant_like(x, (step_count - zero_point) * scale)
    shifted = builder.op("Div", builder.op("Sub", builder.op("Clip", x, low, high), low), scale)
    rounded = builder.op("Floor", builder.op("Add", shifted, np.float32(0.5)))
    return builder.op("Add", builder.op("Mul", rounded, scale), low)
