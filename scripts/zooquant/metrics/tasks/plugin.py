"""A plugin's metric."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zooquant.data.samples import Sample
from zooquant.data.signature import Array, Tensors
from zooquant.errors import ZooError
from zooquant.metrics.tasks.base import Scores, Task

Metric = tuple[Callable[..., Any], bool]
"""A plugin's function, and whether higher is better."""


class PluginMetric(Task):
    """A plugin's function of one sample's outputs and label, averaged over the samples."""

    accepts_empty_output = True
    has_known_units = False

    def __init__(self, task: Task, metric: Metric) -> None:
        """`task` predicts the labels, if it is named."""
        super().__init__(task.scoring, task.signature, task.is_logit)
        self._task, (self.function, self.higher_is_better) = task, metric

    def create_record(self, outputs: Tensors, label: Array, sample: Sample) -> float:
        value = np.asarray(self.function(outputs, label))
        if value.size != 1 or value.dtype.kind not in "biuf" or not np.isfinite(value).all():
            raise ZooError(f"{sample}: the metric '{self.scoring.metric}' gave {value}, not one finite number")
        return float(value.item())

    def compute_scores(self, records: Sequence[float]) -> Scores:
        return {str(self.scoring.metric): float(np.mean(records))}

    def predict_label(self, outputs: Tensors) -> Array:
        if self.scoring.task or self.scoring.detection:
            return self._task.predict_label(outputs)
        return super().predict_label(outputs)
