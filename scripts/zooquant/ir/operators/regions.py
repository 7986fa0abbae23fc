"""Region-of-interest operators, as NNAPI defines them: ROI_ALIGN, ROI_POOLING and HEATMAP_MAX_KEYPOINT.

`size` is the height and width of each result, and `strides` those of a feature in the boxes' pixels.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.errors import ZooError
from zooquant.ir.graph import get_attributes
from zooquant.ir.operators import FLOAT, TensorType, define
from zooquant.ir.operators.proposals import check_boxes

F32 = np.float32
MIN_DETERMINANT = 1e-5  # a peak whose curvature has a smaller determinant is not refined
MAX_PEAK_SHIFT = 1.5


def iter_bilinear_taps(
    x: Array, boxes: Array, images: Array, *, size: Sequence[int], strides: Sequence[float], samples: Sequence[int]
) -> Iterator[tuple[Array, Array]]:
    """For each box, the values [channel, y, x, tap] that its bins average and their weights. A sample has 4 taps."""
    for image, region in zip(images, _to_feature_coordinates(x, boxes, images, strides), strict=True):
        (rows, row_weights), (columns, column_weights) = map(
            _compute_axis_taps, region, size, samples, x.shape[2:], strict=False
        )
        values = x[image][:, rows[:, None, :, None], columns[None, :, None, :]]
        weights = row_weights[:, None, :, None] * column_weights[None, :, None, :]
        yield values.reshape(x.shape[1], *size, -1), weights.reshape(*size, -1)


def run_roi_align(
    x: Array, boxes: Array, images: Array, *, size: Sequence[int], strides: Sequence[float], samples: Sequence[int]
) -> Array:
    """The mean of `samples` bilinear samples in each bin; 0 means one sample per feature."""
    taps = iter_bilinear_taps(x, boxes, images, size=size, strides=strides, samples=samples)
    means = [(values * weights).sum(-1) / (weights.shape[-1] // 4) for values, weights in taps]
    return np.array(means, F32).reshape(len(boxes), x.shape[1], *size)


def run_roi_pooling(
    x: Array, boxes: Array, images: Array, *, size: Sequence[int], strides: Sequence[float], fill: int = 0
) -> Array:
    """The largest value in each bin, with corners rounded to whole features; `fill` for a bin outside the map."""
    y = np.full((len(boxes), x.shape[1], *size), fill, x.dtype)
    for box, region in enumerate(np.floor(_to_feature_coordinates(x, boxes, images, strides) + F32(0.5))):
        rows, columns = map(_compute_integer_bins, region, size, strict=False)
        for row, column in np.ndindex(*size):
            if (window := x[images[box], :, rows[row], columns[column]]).size:
                y[box, :, row, column] = window.max((1, 2))
    return y


def find_heatmap_peaks(heatmaps: Array, boxes: Array) -> tuple[Array, Array]:
    """Each heatmap's peak score and its x and y in the box, refined by a quadratic fit of its 3x3 neighbourhood."""
    count, points, height, width = heatmaps.shape
    check_boxes(boxes)
    if len(boxes) != count or height != width or width < 2:
        raise ZooError("it needs one box for each stack of heatmaps, which must be squares of 2x2 or more")
    row, column = np.divmod(heatmaps.reshape(count, points, height * width).argmax(-1), width)
    mirrored = np.pad(heatmaps, [(0, 0), (0, 0), (1, 1), (1, 1)], "reflect")
    (a, up, b), (left, peak, right), (c, down, d) = (
        [mirrored[*np.indices(row.shape), row + y, column + x] for x in range(3)] for y in range(3)
    )
    slope = np.array([right - left, down - up]) / 2
    xx, yy, xy = left - 2 * peak + right, up - 2 * peak + down, (d - c - b + a) / 4
    determinant = xx * yy - xy * xy
    curved = np.abs(determinant) >= MIN_DETERMINANT * (1 + xx * yy)
    solved = np.array([xy * slope[1] - yy * slope[0], xy * slope[0] - xx * slope[1]])
    shift = np.divide(solved, determinant, out=np.zeros_like(solved), where=curved)
    shift *= MAX_PEAK_SHIFT / np.abs(shift).max(0).clip(MAX_PEAK_SHIFT)
    score = peak + (slope * shift).sum(0) + (xx * shift[0] ** 2 + yy * shift[1] ** 2) / 2 + xy * shift.prod(0)
    relative_position = np.moveaxis(np.array([column, row], F32) + shift + 0.5, 0, -1) / width
    return score, boxes[:, None, :2] + relative_position * (boxes[:, None, 2:] - boxes[:, None, :2])


def _to_feature_coordinates(x: Array, boxes: Array, images: Array, strides: Sequence[float]) -> Array:
    """[box, y or x, start or end] in features."""
    check_boxes(boxes, images, len(x))
    regions = boxes[:, [[1, 3], [0, 2]]] * (1 / np.array(strides, F32))[:, None]
    if (outside := boxes[((regions < 0) | (regions > np.array(x.shape[2:])[:, None])).any((1, 2))]).size:
        raise ZooError(f"the box {outside[0].tolist()} reaches outside the {x.shape[2]}x{x.shape[3]} feature map")
    return np.asarray(regions)


def _compute_axis_taps(region: Array, bins: int, samples: int, length: int) -> tuple[Array, Array]:
    """[bin, tap]: the two neighbours of every sample along one axis, and their weights."""
    step = max(region[1] - region[0], F32(1)) / bins
    samples = samples or int(np.ceil(step))
    starts, spacing = step * np.arange(bins, dtype=F32) + region[0], step / samples
    coordinates = (starts[:, None] + spacing / 2 + spacing * np.arange(samples, dtype=F32)).clip(0, length - 1)
    lower, fraction = np.divmod(coordinates, 1)
    return np.hstack([lower, lower + 1]).clip(0, length - 1).astype(np.intp), np.hstack([1 - fraction, fraction])


def _compute_integer_bins(region: Array, bins: int) -> list[slice]:
    edges = (region[1] - region[0] + 1) / bins * np.arange(bins + 1, dtype=F32) + region[0]
    return [slice(int(start), int(end)) for start, end in zip(edges[:-1], np.ceil(edges[1:]), strict=True)]


def _get_dimension(value: ir.Value | None, axis: int) -> int | ir.SymbolicDim | None:
    return None if value is None or value.shape is None else value.shape[axis]


def _infer_region_types(node: ir.Node) -> list[TensorType]:
    attrs = get_attributes(node)
    if min(*attrs["size"], *attrs["strides"]) <= 0 or min(attrs.get("samples", [0])) < 0:
        raise ZooError("its size and strides must be positive, and its numbers of samples not negative")
    return [(FLOAT, [_get_dimension(node.inputs[1], 0), _get_dimension(node.inputs[0], 1), *attrs["size"]])]


def _infer_peak_types(node: ir.Node) -> list[TensorType]:
    shape = [_get_dimension(node.inputs[0], axis) for axis in (0, 1)]
    return [(FLOAT, shape), (FLOAT, [*shape, 2])]


define("RegionAlign", _infer_region_types, kernel=run_roi_align)
define("RegionMax", _infer_region_types, kernel=run_roi_pooling)
define("HeatmapPeaks", _infer_peak_types, kernel=find_heatmap_peaks)
