"""Per-slice statistics of one output, and the parts of it that have a range of their own.

A figure pooled over a whole output is dominated by its largest values: scores beside pixel coordinates can all be 0
at 45 dB. Memory is proportional to the sum of the output's dimensions, whatever the number of samples.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NotRequired, TypedDict

import numpy as np

from zooquant.data.signature import Array
from zooquant.metrics.tensors import compute_ratio_db, replace_non_finite

RANGE_GAP_RATIO = 4  # slices are in different parts if their ranges differ in width, or lie apart, by this factor
MIN_SLICE_VALUE_COUNT = 8  # fewer values do not determine a range
CONSTANT_TOLERANCE = 1e-6  # a variation below this fraction of the magnitude is float32 rounding
PROBABILITY_SUM_TOLERANCE = 0.01
MAX_BACKGROUND_RATIO = 3  # zeros that both runs share count for at most this multiple of the other values
SPARSE_ZERO_SHARE, SPARSE_SLICE_SHARE = 0.9, 1 / 8
MAX_LISTED_INDICES = 4
DECISION_THRESHOLDS = np.array([[0], [0.5]])  # of logits, and of probabilities
MAX_DETECTION_SHARE, MIN_DETECTION_IOU = 0.1, 0.6

type Figure = Literal["centered_sqnr_db", "discrete_agreement", "probability_sum_error"]


class Measurement(TypedDict):
    output: str
    part: str
    """An index expression such as `[:, 4:8]`; empty for the whole output."""
    figure: Figure
    value: float
    evidence: NotRequired[Literal["score", "decisions"]]
    """What else shows that the output works: the task's score, or that its classes or detections are float's."""


@dataclass
class _SliceStatistics:
    """Sums and bounds for each index along one axis. Values, not errors, are the float run's."""

    axis: int
    sums: Array
    """Rows: count, values, squared values, squared errors, fractional values, zeros, mismatches, shared zeros."""
    low: Array
    high: Array
    probability_errors: tuple[float, int] | None = (0, 0)
    """Sum and count of |1 - Σ quantized| along the axis; None unless float always sums to 1 there."""

    def update(self, terms: Sequence[Array], expected: Array, actual: Array) -> None:
        others = tuple(axis for axis in range(expected.ndim) if axis != self.axis)
        self.sums += [_sum_slices(term.reshape(expected.shape), self.axis) for term in terms]
        self.low = np.fmin(self.low, np.fmin.reduce(expected, others))
        self.high = np.fmax(self.high, np.fmax.reduce(expected, others))
        if self.probability_errors and is_distribution(expected, self.axis):
            errors, (total, count) = np.abs(1 - actual.sum(self.axis)), self.probability_errors
            self.probability_errors = total + float(errors.sum()), count + errors.size
        else:
            self.probability_errors = None

    def is_constant(self, indices: Array) -> bool:
        low, high = self.low[indices].min(), self.high[indices].max()
        return bool(high - low <= CONSTANT_TOLERANCE * max(abs(low), abs(high)))

    def is_inactive(self, indices: Array) -> bool:
        """Whether these are a few ReLU channels that are rarely above 0, whose narrow range has no meaning."""
        count, _, _, _, _, zero_count, _, _ = self.sums[:, indices].sum(1)
        return bool(zero_count > SPARSE_ZERO_SHARE * count and len(indices) <= SPARSE_SLICE_SHARE * len(self.low))

    def compute_agreement(self, indices: Array) -> float:
        count, *_, mismatch_count, background_count = self.sums[:, indices].sum(1)
        counted = min(count, (count - background_count) * (1 + MAX_BACKGROUND_RATIO))
        return float(100 * (1 - mismatch_count / max(counted, 1)))

    def group_by_range(self, indices: Array) -> Iterator[Array]:
        """Splits `indices` at each gap in the sorted widths of their ranges, then at each gap between the ranges."""
        low, high = self.low.copy(), self.high.copy()
        # Scores share one range: a class that never scores is no part of its own.
        is_score = (low >= 0) & (high <= 1)
        low[is_score], high[is_score] = 0, high[is_score].max(initial=0)
        widths = high - low
        indices = indices[np.argsort(widths[indices])]
        for group in np.split(
            indices, 1 + np.flatnonzero(widths[indices[1:]] > RANGE_GAP_RATIO * widths[indices[:-1]])
        ):
            group = group[np.argsort(low[group])]
            gaps = low[group[1:]] - np.maximum.accumulate(high[group[:-1]])
            yield from map(np.sort, np.split(group, 1 + np.flatnonzero(gaps > RANGE_GAP_RATIO * widths[group].max())))

    def format_part(self, indices: Array) -> str:
        first, last = indices[0], indices[-1]
        if len(indices) == last - first + 1:
            selection = f"{first}:{last + 1}" if last > first else str(first)
        else:
            listed = ", ".join(map(str, indices[:MAX_LISTED_INDICES]))
            selection = f"[{listed}{', ...' * (len(indices) > MAX_LISTED_INDICES)}]"
        return f"[{':, ' * self.axis}{selection}]"


@dataclass(frozen=True)
class Part:
    statistics: _SliceStatistics
    indices: Array
    """Along the axis of `statistics`."""
    is_discrete: bool
    is_whole: bool = False

    @property
    def count(self) -> float:
        return float(self.statistics.sums[0, self.indices].sum())

    @property
    def signal(self) -> float:
        """The energy of the float values without their mean; for a discrete part, their count."""
        count, total, energy = self.statistics.sums[:3, self.indices].sum(1)
        is_centered = count >= MIN_SLICE_VALUE_COUNT and not self.statistics.is_constant(self.indices)
        return float(count if self.is_discrete else max(energy - total**2 / count, 0) if is_centered else energy)

    def select(self, values: Array) -> Array:
        return values if self.is_whole else values.take(self.indices, self.statistics.axis)


class OutputStatistics:
    """Accumulates one output of both runs, sample by sample."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._whole = _create_statistics(0, 1)
        self._whole.probability_errors = None
        self._axes: list[_SliceStatistics] = []
        """The axes whose length is above 1 and the same in every sample."""
        self._shape: tuple[int, ...] | None = None
        self._dtype = np.dtype(np.float32)
        self._detection_counts = np.zeros((2, len(DECISION_THRESHOLDS)))
        """Values above each threshold in both runs, and in either."""

    def update(self, expected: Array, actual: Array) -> None:
        if expected.shape != actual.shape or not expected.size:
            return
        if self._shape is None:
            self._shape, self._dtype = expected.shape, expected.dtype
            self._axes = [_create_statistics(axis, length) for axis, length in enumerate(expected.shape) if length > 1]
        same_rank = expected.ndim == len(self._shape)
        self._axes = [each for each in self._axes if same_rank and expected.shape[each.axis] == len(each.low)]
        finite = np.isfinite(expected)
        values, actual = (np.asarray(x, np.float64, order="C") for x in (expected, actual))
        if not (finite.all() and np.isfinite(actual).all()):
            values, actual = (np.where(finite, x, 0) for x in (values, replace_non_finite(actual)))
        zeros = finite & (values == 0)
        squares, fractional = (values**2, (actual - values) ** 2), values != np.rint(values)
        terms = finite, values, *squares, fractional, zeros, values != actual, zeros & (actual == 0)
        first, second = values.ravel() > DECISION_THRESHOLDS, actual.ravel() > DECISION_THRESHOLDS
        self._detection_counts += [list(map(np.count_nonzero, masks)) for masks in (first & second, first | second)]
        values = values if finite.all() else np.where(finite, values, np.nan)
        self._whole.update(terms, values.reshape(1, -1), actual.reshape(1, -1))
        for statistics in self._axes:
            statistics.update(terms, values, actual)

    def measure(self) -> list[Measurement]:
        """Each figure for the whole output, and for its worst part."""
        worst: dict[tuple[Figure, bool], Measurement] = {}
        for figure, part, value in sorted(self._measure_parts(), key=lambda measurement: measurement[2]):
            worst.setdefault((figure, bool(part)), Measurement(output=self.name, part=part, figure=figure, value=value))
        if ("centered_sqnr_db", False) in worst and self._has_same_detections():
            worst["centered_sqnr_db", False]["evidence"] = "decisions"
        return list(worst.values())

    def _has_same_detections(self) -> bool:
        """Whether this is a map of logits or probabilities that is mostly background, with float's detections."""
        is_probability = self._whole.low[0] >= 0 and self._whole.high[0] <= 1
        both, either = self._detection_counts[:, int(is_probability)]
        return bool(0 < either <= MAX_DETECTION_SHARE * self._whole.sums[0, 0] and both >= MIN_DETECTION_IOU * either)

    def iter_parts(self) -> Iterator[Part]:
        """The whole output, then each part with its own range. They depend on the float values alone."""
        whole, first = self._whole, np.array([0])
        if not whole.sums[0].any():
            return
        is_integral, has_probabilities = not whole.sums[4].any(), any(each.probability_errors for each in self._axes)
        is_discrete = self._dtype.kind != "f" or (
            is_integral and not has_probabilities and not whole.is_constant(first)
        )
        yield Part(whole, first, is_discrete := is_discrete and not self._is_image(), is_whole=True)
        for statistics in () if is_discrete else self._axes:
            counts, fractional_counts = statistics.sums[[0, 4]]
            varies = (counts >= MIN_SLICE_VALUE_COUNT) & (statistics.high > statistics.low)
            is_index = varies & (fractional_counts == 0) & (not is_integral and not has_probabilities)
            if (indices := np.flatnonzero(is_index)).size:
                yield Part(statistics, indices, is_discrete=True)
            if (indices := np.flatnonzero(varies & ~is_index)).size:
                for part in statistics.group_by_range(indices):
                    if len(part) < len(counts) and not (statistics.is_constant(part) or statistics.is_inactive(part)):
                        yield Part(statistics, part, is_discrete=False)

    def _measure_parts(self) -> Iterator[tuple[Figure, str, float]]:
        sum_errors = [total / count for total, count in filter(None, (each.probability_errors for each in self._axes))]
        if sum_errors and self._whole.sums[0].any():
            yield "probability_sum_error", "", max(sum_errors)
        for part in self.iter_parts():
            statistics, indices = part.statistics, part.indices
            label = "" if part.is_whole else statistics.format_part(indices)
            if part.is_discrete:
                yield "discrete_agreement", label, statistics.compute_agreement(indices)
            else:
                yield "centered_sqnr_db", label, compute_ratio_db(part.signal, statistics.sums[3, indices].sum())

    def _is_image(self) -> bool:
        """Whether the values are 8-bit pixels: integers for which an error of 1 is small."""
        low, high, dimensions = self._whole.low[0], self._whole.high[0], np.array(self._shape)
        is_pixel_type = self._dtype.kind == "f" or self._dtype == np.uint8
        return bool(is_pixel_type and np.count_nonzero(dimensions > 1) >= 2 and low >= 0 and low + 127 < high <= 255)


def is_distribution(values: Array, axis: int | None = None) -> bool:
    """Whether `values` are non-negative and sum to 1 along `axis`."""
    return bool(values.min() >= 0 and np.abs(values.sum(axis) - 1).max() < PROBABILITY_SUM_TOLERANCE)


def _sum_slices(term: Array, axis: int) -> Array:
    """Sums over all axes but `axis`. Most masks are uniform, which is much faster to test than to sum."""
    if term.dtype == bool and (term.all() or not term.any()):
        return np.full(term.shape[axis], term.flat[0] * (term.size // term.shape[axis]))
    return np.asarray(np.einsum(term, range(term.ndim), [axis], dtype=np.float64))


def _create_statistics(axis: int, length: int) -> _SliceStatistics:
    return _SliceStatistics(axis, np.zeros((8, length)), np.full(length, np.inf), np.full(length, -np.inf))
