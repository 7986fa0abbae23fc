"""Top-1 and top-5 accuracy."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zooquant.data.samples import Sample
from zooquant.data.signature import Array, Tensors
from zooquant.errors import ZooError
from zooquant.metrics.parts import is_distribution
from zooquant.metrics.tasks.base import Scores, Task

CHANCE_DEVIATIONS = 3


class RankedLabel(NamedTuple):
    rank: int
    """Of the label among the scores; ties go to the lower class."""
    label: int
    prediction: int
    class_count: int


class Classification(Task):
    def can_predict_label(self, outputs: Tensors) -> bool:
        """Without `task`, only probabilities identify a classifier: logits resemble any other vector."""
        scores = outputs[self.output]
        if self.scoring.task:
            self._check_shape(scores)
            return True
        return np.squeeze(scores).ndim == 1 and scores.size > 1 and is_distribution(scores)

    def has_one_channel(self, outputs: Tensors) -> bool:
        return outputs[self.output].size == 1 or outputs[self.output].shape[1:] == (1,)

    def predict_label(self, outputs: Tensors) -> Array:
        scores, offset = outputs[self.output].ravel(), self.scoring.label_offset
        index = scores[max(offset, 0) :].argmax() if scores.size > 1 else self._decode_single_channel(scores[0])
        return np.asarray(index - min(offset, 0))

    def create_record(self, outputs: Tensors, label: Array, sample: Sample) -> RankedLabel:
        self._check_shape(outputs[self.output])
        scores = outputs[self.output].ravel()[max(self.scoring.label_offset, 0) :]
        expected = int(label.argmax() if label.size == scores.size > 1 else label.ravel()[0])
        expected += min(self.scoring.label_offset, 0)
        if scores.size == 1:
            prediction = int(self._decode_single_channel(scores[0]))
            return RankedLabel(0 if prediction == expected else 5, expected, prediction, 2)
        if label.size not in (1, scores.size) or not 0 <= expected < scores.size:
            raise ZooError(f"{sample}: the label {label} is not one of the {scores.size} classes of '{self.output}'")
        order = np.argsort(-scores.astype(np.float64), kind="stable")
        return RankedLabel(int(np.flatnonzero(order == expected)[0]), expected, int(order[0]), scores.size)

    def compute_scores(self, records: Sequence[RankedLabel]) -> Scores:
        ranks = np.array([record.rank for record in records])
        return {f"top{k}": 100 * float(np.mean(ranks < k)) for k in (1, 5)}

    def get_min_score_against_float(self, sample_count: int) -> float:
        """80 %, less the standard error of that rate."""
        return round(80 - math.sqrt(80 * 20 / sample_count), 1)

    def compute_chance_score(self, records: Sequence[RankedLabel]) -> float:
        """From the mean and variance of agreement under independence, as in the test of Cohen's kappa."""
        count, pairs = len(records), np.array([(record.label, record.prediction) for record in records])
        classes, indices = np.unique(pairs, return_inverse=True)
        p, q = (np.bincount(column, minlength=len(classes)) / count for column in indices.T)
        if p.max() == 1:  # labels of one class are independent of any prediction
            return 100 / records[0].class_count
        mean = float(p @ q)
        deviation = math.sqrt(max(mean + mean**2 - float((p * q) @ (p + q)), 0) / count)
        return 100 * (mean + min(CHANCE_DEVIATIONS * deviation + 1 / count, (1 - mean) / 2))

    def _check_shape(self, scores: Array) -> None:
        if np.squeeze(scores).ndim > 1 or not scores.size:
            raise ZooError(f"the output '{self.output}' has shape {list(scores.shape)}, not a score per class")
