"""Builds a quantization table from one range per tensor."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from zooquant.calibration.ranges import Range
from zooquant.ir.graph import get_constant, get_name, is_constant
from zooquant.ir.operators.custom import CustomAttributes
from zooquant.ir.precision import get_range_source
from zooquant.ir.state import get_state_pairs
from zooquant.ir.table import QuantizationParameters, QuantizationTable, QuantizedConstant
from zooquant.ir.weights import has_weights
from zooquant.quantization.parameters import scales
from zooquant.quantization.plan import PrecisionPlan
from zooquant.quantization.reconstruction.rounding import MAX_GAIN
from zooquant.simulator.model import Layer
from zooquant.targets import Activations

type RangeFunction = Callable[[ir.Value, Activations], Range]


def build_table(
    plan: PrecisionPlan, get_range: RangeFunction, similar: QuantizationTable | None = None
) -> QuantizationTable:
    """With every weight rounded to its nearest integer. Layers with the same scales in `similar` take its weights."""
    if compiled := plan.backend.compile_table(plan, get_range):
        return compiled
    activations = apply_threshold_overwrites(plan.graph, _compute_activation_table(plan, get_range))
    constants = {
        (get_name(layer.node), index): quantized
        for layer in plan.layers
        for index, quantized in (
            _find_weights(similar, layer, activations) or _quantize_constants(plan, layer, activations)
        ).items()
    }
    return QuantizationTable(activations, constants, float_nodes=tuple(sorted(map(get_name, plan.host_nodes))))


def copy_fitted_weights(fitted: QuantizationTable, plan: PrecisionPlan, table: QuantizationTable) -> QuantizationTable:
    """`table` with the weights and real biases of `fitted`, where only reconstruction changed their scales."""
    constants = dict(table.constants)
    for key in (get_name(layer.node) for layer in plan.layers if has_weights(layer.node)):
        weight, bias = (fitted.constants.get((key, index)) for index in (1, 2))
        if weight and bias and np.allclose(gain := weight.scale / constants[key, 1].scale, 1, rtol=MAX_GAIN - 0.999):
            scale, dtype = constants[key, 2].scale * gain, constants[key, 2].values.dtype
            steps = np.rint(bias.values * (bias.scale.astype(np.float64) / scale))
            constants[key, 1], constants[key, 2] = weight, QuantizedConstant(steps.astype(dtype), scale)
    return replace(table, constants=constants)


def apply_threshold_overwrites(
    graph: ir.Graph, activations: Mapping[str, QuantizationParameters]
) -> dict[str, QuantizationParameters]:
    """A plugin's `threshold_overwrite`: `forward` copies the first input's scale to the output; `backward` the reverse.

    As in CVITEK's compiler, it overrides every built-in rule, even if the input has other consumers.
    """
    result = dict(activations)
    for node in graph:
        if (use := CustomAttributes.from_node(node)) and use.threshold_overwrite != "none":
            x, y = get_name(node.inputs[0]), get_name(node.outputs[0])
            source, destination = (x, y) if use.threshold_overwrite == "forward" else (y, x)
            if x in result and y in result and result[x].dtype == result[y].dtype:
                result[destination] = result[source]
    return result


def _compute_activation_table(plan: PrecisionPlan, get_range: RangeFunction) -> dict[str, QuantizationParameters]:
    """Each scale group gets the range that covers all its members."""
    fixed = {}
    for layer in plan.layers:
        if value_range := plan.target.fixed_ranges.get(layer.nodes[-1].op_type):
            fixed[layer.outputs[0]] = value_range
    concatenations = (layer for layer in plan.layers if layer.node.op_type == "Concat")
    joined = {layer.outputs[0] for layer in concatenations if not any(map(is_constant, layer.operands))}
    table = {get_name(value): parameters for value, parameters in plan.formats.items() if value in plan.groups}
    for value, group in plan.groups.items():
        spec = plan.get_spec(value)
        if get_name(value) not in table:
            sources = [member for member in group if member not in plan.aliases] or group
            parts = [member for member in sources if member not in joined] or sources
            if is_fixed := all(member in fixed for member in parts):  # their concatenation has the same range
                sources = parts
            ranges = [plan.ranges[member] for member in group if member in plan.ranges]
            ranges = ranges or [fixed.get(v) or get_range(get_range_source(v), spec) for v in sources]
            lows, highs = zip(*ranges, strict=True)
            compute = scales.compute_fixed_parameters if is_fixed else scales.compute_activation_parameters
            table |= dict.fromkeys(map(get_name, group), compute((min(lows), max(highs)), spec))
        if value in fixed:  # even within a group, whose other members then requantize
            table[get_name(value)] = scales.compute_fixed_parameters(fixed[value], spec)
    return table | {pair.input: table[pair.output] for pair in get_state_pairs(plan.graph) if pair.output in table}


def _find_weights(
    table: QuantizationTable | None, layer: Layer, activations: Mapping[str, QuantizationParameters]
) -> dict[int, QuantizedConstant]:
    if not table or any(table.activations.get(key) != activations[key] for key in map(get_name, layer.tensors)):
        return {}
    entries = (table.constants.get((get_name(layer.node), index)) for index in range(len(layer.node.inputs)))
    return {index: entry for index, entry in enumerate(entries) if entry}


def _quantize_constants(
    plan: PrecisionPlan, layer: Layer, activations: Mapping[str, QuantizationParameters]
) -> dict[int, QuantizedConstant]:
    node, spec = layer.node, plan.get_spec(next(value for value in layer.operands if value in plan.groups))
    constants = {
        index: scales.quantize_operand(values, spec, plan.target, plan.formats.get(layer.operands[index]))
        for index, values in enumerate(map(get_constant, layer.operands))
        if values is not None
    }
    if has_weights(node):
        x, y = activations[get_name(layer.operands[0])], activations[get_name(layer.outputs[0])]
        constants |= scales.quantize_weight_and_bias(node, x, y, plan.weights[node])
    return constants
