"""Multiplies the small and the large attention probabilities separately, each with its own 8-bit scale."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from zooquant.calibration.observers.sensitivity import Sensitivity
from zooquant.calibration.ranges import Range
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_name, get_producer, get_sole_consumer
from zooquant.ir.precision import PARTIAL_SUM, mark_narrow, mark_wide
from zooquant.quantization.candidates import Candidate, StepContext
from zooquant.quantization.plan import PrecisionPlan
from zooquant.quantization.range_selection import KnownRanges
from zooquant.quantization.steps import compute_tensor_costs

THRESHOLDS = 2.0 ** np.arange(1, 7) / 255  # whole steps of the large probabilities
MIN_GAIN = 0.01  # the fraction of the model's noise that one split must remove
MAX_LOSS_RATIO = 0.9


def split_probabilities(candidate: Candidate, context: StepContext) -> Candidate:
    """P @ V = min(P, t) @ V + relu(P - t) @ V. Most of a long row lies below one step of 1/256."""
    plan, sensitivities = candidate.plan, context.profile.sensitivities
    if not plan.target.adds_operators or not (names := _find_probabilities(plan) & sensitivities.keys()):
        return candidate
    costs = compute_tensor_costs(candidate, sensitivities)
    min_gain, thresholds = MIN_GAIN * sum(costs.values()), dict[str, float]()
    for key in names:
        if costs[key] > min_gain:
            thresholds[key] = _select_threshold(sensitivities[key])
    if not thresholds:
        return candidate
    builder, ranges = Builder(graph := plan.graph.clone()), dict[str, Range]()
    for value in [value for node in graph for value in node.outputs if value.name in thresholds]:
        _split_product(builder, value, thresholds[get_name(value)], ranges)
    split = replace(candidate.with_plan(plan.with_graph(graph)), get_range=KnownRanges(ranges, candidate.get_range))
    return context.select_better(candidate, split, f"{len(thresholds)} split attention products", MAX_LOSS_RATIO)


def _find_probabilities(plan: PrecisionPlan) -> set[str]:
    """The outputs of a Softmax that only an integer MatMul reads, as its first operand."""
    return {
        get_name(value)
        for value in (node.outputs[0] for node in plan.graph if node.op_type == "Softmax")
        if (product := get_sole_consumer(value))
        and product.op_type == "MatMul"
        and product.inputs[1] is not value
        and product not in plan.host_nodes
        and value in plan.groups
        and not plan.is_pinned(value)
    }


def _select_threshold(sensitivity: Sensitivity) -> float:
    """The values below a threshold get a step of threshold / 255, and the others one of at most 1 / 255."""
    return float(min(THRESHOLDS, key=lambda threshold: sensitivity.compute_split_cost(threshold)))


def _split_product(builder: Builder, probabilities: ir.Value, threshold: float, ranges: dict[str, Range]) -> None:
    """Adds the known ranges of the new tensors to `ranges`."""
    product = get_sole_consumer(probabilities)
    assert product
    builder.before, builder.scope = product, get_name(probabilities)
    fine, coarse = (builder.op("Identity", probabilities) for _ in range(2))
    small = builder.op("Clip", fine, None, np.float32(threshold))
    large = builder.op("Relu", builder.op("Sub", coarse, np.float32(threshold)))
    ranges |= {get_name(value): (0, threshold) for value in (fine, small)}
    ranges |= {get_name(value): (0, 1) for value in (coarse, large)}
    terms = [builder.op("MatMul", part, product.inputs[1]) for part in (small, large)]
    for value in (probabilities, *terms):
        mark_wide(value)
    for value in terms:
        value.metadata_props[PARTIAL_SUM] = "1"
    for value in (fine, coarse):
        mark_narrow(value)
    builder.replace(product.outputs[0], total := builder.op("Add", *terms))
    get_producer(total).name = product.name  # overrides may refer to it
