"""Rescaling: multiplication of an integer by a real factor, in each rounding mode.

The functions accept both NumPy arrays and the SIMD vectors of compiled kernels. They return unclamped
integral values in a wide type. docs/arithmetic.md derives them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba.extending import register_jitable

from zooquant.data.signature import Array
from zooquant.errors import ZooError, format_suggestion

Lanes = Any
"""An array, or a vector in a kernel."""
Q0_HALF = 2**30
"""The offset that makes `multiply_high_int32` round half up."""


def quantize_multiplier(factor: Array | float) -> tuple[Array, Array]:
    """LiteRT's QuantizeMultiplier: factor = multiplier * 2^(exponent - 31), with the multiplier in [2^30, 2^31)."""
    fraction, exponent = np.frexp(np.minimum(np.asarray(factor, np.float64), 2.0**29))
    multiplier = np.floor(fraction * 2.0**31 + 0.5)
    carry = multiplier == 2.0**31
    multiplier, exponent = np.where(carry, 2.0**30, multiplier), exponent + carry
    underflows = exponent < -31
    return np.where(underflows, 0, multiplier).astype(np.int32), np.where(underflows, 0, exponent).astype(np.int32)


@register_jitable
def shift_half_up(x: Lanes, bits: Lanes) -> Lanes:
    """x / 2^bits, ties toward plus infinity."""
    return (x + ((1 << bits) >> 1)) >> bits


@register_jitable
def shift_half_away(x: Lanes, bits: Lanes) -> Lanes:
    """x / 2^bits for 64-bit x, ties away from zero."""
    half = (1 << bits) >> 1
    return (x + half + ((x >> 63) & ((0 - half) >> 63))) >> bits


@register_jitable
def divide_half_up(x: Lanes, factor: int, divisor: int) -> Lanes:
    """x * factor / divisor for an int32 x and result, ties toward plus infinity.

    No CPU divides integer vectors, so a float64 estimate, at most 1 too high, is corrected by its remainder's sign.
    """
    estimate = (x.astype(np.float64) * (factor / divisor) + 0.5).round().astype(np.int32)
    remainder = x.astype(np.int64) * factor + divisor // 2 - estimate.astype(np.int64) * divisor
    return estimate + (remainder >> 63).astype(np.int32)


@register_jitable
def round_half_even(x: Lanes) -> Lanes:
    return x.round()


@register_jitable
def round_half_away(x: Lanes) -> Lanes:
    return _round_to_int32(x).astype(x.dtype)


@register_jitable
def _round_to_int32(x: Lanes) -> Lanes:
    """For floats below 2^30. Adding exactly 0.5 would round the largest float below 0.5 up."""
    half = 0.5 - np.finfo(x.dtype).epsneg / 2
    return (x.clip(-(2**30), 2**30) + x.clip(-half, half)).astype(np.int32)


@register_jitable
def rescale_double(x: Lanes, multiplier: Lanes, exponent: Lanes) -> Lanes:
    """MultiplyByQuantizedMultiplier: round the product to its high 32 bits, half up, then shift, half away from zero.

    Both rounding offsets are added first, so that one shift suffices.
    """
    power, product = exponent.astype(np.int64), x.astype(np.int64) * multiplier.astype(np.int64)
    first, second = 31 - power.clip(0, 31), (0 - power).clip(0, 31)
    offsets = ((1 << first) >> 1) + (((1 << second) >> 1) << first)
    return (product + offsets - ((product >> 63) & (second.clip(0, 1) << first))) >> (first + second)


def multiply_high_int32(x: Lanes, multiplier: Lanes, offset: int) -> Lanes:
    """(x * multiplier + offset) >> 31 for int32 operands and offset >= 0. `kernels.vectors` has its SIMD version."""
    return ((x.astype(np.int64) * multiplier + offset) >> 31).astype(np.int32)


def multiply_upper_int32(x: Lanes, multiplier: Lanes, offset: int) -> Lanes:
    """Like `multiply_high_int32`, with a shift by 32."""
    return ((x.astype(np.int64) * multiplier + offset) >> 32).astype(np.int32)


@register_jitable
def _shift_narrow(x: Lanes, exponent: Lanes) -> Lanes:
    """`shift_half_up` by -exponent >= 1, without a rounding offset that could overflow."""
    return ((x >> (-1 - exponent)) + 1) >> 1


@register_jitable
def rescale_double_narrow(x: Lanes, multiplier: Lanes, exponent: Lanes) -> Lanes:
    high = multiply_high_int32(x, multiplier, Q0_HALF)
    return _shift_narrow(high + (high >> 31), exponent)


@register_jitable
def rescale_double_rectified(x: Lanes, multiplier: Lanes, exponent: Lanes) -> Lanes:
    """For an exponent below -1, before a clamp at zero. Only a negative result may be wrong, and it stays at most 0."""
    return (multiply_upper_int32(x, multiplier, Q0_HALF) + (1 << (-2 - exponent))) >> (-1 - exponent)


@register_jitable
def rescale_single(x: Lanes, multiplier: Lanes, exponent: Lanes) -> Lanes:
    """Round the full product once, half up."""
    return shift_half_up(x.astype(np.int64) * multiplier.astype(np.int64), 31 - exponent.astype(np.int64))


@register_jitable
def _shorten_multiplier(multiplier: Lanes) -> Lanes:
    return _shift_narrow(multiplier, -16).clip(0, 0x7FFF)


@register_jitable
def rescale_wide(x: Lanes, multiplier: Lanes, exponent: Lanes) -> Lanes:
    """For x of up to 48 bits: reduce the multiplier to 15 bits, then round once, half up."""
    short_multiplier, bits = _shorten_multiplier(multiplier).astype(np.int64), 15 - exponent.astype(np.int64)
    # A left shift by 2 already saturates any 16-bit result.
    return shift_half_up(x.astype(np.int64) * (short_multiplier << (0 - bits).clip(0, 2)), bits.clip(0, 62))


@register_jitable
def rescale_wide_narrow(x: Lanes, multiplier: Lanes, exponent: Lanes) -> Lanes:
    return _shift_narrow(multiply_high_int32(x, _shorten_multiplier(multiplier) << 16, 0), exponent)


@register_jitable
def rescale_float32(x: Lanes, factor: Lanes, _: Lanes) -> Lanes:
    """Convert and multiply in float32, then round half to even."""
    return (x.astype(np.float32) * factor).round()


@register_jitable
def rescale_float64(x: Lanes, factor: Lanes, _: Lanes) -> Lanes:
    """Multiply in float64, then round half away from zero."""
    return _round_to_int32(x.astype(np.float64) * factor)


@dataclass(frozen=True)
class Rescaling:
    function: Callable[[Lanes, Lanes, Lanes], Lanes]
    factor_type: type[np.floating[Any]] | None = None
    """The float type that holds the factor; None for a multiplier and an exponent."""
    product_type: type[np.floating[Any]] | None = None
    """The float type in which scales are multiplied, if it is narrower than that of the division."""

    def encode(self, numerators: tuple[Any, ...], denominator: Any) -> tuple[Array, Array]:
        """The last two arguments of `function` for a ratio of scales, computed in this mode's precision."""
        dtype = self.factor_type or np.float64
        product = np.prod(np.broadcast_arrays(*numerators), 0, dtype=self.product_type or dtype)
        factor = np.asarray(product.astype(dtype) / dtype(denominator))
        return (factor, np.zeros(factor.shape, np.int32)) if self.factor_type else quantize_multiplier(factor)


RESCALINGS = {
    "double": Rescaling(rescale_double),
    "double_nnapi": Rescaling(rescale_double, product_type=np.float32),
    "single": Rescaling(rescale_single),
    "wide": Rescaling(rescale_wide),
    "float32": Rescaling(rescale_float32, np.float32),
    "float64": Rescaling(rescale_float64, np.float64),
}
NARROW_FUNCTIONS = {rescale_double: rescale_double_narrow, rescale_wide: rescale_wide_narrow}
"""Equivalents for a 32-bit x and a negative exponent. Few CPUs have a 64-bit arithmetic vector shift."""
TIES = {"half_even": round_half_even, "half_away": round_half_away}


def get_rescaling(name: str) -> Rescaling:
    if name not in RESCALINGS:
        raise ZooError(f"unknown rounding '{name}'{format_suggestion(name, RESCALINGS)}")
    return RESCALINGS[name]
