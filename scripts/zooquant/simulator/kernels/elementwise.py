"""Applies a formula or a lookup table elementwise, to tensors in any memory order."""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from zooquant.data.signature import Array
from zooquant.simulator.kernels.instructions import look_up_bytes
from zooquant.simulator.kernels.jit import LANES, SHUFFLED_BYTES, kernel
from zooquant.simulator.kernels.staging import UNSIGNED, Shape
from zooquant.simulator.kernels.vectors import allocate_on_stack, load, load_broadcast, store

INT32_LIMITS = -(2**31), 2**31 - 1
"""No clamp, for a formula that returns the bit patterns of floats."""
MIN_ROW_LENGTH = 16 * LANES
WIDTH, BYTES = 2 * LANES, 4 * LANES


def combine(
    formula: Callable[..., Any], a: Array, b: Array, parameters: Array, limits: tuple[int, int], dtype: str
) -> Array:
    """clamp(formula(a, b, parameters)) with broadcasting, in the memory order of the larger operand.

    `formula` is a `register_jitable` function of two vectors and an array, and returns integral values.
    """
    shape, order, inverse_order, (a_shape, b_shape), b_repeats = _make_plan(a.shape, a.strides, b.shape, b.strides)
    y = np.empty(shape, dtype, like=a)
    if y.size:
        flat_b = _flatten(_transpose(b, order)) if b_repeats else flatten_padded(b, order, b_shape)
        compiled = _combine(formula)
        compiled(flatten_padded(a, order, a_shape), flat_b, b_repeats, parameters, *limits, view_unsigned(y.ravel()))
    return y.transpose(inverse_order)


def look_up(table: Array, x: Array) -> Array:
    """`table` has an entry for each bit pattern of x's type, or of its upper half if that has 32 bits."""
    shape, order, inverse_order, *_ = _make_plan(x.shape, x.strides, x.shape, x.strides)
    y = np.empty(shape, table.dtype, like=x)
    is_vectorized = SHUFFLED_BYTES and x.itemsize == y.itemsize == 1 and x.size >= BYTES
    (_look_up_bytes if is_vectorized else _look_up)(
        view_unsigned(table), view_unsigned(_flatten(x.transpose(order))), view_unsigned(y.ravel())
    )
    return y.transpose(inverse_order)


@lru_cache(1024)
def _make_plan(a: Shape, a_strides: Shape, b: Shape, b_strides: Shape) -> tuple[Shape, Shape, Shape, list[Shape], int]:
    """The output shape in memory order, that permutation and its inverse, and each operand's materialized shape.

    An operand that is broadcast along the outer axes is materialized along the inner axes only. If `b` is broadcast
    along the inner axes only, it is not materialized, and the last result is the number of outputs per element.
    """
    shape = np.broadcast_shapes(a, b)
    strides = a_strides if math.prod(a) >= math.prod(b) else b_strides
    strides = (2**62,) * (len(shape) - len(strides)) + strides
    order = tuple(sorted(range(len(shape)), key=lambda axis: -abs(strides[axis])))
    shape, a, b = (tuple(((1,) * (len(shape) - len(x)) + x)[axis] for axis in order) for x in (shape, a, b))
    materialized = []
    for operand_shape in (a, b):
        outer = 0
        while outer < len(shape) and operand_shape[outer] == 1 and math.prod(shape[outer + 1 :]) >= MIN_ROW_LENGTH:
            outer += 1
        materialized.append((1,) * outer + shape[outer:])
    inner = max((axis + 1 for axis, length in enumerate(b) if length != 1), default=0)
    repeats = math.prod(shape[inner:])
    is_row_scalar = a == shape and b[:inner] == shape[:inner] and repeats >= WIDTH
    return shape, order, tuple(map(order.index, range(len(order)))), materialized, repeats if is_row_scalar else 0


def _transpose(x: Array, order: Sequence[int]) -> Array:
    return (x if x.ndim == len(order) else x.reshape((1,) * (len(order) - x.ndim) + x.shape)).transpose(order)


def _flatten(x: Array) -> Array:
    """A read-only array is copied, since it would need its own compiled kernel."""
    return (x if x.flags.carray else x.copy()).ravel()


def flatten_padded(x: Array, order: Sequence[int], shape: Shape, row_length: int = WIDTH) -> Array:
    """`x` transposed by `order`, broadcast to `shape` and flattened. A vector can be loaded at the start of any row."""
    x = _transpose(x, order)
    if x.shape != shape or min(x.size, row_length) < WIDTH:
        flat = np.empty(math.prod(shape) + WIDTH, x.dtype, like=x)[:-WIDTH]
        flat.reshape(shape)[...] = x
        return flat
    return _flatten(x)


def view_unsigned(x: Array) -> Array:
    """`x` viewed as unsigned, so that signed and unsigned types share one compiled kernel."""
    return x.view(UNSIGNED[x.itemsize])


@cache
def _combine(formula: Callable[..., Any]) -> Any:
    def combine_rows(a: Array, b: Array, b_repeats: int, parameters: Array, low: int, high: int, y: Array) -> None:
        constants = allocate_on_stack(parameters, len(parameters))  # so that their loads leave the loops
        for index in range(len(parameters)):
            constants[index] = parameters[index]
        length, a_start, b_start = b_repeats or min(len(a), len(b)), 0, 0
        for row in range(0, len(y), length):
            for start in range(0, length, WIDTH):
                offset = max(min(start, length - WIDTH), 0)  # the last vector overlaps the one before
                b_values = load_broadcast(b, b_start, WIDTH) if b_repeats else load(b, b_start + offset, WIDTH)
                value = formula(load(a, a_start + offset, WIDTH), b_values, constants)
                store(y, row + offset, value.clip(low, high), length)
            a_start, b_start = a_start + length, b_start + (1 if b_repeats else length)
            a_start, b_start = a_start if a_start < len(a) else 0, b_start if b_start < len(b) else 0

    return kernel(combine_rows)


@kernel
def _look_up(table: Array, x: Array, y: Array) -> None:
    shift = np.uint32(16 if np.iinfo(x.dtype).bits == 32 else 0)
    for index in range(len(x)):
        y[index] = table[x[index] >> shift]


@kernel
def _look_up_bytes(table: Array, x: Array, y: Array) -> None:
    entries = load(table, 0, 256)
    for start in range(0, len(x), BYTES):
        offset = min(start, len(x) - BYTES)
        store(y, offset, look_up_bytes(entries, load(x, offset, BYTES)), BYTES)
