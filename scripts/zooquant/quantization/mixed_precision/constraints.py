"""Checks a candidate quantization against the model's limits, on the unlabelled calibration samples."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from zooquant.config.evaluation import Scoring
from zooquant.config.limits import Limits
from zooquant.data.samples import Batch
from zooquant.data.signature import Array, Signature, Tensors
from zooquant.ir.graph import get_name
from zooquant.ir.padding import Padding
from zooquant.ir.postprocessing import list_compared_tensors, list_recorded_tensors
from zooquant.ir.runner import FloatRunner
from zooquant.ir.state import list_result_outputs
from zooquant.metrics.comparison import OutputComparison
from zooquant.metrics.limits import find_violations
from zooquant.metrics.tasks import choose_task
from zooquant.metrics.tensors import Difference
from zooquant.quantization.plan import PrecisionPlan
from zooquant.quantization.split import CalibrationSplit
from zooquant.simulator.executor import Simulator
from zooquant.simulator.model import QuantizedModel

DROP_MARGIN = 2  # the drop on evaluation samples varies, so the search aims at half the limit
AUTO_SCORE_LIMITS = {"min_score": "auto", "max_score": "auto"}
STANDARD_ERROR_COUNT = 2  # of the held-out samples' mean noise, added to it
MIN_MEAN_CONFIDENCE = 0.8  # label smoothing leaves a classifier's probabilities below its accuracy
CANDIDATE_CLASS_COUNT = 8  # only these highest-scoring classes may become the prediction


@dataclass(frozen=True)
class AccuracyConstraints:
    """The constraints of `precision: auto`. `method: auto` reads only the detection head."""

    limits: Limits = field(default_factory=Limits)
    scoring: Scoring = field(default_factory=Scoring)
    file: Path | None = None
    """The path of the precision.yaml to write."""


class ConstraintChecker:
    def __init__(
        self, plan: PrecisionPlan, split: CalibrationSplit, constraints: AccuracyConstraints, is_fitted: bool
    ) -> None:
        """If `is_fitted`, the training samples understate a candidate's error."""
        self.split, self.constraints, self.compared = split, constraints, list_compared_tensors(plan.graph)
        self.recorded = list_recorded_tensors(plan.graph)
        self._padding = Padding.from_graph(plan.graph)
        run = FloatRunner(plan.graph, self.recorded)
        results = [self._split_outputs(batch, run(batch.feeds)) for batch in split.iter_batches(split.batches)]
        self.expected = [sample for samples in results for sample in samples]
        is_held_out = [not is_fitted or batch in split.validation_batches for batch in split.batches]
        self._is_held_out = np.repeat(is_held_out, list(map(len, results)))
        signature = Signature(
            inputs=split.samples.index.inputs, outputs=tuple(map(get_name, list_result_outputs(plan.graph)))
        )
        self.output = constraints.scoring.output or signature.outputs[0]
        shapes = {np.squeeze(sample.get(self.output, 0)).shape for sample in self.expected}
        shape = shapes.pop() if len(shapes) == 1 else (0, 0)
        self.is_classifier = constraints.scoring.kind == "classification" and len(shape) == 1 and shape[0] > 1
        # With labels, a vector is a classifier. A plugin's metric needs labels, so the task's own replaces it.
        task = "classification" if constraints.scoring.labels and self.is_classifier else constraints.scoring.task
        self.task = choose_task(
            constraints.scoring.model_copy(update={"task": task, "metric": None}), signature, {}, self.expected
        )

    def compute_violation_ratios(self, model: QuantizedModel) -> dict[str, float]:
        """Returns each violated limit with the ratio of its error to the allowed error."""
        simulator, limits = Simulator(model, self.recorded), self.constraints.limits
        comparison, scores, references = OutputComparison(self.task, self.compared), [], iter(self.expected)
        noises = []
        for batch in self.split.iter_batches(self.split.batches, model):
            outputs = {key: simulator.dequantize(key, stored) for key, stored in simulator(batch.feeds).items()}
            for sample, actual in zip(batch.samples, self._split_outputs(batch, outputs), strict=True):
                expected = next(references)
                comparison.update(sample._replace(step_count=None), expected, actual)  # the steps are not consecutive
                noises.append([Difference.between(expected[key], actual[key]).noise for key in self.compared])
                scores += [(self._get_scores(expected), self._get_scores(actual))] if self.is_classifier else []
        # `max_metric_drop`, and `min_score` if there are labels, do not bound the score against float.
        overrides = {"max_metric_drop": None} | (AUTO_SCORE_LIMITS if self._has_labels() else {})
        margin = max(compute_noise_margin(noise, self._is_held_out) for noise in np.transpose(noises))
        violations = find_violations(
            comparison.summarize(), _tighten_limits(limits, margin).model_copy(update=overrides)
        )
        ratios = {each.limit: each.error_ratio for each in violations if each.limit and math.isfinite(each.error_ratio)}
        if scores and limits.max_metric_drop is not None:
            floats, quantized = np.array(scores).swapaxes(0, 1)
            drop = estimate_top1_drop(floats, quantized, self._is_held_out)
            allowed = limits.max_metric_drop / DROP_MARGIN
            if drop > allowed + 1e-12:
                ratios["max_metric_drop"] = drop / max(allowed, 1e-12)
        return ratios

    def _has_labels(self) -> bool:
        return bool(self.constraints.scoring.labels) or self.constraints.scoring.kind == "language_model"

    def _split_outputs(self, batch: Batch, outputs: Tensors) -> list[Tensors]:
        return list(map(self._padding.strip, batch.split(outputs), batch.split(batch.feeds), strict=True))

    def _get_scores(self, outputs: Tensors) -> Array:
        return outputs[self.output].ravel()[max(self.constraints.scoring.label_offset, 0) :]


def compute_noise_margin(noises: Array, is_held_out: Array) -> float:
    """The factor by which the mean noise on unseen samples may exceed the mean of `noises`, one for each sample."""
    held_out = noises[is_held_out]
    standard_error = held_out.std(ddof=1) / math.sqrt(len(held_out)) if len(held_out) > 1 else 0
    return max(float(held_out.mean() + STANDARD_ERROR_COUNT * standard_error) / noises.mean(), 1) if noises.any() else 1


def _tighten_limits(limits: Limits, margin: float) -> Limits:
    """Limits that allow `margin` times less noise. Those at their defaults stay implicit."""
    values = dict(limits)
    for key in ("min_sqnr_db", "min_centered_sqnr_db", "min_part_sqnr_db"):
        values[key] = None if values[key] is None else values[key] + 10 * math.log10(margin)
    values["min_cosine"] = None if limits.min_cosine is None else 1 - (1 - limits.min_cosine) / margin
    return Limits.model_construct(limits.model_fields_set, **values)


def estimate_top1_drop(floats: Array, quantized: Array, is_held_out: Array | None = None) -> float:
    """Returns the points of top-1 lost if float's probabilities are the truth. Arrays are [sample, class].

    Changed predictions are too rare to count in a small set, so every sample is combined with the errors of every
    held-out one, matched by the rank of the class.
    """
    if floats.min() >= 0 and np.allclose(floats.sum(1), 1, atol=0.01):
        min_probability = max(np.min(quantized, where=quantized > 0, initial=1), 1e-6)
        floats, quantized = (np.log(scores.clip(min_probability)) for scores in (floats, quantized))
    order = np.argsort(-floats, 1, kind="stable")[:, :CANDIDATE_CLASS_COUNT]
    logits, errors = (np.take_along_axis(scores, order, 1) for scores in (floats, quantized - floats))
    errors = errors if is_held_out is None else errors[is_held_out]
    for sharpness in np.geomspace(1, 8, 61):
        probabilities = np.exp(sharpness * (logits - logits[:, :1]))
        probabilities /= np.exp(sharpness * (floats - logits[:, :1])).sum(1, keepdims=True)
        if probabilities[:, 0].mean() >= MIN_MEAN_CONFIDENCE:
            break
    predictions = (logits[:, None] + errors[None, :1000]).argmax(2)
    return float(100 * (probabilities[:, :1] - np.take_along_axis(probabilities, predictions, 1)).mean())
