"""The anchors of SSD detectors, as Caffe, Paddle and Anakin lay them out.

The inputs are the constant sizes of a feature map and of the image, so the builder constant-folds the operator.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.errors import ZooError
from zooquant.ir.operators import TensorType, define

Prior = tuple[float, float, float, float]
"""Its centre relative to that of its cell, its width and its height; in pixels."""


def generate_prior_boxes(
    cells: Array,
    image: Array,
    *,
    min_size: Sequence[float] = (),
    max_size: Sequence[float] = (),
    aspect_ratio: Sequence[float] = (),
    flip: bool = False,
    order: Sequence[str] = ("MIN", "MAX", "COM"),
    fixed_size: Sequence[float] = (),
    fixed_ratio: Sequence[float] = (),
    density: Sequence[float] = (),
    step: Sequence[float] = (0, 0),
    offset: float = 0.5,
    variance: Sequence[float] = (0.1,),
    clip: bool = False,
    flatten_to_2d: bool = False,
) -> tuple[Array, Array]:
    """Boxes and variances, both [height, width, priors, 4] unless flattened. `step` is vertical, then horizontal."""
    if len(variance) not in (1, 4):
        raise ZooError("it needs 1 or 4 variances")
    if bool(min_size) == bool(fixed_size):
        raise ZooError("it needs either minimum sizes or fixed sizes")
    steps = np.array(step if all(step) else image / cells, np.float32)
    if min_size:
        priors = np.array([*_generate_by_ratio(min_size, max_size, _expand_ratios(aspect_ratio, flip), order)])
    else:
        priors = np.array([*_generate_by_density(fixed_size, fixed_ratio, density, int(steps.sum() / 2))])
    grid = np.stack(np.meshgrid(np.arange(cells[1]), np.arange(cells[0])), -1)[:, :, None]
    centres = (grid + offset) * steps[::-1] + priors[:, :2]
    low, high = ((centres + side * priors[:, 2:] / 2) / image[::-1] for side in (-1, 1))
    if fixed_size:  # this mode always clamps on one side
        low, high = low.clip(0), high.clip(None, 1)
    boxes = np.concatenate([low, high], -1).astype(np.float32)
    boxes = boxes.clip(0, 1) if clip else boxes
    boxes = boxes.reshape(-1, 4) if flatten_to_2d else boxes
    return boxes, np.full(boxes.shape, variance, np.float32)


def _expand_ratios(aspect_ratios: Sequence[float], flip: bool) -> list[float]:
    """The distinct aspect ratios other than 1."""
    ratios = [1.0]
    for ratio in aspect_ratios:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    return ratios[1:]


def _generate_by_ratio(
    min_size: Sequence[float], max_size: Sequence[float], ratios: Sequence[float], order: Sequence[str]
) -> Iterator[Prior]:
    if len(max_size) not in (0, len(min_size)):
        raise ZooError("it needs one maximum size for each minimum size, or none")
    if sorted(order) != ["COM", "MAX", "MIN"]:
        raise ZooError("'order' must name each of MIN, MAX and COM once")
    for index, size in enumerate(min_size):
        groups = {
            "MIN": [(size, size)],
            "MAX": [((size * largest) ** 0.5,) * 2 for largest in max_size[index : index + 1]],
            "COM": [(size * ratio**0.5, size / ratio**0.5) for ratio in ratios],
        }
        yield from ((0, 0, width, height) for group in order for width, height in groups[group])


def _generate_by_density(
    sizes: Sequence[float], ratios: Sequence[float], densities: Sequence[float], step: int
) -> Iterator[Prior]:
    if not ratios or len(sizes) != len(densities) or min(densities) < 1:
        raise ZooError("fixed sizes need a density each, and at least one fixed ratio")
    for size, count in zip(sizes, map(int, densities), strict=True):
        shifts = (np.arange(count) + 0.5) * (step // count) - step / 2
        yield from ((x, y, size * r**0.5, size / r**0.5) for r, y, x in product(ratios, shifts, shifts))


def _infer_types(node: ir.Node) -> list[TensorType]:
    return [(ir.DataType.FLOAT, None)] * 2


define("PriorBox", _infer_types, kernel=generate_prior_boxes)
