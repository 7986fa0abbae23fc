"""8-bit 3x3 convolution with a quarter of the multiplications, and bit-identical sums.

This is Winograd's F(4, 3): each 6x6 patch of the input and each kernel are transformed, multiplied position by
position, and transformed back to 4x4 sums. Scaled to integers, the operands fit 16 bits and the result is 576 times
the sum, modulo 2^32. Of 576 = 9 * 64, the 9 has a modular inverse, and the 64 leaves 26 bits for the sum.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numba.extending import register_jitable

from zooquant.data.signature import Array
from zooquant.ir.windows import Window
from zooquant.simulator.kernels.gemm import pack_gemm
from zooquant.simulator.kernels.jit import LANES, kernel
from zooquant.simulator.kernels.rescaling import OutputStage
from zooquant.simulator.kernels.staging import (
    ROWS,
    Geometry,
    compute_geometry,
    copy_padded,
    get_midpoint,
    to_channels_first,
)
from zooquant.simulator.kernels.vectors import load, store

KERNEL_TRANSFORM = np.array([[6, 0, 0], [-1, -1, -1], [-1, 1, -1], [1, 2, 4], [1, -2, 4], [0, 0, 6]], np.float32)
INVERSE_OF_NINE = np.int32(pow(9, -1, 2**32))
MIN_CHANNELS, MIN_PATCHES = 32, 9  # below these, the transforms and the larger weights cost more than they save
PATCHES = 8 * ROWS  # at a time, so that their transforms stay in cache
SHORTS = 2 * LANES


def can_use_winograd(weight: Array, groups: int, window: Window, lengths: tuple[int, ...]) -> bool:
    """Whether `Winograd` is exact and faster for an input of these spatial `lengths`."""
    is_supported = groups == 1 and (window.kernel, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1))
    if not is_supported or min(weight.shape[:2]) < MIN_CHANNELS or len(lengths) != 2:
        return False
    patches = math.prod(length / 4 for length in window.get_output_shape(lengths))
    return patches >= MIN_PATCHES and 128 * np.abs(weight).sum((1, 2, 3)).max() < 2**25


class Winograd:
    """A drop-in replacement for `Convolution`."""

    def __init__(
        self, weight: Array, bias: Array, window: Window, dtype: str, zero_point: int, output: OutputStage
    ) -> None:
        self.output, (self.channels, self.depth) = output, weight.shape[:2]
        self.offset = -get_midpoint(np.dtype(dtype))
        self.fill = zero_point + self.offset
        transformed = np.kron(KERNEL_TRANSFORM, KERNEL_TRANSFORM) @ weight.reshape(-1, 9).T.astype(np.float32)
        zero = np.zeros((), np.int32)
        by_position = transformed.astype(np.int16).reshape(-1, 1, self.depth)
        # Each of the 36 positions is a group of a pointwise convolution.
        self.product = pack_gemm(by_position, zero, 36, self.depth, replace(output, multiplier=zero, exponent=zero))
        bias = (bias - self.fill * weight.sum((1, 2, 3), dtype=np.int64)).astype(np.int32)
        self.per_channel = [np.resize(values, self.channels) for values in (bias, output.multiplier, output.exponent)]
        self.patch_offsets = np.arange(PATCHES) * 36 * self.depth
        self.plan = lru_cache(8)(lambda shape: _make_plan(shape, window))
        self.finish = _compile_output_stage(*output.select_formulas(wide=False))

    def __call__(self, x: Array, *_: Array | None) -> Array:
        plan, output_rows, shape = self.plan(x.shape)
        staged = copy_padded(x, plan, np.dtype(np.int16), self.offset, self.fill)
        patches = np.empty((PATCHES + 1, 36 * self.depth), np.int16, like=x)
        sums = np.empty((PATCHES + 1, 36 * self.channels), np.int32, like=x)
        y = np.empty((math.prod(shape) + 1, self.channels), self.output.bits_type, like=x)
        for first in range(0, len(output_rows), PATCHES):
            starts = plan.starts[first : first + PATCHES]
            _transform(staged, starts, plan.taps[6], patches)
            offsets = self.patch_offsets[: len(starts)]
            self.product.accumulate(self.product.weights, patches.ravel(), offsets, offsets[:1], sums)
            self.finish(sums, output_rows[first : first + PATCHES], *self.per_channel, *self.output.limits, y)
        return to_channels_first(y[:-1].view(self.output.dtype).reshape(*shape, self.channels))


def _make_plan(shape: tuple[int, ...], window: Window) -> tuple[Geometry, Array, tuple[int, ...]]:
    """The patches, the row of the output for each of their 16 sums, and the output's batch and lengths."""
    batch, height, width = output = (shape[0], *window.get_output_shape(shape[2:]))
    padding = -height % 4, -width % 4
    ends = window.ends[0] + padding[0], window.ends[1] + padding[1]
    rows = np.arange(math.prod(output)).reshape(output)
    rows = np.pad(rows, [(0, 0), (0, padding[0]), (0, padding[1])], constant_values=rows.size)  # a discarded extra row
    output_rows = rows.reshape(batch, rows.shape[1] // 4, 4, rows.shape[2] // 4, 4).swapaxes(2, 3).reshape(-1, 16)
    return compute_geometry(shape, replace(window, kernel=(6, 6), strides=(4, 4), ends=ends)), output_rows, output


@register_jitable
def _load_six(x: Array, offset: int, step: int) -> Any:
    def load_vector(index: int) -> Any:
        return load(x, offset + index * step, SHORTS)

    return load_vector(0), load_vector(1), load_vector(2), load_vector(3), load_vector(4), load_vector(5)


@register_jitable
def _transform_input(d: Any) -> Any:
    even, odd, near, far = d[4] - d[2] * 4, d[3] - d[1] * 4, d[4] - d[2], (d[3] - d[1]) * 2
    return (d[0] - d[2]) * 4 + near, even + odd, even - odd, near + far, near - far, d[5] - d[3] - far * 2


@register_jitable
def _transform_output(m: Any) -> Any:
    even, odd, near, far = (m[1] + m[2]) * 4, (m[1] - m[2]) * 4, m[3] + m[4], m[3] - m[4]
    return m[0] + even + near, odd + far * 2, even + near * 4, odd + far * 8 + m[5] * 4


@kernel
def _transform(x: Array, starts: Array, row_step: int, patches: Array) -> None:
    """Transform the columns into the scratch row at the end of `patches`, then transform the rows."""
    depth, scratch = patches.shape[1] // 36, PATCHES * patches.shape[1]
    for patch in range(len(starts)):
        for start in range(0, depth, SHORTS):
            channel = min(start, depth - SHORTS)
            for j in range(6):
                column = _transform_input(_load_six(x, starts[patch] + j * depth + channel, row_step))
                for i in range(6):
                    store(patches, scratch + (6 * i + j) * SHORTS, column[i], SHORTS)
            for i in range(6):
                row = _transform_input(_load_six(patches, scratch + 6 * i * SHORTS, SHORTS))
                for j in range(6):
                    store(patches, (36 * patch + 6 * i + j) * depth + channel, row[j], SHORTS)


@cache
def _compile_output_stage(rescale: Callable[..., Any], clamp: Callable[..., Any]) -> Any:
    def finish(
        sums: Array, output_rows: Array, biases: Array, multipliers: Array, exponents: Array,
        low: int, high: int, zero_point: int, y: Array,
    ) -> None:  # fmt: skip
        channels, scratch = y.shape[1], PATCHES * sums.shape[1]
        for patch in range(len(output_rows)):
            for start in range(0, channels, SHORTS):
                offset = min(start, channels - SHORTS)
                bias = load(biases, offset, SHORTS)
                multiplier, exponent = load(multipliers, offset, SHORTS), load(exponents, offset, SHORTS)
                for j in range(6):
                    column = _transform_output(_load_six(sums, (36 * patch + j) * channels + offset, 6 * channels))
                    for i in range(4):
                        store(sums, scratch + (6 * i + j) * SHORTS, column[i], SHORTS)
                for i in range(4):
                    row = _transform_output(_load_six(sums, scratch + 6 * i * SHORTS, SHORTS))
                    for j in range(4):
                        rescaled = rescale((row[j] * INVERSE_OF_NINE >> 6) + bias, multiplier, exponent)
                        value = clamp(rescaled, low, high, zero_point)
                        store(y, output_rows[patch, 4 * i + j] * channels + offset, value, SHORTS)

    return kernel(finish)
