"""Activation functions and other elementwise operators."""

from functools import reduce

import numpy as np
import onnx_ir as ir

from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_attributes, get_constant, get_static_shape, is_constant, is_float
from zooquant.lowering.decompositions.registry import register_decomposition

F32 = np.float32
QUANTIZABLE = {"Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Neg", "Pow", "Softplus", "Swish"}
"""The activation functions whose decomposition has no intermediate tensor of wide dynamic range."""
MAX_DECAY = F32(17)  # exp(-17) vanishes beside 1 in float32, and an int16 Exp is inaccurate over a wider range
ERF_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


@register_decomposition("HardSigmoid")
def decompose_hard_sigmoid(builder: Builder, node: ir.Node) -> ir.Value:
    """The multiplication comes last, so that the clamp fuses into the addition, as Relu6 for MobileNetV3."""
    alpha, beta = get_attributes(node).get("alpha", 0.2), get_attributes(node).get("beta", 0.5)
    if alpha <= 0:
        affine = builder.op("Add", builder.op("Mul", node.inputs[0], F32(alpha)), F32(beta))
        return builder.op("Clip", affine, F32(0), F32(1))
    shifted = builder.op("Add", node.inputs[0], F32(beta / alpha))
    return builder.op("Mul", builder.op("Clip", shifted, F32(0), F32(1 / alpha)), F32(alpha))


@register_decomposition("Neg")
def decompose_negation(builder: Builder, node: ir.Node) -> ir.Value | None:
    return builder.op("Mul", node.inputs[0], F32(-1)) if is_float(node.inputs[0]) else None


@register_decomposition("LeakyRelu")
def decompose_leaky_relu(builder: Builder, node: ir.Node) -> ir.Value:
    return builder.op("PRelu", node.inputs[0], F32(get_attributes(node).get("alpha", 0.01)))


@register_decomposition("Elu")
def decompose_elu(builder: Builder, node: ir.Node) -> ir.Value:
    x, alpha = node.inputs[0], F32(get_attributes(node).get("alpha", 1))
    negative = builder.op("Sub", builder.op("Exp", builder.op("Clip", x, -MAX_DECAY, F32(0))), F32(1))
    return builder.op("Add", builder.op("Relu", x), builder.op("Mul", negative, alpha))


@register_decomposition("Softplus")
def decompose_softplus(builder: Builder, node: ir.Node) -> ir.Value:
    """relu(x) + log(1 + exp(-|x|))"""
    magnitude = builder.op("Clip", builder.op("Abs", node.inputs[0]), F32(0), MAX_DECAY)
    decay = builder.op("Exp", builder.op("Mul", magnitude, F32(-1)))
    return builder.op("Add", builder.op("Relu", node.inputs[0]), builder.op("Log", builder.op("Add", decay, F32(1))))


@register_decomposition("Erf")
def decompose_erf(builder: Builder, node: ir.Node) -> ir.Value:
    """Abramowitz and Stegun, formula 7.1.26, whose error is below 1.5e-7."""
    x = node.inputs[0]
    t = builder.op("Div", F32(1), builder.op("Add", builder.op("Mul", builder.op("Abs", x), F32(0.3275911)), F32(1)))
    polynomial = builder.op("Mul", t, F32(ERF_COEFFICIENTS[0]))
    for coefficient in ERF_COEFFICIENTS[1:]:
        polynomial = builder.op("Mul", builder.op("Add", polynomial, F32(coefficient)), t)
    gaussian = builder.op("Exp", builder.op("Neg", builder.op("Mul", x, x)))
    magnitude = builder.op("Sub", F32(1), builder.op("Mul", polynomial, gaussian))
    return builder.op("Where", builder.op("Less", x, F32(0)), builder.op("Neg", magnitude), magnitude)


@register_decomposition("Pow")
def decompose_power(builder: Builder, node: ir.Node) -> ir.Value | None:
    x, exponent = node.inputs[0], get_constant(node.inputs[1])
    if exponent is None or exponent.size > 1 or not is_float(x):
        return None
    if exponent.item() in (2, 3, 4):
        return reduce(
            lambda product, _: builder.op("Mul", product, x), range(int(exponent.item()) - 2), builder.op("Mul", x, x)
        )
    if exponent.item() == 0.5:
        return builder.op("Sqrt", x)
    return None if exponent.dtype == F32 else builder.op("Pow", x, exponent.astype(F32))


@register_decomposition("Reciprocal")
def decompose_reciprocal(builder: Builder, node: ir.Node) -> ir.Value | None:
    return builder.op("Div", F32(1), node.inputs[0]) if is_float(node.inputs[0]) else None


@register_decomposition("Tan")
def decompose_tangent(builder: Builder, node: ir.Node) -> ir.Value:
    return builder.op("Div", builder.op("Sin", node.inputs[0]), builder.op("Cos", node.inputs[0]))


@register_decomposition("Sinh", "Cosh")
def decompose_hyperbolic(builder: Builder, node: ir.Node) -> ir.Value | None:
    if not is_float(x := node.inputs[0]):
        return None
    terms = builder.op("Exp", x), builder.op("Exp", builder.op("Neg", x))
    return builder.op("Mul", builder.op("Sub" if node.op_type == "Sinh" else "Add", *terms), F32(0.5))


@register_decomposition("Sum", "Mean")
def decompose_sum(builder: Builder, node: ir.Node) -> ir.Value | None:
    if not is_float(node.inputs[0]):
        return None
    total = reduce(lambda a, b: builder.op("Add", a, b), filter(None, node.inputs))
    return total if node.op_type == "Sum" else builder.op("Div", total, F32(len(node.inputs)))


@register_decomposition("Xor", "IsNaN")
def decompose_inequality(builder: Builder, node: ir.Node) -> ir.Value:
    return builder.op("Not", builder.op("Equal", node.inputs[0], node.inputs[-1]))


@register_decomposition("Div")
def decompose_index_division(builder: Builder, node: ir.Node) -> ir.Value | None:
    """Exporters use int64 for indices, which fit int32."""
    if node.outputs[0].dtype != ir.DataType.INT64:
        return None
    quotient = builder.op("Div", *(builder.op("Cast", x, to=ir.DataType.INT32) for x in node.inputs))
    return builder.op("Cast", quotient, to=ir.DataType.INT64)


@register_decomposition("Trilu")
def decompose_triangle(builder: Builder, node: ir.Node) -> ir.Value | None:
    x, shape = node.inputs[0], get_static_shape(node.inputs[0])
    if not x or not x.dtype or not shape or not all(map(is_constant, filter(None, node.inputs[1:]))):
        return None
    mask = builder.op("Trilu", np.ones(shape[-2:], F32), *node.inputs[1:], **get_attributes(node))
    return builder.op("Where", builder.op("Cast", mask, to=ir.DataType.BOOL), x, np.zeros((), x.dtype.numpy()))


@register_decomposition("OneHot")
def decompose_one_hot(builder: Builder, node: ir.Node) -> ir.Value | None:
    values, shape = get_constant(node.inputs[2]), get_static_shape(node.outputs[0])
    if values is None or not shape:
        return None
    axis = get_attributes(node).get("axis", -1) % len(shape)
    indices = builder.op("Unsqueeze", builder.op("Cast", node.inputs[0], to=ir.DataType.INT32), np.array([axis]))
    classes = np.arange(shape[axis], dtype=np.int32).reshape(-1, *[1] * (len(shape) - axis - 1))
    is_hot = builder.op(
        "Or", builder.op("Equal", indices, classes), builder.op("Equal", indices, classes - shape[axis])
    )
    return builder.op("Where", is_hot, values[1], values[0])
