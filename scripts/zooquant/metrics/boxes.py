"""Mean average precision. Boxes are matched once per image, so any subset of images is fast to score."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from zooquant.data.signature import Array

COCO_IOUS, COCO_RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
COCO_MAX_DETECTIONS = 100  # per class and image
TRUE_POSITIVE, FALSE_POSITIVE, IGNORED = 1, 0, -1


class ImageMatches(NamedTuple):
    """Each detection's class, score and outcome at every IoU threshold; and the class of each object."""

    classes: Array
    scores: Array
    outcomes: Array
    object_classes: Array


def match_boxes(detections: Array, objects: Array, coco: bool) -> ImageMatches:
    """`detections` has rows of `x1 y1 x2 y2 class score`, and `objects` of `x1 y1 x2 y2 class crowd`."""
    detections = detections[np.lexsort((-detections[:, 5], detections[:, 4]))]
    if coco:
        detections = detections[
            np.arange(len(detections)) - np.searchsorted(detections[:, 4], detections[:, 4]) < COCO_MAX_DETECTIONS
        ]
    thresholds, crowd = COCO_IOUS if coco else np.array([0.5]), objects[:, 5] != 0
    overlaps = _compute_ious(detections, objects, crowd) * (detections[:, 4:5] == objects[:, 4])
    in_crowd = overlaps[:, crowd].max(1, initial=0)[:, None] >= thresholds
    outcomes, overlaps = np.where(in_crowd, IGNORED, FALSE_POSITIVE).astype(np.int8), overlaps[:, ~crowd]
    overlaps = overlaps[:, ::-1] if coco else overlaps  # of two objects with equal IoU, COCO matches the later one
    levels, unmatched = np.arange(len(thresholds)), np.ones((len(thresholds), overlaps.shape[1]), bool)
    for row in np.flatnonzero(overlaps.max(1, initial=0) >= thresholds[0]):
        # If the best object is already matched, COCO tries the next one and PASCAL VOC does not.
        best = (overlaps[row] * (unmatched | (not coco))).argmax(1)
        hit = (overlaps[row, best] >= thresholds) & unmatched[levels, best]
        outcomes[row, hit], unmatched[levels[hit], best[hit]] = TRUE_POSITIVE, False
    return ImageMatches(detections[:, 4], detections[:, 5], outcomes, objects[~crowd, 4])


def compute_map50(images: Sequence[ImageMatches]) -> dict[str, float]:
    """PASCAL VOC's all-point average precision at IoU 0.5, over the classes that occur."""
    precisions = [_interpolate_precisions(outcomes[:, 0]).sum() / count for outcomes, count in _group_by_class(images)]
    return {"map50": 100 * float(np.mean(precisions))} if precisions else {}


def compute_coco_map(images: Sequence[ImageMatches]) -> dict[str, float]:
    """COCO's 101-point average precision over IoU 0.5 to 0.95."""
    precisions = []
    for outcomes, count in _group_by_class(images):
        hits_needed = np.searchsorted(np.arange(1, count + 1) / count, COCO_RECALLS)
        weights = np.bincount(hits_needed, minlength=count) / len(COCO_RECALLS)
        precisions.append([curve @ weights[: len(curve)] for curve in map(_interpolate_precisions, outcomes.T)])
    if not precisions:
        return {}
    by_threshold = 100 * np.mean(precisions, 0)
    return {"map": float(by_threshold.mean()), "coco_map50": float(by_threshold[0])}


def _compute_ious(detections: Array, objects: Array, crowd: Array) -> Array:
    """Intersection over union; with a crowd, over the detection's own area."""
    sides = np.minimum(detections[:, None, 2:4], objects[:, 2:4]) - np.maximum(detections[:, None, :2], objects[:, :2])
    intersections = sides.clip(0).prod(-1)
    detection_areas, object_areas = ((rows[:, 2:4] - rows[:, :2]).prod(-1) for rows in (detections, objects))
    unions = detection_areas[:, None] + np.where(crowd, 0, object_areas - intersections)
    return np.asarray(np.divide(intersections, unions, out=np.zeros(intersections.shape), where=intersections > 0))


def _group_by_class(images: Sequence[ImageMatches]) -> Iterator[tuple[Array, int]]:
    """Yields for each class the outcomes of its detections by descending score, and its object count."""
    classes, scores, outcomes, object_classes = map(np.concatenate, zip(*images, strict=True))
    order = np.lexsort((-scores, classes))
    classes, outcomes = classes[order], outcomes[order]
    for label, count in zip(*np.unique(object_classes, return_counts=True), strict=True):
        yield outcomes[np.searchsorted(classes, label) : np.searchsorted(classes, label, "right")], int(count)


def _interpolate_precisions(outcomes: Array) -> Array:
    """Returns the interpolated precision at each true positive: the maximum at that or a higher recall."""
    ranks = outcomes[outcomes != IGNORED].nonzero()[0] + 1
    return np.maximum.accumulate((np.arange(1, len(ranks) + 1) / ranks)[::-1])[::-1]
