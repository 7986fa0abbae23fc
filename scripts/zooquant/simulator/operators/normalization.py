"""Layer normalization in integers."""

import math
from functools import lru_cache

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.graph import get_attributes, get_constant, get_input, get_static_shape, is_constant
from zooquant.simulator.fixedpoint import divide_half_up, shift_half_away
from zooquant.simulator.kernels.elementwise import WIDTH, flatten_padded, view_unsigned
from zooquant.simulator.kernels.jit import kernel
from zooquant.simulator.kernels.vectors import load, store
from zooquant.simulator.registry import Kernel, KernelContext, register_integer_operator

FRACTION_BITS, ROOT_BITS = 16, 8
MAX_NORMALIZED_SIZE = 2**15  # so that the variance of 16-bit values fits 64 bits


def _is_supported(node: ir.Node) -> bool:
    shape, parameters = get_static_shape(node.inputs[0]), [value for value in node.inputs[1:] if value is not None]
    is_small = shape is not None and math.prod(shape[get_attributes(node).get("axis", -1) :]) <= MAX_NORMALIZED_SIZE
    return is_small and len(node.outputs) == 1 and all(map(is_constant, parameters))


@register_integer_operator("LayerNormalization", accepts=_is_supported)
def layer_norm(context: KernelContext) -> Kernel:
    """Exact sums; the standard deviation has 8 fractional bits, and the quotient and the gain have 16 each."""
    x, y, axis = context.inputs[0], context.output, context.attributes.get("axis", -1)
    epsilon = context.attributes.get("epsilon", 1e-5) / x.scale**2

    def to_fixed_point(input_index: int, bits: int) -> Array:
        values = get_constant(get_input(context.node, input_index))
        scaled = np.asarray(0 if values is None else values, np.float64) / y.scale
        return np.asarray(np.ldexp(scaled.clip(-(2**22), 2**22), bits).round(), np.int64)

    gain, offset = to_fixed_point(1, FRACTION_BITS), to_fixed_point(2, 2 * FRACTION_BITS)

    @lru_cache(8)
    def get_coefficients(shape: tuple[int, ...]) -> list[Array]:
        """The gain and the offset, broadcast along the normalized axes and padded by one vector."""
        inner_shape = shape[-max(len(shape[axis:]), gain.ndim, offset.ndim) :]
        return [np.pad(np.broadcast_to(array, inner_shape).ravel(), (0, WIDTH)) for array in (gain, offset)]

    def run(values: Array, *_: Array) -> Array:
        count, result = math.prod(values.shape[axis:]), np.empty(values.shape, y.dtype, like=values)
        if values.size:
            rows = flatten_padded(values, range(values.ndim), values.shape, count)
            coefficients, output = get_coefficients(values.shape), view_unsigned(result.ravel())
            _normalize_rows(rows, count, epsilon * count**2, *coefficients, y.zero_point, *y.limits, output)
        return result

    return run


@kernel
def _normalize_rows(
    x: Array, count: int, epsilon: float, gains: Array, offsets: Array, zero_point: int, low: int, high: int, y: Array
) -> None:
    """`epsilon` and the variance are scaled by count^2."""
    for start in range(0, len(x), count):
        row, total, squares = x[start : start + count], np.int64(0), np.int64(0)
        for column in range(count):
            total, squares = total + row[column], squares + np.int64(row[column]) * np.int64(row[column])
        root = np.rint(math.sqrt(count * squares - total * total + epsilon) * 2**ROOT_BITS)
        divisor, first_coefficient = np.int64(min(max(root, 1.0), 2.0**62)), start % (len(gains) - WIDTH)
        for column in range(0, count, WIDTH):
            index = max(min(column, count - WIDTH), 0)  # the last vector overlaps the one before
            centered = load(row, index, WIDTH).astype(np.int32) * count - total
            normalized = divide_half_up(centered, 2 ** (FRACTION_BITS + ROOT_BITS), divisor).astype(np.int64)
            gain, offset = (
                load(gains, first_coefficient + index, WIDTH),
                load(offsets, first_coefficient + index, WIDTH),
            )
            value = shift_half_away(normalized * gain + offset, 2 * FRACTION_BITS).astype(np.int32) + zero_point
            store(y, start + index, value.clip(low, high), count)
