"""Bounding-box operators. Their IR forms take NCHW feature maps, with the batch indices as the last input."""

import numpy as np
import onnx_ir as ir

from zooquant.frontends.nnapi.common import decode_enum, register_converter
from zooquant.frontends.tflite.common import cast, get_shape, to_int64
from zooquant.frontends.tflite.custom import convert_detection_post_process
from zooquant.ir.builder import Builder
from zooquant.ir.operators.proposals import DECAYS, get_adjacent_float32
from zooquant.passes.layout_propagation import to_channels_first, to_channels_last


def _to_nchw(builder: Builder, x: ir.Value, nchw: bool) -> ir.Value:
    return x if nchw else to_channels_first(builder, x)


@register_converter("AXIS_ALIGNED_BBOX_TRANSFORM", data_count=4)
def convert_box_transform(
    builder: Builder, boxes: ir.Value, deltas: ir.Value, batch_indices: ir.Value, sizes: ir.Value
) -> ir.Value:
    return builder.op("BoxTransform", boxes, deltas, sizes, batch_indices)


@register_converter("GENERATE_PROPOSALS", data_count=4)
def convert_generate_proposals(
    builder: Builder, scores: ir.Value, deltas: ir.Value, anchors: ir.Value, sizes: ir.Value, stride_h: float,
    stride_w: float, candidates: int, max_detections: int, threshold: float, min_size: float, nchw: bool,
) -> list[ir.Value]:  # fmt: skip
    return builder.ops(
        "BoxProposals", 3, _to_nchw(builder, scores, nchw), _to_nchw(builder, deltas, nchw), anchors, sizes,
        strides=[stride_h, stride_w], candidates=candidates, max_count=max_detections, threshold=threshold,
        min_size=min_size,
    )  # fmt: skip


@register_converter("BOX_WITH_NMS_LIMIT", data_count=3)
def convert_box_with_nms_limit(
    builder: Builder, scores: ir.Value, boxes: ir.Value, batch_indices: ir.Value, min_score: float,
    max_detections: int, kernel: int, threshold: float, sigma: float, min_decayed_score: float,
) -> list[ir.Value]:  # fmt: skip
    return builder.ops(
        "SoftNms", 4, scores, boxes, batch_indices, decay=decode_enum(kernel, dict(enumerate(DECAYS)), "kernel"),
        min_score=min_score, max_count=max_detections, threshold=threshold, sigma=sigma,
        min_decayed_score=min_decayed_score,
    )  # fmt: skip


@register_converter("ROI_ALIGN", data_count=3)
def convert_roi_align(
    builder: Builder, x: ir.Value, boxes: ir.Value, batch_indices: ir.Value, height: int, width: int, stride_h: float,
    stride_w: float, samples_h: int, samples_w: int, nchw: bool,
) -> ir.Value:  # fmt: skip
    bins = {"size": [height, width], "strides": [stride_h, stride_w], "samples": [samples_h, samples_w]}
    y = builder.op("RegionAlign", _to_nchw(builder, x, nchw), boxes, batch_indices, **bins)
    return y if nchw else to_channels_last(builder, y)


@register_converter("ROI_POOLING", data_count=3)
def convert_roi_pooling(
    builder: Builder, x: ir.Value, boxes: ir.Value, batch_indices: ir.Value, height: int, width: int, stride_h: float,
    stride_w: float, nchw: bool,
) -> ir.Value:  # fmt: skip
    bins = {"size": [height, width], "strides": [stride_h, stride_w]}
    y = builder.op("RegionMax", _to_nchw(builder, x, nchw), boxes, batch_indices, **bins)
    return y if nchw else to_channels_last(builder, y)


@register_converter("HEATMAP_MAX_KEYPOINT", data_count=2)
def convert_heatmap_max_keypoint(builder: Builder, heatmaps: ir.Value, boxes: ir.Value, nchw: bool) -> list[ir.Value]:
    return builder.ops("HeatmapPeaks", 2, _to_nchw(builder, heatmaps, nchw), boxes)


@register_converter("DETECTION_POSTPROCESSING", data_count=3)
def convert_detection_postprocessing(
    builder: Builder, scores: ir.Value, deltas: ir.Value, anchors: ir.Value, y_scale: float, x_scale: float,
    h_scale: float, w_scale: float, by_class: bool, max_detections: int, classes_per_box: int, max_per_class: int,
    min_score: float, threshold: float, counts_background: bool,
) -> list[ir.Value]:  # fmt: skip
    """Like TFLite's, except that a tie with either threshold drops the box and the result rows are contiguous."""
    classes, rows = get_shape(scores)[-1] - 1, max_detections * (1 if by_class else classes_per_box)
    per_box = 1 if by_class else min(classes_per_box, classes)
    boxes, labels, kept_scores, count = convert_detection_post_process(
        builder, deltas, scores, anchors, y_scale=y_scale, x_scale=x_scale, h_scale=h_scale, w_scale=w_scale,
        nms_score_threshold=get_adjacent_float32(min_score, np.inf),
        nms_iou_threshold=get_adjacent_float32(threshold, -np.inf),
        max_detections=max_detections, max_classes_per_detection=per_box, detections_per_class=max_per_class,
        num_classes=classes, use_regular_nms=by_class,
    )  # fmt: skip
    count, labels = (cast(builder, x, np.int32) for x in (builder.op("Mul", count, np.float32(per_box)), labels))
    if counts_background:
        is_valid = builder.op(
            "Less", np.arange(max_detections * per_box, dtype=np.int32), builder.op("Unsqueeze", count, to_int64([1]))
        )
        labels = builder.op("Add", labels, cast(builder, is_valid, np.int32))
    row_pads = to_int64([0, rows - max_detections * per_box])
    return [
        *(
            builder.op("Pad", x, row_pads, None, to_int64([1])) if row_pads.any() else x
            for x in (kept_scores, boxes, labels)
        ),
        count,
    ]
