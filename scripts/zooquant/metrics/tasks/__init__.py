"""Task scores, one module per task."""

from collections.abc import Iterable, Mapping
from itertools import islice

import numpy as np

from zooquant.config.evaluation import Scoring
from zooquant.data.signature import Array, Signature, Tensors
from zooquant.errors import ZooError, format_suggestion
from zooquant.metrics.tasks.base import Task
from zooquant.metrics.tasks.binary import Binary
from zooquant.metrics.tasks.classification import Classification
from zooquant.metrics.tasks.ctc import Ctc
from zooquant.metrics.tasks.detection import Detection
from zooquant.metrics.tasks.embedding import Embedding
from zooquant.metrics.tasks.language_model import LanguageModel
from zooquant.metrics.tasks.plugin import Metric, PluginMetric
from zooquant.metrics.tasks.restoration import Restoration
from zooquant.metrics.tasks.segmentation import Segmentation

LOGIT_PREVIEW_COUNT = 32  # batches within which a logit leaves 0..1
TASKS: dict[str, type[Task]] = {
    "binary": Binary,
    "classification": Classification,
    "ctc": Ctc,
    "detection": Detection,
    "embedding": Embedding,
    "language_model": LanguageModel,
    "restoration": Restoration,
    "segmentation": Segmentation,
}


def choose_task(
    scoring: Scoring, signature: Signature, metrics: Mapping[str, Metric], float_outputs: Iterable[Tensors] = ()
) -> Task:
    """The first `float_outputs` tell whether an output with one channel is a logit."""
    task = TASKS[scoring.kind](scoring, signature)
    for outputs in islice(float_outputs, LOGIT_PREVIEW_COUNT):
        if task.is_logit or not task.has_one_channel(outputs):
            break
        task.is_logit = _is_logit(outputs[task.output])
    if scoring.metric is None:
        return task
    if scoring.metric not in metrics:
        hint = format_suggestion(scoring.metric, metrics) or "; 'task' chooses among the built-in ones"
        raise ZooError(f"no plugin of this model registers the metric '{scoring.metric}'{hint}")
    return PluginMetric(task, metrics[scoring.metric])


def _is_logit(values: Array) -> bool:
    """Probabilities lie within 0..1, up to rounding, and class indices are integers."""
    values = values[np.isfinite(values)].astype(np.float64)
    return bool((np.abs(values - 0.5) > 0.501).any() and (values % 1).any())
