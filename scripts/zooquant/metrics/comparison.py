"""Compares the float and the quantized outputs sample by sample, and scores both runs. It reads no file."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from zooquant.data.samples import Sample
from zooquant.data.signature import Array, Tensors
from zooquant.metrics import paired
from zooquant.metrics.drift import StepErrors
from zooquant.metrics.parts import Measurement, OutputStatistics
from zooquant.metrics.scorer import TaskScorer
from zooquant.metrics.tasks.base import Task
from zooquant.metrics.tasks.classification import Classification
from zooquant.metrics.tensors import Difference

WORST_SAMPLE_COUNT = 10
MAX_CLASS_SHARE = 0.9  # if float predicts one class more often, agreement says little about the output
LOGIT_AGREEMENT_KEPT, LOGIT_AGREEMENT_LOST = 85, 50
Differences = dict[str, Difference]


class OutputComparison:
    """`compared` names the tensors whose errors count. Without `labels`, float's predictions are the labels."""

    def __init__(self, task: Task, compared: Sequence[str], labels: Callable[[Sample], Array] | None = None) -> None:
        self._task, self._scorer = task, TaskScorer(task, labels)
        self._statistics = {name: OutputStatistics(name) for name in compared}
        self._classifier: Classification | None = None
        if task.scoring.kind == "classification" and task.output in compared:
            self._classifier = Classification(task.scoring, task.signature, task.is_logit)
        self._class_score_difference = Difference()
        """Of the class scores less each sample's own mean, which no decision depends on."""
        self._fold_differences: dict[int, Differences] = {}
        self._step_errors = StepErrors(len(self._statistics))
        self._sample_differences: Differences = {}
        """Of the current sample's steps so far."""
        self._class_pair_counts: Counter[tuple[int, int]] = Counter()
        self._sample_rows: list[dict[str, Any]] = []
        self._nan_counts: Counter[str] = Counter()

    def update(self, sample: Sample, expected: Tensors, actual: Tensors, fold: int = 0, step: int = 0) -> None:
        """`expected` and `actual` hold the float and the quantized model's real values for one sample or step."""
        differences = {name: Difference.between(expected[name], actual[name]) for name in self._statistics}
        self._fold_differences[fold] = _sum_differences([differences, self._fold_differences.get(fold, {})])
        for name, statistics in self._statistics.items():
            statistics.update(expected[name], actual[name])
        self._nan_counts.update(name for name, x in expected.items() if x.dtype.kind == "f" and np.isnan(x).any())
        if sample.step_count:
            self._step_errors.update(step, differences)
        self._sample_differences = _sum_differences([differences, self._sample_differences if step else {}])
        if classes := self._classify(expected, actual):
            self._class_pair_counts[classes["float_class"], classes["quantized_class"]] += 1
        elif (decisions := self._task.predict_decisions(expected)) is not None:
            pairs = np.array([decisions, self._task.predict_decisions(actual)], int).reshape(2, -1)
            self._class_pair_counts.update(zip(*pairs.tolist(), strict=True))
        if sample.is_last_step(step):
            sqnr_db = _get_minimum("sqnr_db", self._sample_differences)
            self._sample_rows.append({"sample": str(sample), "sqnr_db": sqnr_db} | classes)
        self._scorer.update(sample, expected, actual, fold, step)

    def summarize(self) -> dict[str, Any]:
        """Columns of accuracy.parquet, and the details that `zooquant.metrics.limits` reads."""
        classified, class_counts = self._class_pair_counts, Counter[int]()
        for (float_class, _), count in classified.items():
            class_counts[float_class] += count
        match_count = sum(classified[index, index] for index in class_counts)
        agreement = 100 * (match_count / classified.total()) if classified else None
        classes_vary = bool(classified) and max(class_counts.values()) <= MAX_CLASS_SHARE * classified.total()
        measured = (row for row in self._sample_rows if row["sqnr_db"] is not None)
        columns = {
            "samples": len(self._sample_rows),
            "top1_agreement": agreement,
            "worst_samples": sorted(measured, key=lambda row: row["sqnr_db"])[:WORST_SAMPLE_COUNT],
            "nan_sample_counts": dict(self._nan_counts),
            **_merge_folds(self._fold_differences),
            **self._step_errors.summarize(),
            **self._scorer.summarize(),
        }
        measurements = [measurement for statistics in self._statistics.values() for measurement in statistics.measure()]
        if "metric" in columns and (columns["labels"] == "given" or classes_vary or not classified):
            self._mark_scored(measurements)
        elif agreement is not None:
            self._apply_logit_rules(measurements, agreement, classes_vary)
        for figure, worst in (("centered_sqnr_db", min), ("discrete_agreement", min), ("probability_sum_error", max)):
            columns[figure] = worst((each["value"] for each in measurements if each["figure"] == figure), default=None)
        return columns | {"measurements": measurements}

    def _mark_scored(self, measurements: list[Measurement]) -> None:
        """The task's score covers the outputs that it reads, and the tensors from which they are selected."""
        unread = set(self._task.signature.outputs) - set(self._task.get_scored_outputs())
        for measurement in measurements:
            if measurement["output"] not in unread and measurement["figure"] in self._task.covered_figures:
                measurement["evidence"] = "score"

    def _apply_logit_rules(self, measurements: list[Measurement], agreement: float, classes_vary: bool) -> None:
        """A vector may be logits: noise matters less if the class is kept, and a sample's offset is no signal."""
        for measurement in measurements:
            is_whole_output = measurement["output"] == self._task.output and not measurement["part"]
            if not is_whole_output or measurement["figure"] != "centered_sqnr_db":
                continue
            if agreement >= LOGIT_AGREEMENT_KEPT and classes_vary:
                measurement["evidence"] = "decisions"
            elif agreement < LOGIT_AGREEMENT_LOST and (sqnr_db := self._class_score_difference.sqnr_db) is not None:
                measurement["value"] = min(measurement["value"], sqnr_db)

    def _classify(self, expected: Tensors, actual: Tensors) -> dict[str, int]:
        if (classifier := self._classifier) is None:
            return {}
        first, second = expected[classifier.output], actual[classifier.output]
        # A single value is a class only where it is scored as one.
        ranks = (0, 1) if self._scorer.labels or classifier.scoring.task else (1,)
        if first.shape != second.shape or np.squeeze(first).ndim not in ranks or not first.size:
            return {}
        if first.size > 1:
            with np.errstate(invalid="ignore"):
                self._class_score_difference += Difference.between(first - first.mean(), second - second.mean())
        return {
            "float_class": int(classifier.predict_label(expected)),
            "quantized_class": int(classifier.predict_label(actual)),
        }


def _sum_differences(terms: list[Differences]) -> Differences:
    return {name: reduce(add, (term[name] for term in terms if term)) for name in terms[0]}


def _get_minimum(figure: str, differences: Differences) -> float | None:
    values = (getattr(difference, figure) for difference in differences.values())
    return min((value for value in values if value is not None), default=None)


def _merge_folds(fold_differences: dict[int, Differences]) -> dict[str, Any]:
    """Each figure is that of the worst output."""
    terms, columns = list(fold_differences.values()), dict[str, Any]()
    totals, remainders = (
        _sum_differences(terms),
        paired.compute_jackknife_scores(_sum_differences, terms, list(fold_differences)),
    )
    for figure in ("sqnr_db", "typical_sqnr_db"):
        columns[figure] = _get_minimum(figure, totals)
        columns[f"{figure}_folds"] = [remainder and _get_minimum(figure, remainder) for remainder in remainders]
    cosines = {name: total.cosine for name, total in totals.items() if total.cosine is not None}
    return columns | {
        "cosine": min(cosines.values(), default=None),
        "worst_output": min(cosines, key=lambda name: cosines[name], default=None),
        "shape_mismatches": max(total.mismatched for total in totals.values()),
        "unmatched_outputs": [name for name, total in totals.items() if total.mismatched and not total.compared],
    }
