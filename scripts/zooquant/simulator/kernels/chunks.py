"""Exact 8-bit convolution with AVX2's byte multiplication, which sums into 16 bits and saturates.

The weights plus 128 are the unsigned operand, and the input minus a central value is the signed one. A *chunk* is
16 consecutive input values. Its products are summed in two 16-bit lanes per output channel, and then widened. That is
exact if no pair of values exceeds 128 in sum, and if the Cauchy-Schwarz inequality keeps both sums below 2^15. A chunk
is tested once for all output channels. One that fails is split as low + 16 * high, and both parts always pass.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from typing import Any

import numpy as np
from numba.extending import register_jitable

from zooquant.data.signature import Array
from zooquant.ir.windows import Window
from zooquant.simulator.kernels.convolution import count_taps_per_run, fits_int8, to_runs
from zooquant.simulator.kernels.elementwise import view_unsigned
from zooquant.simulator.kernels.gemm import allocate_aligned
from zooquant.simulator.kernels.instructions import dot, fold_sum, has_negative, multiply_byte_pairs
from zooquant.simulator.kernels.jit import BYTE_DOT, LANES, kernel
from zooquant.simulator.kernels.rescaling import OutputStage
from zooquant.simulator.kernels.staging import (
    ROWS,
    compute_geometry,
    copy_padded,
    flatten_channels_last,
    get_midpoint,
    to_channels_first,
)
from zooquant.simulator.kernels.vectors import (
    allocate_on_stack,
    bitcast_to_int8,
    bitcast_to_int16,
    bitcast_to_int32,
    broadcast_like,
    load,
    load_word,
    store,
)

CHUNK = PANEL = 16  # input values, and output channels
ENTRY = CHUNK + 4  # bytes: a chunk, and -128 times the sum of each lane's values, which cancels the weights' offset
BLOCK = 256  # rows whose sums stay in the L1 cache
MIN_WEIGHT_COUNT = 2**12  # smaller layers do not repay the compilation
PACK_CYCLES, CHUNK_CYCLES, SPLIT_CYCLES, INT16_CYCLES = 14, 7.3, 9.5, 10.9
"""Measured on Zen 3: to pack a chunk; then, per panel, to multiply it, its high part, or the same values as int16."""
INT16_ONES = 0x10001
PACKED_PANELS = 16  # at a time, which bounds the temporary arrays


def can_use_chunks(weight: Array, groups: int, window: Window, row_count: int) -> bool:
    """Whether `ChunkedConvolution` is exact, and faster for `row_count` output positions if no chunk is split."""
    is_supported = LANES == 8 and not BYTE_DOT and groups == 1 and len(weight) >= PANEL
    if not is_supported or weight.size < MIN_WEIGHT_COUNT:
        return False
    length = count_taps_per_run(window) * weight.shape[1]
    return _is_faster(len(weight), length, row_count, 0) and fits_int8(weight)


def _is_faster(channels: int, run_length: int, row_count: int, split_share: float) -> bool:
    cycles = PACK_CYCLES + math.ceil(channels / PANEL) * (CHUNK_CYCLES + split_share * SPLIT_CYCLES)
    int16_cycles = math.ceil(channels / PANEL) * INT16_CYCLES * run_length / CHUNK
    return row_count * math.ceil(run_length / CHUNK) * cycles < math.ceil(row_count / ROWS) * ROWS * int16_cycles


def _choose_center(sample: Array) -> int:
    """Values with one long tail, as after Relu, split fewer chunks if the center moves from their mean towards it."""
    return round(0.8 * float(sample.mean()) + 0.1 * (int(sample.min()) + int(sample.max())))


def _pack_weights(runs: Array, indices: Array) -> tuple[Array, Array]:
    """The weights as [panel, word, channel], for the output channels `indices` [panel, channel].

    Second, for each chunk, the largest sum of squares of a lane's input values for which no channel can overflow.
    """
    _, run_count, run_length = runs.shape
    chunk_count = run_count * math.ceil(run_length / CHUNK)
    weights = allocate_aligned((len(indices), 4 * chunk_count, PANEL), np.dtype(np.int32))
    lane_masks, peaks = np.float32(np.arange(CHUNK) // 2 % 2 == [[0], [1]]), np.ones(chunk_count, np.float32)
    for first in range(0, len(indices), PACKED_PANELS):
        block = slice(first, first + PACKED_PANELS)
        padded = np.zeros((*indices[block].shape, run_count, run_length + -run_length % CHUNK), np.int8)
        padded[..., :run_length] = runs[indices[block]]
        squared_norms = lane_masks @ np.square(padded.reshape(-1, CHUNK), dtype=np.float32).T
        peaks = np.maximum(peaks, squared_norms.reshape(-1, chunk_count).max(0))
        weights[block] = (padded.view(np.uint8) ^ 128).view(np.int32).reshape(len(padded), PANEL, -1).mT
    return weights, (2**15 - 1) ** 2 // peaks.astype(np.int32)


class ChunkedConvolution:
    """A drop-in replacement for `Convolution`. It is fastest on inputs that resemble `sample`, and exact on all."""

    def __init__(
        self, weight: Array, bias: Array, window: Window, zero_point: int, output: OutputStage, sample: Array
    ) -> None:
        self.window, self.output, self.fill = window, output, zero_point
        runs = to_runs(weight, count_taps_per_run(window))
        self.channels, _, self.run_length = runs.shape
        self.chunk_offsets = np.arange(0, self.run_length, CHUNK)
        center = _choose_center(sample) if sample.size else zero_point
        bias = bias + (center - zero_point) * runs.sum((1, 2), dtype=np.int32)
        self.to_unsigned = 128 - get_midpoint(sample.dtype)
        self.center = center + self.to_unsigned
        self.columns = np.minimum(range(0, self.channels, PANEL), self.channels - PANEL)  # the last panel overlaps
        indices = self.columns[:, None] + np.arange(PANEL)
        self.weights, self.max_squares = _pack_weights(runs, indices)
        per_channel = bias.astype(np.int32), output.multiplier, output.exponent
        self.arguments = *(np.broadcast_to(v, self.channels).take(indices) for v in per_channel), *output.limits

    def __call__(self, x: Array, *_: Array | None) -> Array:
        shape = len(x), *self.window.get_output_shape(x.shape[2:])
        y = np.empty((math.prod(shape), self.channels), self.output.bits_type, like=x)
        for rows, *packed in self._pack_blocks(x):
            self._multiply(self.weights, self.columns, *self.arguments, *packed, 16 * INT16_ONES, y[rows])
        return to_channels_first(y.view(self.output.dtype).reshape(*shape, self.channels))

    def is_faster_on(self, x: Array) -> bool:
        """Whether `x` splits so few chunks that `Convolution` would be slower."""
        row_count = len(x) * math.prod(self.window.get_output_shape(x.shape[2:]))
        split_count = sum(int(splits[-1]) for *_, splits in self._pack_blocks(x))
        split_share = split_count / max(row_count * len(self.max_squares), 1)
        return _is_faster(self.channels, self.run_length, row_count, split_share)

    @cached_property
    def _multiply(self) -> Any:
        return _compile_multiply(*self.output.select_formulas(wide=False))

    def _pack_blocks(self, x: Array) -> Iterator[tuple[slice, Array, Array]]:
        """For each block, its rows and the results of `_pack_chunks`, which the next block overwrites."""
        plan = compute_geometry(x.shape, self.window, count_taps_per_run(self.window))
        needs_no_copy = x.size == plan.size and self.run_length % CHUNK == 0  # otherwise a load would pass the end
        staged = flatten_channels_last(x) if needs_no_copy else copy_padded(x, plan, x.dtype, 0, self.fill)
        row_count = math.prod(plan.output)
        size = 2 * min(row_count, BLOCK) * len(self.max_squares)
        entries, splits = np.empty(size * ENTRY, np.int8, like=x), np.empty(size + 1, np.int32, like=x)
        for first in range(0, row_count, BLOCK):
            rows = slice(first, min(first + BLOCK, row_count))
            _pack_chunks(
                view_unsigned(staged), plan.starts[rows], plan.taps, self.chunk_offsets, self.to_unsigned,
                self.center, self.max_squares, entries, splits,
            )  # fmt: skip
            yield rows, entries, splits


@register_jitable
def _add_pairs(values: Any, factors: Any) -> Any:
    words = bitcast_to_int32(values)
    return dot(words * 0, words, bitcast_to_int32(broadcast_like(values, 0) + factors), 2)


@register_jitable
def _store_entry(entries: Array, index: int, values: Any) -> None:
    store(entries, index * ENTRY, values, CHUNK)
    offsets = (fold_sum(_add_pairs(values, 1), 2) * -128).astype(np.int16)
    store(entries, index * ENTRY + CHUNK, bitcast_to_int8(offsets), 4)


@kernel
def _pack_chunks(
    x: Array, starts: Array, runs: Array, chunk_offsets: Array, to_unsigned: int, center: int, max_squares: Array,
    entries: Array, splits: Array,
) -> None:  # fmt: skip
    """Fills `entries` by chunk and row, then with the high parts. `splits` gets their positions and their count."""
    index, split_count = 0, 0
    for chunk in range(len(max_squares)):
        offset = runs[chunk // len(chunk_offsets)] + chunk_offsets[chunk % len(chunk_offsets)]
        limit = max_squares[chunk]
        for row in range(len(starts)):
            values = (load(x, starts[row] + offset, CHUNK) + to_unsigned).astype(np.int16) - center
            pairs, squares = _add_pairs(values, 1), fold_sum(_add_pairs(values, values), 2)
            saturates = has_negative((127 - values) | (values + 128)) | has_negative((128 - pairs) | (pairs + 128))
            if saturates | has_negative(limit - squares):
                _store_entry(entries, len(max_squares) * len(starts) + split_count, values >> 4)
                splits[2 * split_count], splits[2 * split_count + 1] = chunk, row
                values, split_count = values & 15, split_count + 1
            _store_entry(entries, index, values)
            index += 1
    splits[-1] = split_count


@register_jitable
def _load_chunk_weights(weights: Array, chunk: int) -> Any:
    def load_weights(word: int) -> Any:
        return load(weights, (4 * chunk + word) * PANEL, PANEL)

    return load_weights(0), load_weights(1), load_weights(2), load_weights(3)


@register_jitable
def _accumulate(sums: Array, position: int, w: Any, entries: Array, index: int, factors: int) -> None:
    def multiply_word(word: int) -> Any:
        return multiply_byte_pairs(w[word], load_word(entries, index * ENTRY + 4 * word, PANEL))

    offsets = bitcast_to_int16(load_word(entries, index * ENTRY + CHUNK, PANEL))
    lanes = bitcast_to_int32(offsets + multiply_word(0) + multiply_word(1) + multiply_word(2) + multiply_word(3))
    store(sums, position, dot(load(sums, position, PANEL), lanes, broadcast_like(lanes, factors), 2), PANEL)


@cache
def _compile_multiply(rescale: Callable[..., Any], clamp: Callable[..., Any]) -> Any:
    def multiply_chunks(
        weights: Array, columns: Array, biases: Array, multipliers: Array, exponents: Array,
        low: int, high: int, zero_point: int, entries: Array, splits: Array, high_factors: int, y: Array,
    ) -> None:  # fmt: skip
        """`high_factors` is an argument, since LLVM would replace a constant one by slower shifts."""
        chunk_count, row_count, sums = weights.shape[1] // 4, len(y), allocate_on_stack(biases, BLOCK * PANEL)
        for panel in range(len(columns)):
            for row in range(row_count):
                store(sums, row * PANEL, load(biases, panel * PANEL, PANEL), PANEL)
            for chunk in range(chunk_count):
                w = _load_chunk_weights(weights, panel * chunk_count + chunk)
                for row in range(row_count):
                    _accumulate(sums, row * PANEL, w, entries, chunk * row_count + row, INT16_ONES)
            for split in range(splits[-1]):
                w = _load_chunk_weights(weights, panel * chunk_count + splits[2 * split])
                position = splits[2 * split + 1] * PANEL
                _accumulate(sums, position, w, entries, chunk_count * row_count + split, high_factors)
            column = columns[panel]
            multiplier, exponent = load(multipliers, panel * PANEL, PANEL), load(exponents, panel * PANEL, PANEL)
            for row in range(row_count):
                rescaled = rescale(load(sums, row * PANEL, PANEL), multiplier, exponent)
                store(y, row * y.shape[1] + column, clamp(rescaled, low, high, zero_point), PANEL)

    return kernel(multiply_chunks)
