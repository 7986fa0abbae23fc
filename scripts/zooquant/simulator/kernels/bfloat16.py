"""Arithmetic with results rounded to bfloat16. Values are stored in float32 arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import register_jitable

from zooquant.data.signature import Array
from zooquant.ir.windows import Window
from zooquant.simulator.kernels.convolution import Convolution
from zooquant.simulator.kernels.elementwise import INT32_LIMITS, combine
from zooquant.simulator.kernels.matmul import MatrixProduct
from zooquant.simulator.kernels.rescaling import OutputStage
from zooquant.simulator.kernels.vectors import bitcast_to_int32, select_max, select_min

SIGN, INFINITY, MAX_FINITE, NAN = -(2**31), 0x7F800000, 0x7F7F0000, 0x7FC00000
NO_PARAMETERS = np.zeros(0)


def round_to_bfloat16(x: Array | float) -> Array:
    """To the nearest bfloat16, ties to even, saturating."""
    x = np.asarray(x, np.float32)
    return apply_binary(round_lanes, x, x)


def truncate_to_bfloat16(x: Array) -> Array:
    """The NPU's cast from float32, which truncates the mantissa."""
    return np.asarray(x.view(np.int32) & -(2**16)).view(np.float32) if x.dtype == np.float32 else x


def apply_binary(formula: Callable[..., Any], a: Array, b: Array) -> Array:
    return combine(formula, a, b, NO_PARAMETERS, INT32_LIMITS, "float32")


def clamp(x: Array, bounds: Array) -> Array:
    return combine(_clip, x, x, bounds, INT32_LIMITS, "float32")


def create_convolution(weight: Array, bias: Array, groups: int, window: Window) -> Convolution:
    """Products of bfloat16 values are exact in float32 and are summed in a fixed order, so results are portable."""
    return Convolution(round_to_bfloat16(weight), bias, groups, window, "float32", 0, _create_output_stage())


def create_matrix_product() -> Callable[[Array, Array], Array]:
    """For non-empty operands of at least two axes, and a depth of at least 2. Products are summed in order."""
    return MatrixProduct(0, 0, _create_output_stage()).multiply_packed


def _create_output_stage() -> OutputStage:
    unused = np.zeros((), np.int32)
    return OutputStage(round_lanes, unused, unused, 0, *INT32_LIMITS, "float32")


@register_jitable
def round_lanes(x: Any, _: Any, __: Any) -> Any:
    """The float32 bit pattern of the bfloat16 value nearest to `x`."""
    bits = bitcast_to_int32(x)
    magnitude = bits & ~SIGN
    finite = magnitude.clip(0, MAX_FINITE)
    nearest = (finite + ((finite >> 16) & 1) + 0x7FFF) & -(2**16)
    return (bits & SIGN) + nearest + (((INFINITY - magnitude) >> 31) & (NAN - MAX_FINITE))


@register_jitable
def _add(a: Any, b: Any, _: Array) -> Any:
    return round_lanes(a + b, 0, 0)


@register_jitable
def _subtract(a: Any, b: Any, _: Array) -> Any:
    return round_lanes(a - b, 0, 0)


@register_jitable
def _multiply(a: Any, b: Any, _: Array) -> Any:
    return round_lanes(a * b, 0, 0)


@register_jitable
def _clip(x: Any, _: Any, bounds: Array) -> Any:
    return round_lanes(select_min(bounds[1], select_max(bounds[0], x)), 0, 0)  # this operand order propagates NaN


FORMULAS = {"Add": _add, "Sub": _subtract, "Mul": _multiply}
