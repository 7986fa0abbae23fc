"""Binary and multi-label detection: each value of the output is one decision at a threshold."""

import math
from collections.abc import Sequence

import numpy as np

from zooquant.data.samples import Sample
from zooquant.data.signature import Array, Tensors
from zooquant.errors import ZooError
from zooquant.metrics.tasks.base import Scores, Task


class Binary(Task):
    """The main score is balanced, since accuracy stays high when every rare event is missed."""

    min_score_against_float = 95
    has_additive_records = True

    def has_one_channel(self, outputs: Tensors) -> bool:
        return True

    def predict_label(self, outputs: Tensors) -> Array:
        scores, threshold = np.atleast_1d(outputs[self.output]), self.scoring.threshold
        threshold = math.log(threshold / (1 - threshold)) if self.is_logit else threshold
        return np.asarray(scores[..., max(self.scoring.label_offset, 0) :] >= threshold)

    def predict_decisions(self, outputs: Tensors) -> Array:
        return self.predict_label(outputs)

    def merge_steps(self, earlier: Tensors, outputs: Tensors) -> Tensors:
        """A clip is accepted if any of its frames is."""
        return {self.output: np.fmax(earlier.get(self.output, -np.inf), outputs[self.output])}

    def create_record(self, outputs: Tensors, label: Array, sample: Sample) -> Array:
        """Counts by label and decision. A negative label is ignored."""
        decisions, label = self.predict_label(outputs).ravel(), label.ravel()
        if label.size != decisions.size or not ((label < 0) | (label == 0) | (label == 1)).all():
            raise ZooError(
                f"{sample}: '{self.output}' has {decisions.size} scores, so its label must be as many values of 0 or 1;"
                " for a background class, set evaluation.label_offset"
            )
        return np.bincount((2 * label.astype(int) + decisions)[label >= 0], minlength=4).reshape(2, 2)

    def compute_scores(self, records: Sequence[Array]) -> Scores:
        counts = np.sum(records, 0)
        rates = {
            name: 100 * float(counts[label, 1 - label] / counts[label].sum())
            for label, name in enumerate(("false_accept_rate", "false_reject_rate"))
            if counts[label].any()
        }
        if not rates:
            return {}
        accuracy = 100 * float(counts.trace() / counts.sum())
        return {"balanced_accuracy": 100 - sum(rates.values()) / len(rates), "accuracy": accuracy, **rates}

    def compute_chance_score(self, records: Sequence[Array]) -> float:
        return 55
