"""Compares the float and the quantized outputs over a data set."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import tee
from typing import Any

from zooquant.config.evaluation import Scoring
from zooquant.data.labels import read_labels
from zooquant.data.samples import Samples
from zooquant.data.signature import Signature, Tensors
from zooquant.evaluation.token_labels import create_next_token_labels, strip_label_padding
from zooquant.ir.padding import Padding
from zooquant.metrics import paired
from zooquant.metrics.comparison import OutputComparison
from zooquant.metrics.tasks import choose_task
from zooquant.metrics.tasks.plugin import Metric
from zooquant.metrics.tasks.restoration import convert_labels_to_bgr


def compare_outputs(
    floats: Iterable[Tensors],
    quantized: Iterable[Tensors],
    samples: Samples,
    signature: Signature,
    scoring: Scoring,
    compared: Sequence[str] | None = None,
    metrics: Mapping[str, Metric] | None = None,
    channel_order: str | None = None,
    padding: Padding | None = None,
) -> dict[str, Any]:
    """Returns columns of accuracy.parquet. `floats` and `quantized` yield real values, one batch at a time.

    `compared` names the tensors whose errors count, by default the outputs. `metrics` are the plugins'.
    `channel_order` is that of the model's input images, which a restored image shares.
    """
    floats, preview = tee(floats)
    task = choose_task(scoring, signature, metrics or {}, preview)
    del preview  # or `tee` would keep every batch
    labels = read_labels(scoring, samples.index.samples)
    if labels and scoring.kind == "restoration" and channel_order == "bgr":
        labels = convert_labels_to_bgr(labels)
    padding = padding or Padding()
    if scoring.kind == "language_model":
        labels = create_next_token_labels(samples, padding, labels)
    elif labels and task.output in padding.token_axes and scoring.kind != "ctc":
        labels = strip_label_padding(samples, padding, labels)
    comparison = OutputComparison(task, compared or signature.outputs, labels)
    folds = iter(paired.assign_folds([(sample.file, sample.position) for sample in samples.index.samples]))
    fold = 0
    for batch, *runs in zip(samples.iter_batches(), floats, quantized, strict=True):
        for sample, feeds, *outputs in zip(batch.samples, *map(batch.split, (batch.feeds, *runs)), strict=True):
            expected, actual = (padding.strip(tensors, feeds) for tensors in outputs)
            fold = fold if batch.step else next(folds)
            comparison.update(sample, expected, actual, fold, batch.step)
    return comparison.summarize()
