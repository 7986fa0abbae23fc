"""Convolution, matrix multiplication, pooling, resizing and normalization."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.frontends.nnapi.common import (
    apply_along_axis,
    apply_in_nhwc,
    decode_enum,
    decode_fused_activation,
    register_converter,
)
from zooquant.frontends.tflite import OPERATORS as TFLITE
from zooquant.frontends.tflite.common import get_int_list, get_shape, to_int64
from zooquant.ir.builder import Builder
from zooquant.passes.layout_propagation import to_channels_first, to_channels_last

PADDINGS = {1: "SAME", 2: "VALID"}


def _parse_window(operands: tuple[Any, ...], extra_count: int = 0) -> tuple[dict[str, Any], tuple[Any, ...]]:
    """Parses (padding, two strides, `extra_count` extra operands, activation, [layout, [two dilations]]) into TFLite
    options and the extra operands. Padding is one code or four sizes; the layout's index tells which."""
    required_count = next((index for index, operand in enumerate(operands) if isinstance(operand, bool)), len(operands))
    if required_count - extra_count not in (4, 7):
        raise ZooError("the operand count matches neither explicit nor implicit padding")
    *padding, stride_w, stride_h = operands[: required_count - extra_count - 1]
    nchw, *dilations = operands[required_count:] or (False,)
    options = {
        "padding": [padding[index] for index in (2, 0, 3, 1)]
        if padding[1:]
        else decode_enum(padding[0], PADDINGS, "padding"),
        "stride_h": stride_h,
        "stride_w": stride_w,
        "nchw": nchw,
        **dict(zip(("dilation_w_factor", "dilation_h_factor"), dilations, strict=bool(dilations))),
    }
    return options | decode_fused_activation(operands[required_count - 1]), operands[
        required_count - extra_count - 1 : required_count - 1
    ]


def _get_nhwc_shape(x: ir.Value, nchw: bool) -> list[int]:
    return [get_shape(x)[axis] for axis in ((0, 2, 3, 1) if nchw else range(4))]


@register_converter("CONV_2D")
def convert_conv_2d(builder: Builder, x: ir.Value, weight: ir.Value, bias: ir.Value, *operands: Any) -> ir.Value:
    return apply_in_nhwc(TFLITE["CONV_2D"], builder, x, weight, bias, **_parse_window(operands)[0])


@register_converter("GROUPED_CONV_2D")
def convert_grouped_conv_2d(
    builder: Builder, x: ir.Value, weight: ir.Value, bias: ir.Value, *operands: Any
) -> ir.Value:
    options, (groups,) = _parse_window(operands, extra_count=1)
    if groups * get_shape(weight)[3] != _get_nhwc_shape(x, options["nchw"])[3]:
        raise ZooError(f"the input channel count is not {groups} groups of {get_shape(weight)[3]}")
    return apply_in_nhwc(TFLITE["CONV_2D"], builder, x, weight, bias, **options)


@register_converter("DEPTHWISE_CONV_2D")
def convert_depthwise_conv_2d(
    builder: Builder, x: ir.Value, weight: ir.Value, bias: ir.Value, *operands: Any
) -> ir.Value:
    options, (multiplier,) = _parse_window(operands, extra_count=1)
    channels = multiplier * _get_nhwc_shape(x, options["nchw"])[3]
    if get_shape(weight)[::3] != [1, channels]:
        raise ZooError(f"its weights have shape {get_shape(weight)}, not [1, height, width, {channels}]")
    return apply_in_nhwc(TFLITE["DEPTHWISE_CONV_2D"], builder, x, weight, bias, **options)


@register_converter("TRANSPOSE_CONV_2D")
def convert_transpose_conv_2d(
    builder: Builder, x: ir.Value, weight: ir.Value, bias: ir.Value, *operands: Any
) -> ir.Value:
    """Implicit padding is preceded by the output shape; explicit padding determines it."""
    has_output_shape = isinstance(operands[0], ir.Value)
    options, _ = _parse_window(operands[has_output_shape:])
    if has_output_shape:
        size = to_int64(get_int_list(operands[0])[1 + options["nchw"] :][:2])
    else:
        covered = (to_int64(_get_nhwc_shape(x, options["nchw"])[1:3]) - 1) * [options["stride_h"], options["stride_w"]]
        size = covered + get_shape(weight)[1:3] - to_int64(options["padding"]).reshape(2, 2).sum(0)
    shape = builder.constant(to_int64([-1, *size, -1]))
    return apply_in_nhwc(
        lambda b, x, **keywords: TFLITE["TRANSPOSE_CONV"](b, shape, weight, x, bias, **keywords), builder, x, **options
    )


@register_converter("FULLY_CONNECTED")
def convert_fully_connected(builder: Builder, x: ir.Value, weight: ir.Value, bias: ir.Value, activation: int) -> Any:
    return TFLITE["FULLY_CONNECTED"](builder, x, weight, bias, **decode_fused_activation(activation))


@register_converter("BATCH_MATMUL", data_count=2)
def convert_batch_matmul(builder: Builder, a: ir.Value, b: ir.Value, adjoint_a: bool, adjoint_b: bool) -> Any:
    return TFLITE["BATCH_MATMUL"](builder, a, b, adj_x=adjoint_a, adj_y=adjoint_b)


def _define_pool(op_type: str) -> None:
    @register_converter(op_type)
    def convert_pool(builder: Builder, x: ir.Value, *operands: Any) -> ir.Value:
        options, (width, height) = _parse_window(operands, extra_count=2)
        return apply_in_nhwc(TFLITE[op_type], builder, x, filter_height=height, filter_width=width, **options)


def _define_resize(op_type: str) -> None:
    @register_converter(op_type)
    def convert_resize(
        builder: Builder, x: ir.Value, width: float, height: float, nchw: bool = False, align_corners: bool = False,
        half_pixel_centers: bool = False,
    ) -> ir.Value:  # fmt: skip
        """Float `width` and `height` are scale factors; integers are output sizes."""
        size = np.array([height, width], np.float32)
        if isinstance(width, float):
            size *= np.array(_get_nhwc_shape(x, nchw)[1:3], np.float32)
        options = {"nchw": nchw, "align_corners": align_corners, "half_pixel_centers": half_pixel_centers}
        return apply_in_nhwc(TFLITE[op_type], builder, x, builder.constant(to_int64(size)), **options)


for _op_type in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"):
    _define_pool(_op_type)
for _op_type in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
    _define_resize(_op_type)


@register_converter("SOFTMAX")
def convert_softmax(builder: Builder, x: ir.Value, beta: float, axis: int = -1) -> ir.Value:
    return apply_along_axis(axis, TFLITE["SOFTMAX"], builder, x, beta=beta)


@register_converter("LOG_SOFTMAX")
def convert_log_softmax(builder: Builder, x: ir.Value, beta: float, axis: int) -> ir.Value:
    return apply_along_axis(
        axis, TFLITE["LOG_SOFTMAX"], builder, x if beta == 1 else builder.op("Mul", x, np.float32(beta))
    )


@register_converter("L2_NORMALIZATION")
def convert_l2_normalization(builder: Builder, x: ir.Value, axis: int = -1) -> ir.Value:
    return apply_along_axis(axis, TFLITE["L2_NORMALIZATION"], builder, x)


@register_converter("LOCAL_RESPONSE_NORMALIZATION")
def convert_local_response_normalization(
    builder: Builder, x: ir.Value, radius: int, bias: float, alpha: float, beta: float, axis: int = -1
) -> ir.Value:
    """TFLite's operator normalizes the last axis of a rank-4 tensor."""
    shape, axis = get_shape(x), range(len(get_shape(x)))[axis]
    x = builder.op("Reshape", x, to_int64([math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]), 1]))
    options = {"radius": radius, "bias": bias, "alpha": alpha, "beta": beta}
    y = apply_in_nhwc(TFLITE["LOCAL_RESPONSE_NORMALIZATION"], builder, x, nchw=True, **options)
    return builder.op("Reshape", y, to_int64(shape))


@register_converter("INSTANCE_NORMALIZATION")
def convert_instance_normalization(
    builder: Builder, x: ir.Value, gamma: float, beta: float, epsilon: float, nchw: bool
) -> ir.Value:
    factors = (np.full(_get_nhwc_shape(x, nchw)[3], scalar, np.float32) for scalar in (gamma, beta))
    y = builder.op("InstanceNormalization", x if nchw else to_channels_first(builder, x), *factors, epsilon=epsilon)
    return y if nchw else to_channels_last(builder, y)
