"""Quantization of floats, and requantization between integer scales."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numba.extending import register_jitable

from zooquant.data.signature import Array
from zooquant.ir.table import QuantizationParameters
from zooquant.simulator.fixedpoint import (
    Q0_HALF,
    TIES,
    get_rescaling,
    multiply_high_int32,
    rescale_double,
    round_half_away,
)
from zooquant.simulator.kernels.elementwise import INT32_LIMITS, combine, look_up
from zooquant.simulator.kernels.vectors import bitcast_to_int32
from zooquant.targets import Target

Conversion = Callable[[Array], Array]
MAX_LOOKUP_SIZE = 2**12  # 16-bit lookups are scalar, but on tensors this small a formula does not repay its compilation


def quantize(x: Array, quant: QuantizationParameters, target: Target) -> Array:
    """round(x / scale) + zero_point in float32, saturating. The NumPy version, for constants and lookup tables."""
    with np.errstate(over="ignore", invalid="ignore"):
        centered = np.nan_to_num(np.asarray(x, np.float32) / np.float32(quant.scale))
        return saturate(TIES[target.rounding.from_float](centered), quant)


def create_quantizer(quant: QuantizationParameters, target: Target) -> Conversion:
    """The compiled version of `quantize`, for activations. NaN becomes the minimum value."""
    formula = _half_even if target.rounding.from_float == "half_even" else _half_away
    parameters = np.array([quant.scale, quant.zero_point], np.float32)
    return lambda x: combine(formula, x, x, parameters, quant.limits, quant.dtype)


def create_dequantizer(quant: QuantizationParameters) -> Conversion:
    """The compiled version of `QuantizationParameters.dequantize`."""
    parameters = np.array([quant.scale, quant.zero_point], np.float32)
    return lambda x: combine(_dequantize, x, x, parameters, INT32_LIMITS, "float32")


def create_requantizer(
    source: QuantizationParameters, destination: QuantizationParameters, target: Target
) -> Conversion:
    if source == destination:
        return lambda x: x
    method = get_rescaling(target.rounding.operators.get("Requantize", target.rounding.accumulator))
    centered = enumerate_values(source).astype(np.int32) - source.zero_point
    multiplier, exponent = method.encode((source.scale,), destination.scale)
    table = saturate(method.function(centered, multiplier, exponent), destination)
    is_vectorized = method.function is rescale_double and exponent < 15 and max(source.bits, destination.bits) > 8
    if not is_vectorized:
        return partial(look_up, table)
    right_shift = max(-int(exponent), 0)
    rounding = [(1 << right_shift) >> 1, -min(right_shift, 1), right_shift]
    parameters = np.array(
        [source.zero_point, max(exponent, 0), multiplier, *rounding, destination.zero_point], np.int32
    )
    return lambda x: (
        combine(_requantize, x, x, parameters, destination.limits, destination.dtype)
        if x.size > MAX_LOOKUP_SIZE
        else look_up(table, x)
    )


def saturate(centered: Array, quant: QuantizationParameters, limits: tuple[int, int] | None = None) -> Array:
    """Add the zero point to `centered` and clamp to `limits`, by default those of the type."""
    low, high = limits or quant.limits
    clamped = np.minimum(np.maximum(centered, low - quant.zero_point), high - quant.zero_point)  # quicker than `clip`
    return np.asarray(clamped + quant.zero_point, quant.dtype)


def enumerate_values(quant: QuantizationParameters) -> Array:
    """Every value of the type, in the order of their bit patterns."""
    return np.arange(2**quant.bits, dtype=f"uint{quant.bits}").view(quant.dtype)


@register_jitable
def _dequantize(x: Any, _: Any, parameters: Array) -> Any:
    return bitcast_to_int32((x.astype(np.float32) - parameters[1]) * parameters[0])


@register_jitable
def _requantize(x: Any, _: Any, parameters: Array) -> Any:
    """`rescale_double` in 32 bits. The parameters are in the order of their use."""
    high = multiply_high_int32((x.astype(np.int32) - parameters[0]) << parameters[1], parameters[2], Q0_HALF)
    return ((high + parameters[3] + ((high >> 31) & parameters[4])) >> parameters[5]) + parameters[6]


@register_jitable
def _half_even(x: Any, _: Any, parameters: Array) -> Any:
    return (x / parameters[0]).round() + parameters[1]


@register_jitable
def _half_away(x: Any, _: Any, parameters: Array) -> Any:
    return round_half_away(x / parameters[0]) + parameters[1]
