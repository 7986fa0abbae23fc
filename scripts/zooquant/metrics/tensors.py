"""Error metrics of a tensor against its reference, pooled over any number of samples."""

import math
import operator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from zooquant.data.signature import Array

BLOCK_SIZE = 2**16  # elements; their float64 copies fit the cache
SQNR_LIMIT_DB = 200.0  # replaces infinity of either sign, so that every figure can be averaged


@dataclass
class Difference:
    """Sums in float64, so that two of them add up to the difference over both sets of samples."""

    signal: float = 0
    energy: float = 0
    noise: float = 0
    max_error: float = 0
    count: int = 0
    compared: int = 0
    mismatched: int = 0
    """Pairs that could not be compared because their shapes differ."""
    reference_sum: float = 0
    actual_sum: float = 0
    signal_norms: float = 0
    noise_norms: float = 0

    @classmethod
    def between(cls, reference: Array, actual: Array) -> Difference:
        if reference.shape != actual.shape:
            return cls(mismatched=1)
        expected, result = np.ravel(reference), np.ravel(actual)
        blocks = (slice(start, start + BLOCK_SIZE) for start in range(0, max(expected.size, 1), BLOCK_SIZE))
        total = reduce(operator.add, (cls._sum_block(expected[block], result[block]) for block in blocks))
        total.compared = int(total.count > 0 or reference.size == 0)
        total.signal_norms, total.noise_norms = math.sqrt(total.signal), math.sqrt(total.noise)
        return total

    @classmethod
    def _sum_block(cls, reference: Array, actual: Array) -> Difference:
        expected, result = np.asarray(reference, np.float64), np.asarray(actual, np.float64)
        with np.errstate(invalid="ignore"):
            sums = float(expected.sum()), float(result.sum())
            if not math.isfinite(sum(sums)):
                # Non-finite reference values (masks, padding) are excluded.
                finite = np.isfinite(expected)
                expected, result = expected[finite], replace_non_finite(result[finite])
                sums = float(expected.sum()), float(result.sum())
        error = result - expected
        largest = max(error.max(initial=0), -error.min(initial=0))
        squares = float(expected @ expected), float(result @ result), float(error @ error)
        return cls(*squares, float(largest), error.size, 0, 0, *sums)

    def __add__(self, other: Difference) -> Difference:
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        sums["max_error"] = max(self.max_error, other.max_error)
        if sums["mismatched"] and not sums["count"]:  # only empty tensors were compared
            sums["compared"] = 0
        return Difference(**sums)

    @property
    def sqnr_db(self) -> float | None:
        return compute_ratio_db(self.signal, self.noise) if self.compared else None

    @property
    def typical_sqnr_db(self) -> float | None:
        """From the sum of the samples' norms, not of their squares, so that one outlier does not dominate."""
        return compute_ratio_db(self.signal_norms**2, self.noise_norms**2) if self.compared else None

    @property
    def cosine(self) -> float | None:
        """If either tensor is all zeros or empty: 1 if they are equal, else 0."""
        if not self.compared:
            return None
        if not self.signal or not self.energy:
            return float(not self.noise)
        product = (self.signal + self.energy - self.noise) / 2
        return max(-1.0, min(1.0, product / math.sqrt(self.signal) / math.sqrt(self.energy)))

    @property
    def correlation(self) -> float | None:
        """The Pearson correlation coefficient."""
        count, first, second = max(self.count, 1), self.reference_sum, self.actual_sum
        signal, energy = max(self.signal - first**2 / count, 0), max(self.energy - second**2 / count, 0)
        return Difference(
            signal, energy, max(self.noise - (first - second) ** 2 / count, 0), compared=self.compared
        ).cosine

    @property
    def euclidean(self) -> float | None:
        """CVITEK's similarity, 1 - |a - b| / |(a + b) / 2|, clamped to -1..1."""
        if not self.compared:
            return None
        mean = (2 * self.signal + 2 * self.energy - self.noise) / 4
        return max(-1.0, 1 - math.sqrt(self.noise / mean)) if mean > 0 else 1 - 2 * float(self.noise > 0)


def replace_non_finite(values: Array) -> Array:
    """Replaces NaN and infinity by values that count as a very large error and whose squares can be summed."""
    return np.nan_to_num(np.asarray(values, np.float64), nan=1e30, posinf=1e30, neginf=-1e30)


def compute_ratio_db(signal: float, noise: float) -> float:
    if not noise or not signal:
        return -SQNR_LIMIT_DB if noise else SQNR_LIMIT_DB
    return max(-SQNR_LIMIT_DB, min(SQNR_LIMIT_DB, 10 * math.log10(signal / noise)))
