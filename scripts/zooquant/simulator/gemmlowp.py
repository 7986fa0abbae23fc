"""gemmlowp's fixed-point functions, used by LiteRT's Softmax, Div, LSTM and normalizations, on int64 arrays.

Qm is a number of 32 bits, or of `width`, with m integer bits, so Q0 holds [-1, 1).
A product of Qa and Qb is Q(a+b).
"""

import math
from functools import partial
from typing import Any

import numpy as np
from numba.extending import register_jitable

from zooquant.data.signature import Array
from zooquant.simulator.fixedpoint import shift_half_away

ONE = 2**31 - 1  # the largest Q0 value


@register_jitable
def to_fixed_point(real: float, integer_bits: int = 0, width: int = 32) -> int:
    return round(math.ldexp(real, width - 1 - integer_bits))


@register_jitable
def multiply_high(a: Any, b: Any, width: int = 32) -> Any:
    """SaturatingRoundingDoublingHighMul, without the saturation of -1 * -1."""
    return (a * b + 2 ** (width - 2)) >> (width - 1)


def shift_left_saturating(x: Any, bits: Any) -> Any:
    """x * 2^bits, saturating."""
    return np.minimum(np.maximum(x << bits, -ONE - 1), ONE)


def get_bit_length(x: Array) -> Array:
    return np.frexp(x)[1].astype(np.int64)


def compute_exp(x: Array, integer_bits: int = 5, width: int = 32) -> Array:
    """exp(x) for x <= 0, as Q0: a polynomial for x mod 1/4, times a constant for each higher bit."""
    multiply, q0, one = partial(multiply_high, width=width), partial(to_fixed_point, width=width), 2 ** (width - 1) - 1
    quarter = to_fixed_point(1 / 4, integer_bits, width)
    part = x % quarter - quarter
    t = (part << integer_bits) + q0(1 / 8)
    square, middle = multiply(t, t), q0(math.exp(-1 / 8))
    higher = multiply(shift_half_away(multiply(square, square), 2) + multiply(square, t), q0(1 / 3))
    result = np.minimum(middle + multiply(middle, t + shift_half_away(higher + square, 1)), one)
    for bit in range(integer_bits + 2):
        result = np.where((part - x) & (quarter << bit), multiply(result, q0(math.exp(-(2**bit) / 4))), result)
    return np.asarray(np.where(x == 0, one, result))


@register_jitable
def one_over_one_plus(x: Any, width: int = 32) -> Any:
    """Q0 to Q0, by three Newton steps in Q2."""
    half = (x + 2 ** (width - 1)) >> 1
    estimate = to_fixed_point(48 / 17, 2, width) + multiply_high(half, to_fixed_point(-32 / 17, 2, width), width)
    for _ in range(3):
        estimate = estimate + (
            multiply_high(estimate, to_fixed_point(1, 2, width) - multiply_high(half, estimate, width), width) << 2
        )
    return np.minimum(estimate << 1, 2 ** (width - 1) - 1)


def compute_logistic(x: Array, integer_bits: int, width: int = 32) -> Array:
    upper: Array = one_over_one_plus(compute_exp(-np.abs(x), integer_bits, width), width)
    return np.asarray(np.select([x > 0, x < 0], [upper, 2 ** (width - 1) - 1 - upper], 2 ** (width - 2)))


def compute_tanh(x: Array, integer_bits: int, width: int = 32) -> Array:
    """2 logistic(2x) - 1, where a saturated logistic counts as 1."""
    upper, one = one_over_one_plus(compute_exp(-np.abs(x), integer_bits + 1, width), width), 2 ** (width - 1)
    return np.asarray(np.sign(x) * np.where(upper < one - 1, 2 * upper - one, upper))


def compute_reciprocal(x: Array) -> tuple[Array, Array]:
    """1 / x for a positive integer x, as a Q0 value and a right shift."""
    bits = get_bit_length(x)
    return one_over_one_plus(np.ldexp(x, 32 - bits).astype(np.int64) - 2**31), bits - 1


def compute_inverse_sqrt(x: Array) -> tuple[Array, Array]:
    """1 / sqrt(x) for an integer x, as a multiplier and an exponent, by five Newton iterations in Q3."""
    pairs = (29 - get_bit_length(x)) // 2  # the shift, in units of 2 bits, that brings x into [2^27, 2^29)
    half = shift_half_away(x << 2 * pairs.clip(0) >> 2 * (-pairs).clip(0) >> 1, 1)
    estimate = np.full_like(x, to_fixed_point(1, 3))
    for _ in range(5):
        cube = shift_left_saturating(multiply_high(multiply_high(estimate, estimate), estimate), 6)
        estimate = shift_left_saturating(multiply_high(to_fixed_point(1.5, 3), estimate) - multiply_high(half, cube), 3)
    multiplier = multiply_high(estimate, to_fixed_point(math.sqrt(0.5))) << (pairs - 11).clip(0)
    return np.where(x > 1, multiplier, ONE), np.where(x > 1, np.minimum(pairs - 11, 0), 0)


def compute_log(x: Array) -> Array:
    """log(x) for a Q12 x >= 1, as Q5: a rational function around 2^-0.25, after factoring out powers of sqrt(2)."""
    root, fourth = to_fixed_point(math.sqrt(0.5)), 2**0.25
    first, second = 31 - get_bit_length(x), 31 - get_bit_length(multiply_high(x, root))
    r = np.minimum(shift_left_saturating(multiply_high(x << first, root), 1), shift_left_saturating(x, second))
    power = np.maximum(
        ((11 - first) << 25) + to_fixed_point(1 / 4, 6), ((12 - second) << 25) - to_fixed_point(1 / 4, 6)
    )
    p, q = (r + to_fixed_point(1 / fourth) + 1) >> 1, 2 * (r - to_fixed_point(1 / fourth))
    square = multiply_high(q, q)
    numerator = multiply_high(q, r) + multiply_high(multiply_high(q, square), to_fixed_point(11 / 240 * fourth))
    denominator = multiply_high(
        p, to_fixed_point(2 / fourth - fourth) + q + multiply_high(to_fixed_point(fourth / 20), square)
    )
    ratio = multiply_high(
        shift_half_away(numerator, 6), one_over_one_plus(denominator + multiply_high(to_fixed_point(fourth / 4), q))
    )
    return np.asarray(shift_left_saturating(multiply_high(power, to_fixed_point(math.log(2))) + ratio, 1))
