"""Products of two quantized activations, with NumPy's `matmul` broadcasting."""

import math
from collections.abc import Callable
from functools import cached_property, lru_cache

import numpy as np

from zooquant.data.signature import Array
from zooquant.ir.windows import Window
from zooquant.simulator.kernels.gemm import Gemm, pack_gemm
from zooquant.simulator.kernels.jit import kernel
from zooquant.simulator.kernels.rescaling import OutputStage, create_rescaler
from zooquant.simulator.kernels.staging import Geometry, Shape, compute_geometry, copy_padded

MAX_DEPTH = 2**15  # so that a sum of 9-bit by 9-bit products fits 32 bits


class MatrixProduct:
    """Each pair of 8-bit or float32 matrices is one group of a GEMM whose weights are packed on every call."""

    def __init__(self, left_zero_point: int, right_zero_point: int, output: OutputStage) -> None:
        self.left_zero_point, self.right_zero_point, self.output = left_zero_point, right_zero_point, output
        self.get_plan = lru_cache(8)(self._make_plan)

    @cached_property
    def rescale(self) -> Callable[[Array], Array]:
        return create_rescaler(self.output)

    def __call__(self, a: Array, b: Array) -> Array:
        is_8_bit = a.itemsize == b.itemsize == 1
        if is_8_bit and min(a.ndim, b.ndim) > 1 and a.size and b.size and 1 < a.shape[-1] <= MAX_DEPTH:
            return self.multiply_packed(a, b)
        # Sums of up to 2^21 products of 16-bit values are exact in float64.
        left = np.subtract(a, self.left_zero_point, dtype=np.float64)
        return self.rescale(np.asarray(left @ np.subtract(b, self.right_zero_point, dtype=np.float64)))

    def multiply_packed(self, a: Array, b: Array) -> Array:
        """The row axis of the result is outermost in memory, so merging attention heads needs no copy."""
        batch, gemm, geometry = self.get_plan(a.shape, b.shape, is_float := a.dtype == np.float32)
        a, b = (
            (x if x.shape[:-2] == batch else np.broadcast_to(x, batch + x.shape[-2:])).reshape(-1, *x.shape[-2:])
            for x in (a, b)
        )
        (group_count, row_count, _), column_count = a.shape, b.shape[2]
        rows = a.swapaxes(0, 1).reshape(row_count, -1)
        staged = rows.ravel() if is_float else copy_padded(rows, geometry, np.dtype(np.int16), -self.left_zero_point, 0)
        weights = np.empty(gemm.weights.shape, gemm.weights.dtype, like=a)
        _pack_panels(b.view(np.int32) if is_float else b, self.right_zero_point, gemm.panels, weights.view(np.int32))
        y = np.empty((len(geometry.starts), group_count * column_count), self.output.bits_type, like=a)
        gemm(staged, geometry.starts, geometry.taps, y, weights)
        result = y[:row_count].view(self.output.dtype).reshape(row_count, group_count, column_count)
        return result.swapaxes(0, 1).reshape(*batch, row_count, column_count)

    def _make_plan(self, a: Shape, b: Shape, is_float: bool) -> tuple[Shape, Gemm, Geometry]:
        """The broadcast batch shape, a GEMM with placeholder weights, and the geometry of the left operand."""
        if a[-1] != b[-2]:
            raise ValueError(f"cannot multiply matrices of shapes {a} and {b}")
        batch = np.broadcast_shapes(a[:-2], b[:-2])
        group_count, (row_count, depth) = math.prod(batch), a[-2:]
        weights = np.zeros((group_count * b[-1], 1, depth), np.float32 if is_float else np.int16)
        gemm = pack_gemm(weights, np.zeros((), np.float32 if is_float else np.int32), group_count, depth, self.output)
        return batch, gemm, compute_geometry((row_count, group_count * depth), Window((), (), (), (), ()))


@kernel
def _pack_panels(b: Array, zero_point: int, panels: Array, weights: Array) -> None:
    """Fill `weights` [panel, word, lane] from `b` [group, depth, column], with words or pairs of `b - zero_point`."""
    (_, depth, column_count), has_words = b.shape, np.iinfo(b.dtype).bits == 32
    for panel in range(len(panels)):
        group, first_column = divmod(panels[panel, 1], column_count)
        columns = b[group, :, first_column:]
        for word in range(weights.shape[1]):
            words, lanes = weights[panel, word], range(np.uint64(min(weights.shape[2], columns.shape[1])))
            if has_words:
                for lane in lanes:
                    words[lane] = columns[word, lane]
            else:
                even, odd = columns[2 * word], columns[min(2 * word + 1, depth - 1)]
                odd_factor = 2**16 if 2 * word + 1 < depth else 0
                for lane in lanes:
                    words[lane] = ((even[lane] - zero_point) & 0xFFFF) + (odd[lane] - zero_point) * odd_factor
