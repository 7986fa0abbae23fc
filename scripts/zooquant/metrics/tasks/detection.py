"""Mean average precision of a detector."""

from collections.abc import Sequence

import numpy as np

from zooquant.config import evaluation
from zooquant.data.samples import Placement, Sample
from zooquant.data.signature import Array, Tensors
from zooquant.errors import ZooError
from zooquant.metrics import boxes, heads
from zooquant.metrics.tasks.base import Scores, Task


class Detection(Task):
    accepts_empty_output = True
    covered_figures = ("centered_sqnr_db", "discrete_agreement")  # the classes of background boxes do not matter

    def get_scored_outputs(self) -> Sequence[str]:
        return self._settings.outputs or self.signature.outputs

    def get_min_score_against_float(self, sample_count: int) -> float:
        return 70 if self._settings.metric == "map" else 85

    def compute_chance_score(self, records: Sequence[boxes.ImageMatches]) -> float:
        return 1

    def create_record(self, outputs: Tensors, label: Array, sample: Sample) -> boxes.ImageMatches:
        settings = self._settings
        label = label[np.isin(label[:, 4], settings.classes)] if settings.classes else label
        return boxes.match_boxes(self._detect_boxes(outputs, sample.placement), label, settings.metric == "map")

    def compute_scores(self, records: Sequence[boxes.ImageMatches]) -> Scores:
        return boxes.compute_coco_map(records) if self._settings.metric == "map" else boxes.compute_map50(records)

    def predict_label(self, outputs: Tensors) -> Array:
        detections = self._detect_boxes(outputs, Placement())
        detections = detections[
            (detections[:, 5] >= self._settings.label_threshold) & (detections[:, 2:4] > detections[:, :2]).all(1)
        ]
        detections[:, 5] = 0  # no crowd
        return detections

    @property
    def _settings(self) -> evaluation.Detection:
        assert self.scoring.detection
        return self.scoring.detection

    def _detect_boxes(self, outputs: Tensors, placement: Placement) -> Array:
        settings = self._settings
        detections = heads.decode_detections(outputs, settings, self.signature)
        left, top, width, height = placement
        detections[:, :4] = (detections[:, :4] - [left, top] * 2) / ([width, height] * 2)
        detections[:, 4] -= self.scoring.label_offset
        if settings.classes:
            if detections[:, 4].max(initial=0) >= len(settings.classes):
                raise ZooError(f"detection.classes has {len(settings.classes)} entries, but the model has more classes")
            detections[:, 4] = np.array(settings.classes)[detections[:, 4].astype(int)]
        return detections
