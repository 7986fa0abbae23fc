"""Decodes a detector's raw outputs to corners `xmin, ymin, xmax, ymax`, in float, as on an NPU's host."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.graph import get_attributes, get_static_shape
from zooquant.ir.operators import TensorType, define


def decode_boxes(offsets: Array, priors: Array, variances: Array | float = 1, *, extra: int = 0) -> Array:
    """`offsets` move each prior's centre and scale its size. `extra` is 1 for inclusive pixel coordinates."""
    offsets, sizes = offsets * variances, priors[..., 2:] - priors[..., :2] + extra
    centres = offsets[..., :2] * sizes + priors[..., :2] + sizes / 2
    with np.errstate(over="ignore"):
        half_sizes = np.exp(offsets[..., 2:]) * sizes / 2
    return np.concatenate([centres - half_sizes, centres + half_sizes - extra], -1)


def decode_yolo_head(
    head: Array, anchors: Sequence[float], stride: int, stretch: float = 1
) -> tuple[Array, Array, Array]:
    """Corners in fractions of the input, objectness and class scores; each [batch, anchors * cells, values]."""
    (batch, _, height, width), sizes = head.shape, np.array(anchors, np.float32).reshape(-1, 1, 1, 2)
    raw = np.moveaxis(head.reshape(batch, len(sizes), -1, height, width), 2, -1)
    grid = np.array([width, height], np.float32)
    cells = np.stack(np.meshgrid(*map(np.arange, grid)), -1).astype(np.float32)
    with np.errstate(over="ignore"):
        activated, half_sizes = 1 / (1 + np.exp(-raw)), np.exp(raw[..., 2:4]) * sizes / (2 * stride * grid)
    centres = (cells + (activated[..., :2] - 0.5) * stretch + 0.5) / grid
    parts = np.concatenate([centres - half_sizes, centres + half_sizes], -1), activated[..., 4:5], activated[..., 5:]
    corners, objectness, classes = (part.reshape(batch, -1, part.shape[-1]) for part in parts)
    return corners, objectness, classes


def run_yolo_box(
    head: Array, image: Array, *, anchors: Sequence[int], stride: int, stretch: float, threshold: float, clip: bool
) -> tuple[Array, Array]:
    """Paddle's boxes, in pixels of each `image` height and width, and scores. Both are 0 below the threshold."""
    corners, objectness, classes = decode_yolo_head(head, anchors, stride, stretch)
    size = image[:, None, ::-1].astype(np.float32)
    low, high = corners[..., :2] * size, corners[..., 2:] * size
    boxes = np.concatenate([low.clip(0), np.minimum(high, size - 1)] if clip else [low, high], -1)
    below_threshold = objectness < np.float32(threshold)
    return np.where(below_threshold, 0, boxes), np.where(below_threshold, 0, objectness * classes)


def _infer_yolo_types(node: ir.Node) -> list[TensorType]:
    batch, channels, height, width = get_static_shape(node.inputs[0]) or ()
    anchors = len(get_attributes(node)["anchors"]) // 2
    return [(ir.DataType.FLOAT, [batch, anchors * height * width, last]) for last in (4, channels // anchors - 5)]


define("DecodeBoxes", kernel=decode_boxes)
define("YoloBox", _infer_yolo_types, kernel=run_yolo_box)
