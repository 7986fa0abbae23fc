"""The error against the step of a sequence, which shows whether a state accumulates it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from zooquant.metrics.tensors import Difference, compute_ratio_db

MAX_ENTRY_COUNT = 1024


class StepErrors:
    """Pools all sequences. Each entry covers `stride` consecutive steps, so that memory is constant."""

    def __init__(self, output_count: int) -> None:
        self._energies = np.zeros((MAX_ENTRY_COUNT, output_count, 2))
        """Of the signal and of the noise."""
        self._stride, self._step_count = 1, 0

    def update(self, step: int, differences: Mapping[str, Difference]) -> None:
        while step >= self._stride * MAX_ENTRY_COUNT:
            merged = self._energies[::2] + self._energies[1::2]
            self._energies, self._stride = np.concatenate([merged, np.zeros_like(merged)]), 2 * self._stride
        self._energies[step // self._stride] += [(each.signal, each.noise) for each in differences.values()]
        self._step_count = max(self._step_count, step + 1)

    def summarize(self) -> dict[str, Any]:
        """Columns of accuracy.parquet; none without sequences. Each entry is that of the worst output."""
        entries = self._energies[: -(-self._step_count // self._stride)]
        ratios = [min(compute_ratio_db(signal, noise) for signal, noise in entry) for entry in entries]
        return {"step_sqnr_db": ratios, "step_stride": self._stride} if ratios else {}
