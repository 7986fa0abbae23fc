"""The GEMM microkernel of all convolutions and fully connected layers.

It computes a tile of ROWS output positions by a panel of output channels in registers, reading
windows straight from the staged input, and rescales the tile before it stores it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from numba.extending import register_jitable

from zooquant.data.signature import Array
from zooquant.simulator.kernels.instructions import dot
from zooquant.simulator.kernels.jit import BYTE_DOT, LANES, kernel
from zooquant.simulator.kernels.rescaling import WIDTH, OutputStage, bind_rescaler
from zooquant.simulator.kernels.staging import ROWS, Shape
from zooquant.simulator.kernels.vectors import get_zip_order, load, load_word, load_zipped, store, unzip

# Registers per tile row: up to 24 accumulators with 32 registers, or 12 with 16. LLVM's code for 3 is slow.
WIDTHS = (4, 2, 1) if LANES == 16 else (2, 1)
BLOCK = 40 * ROWS  # positions that stay in cache while every panel passes over them
SAFE_WORDS = 128  # pairs of 16-bit by 9-bit products whose sum cannot overflow 32 bits
MAX_UNFUSED_SIZE = 2**15
"""So few sums stay in cache, and a second kernel rescales them. It compiles faster than a GEMM per output stage."""


@dataclass(frozen=True)
class Gemm:
    """A compiled microkernel and its constant arguments."""

    weights: Array
    """[panel, word, lane]"""
    panels: Array
    biases: Array
    factors: tuple[Array, Array]
    parameters: Array
    output: OutputStage
    channels: int
    get_kernel: Callable[..., Any]
    """Takes the rescale and clamp functions."""

    def __call__(self, x: Array, starts: Array, runs: Array, y: Array, weights: Array | None = None) -> None:
        """`weights` replaces the packed ones."""
        weights = self.weights if weights is None else weights
        if y.size > MAX_UNFUSED_SIZE:
            self._fused_kernel(weights, self.panels, self.biases, *self.factors, self.parameters, x, starts, runs, y)
        else:
            sums = np.empty(y.size + WIDTH, self.biases.dtype, like=y)
            self.accumulate(weights, x, starts, runs, sums[:-WIDTH].reshape(y.shape))
            self._rescale(sums, y.ravel())

    def accumulate(self, weights: Array, x: Array, starts: Array, runs: Array, sums: Array) -> None:
        """Stores the sums without the output stage, in the bias's type."""
        multiply, unused = self.get_kernel(_keep_sums, _keep_sums), self.factors[1]
        multiply(weights, self.panels, self.biases, unused, unused, self.parameters, x, starts, runs, sums)

    @cached_property
    def _fused_kernel(self) -> Any:
        return self.get_kernel(*self.output.select_formulas(wide=self.biases.itemsize > 4))

    @cached_property
    def _rescale(self) -> Callable[[Array, Array], None]:
        return bind_rescaler(self.output, self.channels, wide=self.biases.itemsize > 4)


def pack_gemm(weights: Array, bias: Array, groups: int, depth: int, output: OutputStage) -> Gemm:
    """A function of `x, starts, runs, y` that fills a row of `y` for each window of the staged input `x`.

    A run is a part of a window that is contiguous in `x`. `starts` are the windows' offsets, and `runs` the offsets
    within a window, padded to 32-bit words if the layer is depthwise. `weights` is [output channel, run, element], in
    int8, int16 or float32. `depth` is the number of input channels per group. The accumulator has the bias's type.
    """
    channels, terms, depthwise = len(weights), 4 // weights.itemsize, depth == 1 and groups > 1
    weights = weights.mT if depthwise else weights  # a depthwise word packs elements of several runs
    length, per_group = -(-weights.shape[2] // terms), channels // (1 if depthwise else groups)
    lanes = LANES * min(WIDTHS, key=lambda count: -(-per_group // (count * LANES)) * (count + 0.4))
    # For each panel: its first input channel and its first output channel. The last overlaps the one before.
    panels = np.array([
        (first if depthwise else group * depth, group * per_group + first)
        for group in range(channels // per_group)
        for first in np.minimum(range(0, per_group, lanes), max(per_group - lanes, 0))
    ])  # fmt: skip
    channel_indices = np.minimum(panels[:, 1:2] + np.arange(lanes), channels - 1)
    channel_indices = channel_indices.take(get_zip_order(lanes, terms), 1) if depthwise else channel_indices
    words = np.zeros((*weights.shape[:2], length * terms), weights.dtype)
    words[..., : weights.shape[2]] = weights
    by_lane = words.view(np.int32 if terms > 1 else np.float32).reshape(channels, -1).take(channel_indices, 0).mT
    packed = allocate_aligned(by_lane.shape, by_lane.dtype)
    packed[...] = by_lane
    biases, multipliers, exponents = (
        np.broadcast_to(values, channels).take(channel_indices) for values in (bias, output.multiplier, output.exponent)
    )
    parameters = np.array([length, min(lanes, per_group), *output.limits])
    get_kernel = partial(_multiply, lanes, terms, depthwise, bias.itemsize > 4)
    return Gemm(packed, panels, biases, (multipliers, exponents), parameters, output, channels, get_kernel)


def get_staged_type(weights: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(BYTE_DOT) if weights == np.int8 else weights


@register_jitable
def _keep_sums(x: Any, _: Any, __: Any, ___: Any = 0) -> Any:
    return x


@register_jitable
def _widen_and_add(total: Any, part: Any) -> Any:
    return total + part.astype(total.dtype)


def allocate_aligned(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """An array that starts on a cache line, so that no load of weights straddles two."""
    buffer = np.empty(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % 64)


@cache
def _multiply(
    lanes: int, terms: int, depthwise: bool, wide: bool, rescale: Callable[..., Any], clamp: Callable[..., Any]
) -> Any:
    """The arguments are constants in the compiled code. `s0` to `s5` are the tile's rows."""
    runs_per_word, adds_bias = terms if depthwise else 1, wide or terms == 1

    def multiply(
        weights: Array, panels: Array, biases: Array, multipliers: Array, exponents: Array, parameters: Array,
        x: Array, starts: Array, runs: Array, y: Array,
    ) -> None:  # fmt: skip
        words, count, low, high, zero_point = parameters[0], parameters[1], parameters[2], parameters[3], parameters[4]

        def add(total: Any, position: int, offsets: Any, w: Any) -> Any:
            values = (
                load_zipped(x, position, offsets, lanes) if depthwise else load_word(x, position + offsets[0], lanes)
            )
            return dot(total, values, w, terms)

        for first in range(0, len(starts), BLOCK):
            for panel in range(len(panels)):
                origin, column = panels[panel, 0], panels[panel, 1]
                bias = load(biases, panel * lanes, lanes)
                zero = (bias.astype(np.int32) * 0).astype(weights.dtype)
                multiplier, exponent = load(multipliers, panel * lanes, lanes), load(exponents, panel * lanes, lanes)
                for row in range(first, min(first + BLOCK, len(starts)), ROWS):
                    p0, p1, p2, p3, p4, p5 = _load_offsets(starts, row, ROWS)
                    # If the types allow, the accumulators are initialized with the bias, which saves an addition.
                    t0 = t1 = t2 = t3 = t4 = t5 = bias if adds_bias else bias * 0
                    s0 = s1 = s2 = s3 = s4 = s5 = zero if adds_bias else bias.astype(weights.dtype)
                    next_word = panel * weights.shape[1]
                    for run in range(0, len(runs), runs_per_word):
                        position, o = origin, _load_offsets(runs, run, runs_per_word)
                        for _ in range(1 if depthwise else words):
                            w = load(weights, next_word * lanes, lanes)
                            s0, s1, s2 = (
                                add(s0, p0 + position, o, w),
                                add(s1, p1 + position, o, w),
                                add(s2, p2 + position, o, w),
                            )
                            s3, s4, s5 = (
                                add(s3, p3 + position, o, w),
                                add(s4, p4 + position, o, w),
                                add(s5, p5 + position, o, w),
                            )
                            position, next_word = position + terms, next_word + 1
                            if wide and next_word % SAFE_WORDS == 0:
                                t0, t1, t2 = _widen_and_add(t0, s0), _widen_and_add(t1, s1), _widen_and_add(t2, s2)
                                t3, t4, t5 = _widen_and_add(t3, s3), _widen_and_add(t4, s4), _widen_and_add(t5, s5)
                                s0 = s1 = s2 = s3 = s4 = s5 = zero

                    def store_row(total: Any, offset: int) -> None:
                        value = clamp(unzip(rescale(total, multiplier, exponent), runs_per_word), low, high, zero_point)
                        store(y, (row + offset) * y.shape[1] + column, value, count)

                    store_row(_widen_and_add(t0, s0), 0)
                    store_row(_widen_and_add(t1, s1), 1)
                    store_row(_widen_and_add(t2, s2), 2)
                    store_row(_widen_and_add(t3, s3), 3)
                    store_row(_widen_and_add(t4, s4), 4)
                    store_row(_widen_and_add(t5, s5), 5)

    return kernel(multiply)


@register_jitable
def _load_offsets(offsets: Array, first: int, count: int) -> Any:
    """A 6-tuple of offsets from `first`, since numba's tuples have a fixed length. After `count` the last repeats."""

    def load_offset(index: int) -> Any:
        return offsets[np.uint64(first + min(index, count - 1))]

    return load_offset(0), load_offset(1), load_offset(2), load_offset(3), load_offset(4), load_offset(5)
