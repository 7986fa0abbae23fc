"""Prepares a tensor for the window kernels: channels-last, padded, and addressed by offsets."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from zooquant.data.signature import Array
from zooquant.ir.windows import Window
from zooquant.simulator.kernels.jit import kernel

Shape = tuple[int, ...]
UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
SLACK = 64  # elements after the end, which a kernel's last vector may read and ignore
ROWS = 6  # output positions that a kernel computes together
_TO_LAST = [(0, *range(2, rank), 1) for rank in range(9)]
_TO_FIRST = [(0, rank - 1, *range(1, rank - 1)) for rank in range(9)]


@dataclass(frozen=True)
class Geometry:
    """Offsets count elements of the staged tensor."""

    size: int
    lines: Array
    """The offset of each contiguous run of input elements between the padding."""
    output: tuple[int, ...]
    """The batch and spatial lengths of the result."""
    starts: Array
    """Where each window starts. The last repeats, to make a multiple of ROWS."""
    taps: Array
    """The offset of each kernel position from the window's start, or of the first position of each run."""


@lru_cache(1024)
def compute_geometry(shape: tuple[int, ...], window: Window, taps_per_run: int = 1) -> Geometry:
    """For a tensor of `shape` [batch, channels, ...]."""
    padded = (shape[0], *window.get_padded_shape(shape[2:]), shape[1])
    steps = [math.prod(padded[axis + 1 :]) for axis in range(len(padded) - 1)]
    output = (shape[0], *window.get_output_shape(shape[2:]))
    starts = _compute_offsets(output, (1, *window.strides), steps)
    starts = np.append(starts, starts[-1:].repeat(-len(starts) % ROWS))
    # The axes up to the last padded one split the input into contiguous lines.
    axes = 1 + max((axis for axis, length in enumerate(shape[2:]) if length != padded[1 + axis]), default=-1)
    lines = _compute_offsets((shape[0], *shape[2:])[:axes], (1,) * axes, steps[:axes])
    corner = sum(begin * step for begin, step in zip(window.begins, steps[1:], strict=True))
    taps = _compute_offsets(window.kernel, window.dilations, steps[1:])[::taps_per_run].copy()
    return Geometry(math.prod(padded), lines + corner, output, starts, taps)


def copy_padded(x: Array, plan: Geometry, dtype: np.dtype[Any], offset: int, fill: int) -> Array:
    """`x + offset` as a flat `dtype` array, padded with `fill`."""
    staged = np.empty(plan.size + SLACK, dtype, like=x)
    _copy_lines(flatten_channels_last(x), plan.lines, offset, fill, staged)
    return staged


def flatten_channels_last(x: Array) -> Array:
    """`x` flattened in channels-last order."""
    x = to_channels_last(x)
    if x.flags.c_contiguous or x.shape[-1] > 4:
        return x.ravel()
    # NumPy is slow to copy a short last axis that is strided in the source, as in a planar image.
    packed = np.empty(x.shape, x.dtype, like=x)
    for channel in range(x.shape[-1]):
        packed[..., channel] = x[..., channel]
    return packed.ravel()


def get_midpoint(dtype: np.dtype[Any]) -> int:
    return 2 ** (8 * dtype.itemsize - 1) if dtype.kind == "u" else 0


def to_channels_last(x: Array) -> Array:
    return x.transpose(_TO_LAST[x.ndim])


def to_channels_first(x: Array) -> Array:
    return x.transpose(_TO_FIRST[x.ndim])


def _compute_offsets(counts: tuple[int, ...], strides: tuple[int, ...], steps: list[int]) -> Array:
    offsets = np.zeros((), np.int64)
    for count, stride, step in zip(counts, strides, steps, strict=True):
        offsets = offsets[..., None] + np.arange(count) * stride * step
    return offsets.ravel()


@kernel
def _copy_lines(x: Array, lines: Array, offset: int, fill: int, staged: Array) -> None:
    length, end = len(x) // max(len(lines), 1), 0
    for line in range(len(lines)):
        staged[end : lines[line]] = fill
        end = lines[line] + length
        source, target = x[line * length :], staged[lines[line] :]
        for index in range(length):
            target[index] = source[index] + staged.dtype.type(offset)
    staged[end:] = fill
