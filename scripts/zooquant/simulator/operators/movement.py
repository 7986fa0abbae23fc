"""Data movement operators. Each is a function with ONNX's inputs and attributes."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.graph import get_constant, get_input
from zooquant.simulator.conversions import create_requantizer
from zooquant.simulator.registry import Kernel, KernelContext, register_integer_operator


def register_movement(op_type: str) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    def register(move: Callable[..., Array]) -> Callable[..., Array]:
        @register_integer_operator(op_type, keeps_scale=True)
        def lower(context: KernelContext) -> Kernel:
            convert, attrs = create_requantizer(context.inputs[0], context.output, context.target), context.attributes
            return lambda *inputs: convert(move(*inputs, **attrs))

        return move

    return register


@register_movement("Identity")
def identity(x: Array) -> Array:
    return x


@register_movement("Reshape")
def reshape(x: Array, shape: Array, allowzero: int = 0) -> Array:
    return x.reshape(
        [x.shape[axis] if length == 0 and not allowzero else length for axis, length in enumerate(shape.tolist())]
    )


@register_movement("Flatten")
def flatten(x: Array, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@register_movement("Squeeze")
def squeeze(x: Array, axes: Array | None = None) -> Array:
    return x.squeeze(None if axes is None else tuple(axes.ravel().tolist()))


@register_movement("Unsqueeze")
def unsqueeze(x: Array, axes: Array) -> Array:
    return np.expand_dims(x, tuple(axes.ravel().tolist()))


@register_movement("Transpose")
def transpose(x: Array, perm: Sequence[int] | None = None) -> Array:
    return x.transpose(perm)


@register_movement("Expand")
def expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, shape.tolist())).copy()


@register_movement("Tile")
def tile(x: Array, repeats: Array) -> Array:
    return np.tile(x, repeats)


@register_movement("Gather")
def gather(x: Array, indices: Array, axis: int = 0) -> Array:
    return x.take(indices, axis) if indices.ndim else np.moveaxis(x, axis, 0)[int(indices), ...]


@register_movement("GatherElements")
def gather_elements(x: Array, indices: Array, axis: int = 0) -> Array:
    slices = tuple(slice(None if other == axis % x.ndim else length) for other, length in enumerate(indices.shape))
    return np.take_along_axis(x[slices], indices, axis)


@register_movement("Slice")
def slice_(x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None) -> Array:
    slices = [slice(None)] * x.ndim
    for index, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis = index if axes is None else axes[index]
        # ONNX clamps a start before the first element; Python would return an empty slice.
        slices[axis] = slice(max(start, -x.shape[axis]), end, None if steps is None else int(steps[index]))
    return x[tuple(slices)]


@register_movement("DepthToSpace")
def depth_to_space(x: Array, blocksize: int, mode: str = "DCR") -> Array:
    (batch, channels, height, width), size = x.shape, blocksize
    depth = channels // size**2
    if mode == "DCR":
        blocks = x.reshape(batch, size, size, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, size, size, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * size, width * size)


@register_movement("SpaceToDepth")
def space_to_depth(x: Array, blocksize: int) -> Array:
    (batch, channels, height, width), size = x.shape, blocksize
    blocks = x.reshape(batch, channels, height // size, size, width // size, size).transpose(0, 3, 5, 1, 2, 4)
    return blocks.reshape(batch, channels * size**2, height // size, width // size)


@register_integer_operator("Split", keeps_scale=True)
def split(context: KernelContext) -> Kernel:
    axis = context.attributes.get("axis", 0)
    converters = [create_requantizer(context.inputs[0], y, context.target) for y in context.outputs]

    def run(x: Array, lengths: Array | None = None) -> list[Array]:
        lengths = np.full(len(converters), -(-x.shape[axis] // len(converters))) if lengths is None else lengths
        return [
            convert(part) for convert, part in zip(converters, np.split(x, np.cumsum(lengths[:-1]), axis), strict=True)
        ]

    return run


@register_integer_operator("Concat", operand_count=None)
def concat(context: KernelContext) -> Kernel:
    axis = context.attributes["axis"]
    converters = [create_requantizer(x, context.output, context.target) for x in context.inputs]
    return lambda *parts: np.concatenate([convert(part) for convert, part in zip(converters, parts, strict=True)], axis)


def _has_zero_fill(node: ir.Node) -> bool:
    """Any other fill value may be outside the input's range."""
    fill = get_constant(get_input(node, 2))
    return get_input(node, 2) is None or (fill is not None and not fill.any())


@register_integer_operator("Pad", keeps_scale=True, accepts=_has_zero_fill)
def pad(context: KernelContext) -> Kernel:
    convert = create_requantizer(context.inputs[0], context.output, context.target)
    mode = context.attributes.get("mode", "constant")

    def run(x: Array, pads: Array, fill: Array | None = None, axes: Array | None = None) -> Array:
        widths = np.zeros((x.ndim, 2), np.int64)
        widths[slice(None) if axes is None else axes] = pads.reshape(2, -1).T
        crop = tuple(slice(max(-begin, 0), min(end, 0) or None) for begin, end in widths.tolist())
        x, widths = convert(x[*crop, ...]), widths.clip(0)
        if mode != "constant":
            for axis in np.flatnonzero(widths.any(1)):
                x = x.take(np.pad(np.arange(x.shape[axis]), widths[axis], mode), axis)
            return x
        y = np.empty_like(x, shape=widths.sum(1) + x.shape)
        y[...] = context.output.zero_point
        y[tuple(slice(begin, -end or None) for begin, end in widths.tolist())] = x
        return y

    return run
