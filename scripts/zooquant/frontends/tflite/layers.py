"""Convolution, matrix multiplication, pooling, resizing and normalization."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.errors import ZooError
from zooquant.frontends.tflite.common import OPERATORS, apply_activation, get_int_list, get_shape, to_int64
from zooquant.ir.annotations import get_source_parameters
from zooquant.ir.builder import Builder
from zooquant.ir.operators.tflite import require_litert_kernel
from zooquant.passes.layout_propagation import to_channels_first, to_channels_last

Padding = str | Sequence[int]
"""SAME, VALID, or explicit (top, left, bottom, right) padding."""


@OPERATORS.register("CONV_2D")
def convert_conv_2d(
    builder: Builder, x: ir.Value, weight: ir.Value, bias: ir.Value | None = None, *, padding: Padding,
    stride_h: int, stride_w: int, dilation_h_factor: int = 1, dilation_w_factor: int = 1,
    fused_activation_function: str = "NONE", quantized_bias_type: str = "", rounding: str = "",
) -> ir.Value:  # fmt: skip
    window = _get_window_attributes(padding, [stride_h, stride_w], dilations=[dilation_h_factor, dilation_w_factor])
    return _convolve(builder, x, to_channels_first(builder, weight), bias, window, fused_activation_function, rounding)


@OPERATORS.register("DEPTHWISE_CONV_2D")
def convert_depthwise_conv_2d(
    builder: Builder, x: ir.Value, weight: ir.Value, bias: ir.Value | None = None, *, padding: Padding,
    stride_h: int, stride_w: int, dilation_h_factor: int = 1, dilation_w_factor: int = 1,
    fused_activation_function: str = "NONE", depth_multiplier: int = 0, rounding: str = "",
) -> ir.Value:  # fmt: skip
    """As in LiteRT, the depth multiplier is derived from the shapes: old files store a wrong `depth_multiplier`."""
    window = _get_window_attributes(padding, [stride_h, stride_w], dilations=[dilation_h_factor, dilation_w_factor])
    kernels = builder.op("Transpose", weight, perm=[3, 0, 1, 2])
    return _convolve(builder, x, kernels, bias, window, fused_activation_function, rounding)


@OPERATORS.register("CONV_3D")
def convert_conv_3d(
    builder: Builder, x: ir.Value, weight: ir.Value, bias: ir.Value | None = None, *, padding: Padding,
    stride_d: int, stride_h: int, stride_w: int, dilation_d_factor: int = 1, dilation_h_factor: int = 1,
    dilation_w_factor: int = 1, fused_activation_function: str = "NONE",
) -> ir.Value:  # fmt: skip
    dilations = [dilation_d_factor, dilation_h_factor, dilation_w_factor]
    window = _get_window_attributes(padding, [stride_d, stride_h, stride_w], dilations=dilations)
    kernels = builder.op("Transpose", weight, perm=[4, 3, 0, 1, 2])
    return _convolve(builder, x, kernels, bias, window, fused_activation_function)


@OPERATORS.register("TRANSPOSE_CONV")
def convert_transpose_conv(
    builder: Builder, output_shape: ir.Value, weight: ir.Value, x: ir.Value, bias: ir.Value | None = None, *,
    padding: Padding, stride_h: int, stride_w: int, fused_activation_function: str = "NONE",
    quantized_bias_type: str = "", rounding: str = "",
) -> ir.Value:  # fmt: skip
    """`padding` refers to the forward convolution from the output to the input."""
    output_size = to_int64(get_int_list(output_shape)[1:3])
    kernel = to_int64(get_shape(weight)[1:3])
    strides = to_int64([stride_h, stride_w])
    if isinstance(padding, str):
        begins = ((-(-output_size // strides) - 1) * strides + kernel - output_size).clip(0) // 2 * (padding == "SAME")
    else:
        begins = to_int64(padding[:2])
    ends = (to_int64(get_shape(x)[1:3]) - 1) * strides + kernel - begins - output_size
    y = builder.op(
        "ConvTranspose",
        _quantize_dynamically(builder, to_channels_first(builder, x), rounding),
        builder.op("Transpose", weight, perm=[3, 0, 1, 2]),
        *([bias] if bias else []),
        strides=strides.tolist(),
        pads=[*begins.tolist(), *ends.clip(0).tolist()],
        output_padding=(-ends).clip(0).tolist(),
    )
    return to_channels_last(builder, apply_activation(builder, y, fused_activation_function))


@OPERATORS.register("FULLY_CONNECTED")
def convert_fully_connected(
    builder: Builder, x: ir.Value, weight: ir.Value, bias: ir.Value | None = None, *,
    fused_activation_function: str = "NONE", keep_num_dims: bool = False, weights_format: str = "DEFAULT",
    asymmetric_quantize_inputs: bool = False, quantized_bias_type: str = "", rounding: str = "",
) -> ir.Value:  # fmt: skip
    if weights_format != "DEFAULT":
        raise ZooError(f"unsupported weights_format {weights_format}")
    units, depth = get_shape(weight)
    if bias and get_shape(bias) != [units]:
        bias = builder.op("Reshape", bias, to_int64([units]))
    keeps_rank = keep_num_dims and len(get_shape(x)) != 2
    if keeps_rank and not rounding:
        y = builder.op("Linear", x, weight, bias or np.zeros(units, np.float32))
        return apply_activation(builder, y, fused_activation_function)
    rows = x if get_shape(x)[1:] == [depth] else builder.op("Reshape", x, to_int64([-1, depth]))
    y = builder.op("Gemm", _quantize_dynamically(builder, rows, rounding), weight, *([bias] if bias else []), transB=1)
    y = apply_activation(builder, y, fused_activation_function)
    return builder.op("Reshape", y, to_int64([*get_shape(x)[:-1], units])) if keeps_rank else y


@OPERATORS.register("BATCH_MATMUL")
def convert_batch_matmul(
    builder: Builder, a: ir.Value, b: ir.Value, *, adj_x: bool = False, adj_y: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> ir.Value:  # fmt: skip
    def transpose_matrix(x: ir.Value) -> ir.Value:
        *batch, rows, columns = range(len(get_shape(x)))
        return builder.op("Transpose", x, perm=[*batch, columns, rows])

    return builder.op("MatMul", transpose_matrix(a) if adj_x else a, transpose_matrix(b) if adj_y else b)


def _make_pool_converter(op_type: str, squared: bool = False) -> Any:
    def convert_pool(
        builder: Builder, x: ir.Value, *, padding: Padding, stride_h: int, stride_w: int, filter_height: int,
        filter_width: int, fused_activation_function: str = "NONE",
    ) -> ir.Value:  # fmt: skip
        x = to_channels_first(builder, builder.op("Mul", x, x) if squared else x)
        y = builder.op(
            op_type,
            x,
            **_get_window_attributes(padding, [stride_h, stride_w], kernel_shape=[filter_height, filter_width]),
        )
        return to_channels_last(
            builder, apply_activation(builder, builder.op("Sqrt", y) if squared else y, fused_activation_function)
        )

    return convert_pool


OPERATORS.update(
    MAX_POOL_2D=_make_pool_converter("MaxPool"),
    AVERAGE_POOL_2D=_make_pool_converter("AveragePool"),
    L2_POOL_2D=_make_pool_converter("AveragePool", squared=True),
)


@OPERATORS.register("RESIZE_BILINEAR")
def convert_resize_bilinear(
    builder: Builder, x: ir.Value, size: ir.Value, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> ir.Value:
    coordinates = "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    return _resize(builder, x, get_int_list(size), mode="linear", coordinate_transformation_mode=coordinates)


@OPERATORS.register("RESIZE_NEAREST_NEIGHBOR")
def convert_resize_nearest_neighbor(
    builder: Builder, x: ir.Value, size: ir.Value, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> ir.Value:
    """ONNX rounds coordinates differently, so anything other than integer-factor repetition becomes a Gather."""

    def compute_source_indices(length: int, output_size: int) -> Array:
        corner_offset = int(align_corners and output_size > 1)
        step = np.float32(length - corner_offset) / np.float32(output_size - corner_offset)
        coordinates = (np.arange(output_size, dtype=np.float32) + np.float32(half_pixel_centers / 2)) * step
        return to_int64(np.floor(coordinates.astype(np.float64) + align_corners / 2).clip(0, length - 1))

    axes = list(zip(get_shape(x)[1:3], get_int_list(size), strict=True))
    if all(np.array_equal(compute_source_indices(old, new), np.arange(old).repeat(new // old)) for old, new in axes):
        return _resize(
            builder, x, get_int_list(size), coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        )
    for axis, (old, new) in enumerate(axes, 1):
        x = builder.op("Gather", x, compute_source_indices(old, new), axis=axis)
    return x


@OPERATORS.register("SOFTMAX")
def convert_softmax(builder: Builder, x: ir.Value, *, beta: float = 1.0) -> ir.Value:
    return builder.op("Softmax", x) if beta == 1 else builder.op("ScaledSoftmax", x, beta=float(beta))


@OPERATORS.register("LOG_SOFTMAX")
def convert_log_softmax(builder: Builder, x: ir.Value) -> ir.Value:
    y = builder.op("LogSoftmax", x)
    return require_litert_kernel(y) if get_source_parameters(x) else y


@OPERATORS.register("L2_NORMALIZATION")
def convert_l2_normalization(builder: Builder, x: ir.Value, *, fused_activation_function: str = "NONE") -> ir.Value:
    return apply_activation(builder, builder.op("UnitLength", x), fused_activation_function)


@OPERATORS.register("LOCAL_RESPONSE_NORMALIZATION")
def convert_local_response_normalization(
    builder: Builder, x: ir.Value, *, radius: int, bias: float, alpha: float, beta: float
) -> ir.Value:
    size = 2 * radius + 1  # ONNX divides alpha by it
    y = builder.op(
        "LRN", to_channels_first(builder, x), size=size, bias=float(bias), alpha=alpha * size, beta=float(beta)
    )
    return to_channels_last(builder, y)


def _get_window_attributes(padding: Padding, strides: list[int], **others: list[int]) -> dict[str, Any]:
    if isinstance(padding, str):
        return {"strides": strides, "auto_pad": "SAME_UPPER" if padding == "SAME" else None, **others}
    return {"strides": strides, "pads": list(padding), **others}


def _quantize_dynamically(builder: Builder, x: ir.Value, rounding: str) -> ir.Value:
    """Emits a hybrid layer's dynamic input quantization; `rounding` is SYMMETRIC, ASYMMETRIC or empty."""
    return builder.op("RoundToBytes", x, symmetric=float(rounding == "SYMMETRIC")) if rounding else x


def _convolve(
    builder: Builder, x: ir.Value, kernels: ir.Value, bias: ir.Value | None, window: dict[str, Any], activation: str,
    rounding: str = "",
) -> ir.Value:  # fmt: skip
    groups, remainder = divmod(get_shape(x)[-1], get_shape(kernels)[1])
    if remainder:
        raise ZooError(f"the input has {get_shape(x)[-1]} channels, but the weights expect {get_shape(kernels)[1]}")
    x = _quantize_dynamically(builder, to_channels_first(builder, x), rounding)
    y = builder.op("Conv", x, kernels, *([bias] if bias else []), group=groups, **window)
    return to_channels_last(builder, apply_activation(builder, y, activation))


def _resize(builder: Builder, x: ir.Value, size: list[int], **attributes: str) -> ir.Value:
    batch, *_, channels = get_shape(x)
    sizes, axes = (size, [2, 3]) if batch < 0 else ([batch, channels, *size], None)
    y = builder.op("Resize", to_channels_first(builder, x), None, None, to_int64(sizes), axes=axes, **attributes)
    return to_channels_last(builder, y)
