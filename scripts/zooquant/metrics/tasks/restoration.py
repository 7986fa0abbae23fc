"""PSNR of restored images."""

from collections.abc import Callable, Sequence

import numpy as np

from zooquant.data.samples import Sample
from zooquant.data.signature import Array, Tensors
from zooquant.errors import ZooError
from zooquant.metrics.tasks.base import Scores, Task


class Restoration(Task):
    MAX_PSNR_DB = 100.0  # for a perfect image
    min_score_against_float = 30
    covered_figures = ()  # PSNR ignores values beyond `peak`, and is high for any output far below it

    def create_record(self, outputs: Tensors, label: Array, sample: Sample) -> tuple[float, float]:
        """The PSNR of the output, and of a uniform image with the label's mean."""
        planes, peak, border = self._get_planes(outputs), self.scoring.peak, self.scoring.border
        expected = label * (peak / 255) if label.dtype == np.uint8 else label
        if np.squeeze(expected).shape != np.squeeze(planes).shape and expected.ndim >= 3:
            expected = np.moveaxis(expected, -1, -3)
        if np.squeeze(expected).shape != np.squeeze(planes).shape:
            raise ZooError(f"{sample}: its label has shape {list(label.shape)}, the output {list(planes.shape)}")
        inner = np.s_[:, border : -border or None, border : -border or None]
        actual, expected = planes.clip(0, peak)[inner], expected.reshape(planes.shape)[inner].astype(np.float64)
        return self._compute_psnr(np.mean((actual - expected) ** 2)), self._compute_psnr(expected.var())

    def compute_scores(self, records: Sequence[tuple[float, float]]) -> Scores:
        return {"psnr": float(np.mean(records, 0)[0])}

    def compute_chance_score(self, records: Sequence[tuple[float, float]]) -> float | None:
        """Uniform labels are left out: any uniform image would restore them."""
        scores = [uniform for _, uniform in records if uniform < self.MAX_PSNR_DB]
        return float(np.mean(scores)) if scores else None

    def _compute_psnr(self, noise: float) -> float:
        return min(self.MAX_PSNR_DB, float(10 * np.log10(self.scoring.peak**2 / noise))) if noise else self.MAX_PSNR_DB

    def predict_label(self, outputs: Tensors) -> Array:
        return self._get_planes(outputs).astype(np.float32).clip(0, self.scoring.peak)


def convert_labels_to_bgr(labels: Callable[[Sample], Array]) -> Callable[[Sample], Array]:
    """For a BGR model. Labels of bytes are RGB images, like its inputs; other labels are in the output's own order."""

    def read_bgr_label(sample: Sample) -> Array:
        label = labels(sample)
        axes = [axis for axis in (-1, -3) if label.ndim >= 3 and label.shape[axis] == 3]
        return np.flip(label, axes[0]) if axes and label.dtype == np.uint8 else label

    return read_bgr_label
