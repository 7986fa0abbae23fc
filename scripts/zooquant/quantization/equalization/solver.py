"""Jointly optimizes per-channel factors and per-tensor ranges for minimum output noise, by coordinate descent.

A larger factor rounds a channel more finely, but clips it sooner and coarsens the consuming weights.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from zooquant.calibration.observers.channels import ChannelObserver
from zooquant.calibration.observers.sensitivity import CLIPPING_WEIGHTS
from zooquant.data.signature import Array

STEP_FACTORS, ITERATION_COUNT = 2 ** (np.array([-12, -6, -3, -1, 0, 1, 3, 6, 12]) / 12), 8
HEADROOM_PENALTY, MAX_HEADROOM_PENALTY = 15, 1.5
"""Divided by the batch count: the fraction of the model's noise that is charged for unobserved values. It is split
evenly over channels and grows as a channel nears its range limit, so only sensitive channels fill the range.
"""
MIN_EFFECT = 0.01  # in units of the penalty; bounds the factor of a channel with zero gradient
RECONSTRUCTED_NOISE_RATIO = 0.5  # the fraction of the weight rounding noise that remains after reconstruction
HEADROOMS = 2 ** (np.arange(21) / 4)  # ratios of a range limit to a channel's peak
LEAVE_ONE_OUT_WEIGHT = 0.08  # below 1, since a few outlier samples dominate that first-order estimate
NORM_ORDER = 12  # this p-norm approximates a row's largest weight


class ActivationCost:
    def __init__(self, channels: ChannelObserver, symmetric: bool, factors: Array) -> None:
        self._channels, self._symmetric, observed_ends = channels, symmetric, channels.ends
        # A channel with a small observed range may be larger on other samples.
        self._peaks = np.maximum(observed_ends, np.quantile(observed_ends, 0.75, axis=1, keepdims=True))
        # The cost of clipping unseen samples at each of HEADROOMS, by leave-one-out cross-validation. One channel has
        # too few peaks for that, so the cost is pooled, and then divided half evenly and half by sensitivity.
        self._observed_ends = observed_ends
        self._unseen_costs = [
            channels.compute_clipping_costs(side, np.outer(peaks, HEADROOMS)).sum(0)
            for side, peaks in enumerate(channels.leave_one_out_ends)
        ]
        shares = channels.effects * observed_ends**2
        self._unseen_shares = (shares / shares.sum(1, keepdims=True).clip(1e-30) + 1 / shares.shape[1]) / 2
        ends = (observed_ends * factors).max(1)
        self.ends: Array = ends.clip(ends.max() * (1 if symmetric else 1e-6))
        """The magnitudes of the range's negative and positive limits."""

    def compute_cost(self, factors: Array) -> float:
        return float(self.compute_costs(factors[:, None], 0).sum())

    def compute_costs(self, factors: Array, penalty: float) -> Array:
        """The cost of each entry of `factors`, which is [channel, candidate]."""
        clipped = sum(self._compute_clipping_costs(side, end / factors, penalty) for side, end in enumerate(self.ends))
        return np.asarray(
            clipped + _compute_rounding_variance(self.ends.sum()) * self._compute_effects(penalty)[:, None] / factors**2
        )

    def update_range(self, factors: Array, penalty: float) -> None:
        candidates = self.ends[:, None] * STEP_FACTORS
        below, above = (
            self._compute_clipping_costs(side, side_ends / factors[:, None], penalty).sum(0)
            for side, side_ends in enumerate(candidates)
        )
        costs = (
            below[:, None]
            + above
            + _compute_rounding_variance(np.add.outer(*candidates)) * (self._compute_effects(penalty) @ factors**-2)
        )
        best = [costs.diagonal().argmin()] * 2 if self._symmetric else np.unravel_index(costs.argmin(), costs.shape)
        self.ends = candidates[(0, 1), best]

    def _compute_effects(self, penalty: float) -> Array:
        sizes = self._peaks.max(0).clip(1e-4 * self._peaks.max())
        return np.asarray(self._channels.effects + MIN_EFFECT * penalty / _compute_rounding_variance(sizes))

    def _compute_clipping_costs(self, side: int, ends: Array, penalty: float) -> Array:
        """A `penalty` of 0 counts the observed samples only."""
        costs = CLIPPING_WEIGHTS[0] * self._channels.compute_clipping_costs(side, ends)
        if penalty:
            headrooms = ends / self._observed_ends[side, :, None].clip(1e-30)
            unseen_costs = np.interp(headrooms, HEADROOMS, self._unseen_costs[side])
            costs += LEAVE_ONE_OUT_WEIGHT * self._unseen_shares[side, :, None] * unseen_costs
            costs += penalty * np.log1p((self._peaks[side, :, None] / ends) ** 2)
        return costs


class WeightCost:
    """The rounding cost of a consumer's weights, which absorb the inverse factors."""

    def __init__(self, peaks: Array, effects: Array, variances: Array, bits: int) -> None:
        """`peaks` are [group, row, channel], `effects` are by row, and `variances` by channel."""
        self._peaks, self._variances = peaks.astype(np.float32), variances.reshape(len(peaks), -1)
        self._effects = RECONSTRUCTED_NOISE_RATIO * effects.reshape(len(peaks), -1) / (2 ** (bits - 1) - 1) ** 2 / 12

    def compute_cost(self, factors: Array) -> float:
        _, rows, inputs = self._compute_terms(factors)
        return float(rows.sum(1) @ inputs.sum(1))

    def compute_step_costs(self, factors: Array) -> Array:
        """[channel, step factor], up to a constant, with the other channels fixed."""
        relative, rows, inputs = self._compute_terms(factors)
        shares = np.square(np.square(relative.clip(0.01)))
        shares *= np.square(shares)  # the power NORM_ORDER, several times faster than np.power
        steps = np.einsum("gr,grc->gc", rows / shares.sum(2), shares) * inputs.sum(1, keepdims=True)
        signals = rows.sum(1, keepdims=True) * inputs
        return np.asarray(
            np.outer(steps, STEP_FACTORS**-NORM_ORDER) * 2 / NORM_ORDER + np.outer(signals, STEP_FACTORS**2)
        )

    def _compute_terms(self, factors: Array) -> tuple[Array, Array, Array]:
        """Weights relative to their row's peak, each row's noise for unit input variance, and the input variances."""
        factors = factors.reshape(len(self._peaks), -1)
        peaks = self._peaks / factors[:, None].astype(np.float32)
        row_peaks = peaks.max(2).clip(1e-30)
        return peaks / row_peaks[..., None], self._effects * row_peaks * row_peaks, self._variances * factors**2


@dataclass
class RegionSolution:
    """The optimization state of one region."""

    tensors: dict[str, ActivationCost]
    consumers: list[WeightCost]
    factors: Array
    has_free_factors: bool
    """Whether the factors are optimized as well as the ranges."""

    def compute_gain(self, costs: Mapping[str, float]) -> float:
        """The noise that the factors remove. `costs` are those of the unequalized tensors."""
        before = sum(costs[key] for key in self.tensors) + self.compute_weight_cost(np.ones_like(self.factors))
        return before - self.compute_activation_cost() - self.compute_weight_cost(self.factors)

    def compute_activation_cost(self) -> float:
        return sum(tensor.compute_cost(self.factors) for tensor in self.tensors.values())

    def compute_weight_cost(self, factors: Array) -> float:
        return sum(consumer.compute_cost(factors) for consumer in self.consumers)

    def update(self, penalty: float) -> None:
        for tensor in self.tensors.values():
            tensor.update_range(self.factors, penalty)
        if self.has_free_factors:
            costs = [
                tensor.compute_costs(np.outer(self.factors, STEP_FACTORS), penalty) for tensor in self.tensors.values()
            ]
            costs += [consumer.compute_step_costs(self.factors) for consumer in self.consumers]
            self.factors = self.factors * STEP_FACTORS[np.sum(costs, 0).argmin(1)]


def solve_regions(regions: Sequence[RegionSolution], other_noise: float, batch_count: int) -> float:
    """Alternately updates ranges and factors. Returns the total activation noise of the solution."""

    def compute_noise() -> float:
        return other_noise + sum(region.compute_activation_cost() for region in regions)

    channel_count = sum(len(region.factors) * len(region.tensors) for region in regions)
    for _ in range(ITERATION_COUNT):
        penalty = (
            min(HEADROOM_PENALTY / max(batch_count, 1), MAX_HEADROOM_PENALTY) * compute_noise() / max(channel_count, 1)
        )
        for region in regions:
            region.update(penalty)
    return compute_noise()


def _compute_rounding_variance(widths: Array) -> Array:
    return np.asarray((widths / 255) ** 2 / 12)
