"""The quantization table that tpu-mlir derives from thresholds and float weights.

The compiler accepts no integer weights, so everything that is simulated must follow from those two inputs.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from zooquant.backends.cv18xx import Thresholds
from zooquant.backends.cv18xx.kernels import MAX_FACTOR, QMAX, get_threshold
from zooquant.backends.cv18xx.thresholds import list_thresholded_values, propagate_thresholds
from zooquant.data.signature import Array
from zooquant.errors import ZooError
from zooquant.ir.builder import Builder
from zooquant.ir.graph import describe, get_constant, get_input, get_name
from zooquant.ir.state import get_state_pairs
from zooquant.ir.table import QuantizationParameters, QuantizationTable, QuantizedConstant
from zooquant.ir.weights import from_rows, has_weights, to_rows
from zooquant.passes import drop_unused
from zooquant.quantization.parameters.scales import quantize_operand
from zooquant.quantization.parameters.tables import RangeFunction, apply_threshold_overwrites
from zooquant.quantization.plan import PrecisionPlan
from zooquant.simulator.fixedpoint import quantize_multiplier
from zooquant.simulator.model import Layer
from zooquant.targets import Activations

MIN_THRESHOLD = 1e-7  # the last digit of the vendor's own tables
MAX_BIAS = (2**31 - 1) * 0.998


def compile_table(plan: PrecisionPlan, get_range: RangeFunction, rules: Thresholds) -> QuantizationTable:
    target, layers = plan.target, plan.lowered.layers
    if target.activations != Activations(dtype="int8", symmetric=True):
        raise ZooError(f"target '{target.name}' has thresholds, which need symmetric int8 activations")

    def select_threshold(value: ir.Value) -> float:
        producer = value.producer()
        fixed = target.fixed_ranges.get(producer.op_type) if producer else None
        low, high = fixed or plan.ranges.get(value) or get_range(value, target.activations)
        return float(f"{max(max(-low, high) or 1, MIN_THRESHOLD):.12g}")

    calibrated_thresholds = {
        get_name(value): select_threshold(value) for value in list_thresholded_values(plan.graph, layers)
    }
    calibrated_thresholds |= _select_float_join_thresholds(plan, calibrated_thresholds, rules)
    propagated = propagate_thresholds(calibrated_thresholds, layers, rules)
    if pairs := [pair for pair in get_state_pairs(plan.graph) if pair.output in propagated]:
        calibrated_thresholds |= {pair.input: propagated[pair.output] for pair in pairs}
        propagated = propagate_thresholds(calibrated_thresholds, layers, rules)
    parameters = apply_threshold_overwrites(
        plan.graph, {key: QuantizationParameters("int8", propagated[key] / QMAX) for key in propagated}
    )
    thresholds = {key: get_threshold(item) for key, item in parameters.items()}
    constants = {
        (get_name(layer.node), index): quantized
        for layer in plan.layers
        for index, quantized in _quantize_constants(plan, layer, thresholds, rules).items()
    }
    return QuantizationTable(
        {get_name(value): parameters[get_name(value)] for value in plan.groups},
        constants,
        float_nodes=tuple(sorted(map(get_name, plan.host_nodes))),
        # The compiler will propagate again, which in rare graphs changes the result once more.
        thresholds=thresholds
        if propagate_thresholds(propagated, layers, rules) == propagated
        else calibrated_thresholds,
    )


def _select_float_join_thresholds(
    plan: PrecisionPlan, thresholds: Mapping[str, float], rules: Thresholds
) -> dict[str, float]:
    """The compiler gives a Concat's inputs its output's threshold, even in bfloat16. There it is free to suit them."""
    selected: dict[str, float] = {}
    for node in plan.graph:
        if (
            node.op_type in rules.shared
            and node.outputs[0] not in plan.groups
            and get_name(node.outputs[0]) in thresholds
        ):
            stored = [thresholds[get_name(value)] for value in node.inputs if value in plan.groups]
            selected |= {get_name(node.outputs[0]): max(stored)} if stored else {}
    return selected


def encode_rounding_in_weights(plan: PrecisionPlan, table: QuantizationTable, rules: Thresholds) -> QuantizationTable:
    """Replaces the graph's float weights with values that the compiler rounds to the integers of `table`."""
    builder, constants = Builder(plan.graph), dict(table.constants)
    thresholds = {key: get_threshold(item) for key, item in table.activations.items()}
    for layer in (layer for layer in plan.layers if has_weights(layer.node)):
        node, builder.scope = layer.node, get_name(layer.node)
        nearest = _quantize_constants(plan, layer, thresholds, rules)
        for index, compiled in nearest.items():
            chosen = constants[get_name(node), index]
            if not np.array_equal(chosen.values, compiled.values):
                floats = _restore_peak_weights(node, chosen) if index == 1 else chosen.dequantize(node)
                node.replace_input_with(index, builder.constant(floats))
        constants |= {
            (get_name(node), index): quantized
            for index, quantized in _quantize_constants(plan, layer, thresholds, rules).items()
        }
    drop_unused(plan.graph)
    return replace(table, constants=constants)


def _restore_peak_weights(node: ir.Node, chosen: QuantizedConstant) -> Array:
    """Float weights for `chosen` that keep each row's peak, from which the compiler derives the scale."""
    weight, count = get_constant(node.inputs[1]), chosen.scale.size
    assert weight is not None
    old, new = (to_rows(node, array).reshape(count, -1) for array in (weight, chosen.dequantize(node)))
    peaks, steps = np.abs(old).max(1, keepdims=True), np.abs(new / chosen.scale.reshape(-1, 1))
    at_peak = steps > np.abs(old / chosen.scale.reshape(-1, 1)).max(1, keepdims=True).clip(0, QMAX) - 0.5
    new = np.where(at_peak, np.sign(new) * peaks, new)
    rows_without_peak = np.flatnonzero(~at_peak.any(1))
    peak_indices = rows_without_peak, np.abs(old[rows_without_peak]).argmax(1)
    new[peak_indices] = old[peak_indices]
    return from_rows(node, new.reshape(to_rows(node, weight).shape), weight.shape)


def _quantize_constants(
    plan: PrecisionPlan, layer: Layer, thresholds: Mapping[str, float], rules: Thresholds
) -> dict[int, QuantizedConstant]:
    node, target = layer.node, plan.target
    if not has_weights(node):
        arrays = enumerate(map(get_constant, layer.operands))
        return {index: quantize_operand(x, target.activations, target) for index, x in arrays if x is not None}
    weight, bias, settings = get_constant(node.inputs[1]), get_constant(get_input(node, 2)), plan.weights[node]
    assert weight is not None
    if not np.isfinite(weight).all() or (bias is not None and not np.isfinite(bias).all()):
        raise ZooError(f"{describe(node)}: its weights hold NaN or infinity")
    exact_x, exact_y = thresholds[get_name(layer.operands[0])], thresholds[get_name(layer.outputs[0])]
    # Each step uses the compiler's float type; otherwise about 1 weight in 1,000 rounds differently.
    x, y, rows, qmax = np.float32(exact_x), np.float32(exact_y), to_rows(node, weight), 2 ** (settings.bits - 1) - 1
    factor = (np.abs(rows).max(1, initial=0) * x / (qmax * y)).astype(np.float64)
    if bias is not None:
        needed = (np.abs(bias) * QMAX).astype(np.float64) / (MAX_BIAS * float(y))
        factor = np.where(needed < 1, np.maximum(factor, needed), factor)
    if not settings.per_channel or node.op_type in rules.per_tensor:
        factor = factor.max()
    multiplier, exponent = quantize_multiplier(np.where(factor < 1, factor, MAX_FACTOR))
    is_nonzero = multiplier > 0
    factor = np.where(is_nonzero, np.ldexp(multiplier.astype(np.float64), exponent - 31), 2.0**-31)

    def scale_to_integers(values: Array, ratio: np.float32) -> Array:
        multipliers = (is_nonzero * float(ratio) / factor).astype(np.float32).reshape(-1, 1)
        return np.asarray(np.rint(values * multipliers), np.float64)

    scale = np.asarray(factor * exact_y / exact_x)
    integers = scale_to_integers(rows, x / y).clip(-qmax - 1, qmax).astype(np.int8)
    constants = {1: QuantizedConstant(from_rows(node, integers, weight.shape), scale)}
    if bias is not None:
        integers = scale_to_integers(bias[:, None], QMAX / y).ravel().clip(-(2**31), 2**31 - 1).astype(np.int32)
        constants[2] = QuantizedConstant(integers, np.resize(scale, len(rows)) * exact_x / QMAX)
    return constants
