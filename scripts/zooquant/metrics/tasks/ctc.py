"""The character error rate of greedy CTC decoding. The output has the classes on its last axis."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np

from zooquant.data.samples import Sample
from zooquant.data.signature import Array, Tensors
from zooquant.data.transcripts import read_alphabet
from zooquant.errors import ZooError
from zooquant.metrics.tasks.base import Scores, Task

CLASS_PATH = "\0path"
"""The key, among a sequence's merged outputs, of the best class of each frame so far."""


class Ctc(Task):
    """A label is text, or class indices that are padded with the blank or with negative numbers."""

    higher_is_better = False
    max_score_against_float = 10
    has_additive_records = True
    scores_whole_sequences = True

    def merge_steps(self, earlier: Tensors, outputs: Tensors) -> Tensors:
        """Repeats are dropped at once, so that memory grows only with the text."""
        path = earlier.get(CLASS_PATH, np.zeros(0, int))
        runs = [index for index, _ in groupby([*path[-1:], *self._get_path(outputs)])]
        return outputs | {CLASS_PATH: np.concatenate([path[:-1], np.array(runs, int)])}

    def predict_label(self, outputs: Tensors) -> Array:
        blank = self._get_blank(outputs)
        return np.array([index for index, _ in groupby(self._get_path(outputs)) if index != blank], int)

    def create_record(self, outputs: Tensors, label: Array, sample: Sample) -> Array:
        """Edits, characters of the label, wrong texts, and 1."""
        predicted = self.predict_label(outputs)
        if label.dtype.kind == "U":
            symbols = self._list_symbols(outputs)
            texts = "".join(symbols[index] for index in predicted).strip(), str(label)
            predicted, label = (np.array(list(map(ord, text)), int) for text in texts)
        else:
            label = label[(label >= 0) & (label != self._get_blank(outputs))]
        distance = compute_edit_distance(label, predicted)
        return np.array([distance, len(label), distance > 0, 1])

    def compute_scores(self, records: Sequence[Array]) -> Scores:
        edit_count, character_count, wrong_count, count = np.sum(records, 0)
        if not character_count:
            return {}
        rates = {"character_error_rate": edit_count / character_count, "text_error_rate": wrong_count / count}
        return {name: 100 * float(rate) for name, rate in rates.items()}

    def compute_chance_score(self, records: Sequence[Array]) -> float:
        return 90  # an empty text scores 100

    def _get_path(self, outputs: Tensors) -> Array:
        if CLASS_PATH in outputs:
            return outputs[CLASS_PATH]
        scores = outputs[self.output]
        if not 0 < np.squeeze(scores).ndim <= 2 or scores.shape[-1] < 2:
            raise ZooError(f"the output '{self.output}' has shape {list(scores.shape)}, not [frames, classes]")
        return np.asarray(scores.argmax(-1)).ravel()

    def _get_blank(self, outputs: Tensors) -> int:
        class_count, blank = outputs[self.output].shape[-1], self.scoring.blank
        if not -class_count <= blank < class_count:
            raise ZooError(f"evaluation.blank is {blank}, but the output '{self.output}' has {class_count} classes")
        return int(blank % class_count)

    def _list_symbols(self, outputs: Tensors) -> list[str]:
        """The alphabet may omit the blank, and then also a final space, as PaddleOCR's do."""
        symbols, class_count = list(self._alphabet), outputs[self.output].shape[-1]
        if not class_count - 2 <= len(symbols) <= class_count:
            raise ZooError(
                f"{self.scoring.alphabet}: has {len(symbols)} symbols, but '{self.output}' has {class_count} classes"
            )
        if len(symbols) < class_count:
            symbols += [" "] * (class_count - 1 - len(symbols))
            symbols.insert(self._get_blank(outputs), "")
        return symbols

    @cached_property
    def _alphabet(self) -> list[str]:
        return read_alphabet(Path(self.scoring.alphabet or ""))


def compute_edit_distance(first: Array, second: Array) -> int:
    """The Levenshtein distance."""
    row = offsets = np.arange(len(second) + 1)
    for count, symbol in enumerate(first, 1):
        without_insertions = np.concatenate([[count], np.minimum(row[1:] + 1, row[:-1] + (second != symbol))])
        row = np.minimum.accumulate(without_insertions - offsets) + offsets
    return int(row[-1])
