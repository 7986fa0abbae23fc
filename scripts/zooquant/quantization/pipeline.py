"""From a float graph and its statistics to a quantized model."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

import onnx_ir as ir

from zooquant.calibration.statistics import Statistics
from zooquant.config.calibration import QuantizationSettings
from zooquant.data.samples import Samples
from zooquant.lowering import lower_graph
from zooquant.lowering.backend import load_backend
from zooquant.quantization.candidates import Candidate, StepContext
from zooquant.quantization.compression import compress_weights
from zooquant.quantization.legalization import legalize_model
from zooquant.quantization.mixed_precision.constraints import AccuracyConstraints
from zooquant.quantization.mixed_precision.search import apply_all_overrides, defer_widenings, search_precision
from zooquant.quantization.plan import PrecisionPlan
from zooquant.quantization.range_selection import HistogramRanges
from zooquant.quantization.rewrites.attention import split_probabilities
from zooquant.quantization.rewrites.embeddings import quantize_embeddings
from zooquant.quantization.rewrites.offsets import separate_offsets
from zooquant.quantization.rewrites.residuals import widen_residual_streams
from zooquant.quantization.split import CalibrationSplit, sample_evenly
from zooquant.quantization.steps import add_missing_biases, equalize_channels, reconstruct_weights, select_ranges
from zooquant.quantization.widening.search import narrow_to_int16, widen_tensors
from zooquant.simulator.model import QuantizedModel
from zooquant.targets import Target

type Step = Callable[[Candidate, StepContext], Candidate]

LEGALIZATION_BATCH_COUNT = 8
AUTO, ALWAYS = True, False
PIPELINE: list[tuple[Step, bool]] = [
    (add_missing_biases, AUTO),
    (select_ranges, AUTO),
    # Before and after equalization, since the noise that either removes hides the gain of the other.
    (split_probabilities, AUTO),
    (equalize_channels, AUTO),
    (split_probabilities, AUTO),
    (narrow_to_int16, ALWAYS),
    # After equalization, so that a suggestion or a file from the search reproduces the model that was measured.
    (apply_all_overrides, ALWAYS),
    (reconstruct_weights, AUTO),
    (compress_weights, AUTO),
    (search_precision, ALWAYS),
]
"""Each step, and whether it belongs to `method: auto` only."""


def quantize_graph(
    graph: ir.Graph,
    statistics: Statistics,
    samples: Samples,
    method: QuantizationSettings,
    target: Target,
    constraints: AccuracyConstraints | None = None,
) -> QuantizedModel:
    backend, constraints = load_backend(target), constraints or AccuracyConstraints()
    if imported := backend.import_quantization(graph, statistics, method):
        return imported
    method = method.model_copy(update={"overrides": (*backend.read_overrides(graph, method), *method.overrides)})
    plan = PrecisionPlan(lower_graph(graph, backend, method.list_overridden_names()), statistics, method.overrides)
    plan = defer_widenings(plan)
    for rewrite in (separate_offsets, widen_residual_streams):
        plan = rewrite(StepContext(CalibrationSplit(plan, samples, None), method, constraints))
    plan = widen_tensors(CalibrationSplit(plan, samples, None), method)
    context = StepContext(CalibrationSplit(plan, samples, constraints.scoring.detection), method, constraints)
    candidate = Candidate(plan, HistogramRanges(plan.statistics, method))
    for step, is_auto_only in PIPELINE:
        if context.is_tuning or not is_auto_only:
            candidate = step(candidate, context)
    model = quantize_embeddings(candidate, context) if target.adds_operators else candidate.model
    if target.uniform_types:
        batches = sample_evenly(context.split.batches, LEGALIZATION_BATCH_COUNT)
        model = legalize_model(model, backend, lambda: context.split.iter_feeds(batches))
    model = backend.finalize_model(model, candidate.plan, samples.index)
    notes = (*_list_notes(candidate.plan, context), *candidate.notes, *model.table.notes)
    return replace(model, table=replace(model.table, notes=notes))


def _list_notes(plan: PrecisionPlan, context: StepContext) -> Iterator[str]:
    index, histograms = context.split.samples.index, plan.statistics.histograms
    for position in index.outliers:
        yield f"{index.samples[position]} is excluded from calibration: its peak is far above the other samples'"
    if counts := {key: count for key, histogram in histograms.items() if (count := histogram.non_finite_count)}:
        yield f"{sum(counts.values())} NaN or infinite values, first in '{next(iter(counts))}', set no range"
    if context.method.method == "auto" and plan.layers and not context.is_tuning:
        yield f"min/max ranges, since {plan.statistics.sample_count} calibration samples are too few for method auto"
    if plan.widened:
        counts_text = " and ".join(f"{count} in {key}" for key, count in Counter(plan.widened.values()).items())
        yield f"elementwise tensors that need more precision: {counts_text}, first '{next(iter(plan.widened))}'"
