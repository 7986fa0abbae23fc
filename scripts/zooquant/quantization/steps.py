"""The steps of `method: auto`. Each returns a better candidate, or the one that it received."""

from dataclasses import replace

import numpy as np

from zooquant.calibration.observers.sensitivity import CLIPPING_WEIGHTS, SensitivityObserver
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_input, get_name
from zooquant.ir.weights import has_weights
from zooquant.quantization.candidates import Candidate, StepContext
from zooquant.quantization.equalization.adapters import insert_adapters
from zooquant.quantization.equalization.scaling import rescale_channels
from zooquant.quantization.parameters.scales import count_output_channels
from zooquant.quantization.range_selection import EqualizedRanges, SensitivityRanges
from zooquant.quantization.reconstruction.layerwise import reconstruct_layers

EQUALIZATION_MAX_RATIO = 0.9  # equalized tensors differ from the source's, so it must gain 0.5 dB
CLIPPING_PENALTY = 0.05
"""For each clipped octave, relative to a tensor's mean cost: rare peaks may matter more than their estimate says."""


def add_missing_biases(candidate: Candidate, context: StepContext) -> Candidate:
    """Adds zeros in place, so that bias correction applies to every layer."""
    builder = Builder(candidate.plan.graph)
    for node in (layer.node for layer in candidate.plan.layers):
        if has_weights(node) and get_input(node, 2) is None:
            builder.scope = get_name(node)
            node.resize_inputs(3)
            node.replace_input_with(2, builder.constant(np.zeros(count_output_channels(node), np.float32)))
    return candidate


def select_ranges(candidate: Candidate, context: StepContext) -> Candidate:
    plan, sensitivities = candidate.plan, context.profile.sensitivities
    unclipped = SensitivityRanges(plan.statistics, sensitivities, context.split.loss, clipping_weight=None)
    best = Candidate(plan, unclipped)
    for weight in CLIPPING_WEIGHTS if sensitivities.batch_count else ():
        ranges = replace(unclipped, clipping_weight=weight)
        costs = compute_tensor_costs(Candidate(plan, ranges), sensitivities)
        penalty = CLIPPING_PENALTY * sum(costs.values()) / max(len(costs), 1)
        clipped = Candidate(plan, replace(ranges, clipping_penalty=penalty))
        best = context.select_better(best, clipped, f"ranges with clipping weight {weight}")
    return best


def equalize_channels(candidate: Candidate, context: StepContext) -> Candidate:
    """Tries factors that the weights absorb, and then also those that need adapters."""
    profile, plan, best = context.profile, candidate.plan, candidate
    costs = compute_tensor_costs(candidate, profile.sensitivities)
    for adapts in (False, True):
        proposal = profile.equalizer.compute_proposal(costs, profile.sensitivities.batch_count, adapts)
        if proposal.regions:
            rescale_channels(graph := plan.graph.clone(), proposal.regions, proposal.factors)
            proposal.extremes |= insert_adapters(graph, proposal, plan.statistics)
            get_range = EqualizedRanges(proposal, candidate.get_range)
            equalized = Candidate(plan.with_graph(graph), get_range, tensor_costs=proposal.costs)
            label = f"{len(proposal.factors)} equalized tensors with {proposal.adapter_count} adapters"
            best = context.select_better(best, equalized, label, EQUALIZATION_MAX_RATIO)
    return best


def reconstruct_weights(candidate: Candidate, context: StepContext) -> Candidate:
    if not any(has_weights(layer.node) for layer in candidate.plan.layers):
        return candidate
    patches = context.profile.sampler.patches
    table, loss = reconstruct_layers(candidate.plan, candidate.model.table, context.split, patches)
    # `loss` was measured with the state that the previous weights produce.
    fitted = replace(candidate, fitted_table=table, loss=None if context.split.samples.index.state else loss)
    return context.select_better(candidate, fitted, "reconstructed weights")


def compute_tensor_costs(candidate: Candidate, sensitivities: SensitivityObserver) -> dict[str, float]:
    """The output noise that each 8-bit tensor causes, by name. Tensors that a step added have no gradient."""
    plan, costs = candidate.plan, {}
    for value in (value for value in plan.list_8_bit_tensors() if get_name(value) in sensitivities):
        key, spec = get_name(value), plan.get_spec(value)
        value_range = plan.ranges.get(value) or candidate.get_range(value, spec)
        costs[key] = candidate.tensor_costs.get(key) or sensitivities[key].compute_cost(value_range, spec.symmetric)
    return costs
