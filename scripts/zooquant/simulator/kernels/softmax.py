"""The loop of every table-based Softmax. A target supplies the tables and the final division."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numba.extending import register_jitable

from zooquant.data.signature import Array
from zooquant.simulator.kernels.elementwise import WIDTH, flatten_padded, view_unsigned
from zooquant.simulator.kernels.jit import kernel
from zooquant.simulator.kernels.vectors import load, select_max, store

BLOCK_ROWS = 4  # rows that are summed together, which hides the latency of sequential float additions


@register_jitable
def _subtract_from_max(x: Any, maximum: Any) -> Any:
    return maximum - x.astype(np.int32)


@register_jitable
def _keep_total(total: Any, _: Array) -> Any:
    return total


@dataclass(frozen=True)
class Softmax:
    """clamp(normalize(exponentials[i], prepare(sum(terms[i])))), where i = get_index(x, max(x)).

    The functions are `register_jitable`; `normalize` and `prepare` also take `parameters`. Terms are added in order.
    """

    exponentials: Array
    terms: Array
    parameters: Array
    limits: tuple[int, int]
    dtype: str
    normalize: Callable[..., Any]
    prepare: Callable[..., Any] = _keep_total
    get_index: Callable[..., Any] = _subtract_from_max

    def __call__(self, x: Array, axis: int) -> Array:
        """The result keeps the memory order of the other axes."""
        axis = range(x.ndim)[axis]
        order = sorted(range(x.ndim), key=lambda other: (other == axis, -abs(x.strides[other])))
        y = np.empty([x.shape[other] for other in order], self.dtype, like=x)
        if y.size:
            shape = BLOCK_ROWS, x.shape[axis] + WIDTH
            _compile_softmax(self.get_index, self.prepare, self.normalize)(
                flatten_padded(x, order, y.shape, x.shape[axis]), self.exponentials, self.terms, self.parameters,
                *self.limits, np.empty(shape, np.uint32, like=x), np.zeros(shape, self.exponentials.dtype, like=x),
                np.empty(WIDTH, x.dtype, like=x), view_unsigned(y.ravel()),
            )  # fmt: skip
        return y.transpose([order.index(other) for other in range(x.ndim)])


@cache
def _compile_softmax(get_index: Callable[..., Any], prepare: Callable[..., Any], normalize: Callable[..., Any]) -> Any:
    def softmax_rows(
        x: Array, exponentials: Array, terms: Array, parameters: Array, low: int, high: int,
        indices: Array, numerators: Array, maxima: Array, y: Array,
    ) -> None:  # fmt: skip
        pitch = indices.shape[1]
        length = pitch - WIDTH
        last_offset, last_start = max(length - WIDTH, 0), len(x) - length  # the last vector overlaps the one before

        def look_up_term(row: int, column: int) -> Any:
            index = indices[row, column]
            numerators[row, column] = exponentials[index]
            return terms[index]

        for first in range(0, len(x), BLOCK_ROWS * length):
            for row in range(BLOCK_ROWS):
                start = min(first + row * length, last_start)  # the last row repeats to fill its block
                largest = load(x, start + last_offset, WIDTH)
                for offset in range(0, last_offset, WIDTH):
                    largest = select_max(largest, load(x, start + offset, WIDTH))
                store(maxima, 0, largest, WIDTH)
                maximum = maxima[0]
                for lane in range(min(length, WIDTH)):
                    maximum = max(maximum, maxima[lane])
                for column in range(0, length, WIDTH):
                    offset = min(column, last_offset)
                    store(indices, row * pitch + offset, get_index(load(x, start + offset, WIDTH), maximum), WIDTH)
            t0 = t1 = t2 = t3 = terms.dtype.type(0)
            for column in range(length):
                t0, t1 = t0 + look_up_term(0, column), t1 + look_up_term(1, column)
                t2, t3 = t2 + look_up_term(2, column), t3 + look_up_term(3, column)
            for row in range(BLOCK_ROWS):
                start, divisor = min(first + row * length, last_start), prepare((t0, t1, t2, t3)[row], parameters)
                for column in range(0, length, WIDTH):
                    offset = min(column, last_offset)
                    value = normalize(load(numerators, row * pitch + offset, WIDTH), divisor, parameters)
                    store(y, start + offset, value.clip(low, high), length)

    return kernel(softmax_rows)
