"""Activation functions, and operators with broadcasting."""

import numpy as np

from zooquant.backends.tflite.builder import UnsupportedError, make_constant
from zooquant.backends.tflite.emitters.context import FUSED_ACTIVATIONS, EmitContext, register_emitter
from zooquant.backends.tflite.flatbuffer import Tensor
from zooquant.backends.tflite.layout import Order, View
from zooquant.ir import traits
from zooquant.ir.graph import get_clamp_range
from zooquant.simulator.executor import create_integer_kernel

UNARY = {
    "Abs": "ABS", "Ceil": "CEIL", "Cos": "COS", "Elu": "ELU", "Exp": "EXP", "Floor": "FLOOR", "Gelu": "GELU",
    "HardSwish": "HARD_SWISH", "LeakyRelu": "LEAKY_RELU", "Log": "LOG", "Neg": "NEG", "Not": "LOGICAL_NOT",
    "Round": "ROUND", "Rsqrt": "RSQRT", "Sigmoid": "LOGISTIC", "Sign": "SIGN", "Sin": "SIN", "Sqrt": "SQRT",
    "Tanh": "TANH",
}  # fmt: skip
ARITHMETIC = {"Add": "ADD", "Div": "DIV", "Mul": "MUL", "Sub": "SUB"}
BROADCASTING = {
    "And": "LOGICAL_AND", "Equal": "EQUAL", "Greater": "GREATER", "GreaterOrEqual": "GREATER_EQUAL", "Less": "LESS",
    "LessOrEqual": "LESS_EQUAL", "Mod": "FLOOR_MOD", "Or": "LOGICAL_OR", "Pow": "POW", "PRelu": "PRELU",
    "SquaredDifference": "SQUARED_DIFFERENCE", "Where": "SELECT_V2",
}  # fmt: skip
DECOMPOSED = {"HardSigmoid", "HardSwish", "Neg", "Swish"}
"""A few arithmetic operators compute these, which NPUs run; a lookup table would run on the CPU."""
ADD_LEFT_SHIFTS = {8: 20, 16: 15}


@register_emitter(*UNARY, *traits.LOOKUP_TABLE_ACTIVATIONS - {"Clip", "Relu", "Pow"})
def emit_unary(context: EmitContext) -> View:
    op_type, attributes, view = context.node.op_type, context.attributes, context.get_view(0)
    x, name, options = _require_numeric(view.tensor), UNARY.get(op_type, op_type), {}
    if op_type == "Gelu":
        options = {"approximate": attributes.get("approximate") == "tanh"}
    elif op_type == "LeakyRelu":
        options = {"alpha": attributes.get("alpha", 0.01)}
    if (context.kernel and not context.builder.supports(name, x.dtype)) or not _has_valid_parameters(context):
        if op_type in DECOMPOSED:
            raise UnsupportedError(f"{op_type} has no {x.dtype} kernel")
        return _emit_lookup_table(context)
    if op_type in ("Sqrt", "Rsqrt") and x.parameters:  # a negative input is an error at run time
        fused = x.producer.options.get("fusedActivationFunction") if x.producer else None
        applied_low = FUSED_ACTIVATIONS[fused][0] if fused else -np.inf
        x = context.clamp(x, (0, np.inf), (applied_low, np.inf))
    return context.add(name, [x], view.order, **options)


def _has_valid_parameters(context: EmitContext) -> bool:
    kernel, alpha = context.kernel, context.attributes.get("alpha")
    match context.node.op_type:
        case "Elu":
            return alpha in (None, 1)
        case "LeakyRelu" if kernel:
            return alpha is None or alpha >= 0
        case "HardSwish" if kernel:  # the kernel cannot shift its result left
            return kernel.inputs[0].scale / 128 < kernel.output.scale
    return True


def _emit_lookup_table(context: EmitContext) -> View:
    """Any function of an int8 tensor, as a GATHER from its 256 results."""
    builder, view = context.builder, context.get_view(0)
    if not context.kernel or view.tensor.dtype != "int8":
        raise UnsupportedError(f"{context.node.op_type} has no {view.tensor.dtype} kernel")
    table = create_integer_kernel(context.kernel)(np.arange(-128, 128, dtype=np.int8))
    signed = builder.add("CAST", [view.tensor], view.tensor.shape, "int32")
    indices = builder.add("ADD", [signed, make_constant([128], "int32")], signed.shape or [1], "int32")
    result = builder.gather(make_constant(table, context.output_type), indices, 0)
    return View(builder.reshape(result, signed.shape), view.order)


@register_emitter("Relu", "Clip")
def emit_clamp(context: EmitContext) -> View:
    view, bounds = context.get_view(0), get_clamp_range(context.node)
    if bounds is None:
        raise UnsupportedError("the bounds are not constants")
    if bounds[0] == 0 and context.builder.supports("RELU", view.tensor.dtype):
        x, applied = context.add("RELU", [_require_numeric(view.tensor)], view.order).tensor, (0, np.inf)
    else:
        x, applied = context.builder.convert(view.tensor, context.output_type), None
    return View(context.clamp(x, bounds, applied), view.order)


@register_emitter(*ARITHMETIC)
def emit_arithmetic(context: EmitContext) -> View:
    name, (operands, order) = ARITHMETIC[context.node.op_type], _read_operands(context)
    options = {"potScaleInt16": False} if name in ("ADD", "SUB") else {}
    if options and (kernel := context.kernel):
        finest_scale = 2 * max(x.scale for x in kernel.inputs) / 2 ** ADD_LEFT_SHIFTS[kernel.output.bits]
        if kernel.output.scale <= finest_scale:
            raise UnsupportedError("the output scale is too small for the input scales")
    return View(context.add_with_activation(name, operands, context.get_stored_shape(order), **options), order)


@register_emitter(*BROADCASTING)
def emit_broadcasting(context: EmitContext) -> View:
    if context.kernel and context.node.op_type == "Pow":
        return _emit_lookup_table(context)
    operands, order = _read_operands(context)
    if context.attributes.get("fmod") or (not context.kernel and operands[-1].dtype != operands[-2].dtype):
        raise UnsupportedError("no builtin operator has these semantics")
    return context.add(BROADCASTING[context.node.op_type], operands, order)


@register_emitter("Max", "Min")
def emit_extremum(context: EmitContext) -> View:
    (result, *others), order = _read_operands(context)
    name = "MAXIMUM" if context.node.op_type == "Max" else "MINIMUM"
    for other in others:
        result = context.builder.add(name, [result, other], np.broadcast_shapes(result.shape, other.shape), result.type)
    return View(result, order)


@register_emitter("Identity", "Cast", "RoundToBytes")
def emit_conversion(context: EmitContext) -> View:
    view = context.get_view(0)
    if context.node.op_type == "RoundToBytes" and not context.kernel:  # in integers, the target's scales replace it
        raise UnsupportedError("no builtin operator computes it")
    if context.node.op_type == "Cast" and not context.builder.supports("CAST", str(context.output_type)):
        raise UnsupportedError(f"CAST has no {context.output_type} kernel")
    return View(context.builder.convert(view.tensor, context.output_type), view.order)


def _read_operands(context: EmitContext) -> tuple[list[Tensor], Order]:
    count = len(context.node.inputs)
    order = context.choose_order(count)
    return [_require_numeric(context.read(index, order)) for index in range(count)], order


def _require_numeric(x: Tensor) -> Tensor:
    if x.type in ("int8", "uint8", "int16"):
        raise UnsupportedError(f"arithmetic kernels take {x.dtype} tensors as quantized")
    return x
