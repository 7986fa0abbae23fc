"""Convolution, pooling and resizing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.frontends.conversion import SourceNode
from zooquant.frontends.nchw_ops import get_shape, resize, shuffle_channels, to_ints
from zooquant.frontends.paddle.operands import (
    OPERATORS,
    TensorList,
    apply_in_nchw,
    cast,
    check_attributes,
    get_int_list,
    require_constant,
)
from zooquant.ir.builder import Builder


def _compute_pads(
    x: ir.Value, kernel: Sequence[int], strides: list[int], paddings: list[int], algorithm: str
) -> list[int]:
    """Returns pads in ONNX's order. `paddings` has one value or one pair per axis."""
    if algorithm == "SAME":
        totals = (-(-to_ints(get_shape(x)[2:]) // strides) * strides - strides + kernel - get_shape(x)[2:]).clip(0)
        return [*(totals // 2).tolist(), *(totals - totals // 2).tolist()]
    if algorithm == "VALID":
        return [0] * 2 * len(kernel)
    return paddings * 2 if len(paddings) == len(kernel) else paddings[::2] + paddings[1::2]


@OPERATORS.register("conv2d", "depthwise_conv2d", "conv3d")
def convert_convolution(
    builder: Builder,
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None = None,
    *,
    strides: list[int],
    paddings: list[int],
    dilations: list[int] | None = None,
    groups: int = 1,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> ir.Value:
    def build_layer(x: ir.Value) -> ir.Value:
        if get_shape(x)[1] != get_shape(weight)[1] * groups:
            raise ZooError(
                f"its input has {get_shape(x)[1]} channels, but its weights take {get_shape(weight)[1] * groups}"
            )
        pads = _compute_pads(x, get_shape(weight)[2:], strides, paddings, padding_algorithm)
        rates = None if padding_algorithm == "SAME" else dilations  # Paddle resets them
        return builder.op("Conv", x, weight, bias, strides=strides, pads=pads, dilations=rates, group=groups)

    return apply_in_nchw(builder, x, data_format, build_layer)


@OPERATORS.register("conv2d_transpose", "depthwise_conv2d_transpose")
def convert_transposed_convolution(
    builder: Builder,
    x: ir.Value,
    weight: ir.Value,
    size: ir.Value | None = None,
    bias: ir.Value | None = None,
    *,
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    output_padding: list[int] | None = None,
    groups: int = 1,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> ir.Value:
    def build_layer(x: ir.Value) -> ir.Value:
        pads = _compute_pads(x, get_shape(weight)[2:], strides, paddings, padding_algorithm)
        rates = [1, 1] if padding_algorithm == "SAME" else dilations
        min_size = (
            (to_ints(get_shape(x)[2:]) - 1) * strides
            + (to_ints(get_shape(weight)[2:]) - 1) * rates
            + 1
            - pads[:2]
            - pads[2:]
        )
        extra_padding = (get_int_list(size) - min_size).tolist() if get_int_list(size) else output_padding or None
        window = {"strides": strides, "pads": pads, "dilations": rates, "output_padding": extra_padding}
        return builder.op("ConvTranspose", x, weight, bias, group=groups, **window)

    return apply_in_nchw(builder, x, data_format, build_layer)


@OPERATORS.register("deformable_conv")
def convert_deformable_convolution(
    builder: Builder,
    x: ir.Value,
    offsets: ir.Value,
    weight: ir.Value,
    mask: ir.Value | None = None,
    *,
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    groups: int = 1,
    deformable_groups: int = 1,
    im2col_step: int = 1,
) -> ir.Value:
    window = {"strides": strides, "pads": paddings * 2, "dilations": dilations}
    return builder.op(
        "DeformConv", x, weight, offsets, None, mask, group=groups, offset_group=deformable_groups, **window
    )


@OPERATORS.register("pool2d", "pool3d")
def convert_pool(
    builder: Builder,
    x: ir.Value,
    size: ir.Value,
    *,
    pooling_type: str,
    strides: list[int],
    paddings: list[int],
    global_pooling: bool = False,
    adaptive: bool = False,
    ceil_mode: bool = False,
    exclusive: bool = True,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> ir.Value:
    check_attributes(pooling_type=(pooling_type, "max", "avg"))
    op_type, kernel = "MaxPool" if pooling_type == "max" else "AveragePool", get_int_list(size)

    def build_layer(x: ir.Value) -> ir.Value:
        if global_pooling or (adaptive and max(kernel) == 1):
            return builder.op(f"Global{op_type}", x)
        if adaptive:
            return _build_adaptive_pool(builder, x, op_type, kernel)
        pads = to_ints(_compute_pads(x, kernel, strides, paddings, padding_algorithm)).reshape(2, -1)
        lengths = get_shape(x)[2:]
        window = np.minimum(kernel, lengths + pads.sum(0))  # Paddle allows a window larger than the input
        if ceil_mode and (-((window - lengths - pads.sum(0)) // strides) * strides >= lengths + pads[0]).any():
            raise ZooError(f"on an input of {list(lengths)}, its last window holds only padding")
        attributes = {"kernel_shape": window.tolist(), "strides": strides, "pads": pads.ravel().tolist()}
        count_include_pad = None if exclusive or pooling_type == "max" else 1
        return builder.op(op_type, x, ceil_mode=int(ceil_mode), count_include_pad=count_include_pad, **attributes)

    return apply_in_nchw(builder, x, data_format, build_layer)


def _build_adaptive_pool(builder: Builder, x: ir.Value, op_type: str, size: list[int]) -> ir.Value:
    if not (to_ints(get_shape(x)[2:]) % size).any():
        kernel = (to_ints(get_shape(x)[2:]) // size).tolist()
        return builder.op(op_type, x, kernel_shape=kernel, strides=kernel)
    for axis, count in enumerate(size, 2):  # the windows differ in length, so each is reduced separately
        length, reduction = get_shape(x)[axis], "ReduceMax" if op_type == "MaxPool" else "ReduceMean"
        bounds = [
            (to_ints(index * length // count), to_ints(-(-(index + 1) * length // count))) for index in range(count)
        ]
        parts = [
            builder.op(reduction, builder.op("Slice", x, *bound, to_ints(axis)), to_ints(axis)) for bound in bounds
        ]
        x = builder.op("Concat", *parts, axis=axis)
    return x


@OPERATORS.register("max_pool2d_with_index")
def convert_max_pool_with_index(
    builder: Builder,
    x: ir.Value,
    *,
    kernel_size: list[int],
    strides: list[int],
    paddings: list[int],
    global_pooling: bool = False,
    adaptive: bool = False,
    ceil_mode: bool = False,
) -> list[ir.Value]:
    """With `adaptive`, no mask is returned."""
    check_attributes(ceil_mode=(ceil_mode, False), global_pooling=(global_pooling, False))
    if adaptive:
        return [_build_adaptive_pool(builder, x, "MaxPool", kernel_size)]
    return builder.ops("MaxPoolMask", 2, x, kernel_shape=kernel_size, strides=strides, pads=paddings * 2)


@OPERATORS.register("unpool")
def convert_unpool(
    builder: Builder,
    x: ir.Value,
    mask: ir.Value,
    size: ir.Value | None,
    *,
    ksize: list[int],
    strides: list[int],
    padding: list[int],
    unpooling_type: str = "max",
) -> ir.Value:
    min_size = (to_ints(get_shape(x)[2:]) - 1) * strides - 2 * to_ints(padding) + ksize
    return builder.op("Unpool", x, cast(builder, mask, "int32"), size=get_int_list(size)[-2:] or min_size.tolist())


@OPERATORS.register("nearest_interp", "linear_interp", "bilinear_interp", "trilinear_interp", "bicubic_interp")
def convert_interpolate(
    builder: Builder,
    x: ir.Value,
    size: ir.Value | None,
    lengths: TensorList | None,
    factors: ir.Value | None,
    *,
    node: SourceNode,
    scale: Any = 0,
    out_d: int = -1,
    out_h: int = -1,
    out_w: int = -1,
    align_corners: bool = True,
    align_mode: int = 1,
    interp_method: str = "",
    data_format: str = "NCHW",
    data_layout: str | None = None,
) -> ir.Value:
    mode = next(mode for mode in ("nearest", "linear", "cubic") if mode in node.op_type)
    centred = mode == "cubic" or (mode == "linear" and align_mode == 0)
    coordinates = "align_corners" if align_corners else "half_pixel" if centred else "asymmetric"
    rounding = "round_prefer_ceil" if align_corners else "floor"

    def build_layer(x: ir.Value) -> ir.Value:
        count, scales = len(get_shape(x)[2:]), require_constant(factors) if factors else np.ravel(scale)
        output_size = get_int_list(lengths or size)
        if not output_size and scales.size and scales.min() > 0:
            scales = np.broadcast_to(scales, count).astype(np.float32)
            exact = to_ints(get_shape(x)[2:]).astype(np.float32) * scales
            output_size = exact.astype(int).tolist()
            if isinstance(scale, list) and not align_corners and (exact != output_size).any():  # Paddle uses the factor
                attributes = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
                return builder.op("Resize", x, None, np.array([1, 1, *scales], np.float32), **attributes)
        output_size = output_size or [out_d, out_h, out_w][-count:]
        return resize(builder, x, output_size, mode, coordinates, nearest_mode=rounding)

    return apply_in_nchw(builder, x, data_layout or data_format, build_layer)


@OPERATORS.register("grid_sample")
def convert_grid_sample(
    builder: Builder,
    x: ir.Value,
    grid: ir.Value,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = True,
) -> ir.Value:
    attributes = {"mode": mode.removeprefix("bi"), "padding_mode": padding_mode, "align_corners": int(align_corners)}
    return builder.op("GridSample", x, grid, **attributes)


@OPERATORS.register("pixel_shuffle")
def convert_pixel_shuffle(builder: Builder, x: ir.Value, *, upscale_factor: int, data_format: str = "NCHW") -> ir.Value:
    return apply_in_nchw(
        builder, x, data_format, lambda x: builder.op("DepthToSpace", x, blocksize=upscale_factor, mode="CRD")
    )


@OPERATORS.register("channel_shuffle")
def convert_channel_shuffle(builder: Builder, x: ir.Value, *, groups: int, data_format: str = "NCHW") -> ir.Value:
    return apply_in_nchw(builder, x, data_format, lambda x: shuffle_channels(builder, x, groups))
