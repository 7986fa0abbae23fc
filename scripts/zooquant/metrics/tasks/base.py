"""The interface of a task: a record per sample and a score over records, so that outputs are streamed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from zooquant.config.evaluation import Scoring
from zooquant.data.samples import Sample
from zooquant.data.signature import Array, Signature, Tensors
from zooquant.errors import ZooError, format_suggestion
from zooquant.metrics.parts import Figure

Scores = dict[str, float]
"""By metric, the main one first. Empty if the labels allow no score."""


class Task:
    """A new task is a subclass, an entry in `TASKS`, and a name in `Scoring.task`."""

    higher_is_better = True
    accepts_empty_output = False
    """Whether an empty output is a valid prediction."""
    has_known_units = True
    """Whether the default `max_metric_drop` has a meaning for the score."""
    min_score_against_float: float | None = None
    max_score_against_float: float | None = None
    has_additive_records = False
    """Whether the sum of two records is the record of both, so that a sequence needs only one."""
    scores_whole_sequences = False
    """Whether a sequence never has a label per step."""
    covered_figures: tuple[Figure, ...] = ("centered_sqnr_db",)
    """The figures of the scored outputs whose default limits the score replaces."""

    def __init__(self, scoring: Scoring, signature: Signature, is_logit: bool = False) -> None:
        """`is_logit` says that an output with one channel is a logit, not a probability or a class index."""
        self.scoring, self.signature, self.is_logit = scoring, signature, is_logit
        self.output = scoring.output or signature.outputs[0]
        for name in (self.output, *(scoring.detection.outputs if scoring.detection else ())):
            if name not in signature.outputs:
                raise ZooError(f"the model has no output '{name}'{format_suggestion(name, signature.outputs)}")

    def create_record(self, outputs: Tensors, label: Array, sample: Sample) -> Any:
        raise NotImplementedError

    def compute_scores(self, records: Sequence[Any]) -> Scores:
        raise NotImplementedError

    def predict_label(self, outputs: Tensors) -> Array:
        """The label that these outputs predict, in the frame of the model's input."""
        return outputs[self.output]

    def predict_decisions(self, outputs: Tensors) -> Array | None:
        """The classes that `top1_agreement` compares, for a task with several decisions per sample."""
        return None

    def merge_steps(self, earlier: Tensors, outputs: Tensors) -> Tensors:
        """The outputs to score against a whole sequence's label; `earlier` is the result for the previous step."""
        return outputs

    def set_has_labels(self, has_labels: bool) -> None:
        """Called before the first record."""

    def can_predict_label(self, outputs: Tensors) -> bool:
        return True

    def get_scored_outputs(self) -> Sequence[str]:
        return [self.output]

    def get_min_score_against_float(self, sample_count: int) -> float | None:
        """The default `min_score` without labels."""
        return self.min_score_against_float

    def compute_chance_score(self, records: Sequence[Any]) -> float | None:
        """The highest score that predictions which are independent of the labels may reach."""
        return None

    def has_one_channel(self, outputs: Tensors) -> bool:
        """Whether the scored output has one value for each decision."""
        return False

    def _decode_single_channel(self, values: Array) -> Array:
        return np.asarray(values > 0 if self.is_logit else np.nan_to_num(values).round(), np.int64)

    def _get_planes(self, outputs: Tensors) -> Array:
        """The scored output as [channel, height, width]."""
        tensor: Array = outputs[self.output]
        if tensor.ndim == 4:
            tensor = tensor.transpose(0, 3, 1, 2) if self.signature.inputs[0].channels_last else tensor
        return tensor.reshape(-1, *tensor.shape[-2:])
