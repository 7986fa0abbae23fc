"""Custom operators used by published models: TFLite's detection and audio operators, and MediaPipe's."""

import struct
from typing import Any

import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.frontends.tflite.common import OPERATORS, get_shape, to_int64
from zooquant.frontends.tflite.layers import convert_transpose_conv
from zooquant.ir.builder import Builder


@OPERATORS.register("TFLite_Detection_PostProcess")
def convert_detection_post_process(
    builder: Builder, encodings: ir.Value, scores: ir.Value, anchors: ir.Value, *, y_scale: float, x_scale: float,
    h_scale: float, w_scale: float, num_classes: int, nms_score_threshold: float, nms_iou_threshold: float,
    max_detections: int, max_classes_per_detection: int = 1, detections_per_class: int = 100,
    use_regular_nms: bool = False,
) -> list[ir.Value]:  # fmt: skip
    if get_shape(scores)[-1] - num_classes not in (0, 1):
        raise ZooError(f"num_classes is {num_classes}, but each box has {get_shape(scores)[-1]} scores")
    attributes: dict[str, Any] = {
        "scales": [float(scale) for scale in (y_scale, x_scale, h_scale, w_scale)],
        "num_classes": num_classes,
        "nms_score_threshold": float(nms_score_threshold),
        "nms_iou_threshold": float(nms_iou_threshold),
        "max_detections": max_detections,
        "max_classes_per_detection": max_classes_per_detection,
        "detections_per_class": detections_per_class,
        "use_regular_nms": int(use_regular_nms),
    }
    return builder.ops("DetectionPostProcess", 4, encodings, scores, anchors, **attributes)


@OPERATORS.register("AudioSpectrogram")
def convert_spectrogram(
    builder: Builder, x: ir.Value, *, window_size: int, stride: int, magnitude_squared: bool = False
) -> ir.Value:
    return builder.op("Spectrogram", x, window=window_size, stride=stride, squared=int(magnitude_squared))


@OPERATORS.register("Mfcc")
def convert_mfcc(
    builder: Builder, power: ir.Value, rate: ir.Value, *, upper_frequency_limit: float = 4000,
    lower_frequency_limit: float = 20, filterbank_channel_count: int = 40, dct_coefficient_count: int = 13,
) -> ir.Value:  # fmt: skip
    band = [float(lower_frequency_limit), float(upper_frequency_limit)]
    return builder.op("Mfcc", power, rate, band=band, channels=filterbank_channel_count, count=dct_coefficient_count)


@OPERATORS.register("Convolution2DTransposeBias")
def convert_transpose_conv_with_bias(
    builder: Builder, x: ir.Value, weight: ir.Value, bias: ir.Value, *, options: bytes
) -> ir.Value:
    """`options` is a C struct of padding (1 is SAME), stride_w and stride_h."""
    padding, stride_w, stride_h = struct.unpack_from("<3i", options)
    lengths = to_int64(get_shape(x)[1:3])
    kernel = to_int64(get_shape(weight)[1:3])
    strides = to_int64([stride_h, stride_w])
    output_size = lengths * strides if padding == 1 else (lengths - 1) * strides + kernel
    shape = builder.constant(to_int64([get_shape(x)[0], *output_size, get_shape(weight)[0]]))
    mode = "SAME" if padding == 1 else "VALID"
    return convert_transpose_conv(builder, shape, weight, x, bias, padding=mode, stride_h=stride_h, stride_w=stride_w)
