"""Cosine similarity of embeddings."""

from collections.abc import Sequence

import numpy as np

from zooquant.data.samples import Sample
from zooquant.data.signature import Array, Tensors
from zooquant.errors import ZooError
from zooquant.metrics.tasks.base import Scores, Task
from zooquant.metrics.tensors import Difference


class Embedding(Task):
    min_score_against_float = 97
    covered_figures = ()  # the cosine is high for any vectors with a common offset

    def compute_chance_score(self, records: Sequence[float]) -> float:
        return 10

    def create_record(self, outputs: Tensors, label: Array, sample: Sample) -> float:
        cosine = Difference.between(label.ravel(), outputs[self.output].ravel()).cosine
        if cosine is None:
            raise ZooError(f"{sample}: its label has {label.size} values, the output {outputs[self.output].size}")
        return cosine

    def compute_scores(self, records: Sequence[float]) -> Scores:
        return {"embedding_cosine": 100 * float(np.mean(records))}
