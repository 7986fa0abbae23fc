"""Fewer weight bits where their rounding noise is negligible, for NPUs that store weights entropy-coded."""

import heapq
import math
from dataclasses import replace

import numpy as np

from zooquant.config.calibration import Override
from zooquant.ir.graph import get_constant, get_name
from zooquant.ir.weights import to_rows
from zooquant.quantization.candidates import Candidate, StepContext
from zooquant.quantization.steps import reconstruct_weights
from zooquant.simulator.model import Layer

NOISE_BUDGETS = (
    0.2,
    0.05,
)  # fractions of the model's noise, tried in order; reconstruction removes most of the estimate
MAX_VALIDATED_NOISE_RATIO = 1.1
MIN_WEIGHT_COUNT = 4096


def compress_weights(candidate: Candidate, context: StepContext) -> Candidate:
    """Not with a precision search or its file: widening tensors could not remove the weights' noise."""
    plan, spec, source_plan = candidate.plan, candidate.plan.target.weights, context.split.plan
    if not spec.min_bits or context.method.precision:
        return candidate
    candidate, loss = context.measure_loss(candidate)
    estimates = {
        get_name(layer.node): _estimate_weight_noise(layer, context)
        for layer in source_plan.layers
        # An override replaces the target's `Weights` by a copy.
        if get_name(layer.node) in context.profile.sampler.patches and source_plan.weights[layer.node] is spec
    }
    layers = {key: estimate for key, estimate in estimates.items() if estimate[0] >= MIN_WEIGHT_COUNT}
    for budget in NOISE_BUDGETS:
        widths = allocate_bits(layers, budget * loss, spec.min_bits, spec.bits)
        groups = {bits: tuple(key for key in widths if widths[key] == bits) for bits in set(widths.values())}
        overrides = [Override(layer=keys, weight_bits=bits) for bits, keys in groups.items()]
        note = f"{len(widths)} insensitive layers have weights of fewer than {spec.bits} bits, to save memory"
        if not widths:
            break
        narrowed = reconstruct_weights(candidate.with_plan(plan.with_overrides([*overrides, *plan.overrides])), context)
        best = context.select_better(candidate, narrowed, note, MAX_VALIDATED_NOISE_RATIO)
        if best.plan is not plan:
            return replace(best, notes=(*best.notes, note))
    return candidate


def allocate_bits(layers: dict[str, tuple[int, float]], budget: float, min_bits: int, max_bits: int) -> dict[str, int]:
    """The widths below `max_bits`. `layers` has each weight count, and the noise at `max_bits`.

    Each bit less quadruples a layer's noise. Bits are removed in order of noise per bit saved, within `budget`.
    """
    heap = sorted((noise / count, key, max_bits) for key, (count, noise) in layers.items())
    widths: dict[str, int] = {}
    while heap:
        noise_per_weight, key, bits = heapq.heappop(heap)
        if bits > min_bits and (added := 3 * noise_per_weight * layers[key][0]) <= budget:
            budget, widths[key] = budget - added, bits - 1
            heapq.heappush(heap, (4 * noise_per_weight, key, bits - 1))
    return widths


def _estimate_weight_noise(layer: Layer, context: StepContext) -> tuple[int, float]:
    """The weight count, and the output noise of rounding the weights if the inputs and errors are uncorrelated."""
    plan, sensitivities, node = context.split.plan, context.profile.sensitivities, layer.node
    weights, output_name = get_constant(node.inputs[1]), get_name(layer.outputs[0])
    assert weights is not None
    rows, (values, counts) = to_rows(node, weights), plan.statistics.get_histogram(layer.operands[0]).get_finite_bins()
    steps = np.abs(rows).max(1).astype(np.float64) / (2 ** (plan.weights[node].bits - 1) - 1)
    variance = np.mean(steps**2) / 12 * rows.shape[1] * (values**2 @ counts) / max(counts.sum(), 1)
    effect = sensitivities[output_name].weights.sum() if output_name in sensitivities else 0
    return weights.size, float(variance * effect / sensitivities.batch_count) if effect else math.inf
