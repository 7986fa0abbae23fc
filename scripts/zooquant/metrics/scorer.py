"""The task scores of the float and the quantized run."""

from collections.abc import Callable
from typing import Any

import numpy as np

from zooquant.data.samples import Placement, Sample
from zooquant.data.signature import Array, Tensors
from zooquant.errors import ZooError
from zooquant.metrics import paired
from zooquant.metrics.tasks.base import Task


class TaskScorer:
    """Without `labels`, the float run's predictions are the labels. A sequence has one label, or one per step."""

    def __init__(self, task: Task, labels: Callable[[Sample], Array] | None) -> None:
        self.task, self.labels = task, labels
        task.set_has_labels(labels is not None)
        self._records: tuple[list[Any], list[Any]] | None = ([], [])
        """Of both runs; None once the output turns out not to fit the task."""
        self._folds: list[int] = []
        self._label: Array | None = None
        self._merged_steps: list[Tensors] = []
        """Of both runs, for the current sequence."""

    def update(self, sample: Sample, expected: Tensors, actual: Tensors, fold: int = 0, step: int = 0) -> None:
        task, runs = self.task, [expected, actual]
        if self._records and not self.labels and not task.can_predict_label(expected):
            self._records = None
        if not self._records:
            return
        if not task.accepts_empty_output and not (expected[task.output].size and actual[task.output].size):
            raise ZooError(f"{sample}: the output '{task.output}' is empty, so it cannot be scored")
        if not step:
            self._label, self._merged_steps = self.labels(sample) if self.labels else None, [{}, {}]
        label = self._label
        if sample.step_count and not task.scores_whole_sequences and (label is None or _has_step_axis(label, sample)):
            label = None if label is None else np.asarray(label[step])
        elif sample.step_count:
            runs = self._merged_steps = list(map(task.merge_steps, self._merged_steps, runs, strict=True))
            if not sample.is_last_step(step):
                return
        if label is None:
            label, sample = task.predict_label(runs[0]), sample._replace(placement=Placement())
        self._add_records([task.create_record(outputs, label, sample) for outputs in runs], fold)

    def summarize(self) -> dict[str, Any]:
        """The first metric is the main one. A second, such as top-5, and any others have columns of their own."""
        task = self.task
        if not self._records or not (float_scores := task.compute_scores(self._records[0])):
            return {}
        records = self._records[1]
        quantized_scores, main_metric = task.compute_scores(records), next(iter(float_scores))
        columns: dict[str, Any] = {
            "labels": "given" if self.labels else "float",
            "higher_is_better": task.higher_is_better,
            "has_known_units": task.has_known_units,
            "score_folds": paired.compute_jackknife_scores(
                lambda subset: task.compute_scores(subset).get(main_metric), records, self._folds
            ),
            "chance_score": task.compute_chance_score(records) if self.labels else None,
            "default_min_score": None if self.labels else task.get_min_score_against_float(len(records)),
            "default_max_score": None if self.labels else task.max_score_against_float,
        }
        for prefix, metric in zip(("", "second_"), float_scores, strict=False):
            columns |= {
                f"{prefix}metric": metric,
                f"{prefix}float_score": float_scores[metric],
                f"{prefix}quantized_score": quantized_scores[metric],
            }
        for metric in list(float_scores)[2:]:
            columns |= {f"float_{metric}": float_scores[metric], metric: quantized_scores[metric]}
        return columns

    def _add_records(self, new_records: list[Any], fold: int) -> None:
        extends_last = self.task.has_additive_records and self._folds[-1:] == [fold]
        for records, record in zip(self._records or (), new_records, strict=True):
            records.append(records.pop() + record if extends_last else record)
        self._folds += [] if extends_last else [fold]


def _has_step_axis(label: Array, sample: Sample) -> bool:
    return label.shape[:1] == (sample.step_count,)
