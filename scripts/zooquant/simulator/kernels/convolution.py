"""Convolution as an implicit GEMM over the windows of the padded, channels-last input."""

import math
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from zooquant.data.signature import Array
from zooquant.ir.windows import Window
from zooquant.simulator.kernels.gemm import get_staged_type, pack_gemm
from zooquant.simulator.kernels.jit import BYTE_DOT
from zooquant.simulator.kernels.rescaling import OutputStage
from zooquant.simulator.kernels.staging import (
    Geometry,
    Shape,
    compute_geometry,
    copy_padded,
    flatten_channels_last,
    get_midpoint,
    to_channels_first,
)


class Convolution:
    """Accumulates in 32 bits, or in 64 if 16-bit inputs could overflow those."""

    def __init__(
        self, weight: Array, bias: Array, groups: int, window: Window, dtype: str, zero_point: int, output: OutputStage
    ) -> None:
        """`weight` is [output channel, input channel in its group, ...], with its zero point subtracted."""
        self.channels, depth, size = len(weight), weight.shape[1], np.dtype(dtype).itemsize
        depthwise = depth == 1 and groups > 1
        self.repeats = self.channels // groups if depthwise else 1
        uses_bytes = BYTE_DOT and size == 1 and fits_int8(weight)
        weight = weight.astype(np.float32 if size == 4 else np.int8 if uses_bytes else np.int16, copy=False)
        self.staged_type = get_staged_type(weight.dtype)
        self.offset = get_midpoint(self.staged_type) - get_midpoint(np.dtype(dtype))
        self.fill = zero_point + self.offset

        taps_per_run = count_taps_per_run(window) if groups == 1 else 1
        runs = to_runs(weight, taps_per_run)
        # Unless a run is a multiple of 4 bytes, the kernel reads past its end.
        self.reads_exactly = self.staged_type == dtype and not depthwise and runs[0, 0].nbytes % 4 == 0
        if size < 4:  # the kernel does not subtract the input zero point, so it is folded into the bias
            wide_type = np.float64 if output.multiplier.dtype == np.float64 else np.int64
            sum_type = np.int32 if size == 1 or _compute_max_sum(runs, bias, dtype, zero_point) < 2**31 else wide_type
            bias = (bias - self.fill * runs.sum((1, 2), dtype=np.int64)).astype(sum_type)
        self.product = pack_gemm(runs, bias, groups, depth, output)
        taps_per_word = 4 // weight.itemsize if depthwise else 1
        self.stored_type, self.bits_type = np.dtype(output.dtype), output.bits_type
        self.plan = lru_cache(8)(partial(_make_plan, window, taps_per_run, taps_per_word))

    def __call__(self, x: Array, *_: Array | None) -> Array:
        """The input and output are [batch, channels, ...]; the output is channels-last in memory."""
        x = x.repeat(self.repeats, 1) if self.repeats > 1 else x
        plan, row_count = self.plan(x.shape)
        needs_no_copy = self.reads_exactly and x.size == plan.size
        staged = (
            flatten_channels_last(x)
            if needs_no_copy
            else copy_padded(x, plan, self.staged_type, self.offset, self.fill)
        )
        y = np.empty((len(plan.starts), self.channels), self.bits_type, like=x)
        self.product(staged, plan.starts, plan.taps, y)
        return to_channels_first(y[:row_count].view(self.stored_type).reshape(*plan.output, self.channels))


def fits_int8(weight: Array) -> bool:
    return bool(weight.min(initial=0) >= -128 and weight.max(initial=0) < 128)


def count_taps_per_run(window: Window) -> int:
    """The kernel positions that are adjacent in a channels-last input."""
    return window.kernel[-1] if window.kernel and window.dilations[-1] == 1 else 1


def to_runs(weight: Array, taps_per_run: int) -> Array:
    """[output channel, run, element]"""
    return np.moveaxis(weight, 1, -1).reshape(len(weight), -1, taps_per_run * weight.shape[1])


def _compute_max_sum(runs: Array, bias: Array, dtype: str, zero_point: int) -> float:
    """The largest magnitude that any input can give an accumulator."""
    info = np.iinfo(dtype)
    center, radius = (info.min + info.max) / 2 - zero_point, (info.max - info.min) / 2
    center_sums = bias + center * runs.sum((1, 2), dtype=np.int64)
    return float(np.max(np.abs(center_sums) + radius * np.abs(runs).sum((1, 2), dtype=np.int64)))


def _make_plan(window: Window, taps_per_run: int, taps_per_word: int, shape: Shape) -> tuple[Geometry, int]:
    """The geometry and the window count. They are cached, because they cost as much as a small layer's products."""
    plan = compute_geometry(shape, window, taps_per_run)
    plan = replace(plan, taps=np.resize(plan.taps, len(plan.taps) + -len(plan.taps) % taps_per_word))
    return plan, math.prod(plan.output)
