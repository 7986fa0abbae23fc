"""Activations and elementwise layers."""

import math
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.frontends.caffe.common import OPERATORS, as_list, parse_enum
from zooquant.frontends.conversion import SourceNode
from zooquant.frontends.nchw_ops import get_shape, reshape, scale_and_shift
from zooquant.ir.builder import Builder

UNARY = {"Sigmoid": "Sigmoid", "TanH": "Tanh", "AbsVal": "Abs", "BNLL": "Softplus", "Mish": "Mish"}


@OPERATORS.register(*UNARY)
def convert_unary(builder: Builder, x: ir.Value, *, node: SourceNode) -> ir.Value:
    return builder.op(UNARY[node.op_type], x)


@OPERATORS.register("ReLU")
def convert_relu(builder: Builder, x: ir.Value, *, negative_slope: float = 0) -> ir.Value:
    return builder.op("LeakyRelu", x, alpha=float(negative_slope)) if negative_slope else builder.op("Relu", x)


@OPERATORS.register("ReLU6", "Clip")
def convert_clip(builder: Builder, x: ir.Value, *, min: float = 0, max: float = 6) -> ir.Value:
    return builder.op("Clip", x, np.float32(min), np.float32(max))


@OPERATORS.register("ELU")
def convert_elu(builder: Builder, x: ir.Value, *, alpha: float = 1) -> ir.Value:
    return builder.op("Elu", x, alpha=float(alpha))


@OPERATORS.register("Swish")
def convert_swish(builder: Builder, x: ir.Value, *, beta: float = 1) -> ir.Value:
    return builder.op("Mul", x, builder.op("Sigmoid", scale_and_shift(builder, x, beta, 0)))


@OPERATORS.register("Power")
def convert_power(builder: Builder, x: ir.Value, *, power: float = 1, scale: float = 1, shift: float = 0) -> ir.Value:
    y = scale_and_shift(builder, x, scale, shift)
    return y if power == 1 else builder.op("Pow", y, np.float32(power))


@OPERATORS.register("Exp")
def convert_exp(builder: Builder, x: ir.Value, *, base: float = -1, scale: float = 1, shift: float = 0) -> ir.Value:
    rate = 1 if base == -1 else math.log(base)
    return builder.op("Exp", scale_and_shift(builder, x, scale * rate, shift * rate))


@OPERATORS.register("Log")
def convert_log(builder: Builder, x: ir.Value, *, base: float = -1, scale: float = 1, shift: float = 0) -> ir.Value:
    y = builder.op("Log", scale_and_shift(builder, x, scale, shift))
    return scale_and_shift(builder, y, 1 if base == -1 else 1 / math.log(base), 0)


@OPERATORS.register("Threshold")
def convert_threshold(builder: Builder, x: ir.Value, *, threshold: float = 0) -> ir.Value:
    return builder.op("Cast", builder.op("Greater", x, np.float32(threshold)), to=ir.DataType.FLOAT)


@OPERATORS.register("Dropout")
def convert_dropout(
    builder: Builder,
    x: ir.Value,
    *,
    dropout_ratio: float = 0.5,
    scale_train: bool = True,
    sample_weights_test: bool = False,
) -> ir.Value:
    """Faster R-CNN's fork can move the scaling to the test phase."""
    if sample_weights_test:
        raise ZooError("unsupported attribute 'sample_weights_test: true', which makes the result random")
    return scale_and_shift(builder, x, 1 if scale_train else 1 - dropout_ratio, 0)


@OPERATORS.register("Softmax")
def convert_softmax(builder: Builder, x: ir.Value, *, axis: int = 1) -> ir.Value:
    return builder.op("Softmax", x, axis=axis)


@OPERATORS.register("Eltwise")
def convert_eltwise(
    builder: Builder, *xs: ir.Value, operation: str = "SUM", coeff: Any = None, stable_prod_grad: bool = True
) -> ir.Value:
    op_type = {"PROD": "Mul", "SUM": "Add", "MAX": "Max"}[parse_enum("operation", operation, "PROD", "SUM", "MAX")]
    factors = as_list(coeff) or [1] * len(xs)
    if len(factors) != len(xs):
        raise ZooError(f"has {len(xs)} bottoms, but {len(factors)} values of 'coeff'")
    terms = [scale_and_shift(builder, x, factor, 0) for x, factor in zip(xs, factors, strict=True)]
    return reduce(lambda a, b: builder.op(op_type, a, b), terms)


@OPERATORS.register("Axpy")
def convert_axpy(builder: Builder, gate: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    """SENet's per-channel scaling followed by the residual addition."""
    return builder.op("Add", builder.op("Mul", x, reshape(builder, gate, [*get_shape(x)[:2], 1, 1])), y)
