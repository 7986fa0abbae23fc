"""The box selection layers of Caffe and Paddle detectors. They run in float, as on an NPU's host."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.operators import FLOAT, INT32, TensorType, define
from zooquant.ir.operators.boxes import decode_boxes, decode_yolo_head
from zooquant.ir.suppression import compute_iou, select_top_k, suppress


def run_multiclass_nms(
    boxes: Array,
    scores: Array,
    *,
    background: int,
    score_threshold: float,
    top_k: int,
    keep_top_k: int,
    nms_threshold: float,
    eta: float = 1,
    extra: float = 0,
) -> tuple[Array, Array]:
    """One image's rows of `label, score, box`, by label and descending score; and the index of each box.

    Scores are [classes, boxes]. Boxes are [boxes, 4], or [classes, boxes, 4] if each class has its own.
    """
    boxes, per_class = np.broadcast_to(boxes, (*scores.shape, 4)), []
    for label, class_scores in enumerate(scores):
        ranked = _select_candidates(class_scores, label != background, score_threshold, top_k)
        per_class.append(suppress(boxes[label], ranked, nms_threshold, keep_top_k, eta, extra))
    labels, indices = np.repeat(np.arange(len(per_class)), list(map(len, per_class))), np.concatenate(per_class)
    kept = np.sort(select_top_k(scores[labels, indices], keep_top_k))
    labels, indices = labels[kept], indices[kept]
    return np.column_stack([labels, scores[labels, indices], boxes[labels, indices]]).astype(np.float32), indices


def run_matrix_nms(
    boxes: Array,
    scores: Array,
    *,
    background: int,
    score_threshold: float,
    top_k: int,
    keep_top_k: int,
    post_threshold: float,
    sigma: float | None = None,
    extra: float = 0,
) -> tuple[Array, Array]:
    """Matrix NMS: overlap with higher-scoring boxes decays a score. Rows are in descending order of score."""
    per_class = []
    for label, class_scores in enumerate(scores):
        indices = _select_candidates(class_scores, label != background, score_threshold, top_k)
        overlap = np.triu(compute_iou(boxes[indices, None], boxes[indices], extra), 1)  # [higher score, lower score]
        max_overlap = overlap.max(0, initial=0)[:, None]
        with np.errstate(all="ignore"):
            decay = np.exp((max_overlap**2 - overlap**2) * sigma) if sigma else (1 - overlap) / (1 - max_overlap)
        decayed_scores = class_scores[indices] * np.fmin.reduce(decay, 0, initial=1)
        per_class.append(np.column_stack([np.full(len(indices), label), decayed_scores, boxes[indices], indices]))
    rows = np.concatenate(per_class)
    rows = rows[rows[:, 1] > post_threshold]
    rows = rows[select_top_k(rows[:, 1], keep_top_k)]
    return rows[:, :6].astype(np.float32), rows[:, 6]


def _select_candidates(scores: Array, is_object: bool, threshold: float, top_k: int) -> Array:
    above = np.flatnonzero((scores > np.float32(threshold)) & is_object)
    return np.asarray(above[select_top_k(scores[above], top_k)])


def run_paddle_nms(
    run_nms: Callable[..., tuple[Array, Array]], boxes: Array, scores: Array, *, lone_marker: bool = False, **attrs: Any
) -> tuple[Array, ...]:
    """The batch's rows, the index of each box within the batch, and the count per image.

    With `lone_marker`, an empty result becomes a single -1.
    """
    rows, indices = zip(*(run_nms(*image, **attrs) for image in zip(boxes, scores, strict=True)), strict=True)
    batch_indices = np.concatenate([kept + image * boxes.shape[1] for image, kept in enumerate(indices)])
    joined = np.full((1, 1), -1, np.float32) if lone_marker and not len(batch_indices) else np.concatenate(rows)
    return joined, batch_indices.astype(np.int32)[:, None], np.array(list(map(len, rows)), np.int32)


def run_detection_output(
    offsets: Array,
    scores: Array,
    priors: Array,
    *,
    classes: int,
    code_type: str,
    scaled: bool,
    clip: bool,
    **attrs: Any,
) -> Array:
    """SSD's last layer. Offsets are multiplied by the priors' variances unless they are already `scaled`."""
    anchors, variances = priors.reshape(2, -1, 4)
    offsets = offsets.reshape(len(offsets), len(anchors), -1, 4).swapaxes(1, 2)
    scores = scores.reshape(len(scores), len(anchors), classes).swapaxes(1, 2)
    offsets = offsets if scaled else offsets * variances
    if code_type == "CENTER_SIZE":
        boxes = decode_boxes(offsets, anchors)
    else:
        boxes = anchors + offsets * (1 if code_type == "CORNER" else np.tile(anchors[:, 2:] - anchors[:, :2], 2))
    boxes = boxes.clip(0, 1) if clip else boxes
    return _to_caffe_rows([run_multiclass_nms(*image, **attrs)[0] for image in zip(boxes, scores, strict=True)])


def run_yolo_detection_output(
    *heads: Array, anchors: Sequence[float], strides: Sequence[int], score_threshold: float, nms_threshold: float
) -> Array:
    """The last layer of MobileNet-YOLO's Caffe. Labels start at 1, and boxes of any class suppress each other."""
    parts = []
    for head, head_anchors, stride in zip(heads, np.reshape(anchors, (len(heads), -1)), strides, strict=True):
        corners, objectness, classes = decode_yolo_head(head, head_anchors.tolist(), stride)
        scores = objectness * classes
        parts.append(np.dstack([scores.argmax(-1) + 1, scores.max(-1), corners]).astype(np.float32))
    images = []
    for rows in np.concatenate(parts, 1):
        rows = rows[rows[:, 1] > np.float32(score_threshold)]
        images.append(rows[suppress(rows[:, 2:], select_top_k(rows[:, 1]), nms_threshold)])
    return _to_caffe_rows(images)


def _to_caffe_rows(images: list[Array]) -> Array:
    """[1, 1, rows, 7], each row starting with its image index. An empty batch gets one row of -1 per image."""
    if not any(map(len, images)):
        images = [np.full((1, 6), -1, np.float32)] * len(images)
    return np.concatenate([np.insert(rows, 0, image_index, 1) for image_index, rows in enumerate(images)])[None, None]


def _infer_caffe_types(node: ir.Node) -> list[TensorType]:
    return [(FLOAT, [1, 1, None, 7])]


def _infer_paddle_types(node: ir.Node) -> list[TensorType]:
    assert node.inputs[0] is not None and node.inputs[0].shape is not None
    width = None if node.attributes.get_int("lone_marker") else 6
    return [(FLOAT, [None, width]), (INT32, [None, 1]), (INT32, [node.inputs[0].shape[0]])]


define("DetectionOutput", _infer_caffe_types, kernel=run_detection_output)
define("YoloDetectionOutput", _infer_caffe_types, kernel=run_yolo_detection_output)
define("MulticlassNms", _infer_paddle_types, kernel=partial(run_paddle_nms, run_multiclass_nms))
define("MatrixNms", _infer_paddle_types, kernel=partial(run_paddle_nms, run_matrix_nms))
