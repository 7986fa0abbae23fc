"""LiteRT's operators that normalize along an axis."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numba.extending import register_jitable

from zooquant.backends.tflite.kernels.arithmetic import subtract_zero_point
from zooquant.backends.tflite.kernels.tables import build_interpolator
from zooquant.data.signature import Array
from zooquant.ir.operators.tflite import needs_litert_kernel
from zooquant.ir.table import QuantizationParameters
from zooquant.simulator import gemmlowp
from zooquant.simulator.conversions import create_requantizer, saturate
from zooquant.simulator.fixedpoint import (
    quantize_multiplier,
    rescale_double,
    rescale_double_narrow,
    shift_half_away,
    shift_half_up,
)
from zooquant.simulator.kernels.softmax import Softmax
from zooquant.simulator.operators import softmax as ordinary
from zooquant.simulator.registry import RECIPES, Kernel, KernelContext, register_integer_operator, register_recipe

type Interpolators = tuple[Callable[[Array], Array], Callable[[Array], Array]]


def _build_interpolators() -> Interpolators:
    """The int16 kernel's tables: of exp over [-10, 0], and of 1 / (1 + x) over [0, 1]."""
    return build_interpolator(np.exp, -10.0, 0.0, 2**15), build_interpolator(lambda v: 1 / (1 + v), 0.0, 1.0, 2**15)


@register_recipe("litert", "Softmax")
def softmax(context: KernelContext, build_interpolators: Callable[[], Interpolators] = _build_interpolators) -> Kernel:
    """LiteRT's kernel assumes a fixed output scale; any other scale uses the default kernel."""
    x, y = context.inputs[0], context.output
    if x.bits == 8 and y.zero_point == y.limits[0] and abs(y.scale * 2**y.bits - 1) < 0.01:
        return _build_softmax_8(context)
    if x.dtype == y.dtype == "int16" and y.zero_point == 0 and abs(y.scale * 2**15 - 1) < 0.001:
        return _build_softmax_16(context, *build_interpolators())
    return ordinary.softmax(context)


@register_integer_operator("ScaledSoftmax", accepts=lambda node: node.attributes["beta"].value > 0)
def scaled_softmax(context: KernelContext) -> Kernel:
    x, lower = context.inputs[0], RECIPES.get(("Softmax", context.target.recipes.get("Softmax", "")), ordinary.softmax)
    return lower(replace(context, inputs=[replace(x, scale=x.scale * context.attributes["beta"])]))


@register_integer_operator("LogSoftmax", accepts=needs_litert_kernel)
def log_softmax(context: KernelContext) -> Kernel:
    """The output scale is 1/16, and the zero point is the type's maximum."""
    differences, exponentials = _build_exp_table(context.inputs[0])

    def run(values: Array) -> Array:
        distances = _subtract_from_max(context, values)
        total = shift_half_away(exponentials[distances], 12).sum(context.attributes.get("axis", -1), keepdims=True)
        return saturate(shift_half_away(differences[distances] - gemmlowp.compute_log(total), 22), context.output)

    return run


@register_integer_operator("UnitLength")
def unit_length(context: KernelContext) -> Kernel:
    x, y = context.inputs[0], context.output
    unit_quant = QuantizationParameters(f"int{y.bits}", 2.0 ** (1 - y.bits))
    convert = create_requantizer(unit_quant, y, context.target)

    def run(values: Array) -> Array:
        offsets = subtract_zero_point(values, x)
        multiplier, exponent = gemmlowp.compute_inverse_sqrt(np.square(offsets).sum(-1, keepdims=True))
        left_shift = 7 if x.dtype == "uint8" else 0  # bits of the output's scale that are applied before rounding
        rescaled = rescale_double(offsets << left_shift, multiplier, exponent + y.bits - 1 - left_shift)
        return convert(saturate(rescaled, unit_quant))

    return run


def _subtract_from_max(context: KernelContext, values: Array) -> Array:
    """max(values) - values, along the node's axis."""
    maximum = values.max(context.attributes.get("axis", -1), keepdims=True, initial=context.inputs[0].limits[0])
    return np.asarray(np.subtract(maximum, values, dtype=np.int32))


def _build_exp_table(x: QuantizationParameters) -> tuple[Array, Array]:
    """For each distance from the maximum, its real value as Q5 and its exponential as Q0 (0 if Q5 may overflow)."""
    multiplier, exponent = quantize_multiplier(x.scale)
    distances, shift = np.arange(256), int(np.clip(exponent + 26, 0, 31))
    in_range = distances <= 31 * 2**26 >> shift
    differences = gemmlowp.multiply_high(-(distances * in_range) << shift, int(multiplier))
    return np.where(in_range, differences, -(2**31)), gemmlowp.compute_exp(differences) * in_range


def _build_softmax_8(context: KernelContext) -> Kernel:
    y, axis, (_, exponentials) = context.output, context.attributes.get("axis", -1), _build_exp_table(context.inputs[0])
    tables = exponentials.astype(np.int32), shift_half_away(exponentials, 12).astype(np.int32)
    compute = Softmax(*tables, np.array([y.bits, y.zero_point]), y.limits, y.dtype, _normalize_8, _invert_8)
    return lambda values: compute(values, axis)


def _build_softmax_16(
    context: KernelContext, exp: Callable[[Array], Array], invert: Callable[[Array], Array]
) -> Kernel:
    axis, step = context.attributes.get("axis", -1), 10 / 65535
    exp_inputs = rescale_double(-np.arange(2**16), *quantize_multiplier(context.inputs[0].scale / step)) + 32767
    table = exp(exp_inputs.clip(-(2**15), 2**15 - 1)).astype(np.int16)
    inverses = invert(np.arange(-(2**15), 2**15)).astype(np.int16)
    compute = Softmax(table, table, inverses, (0, 2**15 - 1), "int16", _normalize_16, _invert_16)
    return lambda values: compute(values, axis)


@register_jitable
def _invert_8(total: int, parameters: Array) -> tuple[int, int]:
    """1 / total on the output's scale, as a multiplier and an exponent. A shift by 32 bits already gives zero."""
    size = math.frexp(max(total, 1))[1]
    inverse = gemmlowp.one_over_one_plus(int(math.ldexp(max(total, 1), 32 - size)) - 2**31)
    return inverse, max(parameters[0] - size - 11, -32)


@register_jitable
def _normalize_8(exponentials: Any, factor: tuple[int, int], parameters: Array) -> Any:
    return rescale_double_narrow(exponentials, factor[0], factor[1]) + parameters[1]


@register_jitable
def _invert_16(total: int, inverses: Array) -> tuple[int, int]:
    """1 / total, as a multiplier and a right shift. A shift by 31 bits already gives zero."""
    size = math.frexp(max(total, 1))[1]
    index = shift_half_up(max(total, 1) << 17, size) - 2**16
    return inverses[min(max(index, 0), 2**16 - 1)], min(size - 1, 31)


@register_jitable
def _normalize_16(exponentials: Any, factor: tuple[int, int], _: Array) -> Any:
    return shift_half_up(exponentials.astype(np.int32) * factor[0], factor[1])
