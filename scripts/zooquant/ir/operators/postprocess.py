"""TFLite_Detection_PostProcess: decodes boxes against their anchors, and selects a fixed number of them."""

from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.graph import get_attributes
from zooquant.ir.operators import TensorType, define
from zooquant.ir.suppression import select_top_k, suppress


def _infer_types(node: ir.Node) -> list[TensorType]:
    attrs, encodings = get_attributes(node), node.inputs[0]
    batch = encodings.shape[0] if encodings is not None and encodings.shape is not None else None
    rows = attrs["max_detections"] * attrs["max_classes_per_detection"]
    return [(ir.DataType.FLOAT, shape) for shape in ([batch, rows, 4], [batch, rows], [batch, rows], [batch])]


def _run_postprocess(
    encodings: Array, scores: Array, anchors: Array, *, scales: list[float], num_classes: int, **attrs: Any
) -> tuple[Array, ...]:
    """Encodings and anchors are y, x, height, width. Returns corners (y first), classes, scores and counts."""
    offsets, (centres, sizes) = encodings[..., :4] / np.array(scales), np.split(anchors.astype(np.float64), 2, -1)
    box_centres = (offsets[..., :2] * sizes + centres).astype(np.float32)
    half_sizes = (np.exp(offsets[..., 2:]) / 2 * sizes).astype(np.float32)
    corners = np.concatenate([box_centres - half_sizes, box_centres + half_sizes], -1)
    rows = attrs["max_detections"] * attrs["max_classes_per_detection"]
    results, counts = np.zeros((len(scores), rows, 6), np.float32), np.zeros(len(scores), np.float32)
    for image, (boxes, box_scores) in enumerate(zip(corners, scores[..., -num_classes:], strict=True)):  # no background
        output_rows, indices, classes, counts[image] = _select_detections(boxes, box_scores, **attrs)
        results[image, output_rows] = np.column_stack([boxes[indices], classes, box_scores[indices, classes]])
    return results[..., :4].copy(), results[..., 4].copy(), results[..., 5].copy(), counts


def _select_detections(
    boxes: Array, scores: Array, *, max_detections: int, max_classes_per_detection: int, detections_per_class: int,
    use_regular_nms: int, nms_score_threshold: float, nms_iou_threshold: float,
) -> tuple[Array, Array, Array, int]:  # fmt: skip
    """The indices of the filled output rows, the box index and class of each, and the detection count."""

    def run_nms(box_scores: Array, max_count: int) -> Array:
        candidates = np.flatnonzero(box_scores >= np.float32(nms_score_threshold))
        return suppress(boxes, candidates[select_top_k(box_scores[candidates])], nms_iou_threshold, max_count)

    if use_regular_nms:
        kept = [run_nms(box_scores, min(detections_per_class, max_detections)) for box_scores in scores.T]
        indices, classes = np.concatenate(kept), np.arange(len(kept)).repeat(list(map(len, kept)))
        top = select_top_k(scores[indices, classes], max_detections)
        return np.arange(len(top)), indices[top], classes[top], len(top)
    indices = run_nms(scores.max(1), max_detections)
    ranked: Array = np.argsort(-scores[indices], kind="stable")
    ranked = ranked[:, :max_classes_per_detection]
    output_rows = np.arange(len(indices))[:, None] * max_classes_per_detection + np.arange(ranked.shape[1])
    return output_rows.ravel(), indices.repeat(ranked.shape[1]), ranked.ravel(), len(indices)


define("DetectionPostProcess", _infer_types, kernel=_run_postprocess)
