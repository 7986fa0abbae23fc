"""Pools, and SegNet's pooling mask and unpooling."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from ai_edge_litert.schema_py_generated import Padding

from zooquant.backends.tflite.builder import GraphBuilder, UnsupportedError, make_constant, make_indices
from zooquant.backends.tflite.emitters import windows
from zooquant.backends.tflite.emitters.context import EmitContext, register_emitter
from zooquant.backends.tflite.flatbuffer import Tensor
from zooquant.backends.tflite.layout import NHWC, View
from zooquant.ir.windows import Window


@register_emitter("MaxPool")
def emit_max_pool(context: EmitContext) -> View:
    if len(context.node.outputs) > 1:
        raise UnsupportedError("no builtin operator returns the indices")
    return windows.view_image(context, _add_max_pool(context, *windows.read_image(context)))


@register_emitter("AveragePool")
def emit_average_pool(context: EmitContext) -> View:
    builder, (x, window) = context.builder, windows.read_image(context)
    if len(window.kernel) != 2 or max(window.dilations) > 1:
        raise UnsupportedError("AVERAGE_POOL_2D has two axes and no dilation")
    if context.attributes.get("count_include_pad"):
        x, window = windows.pad_image(builder, x, window), windows.remove_padding(window)
    if (padding := windows.find_padding_mode(builder, "AVERAGE_POOL_2D", window, x.shape[1:3])) is not None:
        return windows.view_image(context, _add_pool(context, "AVERAGE_POOL_2D", x, window, padding))

    # Each window that overlaps the padding is an unpadded pool with a smaller kernel.
    def pool_region(*regions: tuple[range, int]) -> Tensor:
        indices, kernel = zip(*regions, strict=True)
        part = builder.slice(x, dict(enumerate(indices, 1)))
        return _add_pool(context, "AVERAGE_POOL_2D", part, Window(kernel, window.strides, (1, 1), (0, 0), (0, 0)))

    rows, columns = (list(_split_at_borders(window, x.shape[1:3], axis)) for axis in (0, 1))
    bands = [builder.concatenate([pool_region(row, column) for column in columns], 2) for row in rows]
    return windows.view_image(context, builder.concatenate(bands, 1))


@register_emitter("MaxPoolMask")
def emit_max_pool_mask(context: EmitContext) -> list[View]:
    """The mask is the index of the first tap that equals the maximum."""
    builder, (x, window) = context.builder, windows.read_image(context)
    y, plane_size = _add_max_pool(context, x, window), math.prod(x.shape[1:3])
    padded = windows.pad_image(builder, x, window, _get_lowest_value(x))
    pads = list(zip(window.begins, window.ends, strict=True))
    positions = np.pad(np.arange(plane_size).reshape(x.shape[1:3]), pads, constant_values=plane_size)
    no_match, mask = make_indices(np.full((1, 1, 1, 1), plane_size)), None
    for tap in np.ndindex(window.kernel):
        rows, columns = (
            range(i, i + n * step, step) for i, n, step in zip(tap, y.shape[1:], window.strides, strict=False)
        )
        is_maximum = builder.add("EQUAL", [builder.slice(padded, {1: rows, 2: columns}), y], y.shape, "bool")
        indices = make_indices(positions[np.ix_(rows, columns)][None, :, :, None])
        candidate = builder.add("SELECT_V2", [is_maximum, indices, no_match], y.shape, "int32")
        mask = builder.add("MINIMUM", [mask, candidate], y.shape, "int32") if mask else candidate
    assert mask
    return [View(y, NHWC), View(mask, NHWC)]


@register_emitter("Unpool")
def emit_unpool(context: EmitContext) -> View:
    """For disjoint windows: repeats each value over its window, and keeps the copy at the position in the mask."""
    builder, size, mask_value = context.builder, context.attributes["size"], context.node.inputs[1]
    pool = mask_value.producer() if mask_value else None
    window = Window.from_node(pool) if pool and pool.op_type == "MaxPoolMask" else None
    if not pool or not window or window.kernel != window.strides:
        raise UnsupportedError("the mask does not come from a pool with disjoint windows")
    if pool.inputs[0] is None or pool.inputs[0].shape is None or list(pool.inputs[0].shape[2:]) != list(size):
        raise UnsupportedError("the output size differs from the pool's input size")
    x, mask = context.read(0, NHWC), context.read(1, NHWC)
    for axis, (length, begin, stride) in enumerate(zip(size, window.begins, window.strides, strict=True), 1):
        sources = make_indices(((np.arange(length) + begin) // stride).clip(0, x.shape[axis] - 1))
        x, mask = builder.gather(x, sources, axis), builder.gather(mask, sources, axis)
    positions = make_indices(np.arange(math.prod(size)).reshape(1, *size, 1))
    is_selected = builder.add("EQUAL", [mask, positions], x.shape, "bool")
    zero = make_constant(np.full((1, 1, 1, 1), x.parameters.zero_point if x.parameters else 0), x.type)
    return context.add("SELECT_V2", [is_selected, x, zero], NHWC)


def _add_max_pool(context: EmitContext, x: Tensor, window: Window) -> Tensor:
    builder, is_builtin = context.builder, len(window.kernel) == 2 and max(window.dilations) == 1
    padding = windows.find_padding_mode(builder, "MAX_POOL_2D", window, x.shape[1:-1]) if is_builtin else None
    if padding is None:
        x, window = windows.pad_image(builder, x, window, _get_lowest_value(x)), windows.remove_padding(window)
    if is_builtin:
        return _add_pool(context, "MAX_POOL_2D", x, window, Padding.VALID if padding is None else padding)
    for axis in range(len(window.kernel)):
        x = _add_maximum(builder, windows.slice_taps(builder, x, window, axis))
    return x


def _add_maximum(builder: GraphBuilder, tensors: list[Tensor]) -> Tensor:
    result = tensors[0]
    for other in tensors[1:]:
        result = builder.add("MAXIMUM", [result, other], result.shape, result.type)
    return result


def _add_pool(context: EmitContext, name: str, x: Tensor, window: Window, padding: int = Padding.VALID) -> Tensor:
    shape = [x.shape[0], *window.get_output_shape(x.shape[1:3]), x.shape[3]]
    (height, width), (stride_h, stride_w) = window.kernel, window.strides
    return context.add_with_activation(
        name, [x], shape, padding=padding, strideH=stride_h, strideW=stride_w, filterHeight=height, filterWidth=width
    )


def _split_at_borders(window: Window, lengths: tuple[int, ...], axis: int) -> Iterator[tuple[range, int]]:
    """Along one axis, the input indices and the kernel length of each border window, and of all the interior ones."""
    kernel, stride, begin = window.kernel[axis], window.strides[axis], window.begins[axis]
    starts = [index * stride - begin for index in range(window.get_output_shape(lengths)[axis])]
    spans = [range(max(start, 0), min(start + kernel, lengths[axis])) for start in starts]
    if not all(spans):
        raise UnsupportedError("a window lies entirely in the padding")
    for is_interior, group in itertools.groupby(spans, lambda span: len(span) == kernel):
        run = list(group)
        yield from [(range(run[0].start, run[-1].stop), kernel)] if is_interior else ((s, len(s)) for s in run)


def _get_lowest_value(x: Tensor) -> float:
    return x.parameters.limits[0] if x.parameters else float(np.finfo(np.float32).min)
