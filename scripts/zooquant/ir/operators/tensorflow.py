"""TensorFlow operators that ONNX lacks. They run in float, as on an NPU's host."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.operators import FLOAT, INT32, TensorType, define
from zooquant.ir.suppression import select_top_k, suppress


def run_combined_nms(
    boxes: Array, scores: Array, iou_threshold: Array, score_threshold: Array, *, per_class: int, rows: int, clip: bool
) -> tuple[Array, ...]:
    """Each image's top boxes, scores and classes, padded with zeros, and their count.

    Scores are [batch, boxes, classes]. Boxes are [batch, boxes, 1 or classes, 4], with corners in either order.
    """
    detections, counts = np.zeros((len(scores), rows, 6), np.float32), np.zeros(len(scores), np.int32)
    boxes = np.broadcast_to(boxes, (*scores.shape, 4))
    ordered = np.sort(boxes.reshape(*scores.shape, 2, 2), -2).reshape(boxes.shape)
    for image, image_scores in enumerate(scores):
        kept = []
        for label, column in enumerate(image_scores.T):
            above = np.flatnonzero(column > score_threshold)
            ranked = above[select_top_k(column[above])]
            indices = suppress(ordered[image, :, label], ranked, iou_threshold.item(), per_class)
            kept.append(np.column_stack([boxes[image, indices, label], column[indices], np.full(len(indices), label)]))
        joined = np.concatenate(kept)
        counts[image] = count = min(len(joined), rows)
        detections[image, :count] = joined[select_top_k(joined[:, 4], rows)]
    corners = detections[..., :4].clip(0, 1) if clip else detections[..., :4].copy()
    return corners, detections[..., 4].copy(), detections[..., 5].copy(), counts


def crop_boxes(x: Array, boxes: Array, images: Array, *, size: Sequence[int], nearest: bool, fill: float) -> Array:
    """Samples an NHWC tensor from corner to corner of each `y1 x1 y2 x2`, where 1 is the last pixel."""
    crops = np.empty((len(boxes), *size, x.shape[-1]), np.float32)
    for crop, box, image in zip(crops, boxes, images, strict=True):
        pixels, inside = x[image], []
        for axis, count in enumerate(size):
            last, (start, stop) = np.float32(pixels.shape[axis] - 1), box[axis::2]
            if count > 1:
                coordinates = start * last + np.arange(count, dtype=np.float32) * ((stop - start) * last / (count - 1))
            else:
                coordinates = np.array([(start + stop) / 2 * last])
            inside.append((coordinates >= 0) & (coordinates <= last))
            coordinates = np.where(inside[-1], np.floor(coordinates + 0.5) if nearest else coordinates, 0)
            low, high = (pixels.take(rounded(coordinates).astype(int), axis) for rounded in (np.floor, np.ceil))
            pixels = low + (high - low) * (coordinates % 1).reshape(-1, *[1] * (2 - axis))
        crop[:] = np.where(np.outer(*inside)[..., None], pixels, fill)
    return crops


def compute_spectrogram(x: Array, *, window: int, stride: int, squared: bool) -> Array:
    """[samples, channels] to [channels, frames, bins], under a periodic Hann window padded to a power of two."""
    frames = x.T[:, np.arange(0, len(x) - window + 1, stride)[:, None] + np.arange(window)]
    magnitudes = np.abs(np.fft.rfft(frames * np.hanning(window + 1)[:-1], _get_fft_length(window)))
    return np.asarray(magnitudes**2 if squared else magnitudes, np.float32)


def _get_fft_length(window: int) -> int:
    return 1 << (window - 1).bit_length()


def compute_mfcc(power: Array, rate: Array, *, band: Sequence[float], channels: int, count: int) -> Array:
    """Triangular filters, evenly spaced in mels, over the magnitudes; their logarithms; a cosine transform."""
    bins = np.arange(power.shape[-1])
    step = rate.item() / 2 / bins[-1]
    low, high = np.log1p(np.divide(band, 700))
    peaks, spacing = np.linspace(low, high, channels + 2, retstep=True)
    filters = (1 - np.abs(np.log1p(bins * step / 700)[:, None] - peaks[1:-1]) / spacing).clip(0)
    filters[: int(1.5 + band[0] / step)] = 0
    cosines = np.cos(np.pi / channels * np.outer(np.arange(channels) + 0.5, np.arange(count))) * np.sqrt(2 / channels)
    return np.asarray(np.log((np.sqrt(power.clip(0)) @ filters).clip(1e-12)) @ cosines, np.float32)


def _get_input_shape(node: ir.Node, index: int) -> ir.Shape:
    value = node.inputs[index]
    assert value is not None and value.shape is not None
    return value.shape


def _infer_nms_types(node: ir.Node) -> list[TensorType]:
    rows = [_get_input_shape(node, 1)[0], node.attributes.get_int("rows")]
    return [(FLOAT, [*rows, 4]), (FLOAT, rows), (FLOAT, rows), (INT32, rows[:1])]


def _infer_crop_types(node: ir.Node) -> list[TensorType]:
    return [(FLOAT, [_get_input_shape(node, 1)[0], *node.attributes["size"].value, _get_input_shape(node, 0)[-1]])]


def _infer_spectrogram_types(node: ir.Node) -> list[TensorType]:
    samples, channels = _get_input_shape(node, 0)
    window, stride = node.attributes["window"].value, node.attributes["stride"].value
    frames = len(range(0, samples - window + 1, stride)) if isinstance(samples, int) else None
    return [(FLOAT, [channels, frames, _get_fft_length(window) // 2 + 1])]


define("Spectrogram", _infer_spectrogram_types, kernel=compute_spectrogram)
define("CombinedNms", _infer_nms_types, kernel=run_combined_nms)
define("CropBoxes", _infer_crop_types, kernel=crop_boxes)
define(
    "Mfcc",
    lambda node: [(FLOAT, [*_get_input_shape(node, 0)[:-1], node.attributes.get_int("count")])],
    kernel=compute_mfcc,
)
