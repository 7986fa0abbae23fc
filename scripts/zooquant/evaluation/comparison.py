"""Measures one model on one target: outputs, task scores and layers."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import onnx_ir as ir

from zooquant import plugins
from zooquant.config.model import ModelConfig
from zooquant.data.recording import read_duration, read_recording
from zooquant.data.samples import Samples
from zooquant.data.signature import Signature
from zooquant.evaluation.external import compare_with_external_tools
from zooquant.evaluation.layers import compare_layers, is_quantized, summarize_layers
from zooquant.evaluation.outputs import compare_outputs
from zooquant.evaluation.suggestions import OverrideTester, check_blame, select_trial_feeds
from zooquant.ir.padding import Padding
from zooquant.ir.postprocessing import list_compared_tensors
from zooquant.metrics.heads import compute_error_weights
from zooquant.simulator.executor import Simulator

STEPS_PER_LAYER_SAMPLE = 16  # bounds the time for sequences


def compare_runs(
    model: ModelConfig,
    signature: Signature,
    samples: Samples,
    reference: ir.Graph,
    simulator: Simulator,
    float_recordings: Sequence[str],
    quantized_recordings: Sequence[str],
    external_files: Mapping[str, str | None],
) -> dict[str, Any]:
    """Returns the row of accuracy.parquet and its rows of layers.parquet. Each run has one recording per shard."""
    batches = samples.iter_batches(range(len(samples))[: model.scoring.layer_samples])
    emphasis = partial(compute_error_weights, settings=model.scoring.detection, signature=signature)
    layers = compare_layers(
        reference,
        simulator,
        islice(batches, model.scoring.layer_samples * STEPS_PER_LAYER_SAMPLE),
        emphasis,
    )
    suggestions = []
    if "source" not in model.resolve_targets():  # a quantized file takes no overrides
        feeds = select_trial_feeds(reference, samples, model.scoring.layer_samples)
        is_fitted = bool(model.calibration and model.calibration.method == "auto" and not model.calibration.table)
        tester = OverrideTester(simulator.model, layers, feeds, emphasis, is_fitted)
        suggestions = check_blame(tester, layers, ir.convenience.create_value_mapping(reference))
    simulated = (
        {key: simulator.dequantize(key, stored[key]) for key in stored}
        for stored in read_recording(*quantized_recordings)
    )
    compared, metrics = list_compared_tensors(simulator.graph), plugins.load_metrics(model.plugins)
    order = model.preprocess.order if model.preprocess else None
    accuracy = compare_outputs(
        read_recording(*float_recordings),
        simulated,
        samples,
        signature,
        model.scoring,
        compared,
        metrics,
        order,
        Padding.from_graph(reference),
    )
    accuracy |= summarize_layers(layers, suggestions) | compare_with_external_tools(
        simulator, samples.load_first_feeds(), **external_files
    )
    accuracy["is_quantized"] = is_quantized(simulator, layers)
    accuracy["notes"] = list(filter(None, (simulator.target.approximation, *simulator.table.notes, *accuracy["notes"])))
    accuracy |= {
        key: 1000 * read_duration(*files) / samples.row_count
        for key, files in (("float_ms", float_recordings), ("simulate_ms", quantized_recordings))
    }
    return {"accuracy": accuracy, "layers": layers}
