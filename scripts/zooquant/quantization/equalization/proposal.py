"""Computes equalization factors for all regions, and the ranges of the equalized tensors."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from zooquant.calibration.observers.channels import ChannelObserver
from zooquant.calibration.ranges import Range
from zooquant.calibration.statistics import Statistics, get_observed_value
from zooquant.data.signature import Array, Tensors
from zooquant.ir.graph import get_attributes, get_name, get_sole_consumer, get_static_shape
from zooquant.ir.weights import get_channel_axis, get_group_count, has_weights
from zooquant.quantization.equalization.regions import GATE_LIMITS, Region, find_regions, get_weight_rows
from zooquant.quantization.equalization.solver import ActivationCost, RegionSolution, WeightCost, solve_regions
from zooquant.quantization.parameters.scales import count_output_channels
from zooquant.quantization.plan import PrecisionPlan
from zooquant.simulator.fusion import can_fuse

MIN_RELATIVE_TO_QUARTILE, MIN_RELATIVE_RANGE = 1 / 8, 2**-12
MIN_SCALING_GAIN, MIN_NEGATION_GAIN = 0.003, 0.01  # fractions of the model's noise
MIN_ADAPTER_GAIN = 0.01  # the same, for each adapter
MIN_REMAINING_NOISE = 0.1  # the fraction of the noise that equalization is assumed to leave at least
MAX_ROW_COUNT = 8192  # of the weights of a consumer, such as a vocabulary head, that the solver holds
MAX_ADAPTER_RATIO = 256  # between factors, so that the least entry of a 16-bit constant keeps 7 bits


@dataclass
class EqualizationProposal:
    """The mappings are keyed by tensor name."""

    regions: list[Region] = field(default_factory=list)
    factors: dict[str, Array] = field(default_factory=dict)
    extremes: dict[str, Range] = field(default_factory=dict)
    ranges: dict[str, Range] = field(default_factory=dict)
    """Ranges and costs assume 8 bits."""
    costs: dict[str, float] = field(default_factory=dict)

    @property
    def adapter_count(self) -> int:
        return sum(region.adapter_count for region in self.regions)


class Equalizer:
    def __init__(self, plan: PrecisionPlan, statistics: Statistics) -> None:
        self.plan = plan
        self.regions = [region for region in find_regions(plan) if plan.groups.keys() & region.values]
        self._channels = {
            get_observed_value(value): ChannelObserver(
                region.channel_count,
                region.axes[value],
                max(-statistics.get_histogram(value).low, statistics.get_histogram(value).high),
            )
            for region in self.regions
            for value in region.values
        }
        self._activation_outputs: dict[ir.Value, str] = {}
        for node in (node for region in self.regions for node in (*region.gates, *dict(region.exits))):
            if (x := node.inputs[0]) and can_fuse(node) and get_sole_consumer(x):
                self._channels[x].set_activation(node, -GATE_LIMITS.get(node.op_type, np.inf))
                self._activation_outputs[x] = get_name(node.outputs[0])
        self._effects: dict[ir.Node, Array] = {}
        """The summed squared gradient of each output channel of a consumer."""
        self._values = {get_name(value): value for value in self._channels}
        self._consumers = {get_name(node.outputs[0]): node for region in self.regions for node in region.consumers}

    def update_ranges(self, tensors: Tensors) -> None:
        for value, channels in self._channels.items():
            channels.update_range(tensors[get_name(value)])

    def add_gradient(self, key: str, tensors: Tensors, gradients: Tensors) -> None:
        """Takes the arguments of `SensitivityObserver.add_gradient`."""
        if value := self._values.get(key):
            result_name = self._activation_outputs.get(value, "")
            result = (tensors[result_name], gradients[result_name]) if result_name in gradients else None
            self._channels[value].add_gradient(tensors[key], gradients[key], result)
        if node := self._consumers.get(key):
            g = np.moveaxis(np.atleast_2d(gradients[key]), get_channel_axis(node), 0)
            self._effects[node] = np.square(g).sum(tuple(range(1, g.ndim))) + self._effects.get(node, 0)

    def compute_proposal(self, costs: Mapping[str, float], batch_count: int, adapts: bool) -> EqualizationProposal:
        """`costs` are those of the unequalized 8-bit tensors, from the gradients of `batch_count` batches.

        If `adapts`, the proposal includes regions that need adapters, and is empty if none of them gains enough.
        """
        min_noise = MIN_REMAINING_NOISE * sum(costs.values()) if adapts else np.inf
        regions = [
            region
            for region in self.regions
            if not region.adapter_count
            or sum(costs.get(get_name(value), 0) for value in region.values) > _get_min_gain(region) * min_noise
        ]
        if adapts and not any(region.adapter_count for region in regions):
            return EqualizationProposal()
        solutions = {region: initial for region in regions if (initial := self._initialize_solution(region, costs))}
        solved_tensors = {key for solution in solutions.values() for key in solution.tensors}
        noise = solve_regions(
            list(solutions.values()), sum(cost for key, cost in costs.items() if key not in solved_tensors), batch_count
        )
        gains = {
            region: solution.compute_gain(costs) / max(region.adapter_count, 1)
            for region, solution in solutions.items()
        }
        proposal, gate_counts = EqualizationProposal(), Counter[str]()
        for region in sorted(gains, key=gains.__getitem__, reverse=True):
            solution, is_useful = solutions[region], gains[region] > _get_min_gain(region) * noise
            if not (is_useful if solution.has_free_factors else not region.adapter_count):
                continue
            counts = gate_counts + Counter(node.op_type for node in region.gates)
            if all(counts[op_type] <= limit for op_type, limit in self.plan.target.max_gate_adapters.items()):
                gate_counts = counts
                self._add_region(region, solution, proposal)
        return proposal if not adapts or proposal.adapter_count else EqualizationProposal()

    def _add_region(self, region: Region, solution: RegionSolution, proposal: EqualizationProposal) -> None:
        proposal.regions.append(region)
        if region.adapter_count:
            solution.factors = solution.factors.clip(max=solution.factors.min() * MAX_ADAPTER_RATIO)
        for value in region.values:
            channels = self._get_observer(value)
            below, above = (channels.ends * solution.factors).max(1)
            proposal.factors[get_name(value)] = (solution.factors * channels.gains).astype(np.float32)
            proposal.extremes[get_name(value)] = -below, above
        for key, tensor in solution.tensors.items():
            proposal.ranges[key], proposal.costs[key] = (
                (-tensor.ends[0], tensor.ends[1]),
                tensor.compute_cost(solution.factors),
            )

    def _initialize_solution(self, region: Region, costs: Mapping[str, float]) -> RegionSolution | None:
        """Starts from range-based factors, which are final without gradients or with per-tensor weights."""
        plan, observers = self.plan, {value: self._get_observer(value) for value in region.values}
        if not all(item.ends.size and np.isfinite(item.ends).all() for item in observers.values()):
            return None
        self._negate_leaky_channels(region, costs)
        per_tensor_layers = [node for node in region.producers + region.consumers if _is_per_tensor(plan, node)]
        affected_consumers = [
            n
            for n in region.consumers
            if n not in plan.host_nodes and (get_group_count(n) < region.channel_count or n in per_tensor_layers)
        ]
        peaks = {node: self._get_weight_peaks(region, node) for node in affected_consumers}
        sizes = [item.ends.max(0) for value, item in observers.items() if value in plan.groups]
        sizes += [np.abs(get_weight_rows(node)).max(1) for node in region.producers if node in per_tensor_layers]
        weights = [
            item if n in per_tensor_layers else item / item.max(2, keepdims=True).clip(1e-30)
            for n, item in peaks.items()
        ]
        factors = _compute_range_based_factors(_compute_relative_ranges(sizes), weights)
        measured = (value for value in region.values if get_name(value) in costs and observers[value].has_gradients)
        tensors = {
            get_name(value): ActivationCost(observers[value], plan.get_spec(value).symmetric, factors)
            for value in measured
        }
        readers = [self._create_weight_cost(node, item) for node, item in peaks.items() if node in self._effects]
        return RegionSolution(tensors, readers, factors, has_free_factors=bool(tensors) and not per_tensor_layers)

    def _get_observer(self, value: ir.Value | None) -> ChannelObserver:
        assert value
        return self._channels[get_observed_value(value)]

    def _get_weight_peaks(self, region: Region, consumer: ir.Node) -> Array:
        """[group, row, channel], for at most `MAX_ROW_COUNT` evenly spaced rows."""
        gains = self._get_observer(consumer.inputs[0]).gains.reshape(get_group_count(consumer), 1, -1)
        weights = region.get_grouped_weights(consumer)[:, :: _compute_row_stride(consumer)]
        return np.asarray(np.abs(weights).max(3) / np.abs(gains, dtype=np.float32))

    def _create_weight_cost(self, node: ir.Node, peaks: Array) -> WeightCost:
        taps, bits = math.prod((get_static_shape(node.inputs[1]) or ())[2:]), self.plan.weights[node].bits
        stride = _compute_row_stride(node)
        effects = self._effects[node].reshape(len(peaks), -1)[:, ::stride] * stride * taps
        return WeightCost(peaks, effects, self._get_observer(node.inputs[0]).variances, bits)

    def _negate_leaky_channels(self, region: Region, costs: Mapping[str, float]) -> None:
        """Negates sensitive channels that are never positive: LeakyRelu would shrink them to a few steps."""
        leaky_relu = get_sole_consumer(region.values[0])
        if not leaky_relu or leaky_relu.op_type != "LeakyRelu" or len(region.values) > 2:
            return
        (before, after), slope = map(self._get_observer, region.values), get_attributes(leaky_relu).get("alpha", 0.01)
        if after.has_gradients and not region.adapter_count and 0 < slope < 1:
            noises = costs.get(get_name(leaky_relu.outputs[0]), 0) * after.effects / after.effects.sum()
            negated = (before.ends[1] == 0) & (noises > MIN_NEGATION_GAIN * sum(costs.values()))
            before.gains[negated], after.gains[negated] = -1, -1 / slope


def _compute_row_stride(node: ir.Node) -> int:
    return math.ceil(count_output_channels(node) / get_group_count(node) / MAX_ROW_COUNT)


def _get_min_gain(region: Region) -> float:
    return MIN_ADAPTER_GAIN if region.adapter_count else MIN_SCALING_GAIN


def _compute_range_based_factors(sizes: Array, weights: list[Array]) -> Array:
    """Scales each channel to fill the range; if consumer weights are affected, to the geometric mean of both."""
    factors = (
        np.sqrt(_compute_relative_ranges([peaks.max(1).ravel() for peaks in weights]) / sizes) if weights else 1 / sizes
    )
    return np.asarray(factors / (factors * sizes).max(), np.float64)


def _compute_relative_ranges(sizes: list[Array]) -> Array:
    """Each channel's range relative to the largest channel's, maximized over the tensors."""
    shares = np.max([size / max(size.max(), 1e-30) for size in sizes], 0)
    # A channel with a very small observed range may be larger on other samples.
    return np.asarray(
        shares.clip(max(MIN_RELATIVE_TO_QUARTILE * np.quantile(shares, 0.75, method="lower"), MIN_RELATIVE_RANGE))
    )


def _is_per_tensor(plan: PrecisionPlan, node: ir.Node) -> bool:
    return has_weights(node) and not plan.weights[node].per_channel
