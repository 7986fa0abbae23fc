"""Intervals for the change of any score between two runs, by the grouped jackknife.

Each sample belongs to one of 64 folds, by its name, so it is in the same fold in every run. A run keeps its score with
each fold left out. Differences of those are paired: what a sample does to both runs cancels, and samples that only one
run has add their full variance. That works for pooled scores such as mAP, and takes 64 numbers for any data set.

history/ stores such numbers, so FOLD_COUNT and `assign_folds` must never change.
"""

import math
import os
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

FOLD_COUNT = 64
JackknifeScores = Sequence[float | None]
"""A score without each fold in turn. None where the fold is empty, or the rest has no score."""


class Change(NamedTuple):
    """After minus before, with its 95 % interval if the samples allow one."""

    value: float
    low: float | None = None
    high: float | None = None


def assign_folds(samples: Sequence[tuple[str, int | None]]) -> list[int]:
    """The fold of each file and position in it. Moving the whole data set changes none."""
    paths = [os.path.abspath(file) for file, _ in samples]
    start = len(os.path.commonpath(paths).rstrip(os.sep))
    return [
        (zlib.crc32(os.fsencode(path[start:])) + (position or 0)) % FOLD_COUNT
        for path, (_, position) in zip(paths, samples, strict=True)
    ]


def compute_jackknife_scores[T, Score](
    score: Callable[[list[T]], Score], records: Sequence[T], folds: Sequence[int]
) -> list[Score | None]:
    used = set(folds)
    return [
        score([record for record, record_fold in zip(records, folds, strict=True) if record_fold != fold])
        if fold in used and len(used) > 1
        else None
        for fold in range(FOLD_COUNT)
    ]


def estimate_change(
    before: float, after: float, jackknife_before: JackknifeScores | None, jackknife_after: JackknifeScores | None
) -> Change:
    value = after - before
    differences = [
        (after if new is None else new) - (before if old is None else old)
        for old, new in zip(
            jackknife_before or [None] * FOLD_COUNT, jackknife_after or [None] * FOLD_COUNT, strict=True
        )
        if old is not None or new is not None
    ]
    count = len(differences)
    if count < 2:
        return Change(value)
    mean = sum(differences) / count
    margin = _get_t_quantile(count - 1) * math.sqrt(
        (count - 1) / count * sum((each - mean) ** 2 for each in differences)
    )
    return Change(value, value - margin, value + margin)


def _get_t_quantile(degrees_of_freedom: int) -> float:
    """The 97.5 % quantile of Student's t. The series in 1 / degrees_of_freedom is within 0.1 % from 5 on."""
    if degrees_of_freedom < 5:
        return (12.706, 4.303, 3.182, 2.776)[degrees_of_freedom - 1]
    return 1.96 + 2.3723 / degrees_of_freedom + 2.8225 / degrees_of_freedom**2 + 2.5558 / degrees_of_freedom**3
