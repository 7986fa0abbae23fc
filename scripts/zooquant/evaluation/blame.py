"""Error attribution: the error that each layer adds, and its first-order effect on the outputs."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from zooquant.calibration.autodiff.backward import BackwardPass
from zooquant.calibration.autodiff.loss import Emphasis, OutputLoss
from zooquant.calibration.ranges import Range
from zooquant.data.signature import Array, Tensors
from zooquant.data.spool import spool_tensors
from zooquant.evaluation.suggestions import Suggestion
from zooquant.ir.graph import get_name, iter_inputs
from zooquant.ir.runner import Stage, create_node_runner
from zooquant.ir.weights import has_weights
from zooquant.metrics.tensors import SQNR_LIMIT_DB, Difference
from zooquant.quantization.widening.dataflow import SATURATING
from zooquant.simulator.conversions import quantize
from zooquant.simulator.executor import Simulator
from zooquant.threads import starmap_in_threads

MAX_LISTED_LAYER_COUNT = 3
MAX_CLIPPED_SHARE = 0.01  # above this, the advice is about clipping


def attribute_layer_errors(
    simulator: Simulator, batches: Sequence[Tensors], emphasis: Emphasis | None
) -> dict[str, dict[str, Any]]:
    """Returns columns of layers.parquet by tensor.

    A layer's local error is its output less the float operator's output for the same quantized inputs. The rows'
    `rounding_noise` and `weight_noise` are the effects of its two causes, and `extremes` the float tensor's range.
    """
    loss = OutputLoss(simulator.graph, simulator.table.float_nodes, batches, emphasis)
    backward = BackwardPass(simulator.graph, loss.tensors)
    layers = {key: step.layer for step in simulator.steps for key in step.outputs}
    chains = {key: [node for node in (layer.node, layer.activation) if node] for key, layer in layers.items()}
    runners: dict[str, list[Stage]] = {key: list(map(create_node_runner, nodes)) for key, nodes in chains.items()}

    def iter_local_errors(seed: int, feeds: Tensors) -> Iterator[tuple[str, Difference, Sequence[float], Range]]:
        stored, floats = spool_tensors(simulator(feeds, keep_all=True)), backward.forward(feeds)
        for key, gradient in backward(floats, loss.compute_weights(floats), seed):
            if key not in stored or (key not in simulator.table.activations and simulator.model.float_unit.bits == 32):
                continue
            sources = {get_name(value) for node in chains.get(key, ()) for value in iter_inputs(node)} & stored.keys()
            exact = feeds | {source: dequantize_contiguous(simulator, source, stored[source]) for source in sources}
            for run in runners.get(key, ()):
                exact |= run(exact)
            expected = exclude_masked_values(simulator, key, exact[key])
            actual, noises = dequantize_contiguous(simulator, key, stored[key]), list[float]()
            if gradient.shape == actual.shape == expected.shape:
                noises = [noise := _compute_output_noise(gradient, actual, expected), noise, 0]
                parameters = simulator.table.activations.get(key)
                if parameters and key in layers and has_weights(layers[key].node):
                    rounded = parameters.dequantize(quantize(expected, parameters, simulator.target))
                    pairs = (rounded, expected), (actual, rounded)
                    noises[1:] = (_compute_output_noise(gradient, *pair) for pair in pairs)
            float_range = _find_finite_range(exclude_masked_values(simulator, key, floats[key]))
            yield key, Difference.between(expected, actual), noises, float_range

    local_differences = defaultdict[str, Difference](Difference)
    output_noises: dict[str, Array] = defaultdict(lambda: np.zeros(3))
    extremes: dict[str, Range] = {}
    results = starmap_in_threads(lambda *item: list(iter_local_errors(*item)), enumerate(batches))
    for key, difference, noises, (low, high) in chain.from_iterable(results):
        local_differences[key] += difference
        if noises:
            output_noises[key] += np.divide(noises, len(batches))
            previous_low, previous_high = extremes.get(key, (0, 0))
            extremes[key] = min(low, previous_low), max(high, previous_high)
    total = sum(float(noises[0]) for noises in output_noises.values())
    return {
        key: {
            "local_sqnr_db": local_differences[key].sqnr_db,
            "rounding_noise": rounding_noise,
            "weight_noise": weight_noise,
            "extremes": extremes[key],
            "output_sqnr_db": min(-10 * math.log10(output_noise), SQNR_LIMIT_DB) if output_noise else SQNR_LIMIT_DB,
            "blame": output_noise / total if total else 0.0,
        }
        for key, noises in output_noises.items()
        for output_noise, rounding_noise, weight_noise in [noises.tolist()]
    }


def dequantize_contiguous(simulator: Simulator, key: str, stored: Array) -> Array:
    """In the float tensors' memory order, since operations on mixed orders are several times slower."""
    return simulator.dequantize(key, np.asarray(stored, order="C") if isinstance(stored, np.ndarray) else stored)


def exclude_masked_values(simulator: Simulator, key: str, values: Array) -> Array:
    """Replaces sentinels below a tensor's range, such as attention masks, by NaN, which no figure counts."""
    parameters = simulator.table.activations.get(key)
    if parameters is None or not simulator.table.float_nodes or not _holds_saturated_sentinels(simulator, key):
        return values
    return np.where(values < parameters.dequantize(np.array(parameters.limits[0])), np.float32("nan"), values)


def format_advice(rows: Sequence[dict[str, Any]], suggestions: Sequence[Suggestion] = ()) -> str | None:
    """Returns the probable cause of the error and a measured remedy, in one line."""
    parts = [_describe_changed_order(rows), _describe_worst_layers(rows)]
    if suggestions:
        best = suggestions[-1]
        entry = best["config"].partition("- ")[2]
        parts.append(f"{entry} in 'calibration.overrides' gains {best['gain_db']:.1f} dB")
    return "; ".join(filter(None, parts)) or None


def _describe_changed_order(rows: Sequence[dict[str, Any]]) -> str | None:
    """Names a TopK whose indices differ from float's, if layers with weights read the rows that it selects."""
    last_product = max((row["position"] for row in rows if row["macs"]), default=0)
    for row in rows[:last_product]:
        if row["operator"] == "TopK" and row["dtype"] == "int64" and row["max_error"]:
            return (
                f"the TopK that computes '{row['tensor']}' selects rows in another order than in float, and later"
                " tensors are compared by index: evaluate this model by its task's score"
            )
    return None


def _describe_worst_layers(rows: Sequence[dict[str, Any]]) -> str | None:
    worst = sorted((row for row in rows if row.get("blame")), key=lambda row: -row["blame"])[:MAX_LISTED_LAYER_COUNT]
    if not worst:
        return None
    first, largest = worst[0], [row for row in worst if row["blame"] >= worst[0]["blame"] / 10]
    listed = ", ".join(f"'{row['tensor']}' ({row['operator']}, {row['blame']:.0%})" for row in largest)
    text = f"most of the error comes from {listed}"
    if (first.get("clipped_share") or 0) > MAX_CLIPPED_SHARE:
        text += f"; {first['clipped_share']:.0%} of its values are clipped, so try calibration samples more like these"
    return text


def _holds_saturated_sentinels(simulator: Simulator, key: str) -> bool:
    """Whether a float layer writes `key` for operators that discard its lowest values."""
    readers = [step.layer.node for step in simulator.steps if key in step.inputs]
    value = next((value for node in readers for value in node.inputs if get_name(value) == key), None)
    is_from_host = value is not None and get_name(value.producer()) in simulator.table.float_nodes
    return is_from_host and all(node.op_type in SATURATING for node in readers)


def _compute_output_noise(gradient: Array, actual: Array, expected: Array) -> float:
    """Sums gradient times error within each channel, where errors correlate, and adds the channels' squares."""
    shape = *gradient.shape[:2], math.prod(gradient.shape[2:])
    with np.errstate(all="ignore"):
        gradient, error = gradient.reshape(shape), np.reshape(actual - expected, shape)
        sums = np.vecdot(gradient, error).astype(np.float64)
        if not np.isfinite(sums).all():
            sums = np.nan_to_num(gradient * error, posinf=0, neginf=0).sum(-1, np.float64)
    return float(np.vdot(sums, sums))


def _find_finite_range(values: Array) -> Range:
    """It includes zero."""
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    return (low, high) if math.isfinite(high - low) else _find_finite_range(values[np.isfinite(values)])
