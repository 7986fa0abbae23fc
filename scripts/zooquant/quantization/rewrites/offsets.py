"""Computes the common offset of an output's channels separately, as for the logits of a language model.

Such an offset can be many times larger than the differences between the channels. It would take most of the 8-bit
range, and its error would hide theirs in the loss.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from zooquant.calibration.autodiff.loss import SEPARATE_TERMS_KEY, find_source_node
from zooquant.data.signature import Array
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_attributes, get_constant, get_input, get_name, get_producer
from zooquant.ir.precision import mark_wide
from zooquant.ir.runner import FloatRunner
from zooquant.ir.traits import FULLY_CONNECTED, RESHAPES
from zooquant.ir.weights import has_weights, is_lookup_in
from zooquant.lowering import LoweredGraph
from zooquant.passes import drop_unused
from zooquant.quantization.candidates import StepContext
from zooquant.quantization.equalization.regions import get_weight_rows
from zooquant.quantization.parameters.scales import count_output_channels
from zooquant.quantization.plan import PrecisionPlan

MIN_OFFSET_RATIO = 4  # between the energy of the offsets and that of the differences


def separate_offsets(context: StepContext) -> PrecisionPlan:
    """W @ x = (W - mean row) @ x + mean row @ x. Runs before the steps, since it changes their loss."""
    plan, split = context.split.plan, context.split
    if not (plan.target.adds_operators and context.is_tuning):
        return plan
    nodes = (node for node in map(find_source_node, plan.graph.outputs) if node and _is_separable(plan, node))
    # An override that selects a layer by its output would select the final Add instead.
    if not (names := {get_name(node.outputs[0]) for node in nodes} - context.method.list_overridden_names()):
        return plan
    outputs = FloatRunner(plan.graph, names)(next(split.iter_feeds(split.training_batches)))
    if not (names := {key for key in names if _has_large_offset(outputs[key])}):
        return plan
    builder, added = Builder(graph := plan.graph.clone()), list[str]()
    for node in [node for node in graph if node.outputs[0].name in names]:
        added += _separate_offset(builder, node)
    drop_unused(graph)
    histograms = plan.statistics.histograms | split.measure_histograms(graph, added)
    statistics = replace(plan.statistics, histograms=histograms)
    return PrecisionPlan(LoweredGraph.from_graph(graph, plan.backend), statistics, plan.overrides, plan.widened)


def _is_separable(plan: PrecisionPlan, node: ir.Node) -> bool:
    output = node.outputs[0]
    if node.op_type not in FULLY_CONNECTED or not has_weights(node) or node in plan.host_nodes:
        return False
    if output not in plan.groups or plan.is_pinned(output) or plan.ranges.keys() & plan.groups[output]:
        return False
    is_final = all(user.op_type in RESHAPES for value in plan.groups[output] for user in value.consumers())
    is_wide = count_output_channels(node) >= plan.target.min_offset_channels
    return is_final and is_wide and plan.get_spec(output).bits == 8


def _has_large_offset(outputs: Array) -> bool:
    return bool(np.square(outputs.mean(-1)).sum() > MIN_OFFSET_RATIO * outputs.var(-1).sum())


def _separate_offset(builder: Builder, node: ir.Node) -> list[str]:
    """Returns the names of the new tensors."""
    output, weight = node.outputs[0], get_weight_rows(node)
    bias = get_constant(get_input(node, 2))
    bias = np.zeros(len(weight), np.float32) if bias is None else bias
    builder.before, builder.scope = node, get_name(output)
    mean_row, mean_bias = (array.mean(0, np.float64, keepdims=True).astype(np.float32) for array in (weight, bias))
    centered_weight = builder.constant(weight - mean_row)
    terms = [
        builder.op(node.op_type, node.inputs[0], *constants, **get_attributes(node))
        for constants in ((centered_weight, bias - mean_bias), (mean_row, mean_bias))
    ]
    builder.replace(output, total := builder.op("Add", *terms))
    mark_wide(total)
    get_producer(total).metadata_props[SEPARATE_TERMS_KEY] = "1"
    get_producer(terms[0]).name = node.name  # overrides may refer to it
    # An embedding table with the same values is centered too, so that both can still share their integers.
    for lookup in [other for other in builder.graph if is_lookup_in(other, weight)]:
        builder.before, builder.scope = lookup, get_name(lookup.outputs[0])
        terms.append(rows := builder.op("Gather", centered_weight, lookup.inputs[1]))
        builder.replace(lookup.outputs[0], builder.op("Add", rows, mean_row[0]))
        get_producer(rows).name = lookup.name
    return list(map(get_name, terms))
