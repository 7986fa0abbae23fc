"""The geometry that convolutions and pools share. TFLite's have two spatial axes, and SAME or VALID padding."""

from dataclasses import replace

from ai_edge_litert.schema_py_generated import Padding

from zooquant.backends.tflite.builder import GraphBuilder, UnsupportedError
from zooquant.backends.tflite.emitters.context import EmitContext
from zooquant.backends.tflite.flatbuffer import Tensor
from zooquant.backends.tflite.layout import View, get_channels_last_order
from zooquant.ir.windows import Window, has_explicit_padding


def read_image(context: EmitContext) -> tuple[Tensor, Window]:
    """The first input with channels last, and the node's window. One spatial axis becomes two."""
    if not has_explicit_padding(context.node):
        raise UnsupportedError("the padding depends on the input's shape")
    window = Window.from_node(context.node)
    x = context.read(0, get_channels_last_order(len(window.kernel) + 2))
    if len(window.kernel) != 1:
        return x, window
    kernel, strides, dilations = ((1, *values) for values in (window.kernel, window.strides, window.dilations))
    image = context.builder.reshape(x, (x.shape[0], 1, *x.shape[1:]))
    return image, Window(kernel, strides, dilations, (0, *window.begins), (0, *window.ends))


def view_image(context: EmitContext, y: Tensor) -> View:
    """The inverse of `read_image`, for the output."""
    order = get_channels_last_order(len(context.output_shape))
    return View(context.builder.reshape(y, context.get_stored_shape(order)), order)


def find_padding_mode(builder: GraphBuilder, name: str, window: Window, lengths: tuple[int, ...]) -> int | None:
    """The mode of operator `name` that gives the same windows, if there is one."""
    output_lengths = window.get_output_shape(lengths)
    if not any(window.begins) and output_lengths == remove_padding(window).get_output_shape(lengths):
        return int(Padding.VALID)
    for length, count, stride, span, begin in zip(
        lengths, output_lengths, window.strides, window.spans, window.begins, strict=True
    ):
        if count != -(-length // stride) or begin != max((count - 1) * stride + span - length, 0) // 2:
            return None
    return int(Padding.SAME) if builder.supports_padding(name, window) else None


def pad_image(builder: GraphBuilder, x: Tensor, window: Window, fill: float | None = None) -> Tensor:
    return builder.pad(x, dict(enumerate(zip(window.begins, window.ends, strict=True), 1)), fill)


def remove_padding(window: Window) -> Window:
    return replace(window, begins=(0,) * len(window.kernel), ends=(0,) * len(window.kernel))


def slice_taps(builder: GraphBuilder, x: Tensor, window: Window, spatial_axis: int) -> list[Tensor]:
    """For each kernel position along one axis, the elements of the padded `x` that it reads."""
    stride, dilation = window.strides[spatial_axis], window.dilations[spatial_axis]
    stop = x.shape[spatial_axis + 1] - window.spans[spatial_axis] + 1
    offsets = range(0, window.spans[spatial_axis], dilation)
    return [builder.slice(x, {spatial_axis + 1: range(offset, offset + stop, stride)}) for offset in offsets]
