"""Max pooling and sum pooling."""

import math
import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from zooquant.data.signature import Array
from zooquant.ir.windows import Window
from zooquant.simulator.kernels.jit import LANES, kernel
from zooquant.simulator.kernels.staging import compute_geometry, copy_padded, flatten_channels_last, to_channels_first
from zooquant.simulator.kernels.vectors import load, select_max, store

WIDTH = 4 * LANES


def compute_window_max(x: Array, window: Window) -> Array:
    return _run_pool(_reduce_max, x, window, int(np.iinfo(x.dtype).min), x.dtype)


def compute_window_sum(x: Array, window: Window, fill: int) -> Array:
    """In 32 bits, with padding counted as `fill`."""
    return _run_pool(_reduce_sum, x, window, fill, np.dtype(np.int32))


def sum_over(x: Array, axes: tuple[int, ...]) -> Array:
    """The sum over `axes`, which are kept, in 32 or 64 bits depending on the element count."""
    count = math.prod(x.shape[axis] for axis in axes)
    if count << 8 * x.itemsize > 2**31:
        return np.asarray(x.sum(axes, np.int64, keepdims=True))
    if x.size and x.flags.c_contiguous and axes in ((-1,), (x.ndim - 1,)):
        sums = np.empty((*x.shape[:-1], 1), np.int32, like=x)
        _sum_rows(x.reshape(-1, count), sums.ravel())
        return sums
    if x.size and axes and (window := _get_global_window(x.shape, axes)):
        return compute_window_sum(x, window, 0)
    return np.asarray(x.sum(axes, np.int32, keepdims=True))


@kernel
def _sum_rows(x: Array, sums: Array) -> None:
    for row in range(len(x)):
        total = np.int32(0)
        for column in range(x.shape[1]):
            total = np.int32(total + x[row, column])
        sums[row] = total


@lru_cache(1024)
def _get_global_window(shape: tuple[int, ...], axes: tuple[int, ...]) -> Window | None:
    """A global pooling window, if `axes` are the spatial axes."""
    ones, zeros = (1,) * len(axes), (0,) * len(axes)
    spatial = sorted(axis % len(shape) for axis in axes) == list(range(2, len(shape)))
    return Window(shape[2:], ones, ones, zeros, zeros) if spatial else None


def _run_pool(reduce: Callable[..., None], x: Array, window: Window, fill: int, dtype: np.dtype[Any]) -> Array:
    plan = compute_geometry(x.shape, window)
    y = np.empty((math.prod(plan.output), x.shape[1]), dtype, like=x)
    needs_no_copy = x.size == plan.size and x.shape[1] >= WIDTH  # otherwise vector loads would pass the end
    reduce(
        flatten_channels_last(x) if needs_no_copy else copy_padded(x, plan, x.dtype, 0, fill), plan.starts, plan.taps, y
    )
    return to_channels_first(y.reshape(*plan.output, x.shape[1]))


def _compile_reduction(combine: Callable[[Any, Any], Any]) -> Any:
    def reduce(x: Array, starts: Array, taps: Array, y: Array) -> None:
        for row in range(len(y)):
            for start in range(0, y.shape[1], WIDTH):
                channel = max(min(start, y.shape[1] - WIDTH), 0)  # the last vector overlaps the one before
                result = load(x, starts[row] + channel, WIDTH).astype(y.dtype)
                for tap in range(1, len(taps)):
                    result = combine(result, load(x, starts[row] + taps[tap] + channel, WIDTH).astype(y.dtype))
                store(y, row * y.shape[1] + channel, result, y.shape[1] - channel)

    return kernel(reduce)


_reduce_max, _reduce_sum = _compile_reduction(select_max), _compile_reduction(operator.add)
