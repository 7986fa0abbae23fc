"""Compares every stored tensor with float, with both models running side by side."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.calibration.autodiff.loss import Emphasis
from zooquant.data.samples import Batch
from zooquant.data.signature import Array, Tensors
from zooquant.evaluation.blame import (
    attribute_layer_errors,
    dequantize_contiguous,
    exclude_masked_values,
    format_advice,
)
from zooquant.evaluation.macs import count_node_macs
from zooquant.evaluation.suggestions import Suggestion
from zooquant.ir.graph import get_name, get_static_shape, is_constant, is_float
from zooquant.ir.module_paths import get_module_path
from zooquant.ir.padding import Padding
from zooquant.ir.segments import SegmentedRunner
from zooquant.ir.table import QuantizationParameters
from zooquant.ir.weights import has_tied_weights, has_weights
from zooquant.metrics.tensors import Difference
from zooquant.quantization.equalization.scaling import get_channel_factors
from zooquant.quantization.rewrites.embeddings import count_embedding_bytes
from zooquant.simulator.executor import Simulator
from zooquant.simulator.schedule import Step
from zooquant.threads import starmap_in_threads

ATTRIBUTION_BATCH_COUNT = 8
HISTOGRAM_BIN_COUNT = 48
HISTOGRAM_BATCH_COUNT, HISTOGRAM_VALUE_COUNT = 32, 2048  # the values are sampled from each of the first batches
FIGURES = ("sqnr_db", "cosine", "correlation", "euclidean", "max_error")


@dataclass
class _TensorStatistics:
    """Of one tensor, accumulated over all batches."""

    difference: Difference = field(default_factory=Difference)
    clipped_count: int = 0
    values: list[Array] = field(default_factory=list)

    def update(self, expected: Array, actual: Array, parameters: QuantizationParameters | None) -> None:
        self.difference += Difference.between(expected, actual)
        if expected.dtype.kind == "f" and expected.size and len(self.values) < HISTOGRAM_BATCH_COUNT:
            indices = np.random.default_rng(len(self.values)).integers(0, expected.size, HISTOGRAM_VALUE_COUNT)
            self.values.append(expected.ravel()[indices] if expected.size > len(indices) else expected.flatten())
        if parameters and expected.shape == actual.shape:
            low, high = parameters.dequantize(np.add(parameters.limits, [-0.5, 0.5]))
            self.clipped_count += int(np.count_nonzero(expected < low) + np.count_nonzero(expected > high))

    def get_columns(self) -> dict[str, Any]:
        columns = {figure: getattr(self.difference, figure) for figure in FIGURES}
        values = np.concatenate([np.zeros(0), *self.values])
        if (values := values[np.abs(values) < 1e15]).size:
            low, high = min(values.min(), 0), max(values.max(), 0)
            counts, edges = np.histogram(values, HISTOGRAM_BIN_COUNT, (low, high))
            columns |= {"histogram": counts.tolist(), "histogram_low": edges[0], "histogram_high": edges[-1]}
        return columns


def compare_layers(
    reference: ir.Graph, simulator: Simulator, batches: Iterable[Batch], emphasis: Emphasis | None = None
) -> list[dict[str, Any]]:
    """Rows of layers.parquet, in the order of computation."""
    # The float reference of a quantized file may lack some tensors.
    reference_tensors = ir.convenience.create_value_mapping(reference)
    run_float = SegmentedRunner(reference, [key for key in simulator.stored_names if key in reference_tensors])
    tensor_statistics = {key: _TensorStatistics() for key in simulator.stored_names}
    factors, attribution_feeds = get_channel_factors(simulator.graph), list[Tensors]()
    expected: Mapping[str, Array] = {}
    actual: Tensors = {}
    padding = Padding.from_graph(reference)
    sample_count, attribution_sizes = 0, []

    def update_statistics(batch: Batch, key: str, expected: Array, stored: Array) -> None:
        expected = padding.fill(key, expected, batch.feeds, np.nan)
        expected = exclude_masked_values(simulator, key, expected * factors[key] if key in factors else expected)
        real = dequantize_contiguous(simulator, key, batch.trim(stored))
        tensor_statistics[key].update(batch.trim(expected), real, simulator.table.activations.get(key))

    for batch in batches:
        sample_count += len(batch.samples)
        if batch.step.bit_count() <= 1:  # steps 0, 1, 2, 4, 8..., so that the state varies
            attribution_feeds = [*attribution_feeds, run_float.state | batch.feeds][:ATTRIBUTION_BATCH_COUNT]
            attribution_sizes.append(len(batch.samples))
        expected = actual = {}  # frees the last batch
        expected, actual = run_float(batch.feeds), simulator(batch.feeds, keep_all=True)
        keys = [key for key in expected if isinstance(actual[key], np.ndarray)]  # not sequences
        list(starmap_in_threads(update_statistics, ((batch, key, expected[key], actual[key]) for key in keys)))
    steps = {key: step for step in simulator.steps for key in step.outputs}
    rows, live = list[dict[str, Any]](), _compute_live_bytes(simulator, actual)
    for position, (key, statistics) in enumerate(tensor_statistics.items()):
        if isinstance(tensor := actual[key], np.ndarray):
            row = {"tensor": key, "position": position, "is_output": key in simulator.outputs}
            row |= {"shape": list(tensor.shape), "dtype": tensor.dtype.name, "live_bytes": live.get(key, tensor.nbytes)}
            if parameters := simulator.table.activations.get(key):
                row |= vars(parameters) | {
                    "clipped_share": statistics.clipped_count / max(statistics.difference.count, 1)
                }
            row |= statistics.get_columns() | {"samples": sample_count}
            row |= _describe_origin(steps[key], reference_tensors) if key in steps else {}
            rows.append(
                row | (_measure_cost(simulator, steps[key], key, actual) if key in steps else {"operator": "Input"})
            )
    del expected, actual, run_float
    local_samples = {"local_samples": sum(attribution_sizes[:ATTRIBUTION_BATCH_COUNT])}
    attributions = attribute_layer_errors(simulator, attribution_feeds, emphasis)
    columns = {key: attribution | local_samples for key, attribution in attributions.items()}
    return [{"macs": 0} | row | columns.get(row["tensor"], {}) for row in rows]


def summarize_layers(rows: list[dict[str, Any]], suggestions: Sequence[Suggestion] = ()) -> dict[str, Any]:
    """Returns columns of accuracy.parquet. Without multiply-accumulates, `integer_mac_share` is 1."""
    total = sum(row["macs"] for row in rows)
    in_float = sum(row["macs"] for row in rows if row.get("in_float"))
    wide = sum(row["macs"] for row in rows if row.get("bits") != 8)
    return {
        "macs": total,
        "integer_mac_share": 1 - in_float / max(total, 1),
        "wide_mac_share": wide / max(total, 1),
        "float_operators": sorted({row["operator"] for row in rows if row.get("in_float")}),
        **{key: sum(row.get(key, 0) for row in rows) for key in ("weight_bytes", "float_weight_bytes")},
        "peak_activation_bytes": max((row["live_bytes"] for row in rows), default=0),
        "advice": format_advice(rows, suggestions),
        "suggestions": list(suggestions),
    }


def is_quantized(simulator: Simulator, rows: list[dict[str, Any]]) -> bool:
    """Whether any multiply-accumulate has reduced precision; for a model without any, whether any tensor has."""
    if simulator.model.float_unit.bits < 32:
        return True
    if any(row["macs"] for row in rows):
        quantized_nodes = {step.layer.node.name for step in simulator.steps if step.layer.operator}
        return any(row["macs"] and row["node"] in quantized_nodes for row in rows)
    return bool(simulator.table.activations)


def _describe_origin(step: Step, reference_tensors: Mapping[str, ir.Value]) -> dict[str, Any]:
    """Lowering replaces nodes but keeps tensor names, so the module may be known only in the float graph."""
    outputs = step.layer.node.outputs
    values = [*outputs, *(reference_tensors[name] for name in map(get_name, outputs) if name in reference_tensors)]
    return {
        "inputs": [key for key in dict.fromkeys(step.inputs) if key and isinstance(key, str)],  # no constants
        "module": next(filter(None, map(get_module_path, values)), None),
    }


def _measure_cost(simulator: Simulator, step: Step, key: str, tensors: Tensors) -> dict[str, Any]:
    node, activation = step.layer.node, step.layer.activation
    operator = node.op_type + (f"+{activation.op_type}" if activation else "")
    columns = {"node": node.name, "operator": operator, "in_float": step.bits is None, "bits": step.bits}
    if key != step.outputs[0]:
        return columns
    shapes = [
        get_static_shape(v) or () if is_constant(v) else np.shape(tensors.get(get_name(v), ())) for v in node.inputs
    ]
    sizes = {
        index: math.prod(shapes[index])
        for index, value in enumerate(node.inputs)
        if is_constant(value) and is_float(value) and not (index == 1 and _repeats_weights(node))
    }
    if table_bytes := count_embedding_bytes(simulator.model, node):
        return columns | dict(zip(("weight_bytes", "float_weight_bytes"), table_bytes, strict=True))
    return columns | {
        "macs": count_node_macs(node, shapes, tensors[key].shape),
        "weight_bytes": sum(
            -(-size * _get_weight_bit_width(simulator, node, index) // 8) for index, size in sizes.items()
        ),
        "float_weight_bytes": 4 * sum(sizes.values()),
    }


def _repeats_weights(node: ir.Node) -> bool:
    """Tied weights count for one of their layers."""
    weight = node.inputs[1]
    return has_tied_weights(node) and weight is not None and weight.consumers()[0] is not node


def _get_weight_bit_width(simulator: Simulator, node: ir.Node, index: int) -> int:
    quantized_constant = simulator.table.constants.get((get_name(node), index))
    if quantized_constant is None:
        return simulator.model.float_unit.bits
    if index == 1 and has_weights(node):  # weights below 8 bits take a byte here, but are packed on a chip
        peak = max(int(quantized_constant.values.max(initial=0)), -int(quantized_constant.values.min(initial=0)))
        return min(peak.bit_length() + 1, 8 * quantized_constant.values.itemsize)
    return 8 * quantized_constant.values.itemsize


def _compute_live_bytes(simulator: Simulator, tensors: Tensors) -> dict[str, int]:
    """Returns the bytes of live activations while each tensor is written, without in-place operations."""
    sizes: dict[Any, int] = {key: getattr(tensor, "nbytes", 0) for key, tensor in tensors.items()}
    last_read = {key: step for step in simulator.steps for key in (*step.outputs, *step.inputs)}
    current_bytes, live_bytes = sum(sizes.get(get_name(value), 0) for value in simulator.graph.inputs), dict[str, int]()
    for step in simulator.steps:
        current_bytes += sum(sizes.get(key, 0) for key in step.outputs)
        live_bytes |= dict.fromkeys(step.outputs, current_bytes)
        released = {
            key for key in (*step.inputs, *step.outputs) if last_read[key] is step and key not in simulator.outputs
        }
        current_bytes -= sum(sizes.get(key, 0) for key in released)
    return live_bytes
