"""Mean intersection over union of class maps."""

from collections.abc import Sequence

import numpy as np

from zooquant.data.samples import Placement, Sample
from zooquant.data.signature import Array, Tensors
from zooquant.errors import ZooError
from zooquant.metrics.tasks.base import Scores, Task

CROPPED_OUT = -(2**20)


class Segmentation(Task):
    min_score_against_float = 70

    def has_one_channel(self, outputs: Tensors) -> bool:
        tensor = outputs[self.output]
        return tensor.ndim >= 2 and tensor.size > 0 and len(self._get_planes(outputs)) in (1, len(tensor))

    def create_record(self, outputs: Tensors, label: Array, sample: Sample) -> Array:
        """Pixels per class: in both the label and the prediction, in the label, and in the prediction."""
        label = label if label.ndim == 2 else np.squeeze(label)
        if label.ndim != 2:
            raise ZooError(f"{sample}: its label must be a single-channel image of class indices")
        predicted_classes = _resample_to_label(self._predict_classes(outputs), label.shape, sample.placement)
        counted = (label != self.scoring.ignore_label) & (predicted_classes != CROPPED_OUT)
        predicted_classes, expected = predicted_classes[counted], label[counted].astype(np.int64)
        classes = int(max(predicted_classes.max(initial=0), expected.max(initial=0))) + 1
        both, predicted, labelled = (
            np.bincount(pixels, minlength=classes)
            for pixels in (expected[predicted_classes == expected], predicted_classes[predicted_classes >= 0], expected)
        )
        return np.stack([both, labelled, predicted])

    def compute_scores(self, records: Sequence[Array]) -> Scores:
        counts = _sum_pixel_counts(records)
        return {"miou": _compute_mean_iou(*counts)} if counts.size else {}

    def compute_chance_score(self, records: Sequence[Array]) -> float | None:
        """A tenth above the mean IoU under independence. Labels of one class are independent of any prediction."""
        _, labelled, predicted = _sum_pixel_counts(records)
        if np.count_nonzero(labelled) < 2:
            return None
        return 1.1 * _compute_mean_iou(labelled * predicted / labelled.sum(), labelled, predicted)

    def predict_label(self, outputs: Tensors) -> Array:
        predicted_classes = self._predict_classes(outputs)
        return np.where(predicted_classes < 0, self.scoring.ignore_label, predicted_classes)

    def _predict_classes(self, outputs: Tensors) -> Array:
        planes = self._get_planes(outputs)
        predicted_classes = planes.argmax(0) if len(planes) > 1 else self._decode_single_channel(planes[0])
        return np.asarray(predicted_classes, np.int32) - self.scoring.label_offset


def _sum_pixel_counts(records: Sequence[Array]) -> Array:
    """Of the classes that occur."""
    total = np.zeros((3, max(record.shape[1] for record in records)))
    for record in records:
        total[:, : record.shape[1]] += record
    return total[:, total.any(0)]


def _compute_mean_iou(both: Array, labelled: Array, predicted: Array) -> float:
    return 100 * float(np.mean(both / (labelled + predicted - both)))


def _resample_to_label(predicted_classes: Array, shape: tuple[int, ...], placement: Placement) -> Array:
    """The prediction at each pixel of the label; CROPPED_OUT outside the crop."""
    rows, columns = (
        np.floor((start + (np.arange(count) + 0.5) / count * extent) * size).astype(int).clip(-1, size) + 1
        for start, extent, count, size in zip(
            placement[1::-1], placement[:1:-1], shape, predicted_classes.shape, strict=True
        )
    )
    return np.asarray(np.pad(predicted_classes, 1, constant_values=CROPPED_OUT)[np.ix_(rows, columns)])
