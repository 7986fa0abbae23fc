"""Greedy non-maximum suppression, for every format's detection operators.

Boxes are rows of two corners, minima first; x may come before y or after it.
"""

import numpy as np

from zooquant.data.signature import Array


def compute_iou(box: Array, others: Array, extra: float = 0) -> Array:
    """Intersection over union; 0 for disjoint boxes. `extra` is 1 for inclusive pixel coordinates."""
    width, height = (
        np.minimum(box[..., 2 + axis], others[..., 2 + axis]) - np.maximum(box[..., axis], others[..., axis])
        for axis in (0, 1)
    )
    intersection = np.where((width >= 0) & (height >= 0), (width + extra) * (height + extra), 0)
    area, other_area = ((b[..., 2] - b[..., 0] + extra) * (b[..., 3] - b[..., 1] + extra) for b in (box, others))
    union = area + other_area - intersection
    return np.asarray(np.divide(intersection, union, out=np.zeros_like(intersection), where=intersection > 0))


def select_top_k(scores: Array, count: int = -1) -> Array:
    """The indices of the `count` highest scores, in stable descending order. A negative `count` selects all."""
    return np.argsort(-scores, kind="stable")[: count if count >= 0 else None]


def suppress(
    boxes: Array, ranked: Array, threshold: float, max_count: int = -1, eta: float = 1, extra: float = 0
) -> Array:
    """The indices in `ranked` whose box has an IoU of at most `threshold` with each box kept before it.

    It keeps at most `max_count` boxes, unless that is negative.
    After each kept box, a threshold above 0.5 is multiplied by `eta`.
    """
    kept: list[int] = []
    columns, limit = np.asfortranarray(boxes[ranked]), np.float32(threshold)
    max_iou = np.zeros(len(ranked), boxes.dtype)  # of each box with any kept box
    for index in range(len(ranked)):
        if len(kept) == max_count:
            break
        if max_iou[index] <= limit or not kept:
            kept.append(ranked[index])
            np.maximum(max_iou[index:], compute_iou(columns[index], columns[index:], extra), out=max_iou[index:])
            if eta < 1 and limit > 0.5:
                limit *= np.float32(eta)
    return np.array(kept, np.int64)
