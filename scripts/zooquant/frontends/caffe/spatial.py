"""Pooling, upsampling and local normalization."""

from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.frontends.caffe.common import OPERATORS, expand_per_axis, parse_enum
from zooquant.frontends.conversion import SourceNode
from zooquant.frontends.nchw_ops import get_shape, reshape, resize, scale_and_shift, to_ints
from zooquant.ir.builder import Builder


@OPERATORS.register("Pooling")
def convert_pooling(
    builder: Builder,
    x: ir.Value,
    *,
    node: SourceNode,
    pool: str = "MAX",
    global_pooling: bool = False,
    kernel_size: Any = None,
    kernel_h: int | None = None,
    kernel_w: int | None = None,
    stride: Any = None,
    stride_h: int | None = None,
    stride_w: int | None = None,
    pad: Any = None,
    pad_h: int | None = None,
    pad_w: int | None = None,
    round_mode: str = "CEIL",
    ceil_mode: bool = True,
) -> ir.Value | list[ir.Value]:
    """A second top is the argmax mask. `ceil_mode` is the name of `round_mode` in some forks."""
    lengths, is_max = to_ints(get_shape(x)[2:]), parse_enum("pool", pool, "MAX", "AVE") == "MAX"
    kernel = lengths if global_pooling else to_ints(expand_per_axis(kernel_size, kernel_h, kernel_w, 0))
    strides = to_ints(expand_per_axis(stride, stride_h, stride_w, 1))
    pads = to_ints(expand_per_axis(pad, pad_h, pad_w, 0))
    if min(*kernel, *strides) < 1 or (pads >= kernel).any():
        raise ZooError(f"kernel {kernel.tolist()}, stride {strides.tolist()} and pad {pads.tolist()} do not fit")
    span, extra_pads = lengths + 2 * pads - kernel, 0 * pads
    if ceil_mode and parse_enum("round_mode", round_mode, "CEIL", "FLOOR") == "CEIL":
        extra_pads = -span % strides
    if (span + extra_pads < 0).any() or (not pads.any() and (extra_pads >= kernel).any()):
        raise ZooError(f"on an input of {lengths.tolist()}, its last window is empty")
    extra_pads[span + extra_pads >= lengths + pads] = 0  # Caffe drops a window that starts in the padding
    window = {"kernel_shape": kernel.tolist(), "strides": strides.tolist()}
    if is_max and len(node.outputs) == 2:
        return builder.ops("MaxPoolMask", 2, x, pads=[*pads.tolist(), *(pads + extra_pads).tolist()], **window)
    if not span.any() and not pads.any():
        return builder.op("GlobalMaxPool" if is_max else "GlobalAveragePool", x)
    window |= {"pads": pads.tolist() * 2, "ceil_mode": int(extra_pads.any())}
    return builder.op("MaxPool", x, **window) if is_max else builder.op("AveragePool", x, count_include_pad=1, **window)


@OPERATORS.register("SPP")
def convert_spp(builder: Builder, x: ir.Value, *, node: SourceNode, pyramid_height: int, pool: str = "MAX") -> ir.Value:
    levels, lengths = [], to_ints(get_shape(x)[2:])
    for level in range(pyramid_height):
        kernel = -(-lengths // 2**level)
        pad = (kernel * 2**level - lengths + 1) // 2
        y = convert_pooling(builder, x, node=node, pool=pool, kernel_size=[*kernel], stride=[*kernel], pad=[*pad])
        assert isinstance(y, ir.Value)
        levels.append(y if pyramid_height == 1 else builder.op("Flatten", y))
    return builder.op("Concat", *levels, axis=1)


@OPERATORS.register("ROIPooling")
def convert_roi_pooling(
    builder: Builder, x: ir.Value, regions: ir.Value, *, pooled_h: int, pooled_w: int, spatial_scale: float = 1
) -> ir.Value:
    rows = reshape(builder, regions, [-1, 5])
    return builder.op("MaxRoiPool", x, rows, pooled_shape=[pooled_h, pooled_w], spatial_scale=float(spatial_scale))


@OPERATORS.register("Upsample")
def convert_upsample(
    builder: Builder,
    x: ir.Value,
    mask: ir.Value | None = None,
    *,
    scale: float = 2,
    scale_h: int | None = None,
    scale_w: int | None = None,
    pad_out_h: bool = False,
    pad_out_w: bool = False,
    upsample_h: int | None = None,
    upsample_w: int | None = None,
) -> ir.Value:
    """SegNet's unpooling if `mask` is present; otherwise the nearest-neighbour resize of converted Darknet models."""
    axes = zip(get_shape(x)[2:], expand_per_axis(scale, scale_h, scale_w, 2), (pad_out_h, pad_out_w), strict=True)
    size = (
        [upsample_h, upsample_w] if upsample_h and upsample_w else [int(n * factor) - trim for n, factor, trim in axes]
    )
    if mask is None:
        return resize(builder, x, size, "nearest", "asymmetric")
    if get_shape(mask) != get_shape(x):
        raise ZooError(f"mask shape {list(get_shape(mask))} differs from input shape {list(get_shape(x))}")
    return builder.op("Unpool", x, builder.op("Cast", mask, to=ir.DataType.INT32), size=size)


@OPERATORS.register("Interp")
def convert_interp(
    builder: Builder,
    x: ir.Value,
    reference: ir.Value | None = None,
    *,
    height: int = 0,
    width: int = 0,
    zoom_factor: int = 1,
    shrink_factor: int = 1,
    pad_beg: int = 0,
    pad_end: int = 0,
) -> ir.Value:
    """The bilinear resize of DeepLab and PSPNet. `pad_beg` and `pad_end` are negative and crop the input."""
    if pad_beg or pad_end:
        x = builder.op("Pad", x, to_ints([0, 0, pad_beg, pad_beg, 0, 0, pad_end, pad_end]))
    scaled = [(length - 1) // shrink_factor * zoom_factor + 1 for length in get_shape(x)[2:]]
    size = get_shape(reference)[2:] if reference else (height, width) if height and width else scaled
    return resize(builder, x, size, "linear", "align_corners")


@OPERATORS.register("LRN")
def convert_lrn(
    builder: Builder,
    x: ir.Value,
    *,
    local_size: int = 5,
    alpha: float = 1,
    beta: float = 0.75,
    k: float = 1,
    norm_region: str = "ACROSS_CHANNELS",
) -> ir.Value:
    if parse_enum("norm_region", norm_region, "ACROSS_CHANNELS", "WITHIN_CHANNEL") == "ACROSS_CHANNELS":
        return builder.op("LRN", x, size=local_size, alpha=float(alpha), beta=float(beta), bias=float(k))
    window = {"kernel_shape": [local_size] * 2, "pads": [local_size // 2] * 4}
    mean_square = builder.op("AveragePool", builder.op("Mul", x, x), count_include_pad=1, **window)
    # Caffe ignores `k` in this mode.
    return builder.op("Mul", x, builder.op("Pow", scale_and_shift(builder, mean_square, alpha, 1), np.float32(-beta)))


@OPERATORS.register("MVN")
def convert_mvn(
    builder: Builder, x: ir.Value, *, normalize_variance: bool = True, across_channels: bool = False, eps: float = 1e-9
) -> ir.Value:
    axes = to_ints(range(1 if across_channels else 2, len(get_shape(x))))
    centred = builder.op("Sub", x, builder.op("ReduceMean", x, axes))
    if not normalize_variance:
        return centred
    deviation = builder.op("Sqrt", builder.op("ReduceMean", builder.op("Mul", centred, centred), axes))
    return builder.op("Div", centred, builder.op("Add", deviation, np.float32(eps)))
