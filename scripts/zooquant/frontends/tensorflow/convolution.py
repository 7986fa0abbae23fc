"""Convolution and pooling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.errors import ZooError
from zooquant.frontends.conversion import Converter
from zooquant.frontends.tensorflow.common import (
    OPERATORS,
    apply_in_nchw,
    get_spatial_entries,
    is_channels_first,
    transpose_and_reshape,
)
from zooquant.frontends.tflite import data_movement, layers
from zooquant.frontends.tflite.common import get_int_list, get_shape, require_constant, to_int64
from zooquant.ir.builder import Builder
from zooquant.passes.layout_propagation import to_channels_first, to_channels_last

AUTO_PADS = {"SAME": "SAME_UPPER", "VALID": None}


@dataclass(frozen=True)
class DilationPattern:
    """TensorFlow expresses a dilated convolution as SpaceToBatchND, a convolution and BatchToSpaceND.

    The intermediate tensors carry this in their `meta`, so that BatchToSpaceND can emit one dilated Conv.
    """

    blocks: list[int]
    build_dilated: Callable[[Array], ir.Value]
    """Builds the equivalent tensor of the dilated form from the final `crops`."""


def _get_window_attributes(
    padding: str, strides: Sequence[int], pads: Sequence[int], data_format: str
) -> dict[str, Any]:
    sides = [n for side in (0, 1) for n in get_spatial_entries("explicit_paddings", pads[side::2], data_format, 0)]
    pad_attributes: dict[str, Any] = {"pads": sides} if padding == "EXPLICIT" else {"auto_pad": AUTO_PADS[padding]}
    return {"strides": get_spatial_entries("strides", strides, data_format), **pad_attributes}


def _match_unit_axis(x: ir.Value, kernel: Sequence[int], padding: str, data_format: str) -> tuple[ir.Value, int] | None:
    """Matches a 1-D layer expressed as ExpandDims, a 2-D layer and Squeeze. Returns its input and the added axis."""
    node = x.producer()
    if node is None or node.op_type != "Unsqueeze" or data_format != "NHWC" or padding == "EXPLICIT":
        return None
    inner, axes = node.inputs
    assert inner is not None and axes is not None
    axis = get_int_list(axes)[0] % 4
    return (inner, axis) if len(get_shape(inner)) == 3 and axis in (1, 2) and kernel[axis - 1] == 1 else None


def _remove_entry(entries: Sequence[int], axis: int) -> list[int]:
    return [*entries[:axis], *entries[axis + 1 :]]


def _make_conv_converter(depthwise: bool) -> Callable[..., ir.Value]:
    def convert_conv(
        builder: Builder, x: ir.Value, weight: ir.Value, *, strides: Sequence[int], padding: str,
        explicit_paddings: Sequence[int] = (), data_format: str = "NHWC", dilations: Sequence[int] = (),
    ) -> ir.Value:  # fmt: skip
        *kernel, depth, count = get_shape(weight)
        if match := _match_unit_axis(x, kernel, padding, data_format):
            x, axis = match
            weight = transpose_and_reshape(builder, weight, range(4), _remove_entry(get_shape(weight), axis - 1))
            steps, rates = _remove_entry(strides, axis), _remove_entry(dilations, axis)
            y = convert_conv(builder, x, weight, strides=steps, padding=padding, dilations=rates)
            return builder.op("Unsqueeze", y, to_int64([axis]))
        axes, channels = range(len(kernel)), get_shape(x)[1 if is_channels_first(data_format) else -1]
        groups = max(channels // depth, 1)
        if channels > 0 and (channels != depth if depthwise else channels % depth or count % groups):
            raise ZooError(f"the input has {channels} channels, but the weights expect {depth}")
        if depthwise:
            kernels = transpose_and_reshape(
                builder, weight, [len(kernel), len(kernel) + 1, *axes], [depth * count, 1, *kernel]
            )
        else:
            kernels = transpose_and_reshape(builder, weight, [len(kernel) + 1, len(kernel), *axes])
        attributes = _get_window_attributes(padding, strides, explicit_paddings, data_format)
        attributes["group"] = depth if depthwise else groups

        def build_conv(x: ir.Value, rates: list[int]) -> ir.Value:
            return apply_in_nchw(builder, "Conv", x, data_format, kernels, dilations=rates or None, **attributes)

        y, pattern = build_conv(x, get_spatial_entries("dilations", dilations, data_format)), x.meta.get("dilated")
        is_basic = padding == "VALID" and {*strides, *dilations} == {1} and not is_channels_first(data_format)
        if pattern and is_basic and len(pattern.blocks) == len(kernel):
            y.meta["dilated"] = DilationPattern(
                pattern.blocks, lambda crops: build_conv(pattern.build_dilated(crops), pattern.blocks)
            )
        return y

    return convert_conv


OPERATORS.update(
    Conv2D=_make_conv_converter(False),
    Conv3D=_make_conv_converter(False),
    DepthwiseConv2dNative=_make_conv_converter(True),
)


@OPERATORS.register("FusedPadConv2D", "FusedResizeAndPadConv2D")
def convert_padded_convolution(
    builder: Builder, x: ir.Value, *others: ir.Value, mode: str, strides: Sequence[int], padding: str,
    resize_align_corners: bool = False,
) -> ir.Value:  # fmt: skip
    """The fusion of a bilinear resize, a MirrorPad and a Conv2D that optimize_for_inference produces."""
    *size, paddings, weight = others
    x = layers.convert_resize_bilinear(builder, x, size[0], align_corners=resize_align_corners) if size else x
    x = data_movement.convert_mirror_pad(builder, x, paddings, mode=mode) if require_constant(paddings).any() else x
    return _make_conv_converter(False)(builder, x, weight, strides=strides, padding=padding)


@OPERATORS.register("ExtractImagePatches")
def convert_patches(
    builder: Builder, x: ir.Value, *, ksizes: Sequence[int], strides: Sequence[int], rates: Sequence[int], padding: str
) -> ir.Value:
    """Supports only non-overlapping square patches, which is how YOLOv2's reorg layer is exported."""
    size = ksizes[1]
    if (
        not list(ksizes) == list(strides) == [1, size, size, 1]
        or set(rates) != {1}
        or any(n % size for n in get_shape(x)[1:3])
    ):
        raise ZooError("unsupported 'ksizes', 'strides' and 'rates': patches must be squares that tile the image")
    return apply_in_nchw(builder, "SpaceToDepth", x, "NHWC", blocksize=size)


@OPERATORS.register("SpaceToBatchND")
def convert_space_to_batch(builder: Builder, x: ir.Value, block_shape: ir.Value, paddings: ir.Value) -> ir.Value:
    blocks, y = get_int_list(block_shape), data_movement.convert_space_to_batch(builder, x, block_shape, paddings)

    def build_dilated(crops: Array) -> ir.Value:
        widths = np.pad(require_constant(paddings) - crops, [(1, len(get_shape(x)) - len(blocks) - 1), (0, 0)])
        return builder.op("Pad", x, to_int64(widths.T.ravel())) if widths.any() else x

    y.meta["dilated"] = DilationPattern(blocks, build_dilated)
    return y


@OPERATORS.register("BatchToSpaceND")
def convert_batch_to_space(builder: Builder, x: ir.Value, block_shape: ir.Value, crops: ir.Value) -> ir.Value:
    pattern: DilationPattern | None = x.meta.get("dilated")
    if pattern and pattern.blocks == get_int_list(block_shape):
        return pattern.build_dilated(require_constant(crops))
    return data_movement.convert_batch_to_space(builder, x, block_shape, crops)


@OPERATORS.register("Squeeze")
def convert_squeeze(builder: Builder, x: ir.Value, *, squeeze_dims: Sequence[int] = ()) -> ir.Value:
    match = _match_unit_axis(x, (1, 1), "", "NHWC")
    if match and [axis % 4 for axis in squeeze_dims] == [match[1]]:
        return match[0]
    return data_movement.convert_squeeze(builder, x, squeeze_dims=squeeze_dims)


@OPERATORS.register("Conv2DBackpropInput")
def convert_transposed_convolution(
    builder: Builder, output_shape: ir.Value, weight: ir.Value, x: ir.Value, *, strides: Sequence[int], padding: str,
    explicit_paddings: Sequence[int] = (), data_format: str = "NHWC", dilations: Sequence[int] = (),
) -> ir.Value:  # fmt: skip
    if set(dilations) - {1}:
        raise ZooError("unsupported attribute 'dilations' other than 1")
    window = _get_window_attributes(padding, strides, explicit_paddings, data_format)
    is_nchw = is_channels_first(data_format)
    lengths = get_int_list(output_shape)
    lengths = lengths if len(lengths) == 2 else lengths[2:] if is_nchw else lengths[1:3]
    y = layers.convert_transpose_conv(
        builder,
        builder.constant(to_int64([0, *lengths, 0])),
        transpose_and_reshape(builder, weight, [2, 0, 1, 3]),
        to_channels_last(builder, x) if is_nchw else x,
        padding=window.get("pads", padding),
        stride_h=window["strides"][0],
        stride_w=window["strides"][1],
    )
    return to_channels_first(builder, y) if is_nchw else y


def _make_pool_converter(op_type: str) -> Converter:
    def convert_pool(
        builder: Builder, x: ir.Value, *operands: ir.Value, padding: str, ksize: Sequence[int] = (),
        strides: Sequence[int] = (), explicit_paddings: Sequence[int] = (), data_format: str = "NHWC",
    ) -> ir.Value:  # fmt: skip
        """MaxPoolV2 has `ksize` and `strides` as inputs."""
        ksize, strides = map(get_int_list, operands) if operands else (ksize, strides)
        if match := _match_unit_axis(x, ksize[1:], padding, data_format):
            x, axis = match
            y = convert_pool(
                builder, x, padding=padding, ksize=_remove_entry(ksize, axis), strides=_remove_entry(strides, axis)
            )
            return builder.op("Unsqueeze", y, to_int64([axis]))
        window = _get_window_attributes(padding, strides, explicit_paddings, data_format)
        window["kernel_shape"] = get_spatial_entries("ksize", ksize, data_format)
        return apply_in_nchw(builder, op_type, x, data_format, **window)

    return convert_pool


OPERATORS.update(dict.fromkeys(["MaxPool", "MaxPoolV2", "MaxPool3D"], _make_pool_converter("MaxPool")))
OPERATORS.update(dict.fromkeys(["AvgPool", "AvgPool3D"], _make_pool_converter("AveragePool")))
