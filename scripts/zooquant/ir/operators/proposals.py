"""The box operators of two-stage detectors, as NNAPI defines them.

Boxes are rows of x1, y1, x2, y2 in pixels, and `sizes` has each image's height and width. `images` has the
batch index of each box. The box count depends on the data, and may be 0.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.errors import ZooError
from zooquant.ir.operators import FLOAT, INT32, TensorType, define
from zooquant.ir.suppression import compute_iou, select_top_k, suppress

DECAYS: dict[str, Callable[[Array, np.float32, np.float32], Array]] = {
    "hard": lambda overlap, threshold, sigma: overlap < threshold,
    "linear": lambda overlap, threshold, sigma: np.where(overlap < threshold, 1, 1 - overlap),
    "gaussian": lambda overlap, threshold, sigma: np.exp(-overlap * overlap / sigma),
}
"""The score multiplier of a box, given its IoU with a higher-scoring box. In the order of NNAPI's codes."""


def get_adjacent_float32(threshold: float, toward: float) -> float:
    """The adjacent float32, which turns a strict comparison into an inclusive one or the reverse."""
    return float(np.nextafter(np.float32(threshold), np.float32(toward)))


def check_boxes(boxes: Array, images: Array | None = None, image_count: int = 0) -> None:
    if boxes.shape[1:] != (4,) or (images is not None and images.shape != boxes.shape[:1]):
        raise ZooError(f"boxes of shape {list(boxes.shape)} need 4 coordinates and one batch index each")
    if (inverted := boxes[~(boxes[:, :2] <= boxes[:, 2:]).all(1)]).size:
        raise ZooError(f"the box {inverted[0].tolist()} ends before it starts")
    if images is not None and (out_of_range := images[(images < 0) | (images >= image_count)]).size:
        raise ZooError(f"the batch index {out_of_range[0]} is outside the {image_count} images")


def transform_boxes(boxes: Array, deltas: Array, sizes: Array, images: Array) -> Array:
    """Moves and scales each box by every class's dx, dy, dw, dh, and clips it to its image."""
    check_boxes(boxes, images, len(sizes))
    class_deltas = deltas.reshape(len(boxes), deltas.shape[1] // 4, 4)
    low, high = boxes[:, None, :2], boxes[:, None, 2:]
    centre = (low + high) / 2 + class_deltas[..., :2] * (high - low)
    with np.errstate(over="ignore", invalid="ignore"):  # a side of 0 stays 0, even if it grows without bound
        half = np.where(high == low, 0, np.exp(class_deltas[..., 2:]) * (high - low) / 2)
    corners = np.concatenate([centre - half, centre + half], -1)
    return np.asarray(corners.clip(0, sizes[images][:, None, [1, 0, 1, 0]]).reshape(deltas.shape))


def generate_proposals(
    scores: Array, deltas: Array, anchors: Array, sizes: Array, *,
    strides: Sequence[float], candidates: int, max_count: int, threshold: float, min_size: float,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """Returns the scores, corners and batch indices of the top boxes. `scores` is [image, anchor, y, x]."""
    count, per_cell, height, width = scores.shape
    if deltas.shape != (count, 4 * per_cell, height, width) or (len(anchors), len(sizes)) != (per_cell, count):
        raise ZooError(f"the deltas, anchors or image sizes do not fit scores for {count} images, {per_cell} anchors")
    y, x = np.indices((height, width), np.float32).reshape(2, -1) * np.array(strides, np.float32)[:, None]
    priors = (np.stack([x, y, x, y], 1)[:, None] + anchors).reshape(-1, 4)
    inclusive_threshold = get_adjacent_float32(threshold, -np.inf)  # here an equal overlap suppresses too
    per_image = [(scores.ravel()[:0], priors[:0], np.zeros(0, np.int32))]
    for image in range(count):
        image_scores = np.moveaxis(scores[image], 0, -1).ravel()
        ranked = select_top_k(image_scores, candidates or -1)
        images = np.full(len(ranked), image, np.int32)
        boxes = transform_boxes(priors[ranked], np.moveaxis(deltas[image], 0, -1).reshape(-1, 4)[ranked], sizes, images)
        sides = boxes[:, 2:] - boxes[:, :2]
        is_valid = ((sides > np.float32(min_size)) & (boxes[:, :2] + sides / 2 < sizes[image, ::-1])).all(1)
        kept = suppress(boxes, np.flatnonzero(is_valid), inclusive_threshold, max_count)
        per_image.append((image_scores[ranked[kept]], boxes[kept], images[kept]))
    kept_scores, kept_boxes, kept_images = map(np.concatenate, zip(*per_image, strict=True))
    return kept_scores, kept_boxes, kept_images


def run_soft_nms(
    scores: Array, boxes: Array, images: Array, *,
    min_score: float, max_count: int, decay: str, threshold: float, sigma: float, min_decayed_score: float,
) -> tuple[Array, Array, Array, Array]:  # fmt: skip
    """Returns decayed scores, boxes, classes and batch indices. Class 0 is the background.

    Each image keeps its top `max_count` detections, ordered by class and then by score.
    """
    count, classes = scores.shape
    if classes < 2 or boxes.shape != (count, 4 * classes) or images.shape != (count,):
        raise ZooError(f"scores of shape {list(scores.shape)} need 2 classes or more, and a box for each score")
    boxes, scores = boxes.reshape(-1, 4), scores.flatten()
    check_boxes(boxes)

    def iter_kept_boxes(indices: Array) -> Iterator[int]:
        indices = indices[scores[indices] > np.float32(min_score)]
        for _ in range(len(indices) if max_count < 0 else max_count):
            if not len(indices):
                break
            top_index = indices[scores[indices].argmax()]
            yield top_index
            indices = indices[indices != top_index]
            overlap = compute_iou(boxes[top_index], boxes[indices])
            scores[indices] *= DECAYS[decay](overlap, np.float32(threshold), np.float32(sigma))
            indices = indices[scores[indices] >= np.float32(min_decayed_score)]

    selected: list[int] = []
    for start, end in pairwise([0, *np.flatnonzero(np.diff(images)) + 1, count]):
        per_class = (np.arange(start, end) * classes + label for label in range(1, classes))
        candidates = np.array([index for indices in per_class for index in iter_kept_boxes(indices)], np.intp)
        selected += sorted(candidates[select_top_k(scores[candidates], max_count)], key=lambda index: index % classes)
    kept = np.array(selected, np.int32)
    return scores[kept], boxes[kept], kept % classes, images[kept // classes]


def _infer_from_deltas(node: ir.Node) -> list[TensorType]:
    assert node.inputs[1] is not None
    return [(FLOAT, node.inputs[1].shape)]


_SCORED_BOXES: list[TensorType] = [(FLOAT, [None]), (FLOAT, [None, 4]), (INT32, [None])]
define("BoxTransform", _infer_from_deltas, kernel=transform_boxes)
define("BoxProposals", lambda node: _SCORED_BOXES, kernel=generate_proposals)
define("SoftNms", lambda node: [*_SCORED_BOXES, (INT32, [None])], kernel=run_soft_nms)
