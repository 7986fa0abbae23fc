"""Next-token prediction. The output holds logits, with the vocabulary on its last axis."""

import math
from collections.abc import Sequence

import numpy as np

from zooquant.data.samples import Sample
from zooquant.data.signature import Array, Tensors
from zooquant.errors import ZooError
from zooquant.metrics.parts import is_distribution
from zooquant.metrics.tasks.base import Scores, Task
from zooquant.metrics.tensors import replace_non_finite

MAX_MEAN_LOSS = 100  # in nats, so that the perplexity is finite


class LanguageModel(Task):
    """A label holds the next token at each position, or a negative number where there is none."""

    min_score_against_float = 80
    has_additive_records = True

    def set_has_labels(self, has_labels: bool) -> None:
        self.higher_is_better = not has_labels

    def predict_label(self, outputs: Tensors) -> Array:
        return np.asarray(outputs[self.output].argmax(-1)).ravel()

    def predict_decisions(self, outputs: Tensors) -> Array:
        return self.predict_label(outputs)

    def create_record(self, outputs: Tensors, label: Array, sample: Sample) -> Array:
        """Sums over the tokens: 1, the loss, correct predictions, and the vocabulary size."""
        scores, targets = np.atleast_2d(outputs[self.output]), label.ravel().astype(int)
        scores = scores.reshape(-1, scores.shape[-1])
        targets = targets[-1:] if len(scores) == 1 else targets  # the model may compute its last position only
        if len(targets) != len(scores) or targets.max(initial=0) >= scores.shape[1]:
            raise ZooError(
                f"{sample}: '{self.output}' has shape {list(outputs[self.output].shape)}, which is not"
                f" [..., vocabulary] for {len(targets)} tokens up to {targets.max(initial=0)}"
            )
        record = np.zeros(4)
        for row, target in zip(scores[targets >= 0], targets[targets >= 0], strict=True):
            logits = replace_non_finite(np.log(row.clip(1e-12)) if is_distribution(row) else row)
            logits -= logits.max()
            record += 1, math.log(np.exp(logits).sum()) - logits[target], row.argmax() == target, len(row)
        return record

    def compute_scores(self, records: Sequence[Array]) -> Scores:
        count, loss, correct_count, _ = np.sum(records, 0)
        if not count:
            return {}
        accuracy = {"next_token_accuracy": 100 * float(correct_count / count)}
        return (
            accuracy if self.higher_is_better else {"perplexity": math.exp(min(loss / count, MAX_MEAN_LOSS))} | accuracy
        )

    def compute_chance_score(self, records: Sequence[Array]) -> float:
        """The perplexity of a uniform distribution."""
        count, _, _, size_sum = np.sum(records, 0)
        return float(size_sum / count)
