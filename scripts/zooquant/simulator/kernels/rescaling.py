"""The output stage of a layer, and a kernel that applies it to stored sums."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from numba.extending import register_jitable

from zooquant.data.signature import Array
from zooquant.simulator.fixedpoint import NARROW_FUNCTIONS, rescale_double, rescale_double_rectified
from zooquant.simulator.kernels.jit import LANES, kernel
from zooquant.simulator.kernels.staging import UNSIGNED
from zooquant.simulator.kernels.vectors import load, store

WIDTH = 2 * LANES


@dataclass(frozen=True)
class OutputStage:
    """From accumulator to stored value: clamp(rescale(sum + bias) + zero_point, low, high)."""

    rescale: Callable[..., Any]
    multiplier: Array
    exponent: Array
    zero_point: int
    low: int
    high: int
    dtype: str

    @property
    def bits_type(self) -> np.dtype[Any]:
        """Signed and unsigned share one compiled kernel."""
        return UNSIGNED[np.dtype(self.dtype).itemsize]

    @property
    def limits(self) -> tuple[int, int, int]:
        return self.low - self.zero_point, self.high - self.zero_point, self.zero_point

    def select_formulas(self, wide: bool) -> tuple[Any, Any]:
        """The rescale and clamp functions. Factors below 0.5 keep 32-bit sums in 32 bits, which allows faster ones."""
        is_below_half = np.all(self.exponent < 0 if self.multiplier.dtype.kind == "i" else self.multiplier < 0.5)
        if wide or not is_below_half:
            return self.rescale, _clamp
        clamp = _clamp_to_bytes if self.bits_type.itemsize == 1 else _clamp
        if self.rescale is rescale_double and self.low >= self.zero_point and np.all(self.exponent < -1):
            return rescale_double_rectified, clamp
        return NARROW_FUNCTIONS.get(self.rescale, self.rescale), clamp


def bind_rescaler(output: OutputStage, channels: int, wide: bool, bias: int = 0) -> Callable[[Array, Array], None]:
    """A function of flat arrays `sums, y`, in which the channels vary fastest. `sums` has WIDTH more elements."""
    factors = [np.resize(values, math.lcm(channels, WIDTH)) for values in (output.multiplier, output.exponent)]
    return partial(_compile_rescaler(*output.select_formulas(wide)), bias, *factors, *output.limits)


def create_rescaler(output: OutputStage, bias: int = 0) -> Callable[[Array], Array]:
    """A function from integral sums to stored values. `output` has one factor for the whole tensor."""
    rescale = bind_rescaler(output, 1, wide=True, bias=bias)

    def rescale_sums(sums: Array) -> Array:
        padded, y = np.empty(sums.size + WIDTH, np.int64, like=sums), np.empty(sums.size, output.bits_type, like=sums)
        padded[:-WIDTH].reshape(sums.shape)[...] = sums
        rescale(padded, y)
        return y.view(output.dtype).reshape(sums.shape)

    return rescale_sums


@register_jitable
def _clamp(x: Any, low: int, high: int, zero_point: int) -> Any:
    return x.clip(low, high).astype(np.int32) + zero_point


@register_jitable
def _clamp_to_bytes(x: Any, low: int, high: int, zero_point: int) -> Any:
    return x.astype(np.int32).clip(-(2**15), 2**15 - 1).astype(np.int16).clip(low, high) + zero_point


@cache
def _compile_rescaler(rescale: Callable[..., Any], clamp: Callable[..., Any]) -> Any:
    def rescale_vectors(
        bias: int, multipliers: Array, exponents: Array, low: int, high: int, zero_point: int, sums: Array, y: Array
    ) -> None:
        channel = 0
        for start in range(0, len(y), WIDTH):
            multiplier, exponent = load(multipliers, channel, WIDTH), load(exponents, channel, WIDTH)
            rescaled = rescale(load(sums, start, WIDTH) + bias, multiplier, exponent)
            store(y, start, clamp(rescaled, low, high, zero_point), len(y) - start)
            channel = channel + WIDTH if channel + WIDTH < len(multipliers) else 0

    return kernel(rescale_vectors)
