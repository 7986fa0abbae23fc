"""LiteRT's elementwise operators of two tensors."""

from dataclasses import replace
from typing import Any

import numpy as np
from numba.extending import register_jitable

from zooquant.data.signature import Array
from zooquant.ir.operators.tflite import needs_litert_kernel
from zooquant.ir.table import QuantizationParameters
from zooquant.simulator import gemmlowp
from zooquant.simulator.conversions import saturate
from zooquant.simulator.fixedpoint import (
    Q0_HALF,
    multiply_high_int32,
    quantize_multiplier,
    rescale_double,
    shift_half_away,
)
from zooquant.simulator.operators import arithmetic
from zooquant.simulator.registry import Kernel, KernelContext, register_integer_operator, register_recipe


def subtract_zero_point(values: Array, quant: QuantizationParameters) -> Array:
    """`values - zero_point`, in int64."""
    return np.asarray(np.subtract(values, quant.zero_point, dtype=np.int64))


@register_recipe("litert", "Add", "Sub")
def add(context: KernelContext) -> Kernel:
    """Both terms are rescaled to a much finer common scale, and their sum to the output's."""
    (a, b), y = context.inputs, context.output
    common_scale, left_shift = 2 * max(a.scale, b.scale), 20 if a.bits == b.bits == 8 else 15
    signs = 1, 1 if context.node.op_type == "Add" else -1
    if y.bits == 16 and needs_litert_kernel(context.node) and (shifts := _get_power_of_two_shifts(y, a, b)):
        coarse, gain = shifts.index(0), 1
        fine_factor, sum_factor = _expand_multiplier(1, 0, max(shifts)), _expand_multiplier(1, 0, 0)
    elif common_scale / 2**left_shift >= y.scale or _has_16_bit_zero_point(context):
        return arithmetic.add(context)  # LiteRT rejects these
    else:  # the factor of the term with the coarser scale is a power of two, so that term needs no rounding
        coarse, gain = int(b.scale > a.scale), 2 ** (left_shift - 1)
        fine_factor = _encode_factor(min(a.scale, b.scale) / common_scale, left_shift)
        sum_factor = _encode_factor(common_scale / 2**left_shift / y.scale)
    # The sum's multiplier in Q0. It is at most 1, and 2^31 - 1 leaves any sum of at most 30 bits unchanged.
    sum_multiplier = min(sum_factor[0] << (31 - sum_factor[4]), gemmlowp.ONE)
    ordered = replace(context, inputs=[b, a]) if coarse else context
    gains = [signs[coarse] * gain, signs[1 - coarse], sum_multiplier]
    compute = arithmetic.build_binary_kernel(context, _sum, _pack_parameters(ordered, fine_factor, sum_factor, gains))
    return (lambda p, q: compute(q, p)) if coarse else compute


@register_recipe("litert", "Mul")
def mul(context: KernelContext) -> Kernel:
    (a, b), y = context.inputs, context.output
    if _has_16_bit_zero_point(context):
        return arithmetic.mul(context)
    multiplier, exponent = quantize_multiplier(factor := a.scale * b.scale / y.scale)
    if exponent < 0:
        return arithmetic.build_narrow_product(context, multiplier, exponent)
    parameters = _pack_parameters(context, _encode_factor(factor))
    return arithmetic.build_binary_kernel(context, _product, parameters)


@register_recipe("litert", "PRelu")
def prelu(context: KernelContext) -> Kernel:
    (x, slope), y = context.inputs, context.output
    if _has_16_bit_zero_point(context):
        return arithmetic.prelu(context)
    factors = _encode_factor(x.scale / y.scale), _encode_factor(x.scale * slope.scale / y.scale)
    return arithmetic.build_binary_kernel(context, _leaky, _pack_parameters(context, *factors))


@register_integer_operator("SquaredDifference", operand_count=2)
def squared_difference(context: KernelContext) -> Kernel:
    (a, b), y = context.inputs, context.output
    common_scale, left_shift = 2 * max(a.scale, b.scale), 7 if a.bits == b.bits == 8 else 0
    first, second = quantize_multiplier(a.scale / common_scale), quantize_multiplier(b.scale / common_scale)
    last = quantize_multiplier(common_scale * common_scale / (4**left_shift * y.scale))

    def run(p: Array, q: Array) -> Array:
        minuend = rescale_double(subtract_zero_point(p, a) << left_shift, *first)
        difference = minuend - rescale_double(subtract_zero_point(q, b) << left_shift, *second)
        return saturate(rescale_double(np.minimum(difference**2, gemmlowp.ONE), *last), y)

    return run


@register_integer_operator("Div", operand_count=2, fuses_clamp=True, accepts=needs_litert_kernel)
def div(context: KernelContext) -> Kernel:
    """Division amplifies the divisor's rounding error, so only pre-quantized models use this kernel."""
    (a, b), y, limits = context.inputs, context.output, context.limits
    multiplier, exponent = quantize_multiplier(a.scale / (b.scale * y.scale))

    def run(p: Array, q: Array) -> Array:
        divisor = subtract_zero_point(q, b)
        numerator, denominator = subtract_zero_point(p, a) * np.where(divisor < 0, -1, 1), np.abs(divisor).clip(1)
        inverse, bits = gemmlowp.compute_reciprocal(denominator)
        headroom = 31 - gemmlowp.get_bit_length(np.where(numerator < 0, ~numerator, numerator))
        quotient = gemmlowp.multiply_high(gemmlowp.multiply_high(numerator << headroom, inverse), np.int64(multiplier))
        return saturate(shift_half_away(quotient, (bits + headroom - exponent).clip(0, 62)), y, limits)

    return run


def _has_16_bit_zero_point(context: KernelContext) -> bool:
    """Whether a 16-bit input has a zero point. LiteRT's have none, which keeps its sums and products in 32 bits."""
    return any(x.bits > 8 and x.zero_point for x in context.inputs)


def _get_power_of_two_shifts(y: QuantizationParameters, *inputs: QuantizationParameters) -> list[int] | None:
    """The right shift of each input, if all scales are powers of two (`pot_scale_int16`)."""
    powers = np.log2([quant.scale for quant in (y, *inputs)])
    shifts = (powers[0] - powers[1:]).round().astype(int).tolist()
    return shifts if np.abs(powers - powers.round()).max() < 1e-3 and min(shifts) == 0 else None


def _encode_factor(real: float, left_shift: int = 0) -> list[int]:
    """The parameters that rescale by `real` with double rounding, after a left shift by `left_shift` bits."""
    multiplier, exponent = map(int, quantize_multiplier(real))
    return _expand_multiplier(multiplier, 31 - left_shift - max(exponent, 0), max(-exponent, 0))


def _expand_multiplier(multiplier: int, first: int, second: int) -> list[int]:
    """The eight kernel parameters of one multiplier, precomputed so that they are not derived per vector."""
    upper, lower = divmod(multiplier, 1 << first)
    return [multiplier, upper, lower, (1 << first) >> 1, first, (1 << second) >> 1, -min(second, 1), second]


def _pack_parameters(context: KernelContext, *parts: list[int]) -> Array:
    zero_points = [quant.zero_point for quant in (*context.inputs, context.output)]
    return np.concatenate([zero_points, *parts], dtype=np.int32)


@register_jitable
def _multiply_high(x: Any, parameters: Array, offset: int) -> Any:
    """The first rounding, half up."""
    return (x.astype(np.int64) * parameters[offset] + parameters[offset + 3]) >> parameters[offset + 4]


@register_jitable
def _shift_right_rounding(x: Any, parameters: Array, offset: int) -> Any:
    """The second rounding, half away from zero. Values beyond 32 bits saturate the output in either direction."""
    return (x + parameters[offset + 5] + ((x >> 31) & parameters[offset + 6])) >> parameters[offset + 7]


@register_jitable
def _rescale_input(x: Any, parameters: Array, offset: int) -> Any:
    """Both roundings of an input, with the multiplier split in two so that all products fit 32 bits."""
    low_part = (x * parameters[offset + 2] + parameters[offset + 3]) >> parameters[offset + 4]
    return _shift_right_rounding(x * parameters[offset + 1] + low_part, parameters, offset)


@register_jitable
def _sum(a: Any, b: Any, parameters: Array) -> Any:
    coarse = (a.astype(np.int32) - parameters[0]) * parameters[19]
    fine = _rescale_input(b.astype(np.int32) - parameters[1], parameters, 3) * parameters[20]
    total = multiply_high_int32(coarse + fine, parameters[21], Q0_HALF)
    return _shift_right_rounding(total, parameters, 11) + parameters[2]


@register_jitable
def _product(a: Any, b: Any, parameters: Array) -> Any:
    product = (a.astype(np.int32) - parameters[0]) * (b.astype(np.int32) - parameters[1])
    return _shift_right_rounding(_multiply_high(product, parameters, 3), parameters, 3) + parameters[2]


@register_jitable
def _leaky(a: Any, b: Any, parameters: Array) -> Any:
    x, slope = a.astype(np.int32) - parameters[0], b.astype(np.int32) - parameters[1]
    positive = _shift_right_rounding(_multiply_high(x.clip(0, 2**16), parameters, 3), parameters, 3)
    negative = _shift_right_rounding(_multiply_high(x.clip(-(2**16), 0) * slope, parameters, 11), parameters, 11)
    return positive + negative + parameters[2]
