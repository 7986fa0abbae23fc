"""The noise in each part of a model's outputs, for comparing many quantizations on the same few samples."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from zooquant.data.signature import Array, Tensors
from zooquant.metrics.parts import OutputStatistics, Part
from zooquant.metrics.tensors import replace_non_finite

MIN_PART_RATIO = 8
MAX_ORDINARY_MAGNITUDE = 1e8  # larger values are sentinels, whose energy would hide all other errors


class PartNoise:
    def __init__(self, expected: Sequence[Tensors]) -> None:
        self._expected = [{key: _mask_sentinels(x) for key, x in batch.items()} for batch in expected]
        self._parts = [(key, part) for key in expected[0] for part in _list_parts(x[key] for x in self._expected)]
        self.part_count = len(self._parts)

    def compute_ratios(self, results: Iterable[Tensors]) -> Array:
        """For each part, its noise over its variance; for an integer-valued one, its fraction of mismatches."""
        ratios = np.zeros(self.part_count)
        for expected, actual in zip(self._expected, results, strict=True):
            errors = {
                key: np.where(np.isfinite(x), replace_non_finite(actual[key]) - x, 0)
                for key, x in expected.items()
                if x.shape == actual[key].shape
            }
            for index, (key, part) in enumerate(self._parts):
                if key not in errors:
                    ratios[index] += 1 / len(self._expected)
                    continue
                selected = part.select(errors[key])
                noise = np.count_nonzero(selected) if part.is_discrete else np.vdot(selected, selected)
                ratios[index] += noise / part.signal if part.signal else 0
        return ratios


def compute_part_weights(expected: Sequence[Array]) -> Array:
    """Factors, broadcastable to an output, that raise its far smaller parts to the magnitude of the whole."""
    weights, parts = np.ones((1,) * expected[0].ndim, np.float32), _list_parts(map(_mask_sentinels, expected))
    for part in (part for part in parts[1:] if not part.is_discrete and part.signal):
        if (ratio := math.sqrt(parts[0].signal / parts[0].count / (part.signal / part.count))) > MIN_PART_RATIO:
            axis = part.statistics.axis
            factors = np.ones(expected[0].shape[axis], np.float32)
            factors[part.indices] = ratio
            weights = np.maximum(weights, factors.reshape(-1, *(1,) * (weights.ndim - axis - 1)))
    return weights


def _list_parts(batches: Iterable[Array]) -> list[Part]:
    statistics = OutputStatistics("")
    for values in batches:
        statistics.update(values, values)
    return list(statistics.iter_parts())


def _mask_sentinels(values: Array) -> Array:
    is_float = values.dtype.kind == "f"
    return np.where(np.abs(values) < MAX_ORDINARY_MAGNITUDE, values, np.nan) if is_float else values
