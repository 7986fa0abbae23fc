"""Refits each layer's integer weights and bias, in order, to the inputs that the quantized model produces."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.graph import get_constant, get_name
from zooquant.ir.table import QuantizationParameters, QuantizationTable, QuantizedConstant
from zooquant.ir.weights import from_rows, get_group_count, has_weights, to_rows
from zooquant.progress import log_progress
from zooquant.quantization.equalization.scaling import get_channel_factors
from zooquant.quantization.parameters.scales import LOW_BIT_THRESHOLD
from zooquant.quantization.plan import PrecisionPlan
from zooquant.quantization.reconstruction.patches import Patches, extract_patches
from zooquant.quantization.reconstruction.rounding import compute_gains, fit_weights, multiply_inputs
from zooquant.quantization.split import CalibrationSplit
from zooquant.simulator.executor import Simulator, run_steps
from zooquant.simulator.schedule import Step
from zooquant.threads import map_in_threads

MIN_ROWS_PER_CHANNEL_CHOICE = 256
MAX_ERROR_RATIO = 4
MAX_ROW_WEIGHT = 100  # times the mean, so that a few rows cannot dominate the fit


class RegressionData(NamedTuple):
    """The rows of one layer: training rows first, then validation rows."""

    inputs: Array
    """[column, row], as stored, with the columns in the order of `to_rows`."""
    outputs: Array
    """[channel, row], in float."""
    weights: Array
    training_row_count: int


def reconstruct_layers(
    plan: PrecisionPlan, table: QuantizationTable, split: CalibrationSplit, patches: Mapping[str, list[Patches]]
) -> tuple[QuantizationTable, float]:
    """The new table and its validation loss. A layer's integers change only if that lowers its validation error."""
    constants, training_batch_count = dict(table.constants), len(split.training_batches)
    table, factors = replace(table, constants=constants), get_channel_factors(plan.graph)
    simulator = Simulator(plan.lowered.bind_table(table), split.loss.tensors)
    live: list[dict[Hashable, Any]] = [
        dict(simulator.quantize_inputs(feeds).items()) for feeds in split.iter_feeds(split.batches, simulator.model)
    ]
    for node, inputs in _run_layer_by_layer(simulator, live):
        key, parameters = get_name(node), table.activations[get_name(node.inputs[0])]
        if key not in patches or (key, 2) not in constants:
            continue
        if data := _collect_regression_data(node, parameters, inputs, patches[key], training_batch_count):
            if (factor := factors.get(get_name(node.outputs[0]))) is not None:  # the patches precede equalization
                np.multiply(data.outputs, factor.reshape(-1, 1), out=data.outputs)
            spec, weight, bias = plan.weights[node], constants[key, 1], constants[key, 2]
            rescales = spec.bits < LOW_BIT_THRESHOLD and spec.per_channel and not plan.backend.derives_weight_scales
            constants[key, 1], constants[key, 2] = _reconstruct_layer(
                node, parameters, weight, bias, spec.bits, rescales, data
            )
    validation = live[training_batch_count:]
    results = ({key: simulator.dequantize(key, stored[key]) for key in simulator.outputs} for stored in validation)
    return table, split.loss.compute_noise_ratio(results)


def _run_layer_by_layer(simulator: Simulator, live: list[dict[Hashable, Any]]) -> Iterator[tuple[ir.Node, list[Array]]]:
    """Yields each layer with weights and its input in every batch before it runs, so that the caller can change them.

    The steps between two such layers run batch by batch, so that attention matrices never exist for all batches.
    """
    pending: list[tuple[Step, Sequence[Hashable]]] = []

    def flush_steps() -> None:
        for stored in live:
            stored.update(simulator.constants)
        list(map_in_threads(partial(run_steps, pending), live))
        pending.clear()

    steps = zip(simulator.steps, simulator.dead_keys, strict=True)
    for step, dead_keys in log_progress(steps, len(simulator.steps), "layers"):
        if step.layer.operator and has_weights(step.layer.node):
            flush_steps()
            yield step.layer.node, [stored[step.inputs[0]] for stored in live]
            (step,) = simulator.compile_layer(step.layer)
        pending.append((step, dead_keys))
    flush_steps()


def _collect_regression_data(
    node: ir.Node,
    parameters: QuantizationParameters,
    inputs: list[Array],
    batches: list[Patches],
    training_batch_count: int,
) -> RegressionData | None:
    usable, training_row_count = [], 0
    for index, (x, patches) in enumerate(zip(inputs, batches, strict=True)):
        # With data-dependent shapes, the float and the quantized rows may not correspond.
        if x.shape == patches.input_shape and x.size and patches.outputs.size and np.isfinite(patches.outputs).all():
            usable.append(
                (extract_patches(node, x, patches.positions, parameters.zero_point), patches.outputs, patches.weights)
            )
            training_row_count += len(patches.outputs) if index < training_batch_count else 0
    if not 0 < training_row_count < sum(len(outputs) for _, outputs, _ in usable):
        return None
    xs, ys, weights = map(_concatenate_transposed, zip(*usable, strict=True))
    weights = np.clip(weights / weights.mean(), 1e-6, MAX_ROW_WEIGHT)
    return RegressionData(xs.reshape(-1, len(weights)), ys, weights, training_row_count)


def _concatenate_transposed(parts: Sequence[Array]) -> Array:
    """Transposes part by part, since each fits the cache."""
    joined = np.empty((*parts[0].shape[:0:-1], sum(map(len, parts))), np.float32)
    return np.concatenate([part.T for part in parts], -1, out=joined, casting="unsafe")


def _reconstruct_layer(
    node: ir.Node,
    parameters: QuantizationParameters,
    weight: QuantizedConstant,
    bias: QuantizedConstant,
    bits: int,
    rescales: bool,
    rows: RegressionData,
) -> tuple[QuantizedConstant, QuantizedConstant]:
    """Selects by validation error among: unchanged, bias-corrected, and refitted weights."""
    group_count, source = get_group_count(node), get_constant(node.inputs[1])
    assert source is not None
    training_row_count, scale = rows.training_row_count, np.resize(weight.scale, len(bias.values))[:, None]
    nearest, exact = (
        np.ascontiguousarray(w.reshape(group_count, -1, w.shape[1]).mT, np.float32)
        for w in (to_rows(node, weight.values), to_rows(node, source) / scale)
    )
    np.divide(rows.outputs, scale * np.float32(parameters.scale), out=rows.outputs)
    x, y = (array.reshape(group_count, -1, array.shape[1]).mT for array in (rows.inputs, rows.outputs))
    residual = y - multiply_inputs(x, exact)
    offset = bias.values.reshape(group_count, 1, -1) - parameters.zero_point * exact.sum(1, keepdims=True)
    residual -= offset.astype(np.float32)
    row_errors = np.einsum("grc,grc,gc->r", residual, residual, np.square(scale).reshape(group_count, -1))
    row_weights = _downweight_outliers(rows.weights, row_errors)
    shares = row_weights[None, :training_row_count] / row_weights[:training_row_count].sum()
    mean_x, mean_y, mean_residual = (shares @ array[:, :training_row_count] for array in (x, y, residual))
    roots = np.sqrt(row_weights)[:, None]
    for array, mean in ((x, mean_x), (y, mean_y), (residual, mean_residual)):
        array -= mean
        array *= roots
    weights = [nearest, fit_weights(x, y, residual, training_row_count, exact, bits)]
    ideal = [mean_y - (mean_x.astype(np.float64) - parameters.zero_point) @ option for option in weights]
    residuals = [multiply_inputs(x[:, training_row_count:], option) - y[:, training_row_count:] for option in weights]
    options = [(0, bias.values.reshape(group_count, 1, -1)), (0, ideal[0].round()), (1, ideal[1].round())]
    shifts = [roots[training_row_count:] * (option - ideal[n]).astype(np.float32) for n, option in options]
    errors = np.array([np.square(residuals[n] + shift).sum(1) for (n, _), shift in zip(options, shifts, strict=True)])
    if x.shape[1] - training_row_count >= MIN_ROWS_PER_CHANNEL_CHOICE:
        best = errors.argmin(0)[:, None]
    else:
        best = (errors.reshape(len(options), -1) @ scale.astype(np.float64) ** 2).argmin()
    steps, chosen = (
        np.choose(best, [option for _, option in options]),
        np.where(best == len(options) - 1, *weights[::-1]),
    )
    if rescales:
        gain, mean_sum = (
            compute_gains(x, y, exact, chosen),
            (mean_x.astype(np.float64) - parameters.zero_point) @ chosen,
        )
        steps = np.rint((steps + mean_sum) / gain - mean_sum)
    if not np.abs(steps).max() < 0.75 * 2.0 ** (
        31 if parameters.bits == 8 else 47
    ):  # leave headroom in the accumulator
        return weight, bias
    if rescales:
        weight, bias = (replace(option, scale=option.scale * gain.ravel()) for option in (weight, bias))
    values = from_rows(node, chosen.astype(weight.values.dtype).mT.reshape(len(scale), -1), source.shape)
    return replace(weight, values=values), replace(bias, values=steps.ravel().astype(bias.values.dtype))


def _downweight_outliers(weights: Array, errors: Array) -> Array:
    """Caps each row's squared error at `MAX_ERROR_RATIO` times the weighted median. The result has mean 1.

    Ranges clip peaks that hardly affect the outputs, such as those of a transformer's first token. In a least-squares
    fit, those few rows would shift the bias of all the others.
    """
    limit = MAX_ERROR_RATIO * np.quantile(errors, 0.5, weights=weights, method="inverted_cdf")
    capped = weights * (limit / errors.clip(limit) if limit else 1)
    return np.asarray(capped / capped.mean(), np.float32)
