"""Convolutions and matrix products."""

import math
from dataclasses import replace

import numpy as np
from ai_edge_litert.schema_py_generated import Padding

from zooquant.backends.tflite.builder import GraphBuilder, UnsupportedError, make_constant, make_indices, skip_reshapes
from zooquant.backends.tflite.emitters import windows
from zooquant.backends.tflite.emitters.context import EmitContext, register_emitter
from zooquant.backends.tflite.flatbuffer import Tensor
from zooquant.backends.tflite.layout import NHWC, View, move_axis_last
from zooquant.data.signature import Array
from zooquant.ir.graph import is_constant
from zooquant.ir.table import QuantizationParameters
from zooquant.ir.weights import get_group_count, has_weights, to_rows
from zooquant.ir.windows import Window


@register_emitter("Conv")
def emit_convolution(context: EmitContext) -> View:
    x, window = windows.read_image(context)
    if not is_constant(context.node.inputs[1]) and len(context.output_shape) == len(NHWC):
        return windows.view_image(context, _add_convolution(context, x, context.read(1, NHWC), window))
    return windows.view_image(context, _convolve(context, x, _get_kernels(context, window), window))


@register_emitter("ConvTranspose")
def emit_transposed_convolution(context: EmitContext) -> View:
    builder, (x, window) = context.builder, windows.read_image(context)
    kernels, lengths = _get_kernels(context, window), x.shape[1:-1]
    output_lengths = ((1,) * len(lengths) + context.output_shape[2:])[-len(lengths) :]
    is_builtin = len(lengths) == 2 and builder.supports_transposed_window(window, lengths[0])
    if not is_builtin or get_group_count(context.node) > 1 or max(window.dilations) > 1 or min(window.begins) < 0:
        # The mirrored kernel over the input with zeros between its elements.
        x = _insert_zeros(builder, x, window.strides)
        begins = tuple(span - 1 - begin for span, begin in zip(window.spans, window.begins, strict=True))
        ends = np.add(output_lengths, window.begins) - x.shape[1:-1]
        mirrored = replace(window, strides=(1,) * len(lengths), begins=begins, ends=tuple(ends.tolist()))
        flipped = np.flip(kernels, tuple(range(1, len(lengths) + 1)))
        return windows.view_image(context, _convolve(context, x, flipped, mirrored))
    strides, begins_array = np.array(window.strides), np.array(window.begins)
    overlap = np.subtract(window.kernel, strides)
    is_same = np.array_equal(output_lengths, lengths * strides) and (begins_array == overlap.clip(0) // 2).all()
    full_lengths = output_lengths if is_same else np.maximum(lengths * strides + overlap, begins_array + output_lengths)
    shape = [x.shape[0], *map(int, full_lengths), len(kernels)]
    y = context.add_with_activation(
        "TRANSPOSE_CONV",
        [make_indices(shape), _make_weights(context, kernels), x, _make_bias(context, len(kernels))],
        shape,
        padding=Padding.SAME if is_same else Padding.VALID,
        strideH=window.strides[0],
        strideW=window.strides[1],
    )
    kept = {axis + 1: range(begin, begin + output_lengths[axis]) for axis, begin in enumerate(window.begins)}
    return windows.view_image(context, y if is_same else builder.slice(y, kept))


@register_emitter("Gemm", "Linear")
def emit_fully_connected(context: EmitContext) -> View:
    rows, view = _get_rows(context), context.get_view(0)
    order = move_axis_last(view.order, -1)
    x, shape = view.materialize(context.builder, order), context.get_stored_shape(order)
    source, columns = _skip_flattening_transpose(x)
    weights = _make_weights(context, rows if columns is None else rows[:, columns])
    keeps_rank = len(shape) > 2 and columns is None
    result_shape = shape if keeps_rank else [math.prod(shape[:-1]), shape[-1]]
    inputs = [x if keeps_rank else source, weights, _make_bias(context, len(rows))]
    y = context.add_with_activation("FULLY_CONNECTED", inputs, result_shape, keepNumDims=keeps_rank)
    return View(context.builder.reshape(y, shape), order)


@register_emitter("MatMul")
def emit_batch_matmul(context: EmitContext) -> View:
    builder, (left, right) = context.builder, (context.get_view(0), context.get_view(1))
    left = left.reshape(builder, (1, *left.shape)) if len(left.shape) == 1 else left
    right = right.reshape(builder, (*right.shape, 1)) if len(right.shape) == 1 else right
    shape = [*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1]]
    rank, is_adjoint = len(shape), right.order[-1] == len(right.order) - 2
    right_order = [*range(rank - 2), rank - 1, rank - 2] if is_adjoint else range(rank)
    inputs = [left.materialize(builder, range(rank)), right.materialize(builder, right_order)]
    y = builder.add("BATCH_MATMUL", inputs, shape, context.output_type, adjY=is_adjoint)
    y = context.clamp(y, context.kernel.clamp if context.kernel else None)
    return View.from_tensor(builder.reshape(y, context.output_shape))


def _convolve(context: EmitContext, x: Tensor, kernels: Array, window: Window) -> Tensor:
    """`kernels` are [output channel, *spatial axes, input channel of the group]."""
    builder, group_count = context.builder, x.shape[-1] // kernels.shape[-1]
    while len(window.kernel) > 2:
        # The taps of the first spatial axis become channels within each group, and its positions the batch.
        x, window = windows.pad_image(builder, x, window), windows.remove_padding(window)
        taps = windows.slice_taps(builder, x, window, 0)
        batch, length, *lengths, channels = taps[0].shape
        stacked = builder.concatenate([builder.reshape(t, _split_last(t, channels // group_count)) for t in taps], 1)
        x = builder.reshape(stacked, [batch * length, *lengths, channels * len(taps)])
        kernels = np.moveaxis(kernels, 1, -2).reshape(len(kernels), *kernels.shape[2:-1], -1)
        window = Window(*(values[1:] for values in vars(window).values()))
    return _add_convolution(context, x, kernels, window)


def _split_last(x: Tensor, length: int) -> list[int]:
    return [math.prod(x.shape) // length, length]


def _add_convolution(context: EmitContext, x: Tensor, kernels: Array | Tensor, window: Window) -> Tensor:
    builder, channel_count = context.builder, kernels.shape[0]
    shape = [x.shape[0], *window.get_output_shape(x.shape[1:3]), channel_count]
    if (padding := windows.find_padding_mode(builder, "CONV_2D", window, x.shape[1:3])) is None:
        x, padding = windows.pad_image(builder, x, window), Padding.VALID
    options = {"padding": padding, "strideH": window.strides[0], "strideW": window.strides[1]}
    options |= {"dilationHFactor": window.dilations[0], "dilationWFactor": window.dilations[1]}
    weights, name = kernels if isinstance(kernels, Tensor) else _make_weights(context, kernels), "CONV_2D"
    if kernels.shape[-1] == 1 and x.shape[-1] > 1:
        scales, weights = weights.channel_scales, builder.transpose(weights, (3, 1, 2, 0))
        weights.channel_scales, weights.channel_axis = scales, 0 if scales is None else 3
        name, options["depthMultiplier"] = "DEPTHWISE_CONV_2D", channel_count // x.shape[-1]
    return context.add_with_activation(name, [x, weights, _make_bias(context, channel_count)], shape, **options)


def _insert_zeros(builder: GraphBuilder, x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Appends `stride - 1` zeros to each element along each spatial axis."""
    for axis, stride in enumerate(strides, 1):
        before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
        padded = builder.pad(builder.reshape(x, [math.prod(before), 1, math.prod(after)]), {1: (0, stride - 1)})
        x = builder.reshape(padded, [*before[:-1], before[-1] * stride, *after])
    return x


def _skip_flattening_transpose(x: Tensor) -> tuple[Tensor, Array | None]:
    """If a transpose only permutes the elements of each row of `x`: its input, and the row index of each column."""
    source, row_length = skip_reshapes(x), x.shape[-1]
    if source.producer and source.producer.name == "TRANSPOSE":
        original, permutation = source.producer.inputs
        assert original and permutation and permutation.data is not None
        for first_axis in range(len(source.shape)):
            leading, trailing = np.split(permutation.data, [first_axis])
            if math.prod(source.shape[first_axis:]) == row_length and leading.tolist() == [*range(first_axis)]:
                columns = np.arange(row_length).reshape(source.shape[first_axis:])
                return original, columns.transpose(np.argsort(trailing)).ravel()
    return source, None


def _get_rows(context: EmitContext) -> Array:
    if not has_weights(context.node):
        raise UnsupportedError("the weights and the bias are not plain constants")
    return to_rows(context.node, context.kernel.constants[1].values if context.kernel else context.require_parameter(1))


def _get_kernels(context: EmitContext, window: Window) -> Array:
    rows = _get_rows(context)
    return np.moveaxis(rows.reshape(len(rows), -1, *window.kernel), 1, -1)


def _make_weights(context: EmitContext, values: Array) -> Tensor:
    """The first axis of `values` is the output channel."""
    if not context.kernel:
        return make_constant(values, "float32")
    quantized = context.kernel.constants[1]
    if quantized.zero_point or values.dtype != np.int8:
        raise UnsupportedError("the weights are not symmetric int8")
    weights = make_constant(values, quantized.parameters)
    weights.channel_scales = quantized.scale if quantized.scale.size > 1 else None
    return weights


def _make_bias(context: EmitContext, channel_count: int) -> Tensor:
    """LiteRT requires one, in int64 for int16 inputs."""
    if not context.kernel:
        bias = context.get_parameter(2)
        return make_constant(np.zeros(channel_count) if bias is None else bias, "float32")
    x, constants = context.kernel.inputs[0], context.kernel.constants
    scales = np.float32(x.scale) * constants[1].scale.ravel()
    parameters = QuantizationParameters("int32" if x.bits == 8 else "int64", float(scales[0]))
    tensor = make_constant(constants[2].values if 2 in constants else np.zeros(channel_count), parameters)
    tensor.channel_scales = scales if scales.size > 1 else None
    return tensor
