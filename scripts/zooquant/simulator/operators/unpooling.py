"""Pooling with a mask, and unpooling. Masks are indices, so they are never quantized."""

import math

import numpy as np

from zooquant.data.signature import Array
from zooquant.ir.windows import Window
from zooquant.simulator.conversions import create_requantizer
from zooquant.simulator.kernels.pooling import compute_window_max
from zooquant.simulator.registry import Kernel, KernelContext, register_integer_operator


@register_integer_operator("MaxPoolMask", keeps_scale=True)
def max_pool_mask(context: KernelContext) -> Kernel:
    window, convert = (
        Window.from_node(context.node),
        create_requantizer(context.inputs[0], context.output, context.target),
    )

    def run(x: Array) -> tuple[Array, Array]:
        maxima = compute_window_max(x, window)
        mask = np.zeros_like(maxima, np.int32)
        indices = np.arange(math.prod(x.shape[2:]), dtype=np.int32).reshape(x.shape[2:])
        for tap in reversed(list(np.ndindex(window.kernel))):  # so that the first maximum is written last
            axes = zip(tap, window.begins, window.strides, x.shape[2:], mask.shape[2:], strict=True)
            read, written = zip(*(_get_tap_slices(position - pad, *axis) for position, pad, *axis in axes), strict=True)
            np.copyto(mask[..., *written], indices[read], where=x[..., *read] == maxima[..., *written])
        return convert(maxima), mask

    return run


def _get_tap_slices(offset: int, stride: int, length: int, windows: int) -> tuple[slice, slice]:
    """Along one axis: the input slice that a tap at `offset` reads, and the windows in which it is not padding."""
    first = max(-(offset // stride), 0)
    end = max(min((length - 1 - offset) // stride + 1, windows), first)
    return slice(first * stride + offset, end * stride + offset, stride), slice(first, end)


@register_integer_operator("Unpool", keeps_scale=True)
def unpool(context: KernelContext) -> Kernel:
    size, convert = context.attributes["size"], create_requantizer(context.inputs[0], context.output, context.target)

    def run(x: Array, mask: Array) -> Array:
        batch, channels = x.shape[:2]
        y = np.full((batch, math.prod(size), channels), context.output.zero_point, context.output.dtype)
        indices, values = (np.moveaxis(array, 1, -1).reshape(batch, -1, channels) for array in (mask, convert(x)))
        np.put_along_axis(y, indices, values, 1)
        return np.moveaxis(y.reshape(batch, *size, channels), -1, 1)

    return run
