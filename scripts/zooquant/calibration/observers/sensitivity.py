"""The output noise that clipping and rounding a tensor would cause, for every candidate range.

Range limits lie on the edges of bins that are keyed on the top bits of a float32, 8 per octave.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from zooquant.calibration.ranges import Range
from zooquant.calibration.statistics import Histogram
from zooquant.data.signature import Array, Tensors
from zooquant.ir.graph import get_clamp_range, get_name, get_sole_consumer
from zooquant.ir.runner import apply_chain
from zooquant.simulator.fusion import can_fuse
from zooquant.simulator.kernels.jit import kernel

SHIFT, BINS = 20, 2040  # per sign, excluding infinity and NaN
EDGES = (np.arange(BINS, dtype=np.uint32) << SHIFT).view(np.float32) * np.array([[1], [-1]], np.float32)
"""The end of each bin that is nearer to zero: positive ones, then negative ones."""
MIN_ELEMENT_COUNT = 100  # required to estimate a mean squared gradient
OCTAVES = 8
"""A range may shrink to 1 / 256 of the observed range."""
CLIPPING_WEIGHTS = (4, 16)
"""Multipliers of the clipping cost, whose large errors exceed a first-order estimate. The first is the default."""


@dataclass
class Sensitivity:
    """Each array is laid out like `EDGES`. Costs are output noise-to-signal ratios, summed over batches."""

    clipping: Array = field(default_factory=lambda: np.zeros(EDGES.shape))
    """The cost of ending the range at each edge."""
    extrapolated_clipping: Array = field(default_factory=lambda: np.zeros(EDGES.shape))
    """The same cost, as `extrapolate_clipping` estimates it from the histogram."""
    weights: Array = field(default_factory=lambda: np.zeros(EDGES.shape))
    """The squared gradients in each bin."""
    counts: Array = field(default_factory=lambda: np.zeros(EDGES.shape))
    underflow: Array = field(default_factory=lambda: np.zeros(BINS))
    """The cost of rounding all that lies within each positive edge to zero."""
    peaks: tuple[float, float] = (np.inf, np.inf)
    """The largest positive and negative magnitudes. They lie between edges, and ending there clips nothing."""

    def find_best_range(self, extremes: Range, symmetric: bool, clipping_weight: float, penalty: float = 0) -> Range:
        """The range within `extremes` that costs least in 8 bits. Each octave that is clipped adds `penalty`."""
        peaks = [max(-extremes[0], extremes[1])] * 2 if symmetric else [-extremes[0], extremes[1]]
        below, above = (np.append(p, EDGES[0, (p > EDGES[0]) & (p / 2**OCTAVES < EDGES[0])][::-1]) for p in peaks)
        if not symmetric:
            below, above = (grid.ravel() for grid in np.meshgrid(below, above))
        octaves = sum(np.log2(peak / ends) for peak, ends in zip(peaks, (below, above), strict=True) if peak > 0)
        best = np.argmin(self._compute_costs(below, above, clipping_weight) + penalty * octaves)
        return max(-float(below[best]), extremes[0]), min(float(above[best]), extremes[1])

    def update(self, sums: Array, at_edges: Array) -> None:
        """Adds one batch's sums per bin. Errors of one sign are summed before they are squared."""
        sums = sums if np.isfinite(sums.sum()) else np.nan_to_num(sums, posinf=0, neginf=0)
        self.clipping += (_accumulate_outward(sums[..., 0]) * at_edges - _accumulate_outward(sums[..., 1])) ** 2
        self.weights += sums[..., 2]
        self.counts += sums[..., 4]
        self.underflow[1:] += sums[:, :-1, 3].sum(0).cumsum() ** 2

    def extrapolate_clipping(self, histogram: Histogram, sample_fraction: float) -> None:
        """Accounts for peaks in `histogram` that the gradient batches, `sample_fraction` of its samples, may lack.

        Clipping a peak costs at least its squared excess times the largest measured values' mean squared gradient.
        """
        self.peaks = histogram.high, -histogram.low
        values, counts = histogram.get_finite_bins()
        bins = np.abs(values).astype(np.float32).view(np.uint32) >> SHIFT
        for side, selected in enumerate((values > 0, values < 0)):
            n, first, second = (
                _accumulate_outward(np.bincount(bins[selected], (counts * values**power)[selected], BINS))
                for power in range(3)
            )
            edges, measured_counts = EDGES[side].astype(np.float64), _accumulate_outward(self.counts[side])
            reliable_bins = np.minimum(np.arange(BINS), np.count_nonzero(measured_counts[1:] >= MIN_ELEMENT_COUNT))
            slopes = (_accumulate_outward(self.weights[side]) / measured_counts.clip(1))[reliable_bins]
            self.extrapolated_clipping[side] = sample_fraction * slopes * (second - 2 * edges * first + edges**2 * n)

    def compute_cost(self, value_range: Range, symmetric: bool) -> float:
        ends = np.abs(value_range)
        below, above = [ends.max()] * 2 if symmetric else ends
        return float(self._compute_costs(below, above, CLIPPING_WEIGHTS[0]))

    def compute_split_cost(self, threshold: float) -> float:
        """For values in [0, 1] that are stored as two 8-bit terms: up to `threshold`, and the excess over it."""
        above = np.interp(threshold, EDGES[0], _accumulate_outward(self.weights[0]))
        return float(self._compute_costs(np.array(0), np.array(threshold), None) + above / 255**2 / 12)

    def _compute_costs(self, below: Array, above: Array, clipping_weight: float | None) -> Array:
        """Without `clipping_weight`, the cost of rounding alone."""
        step = (below + above) / 255
        # The error of values within half a step of zero is biased: all round to zero.
        underflow_cost = np.interp(step / 2, EDGES[0], np.maximum.accumulate(self.underflow))
        rounding_cost = np.interp(step / 2, EDGES[0], _accumulate_outward(self.weights.sum(0))) * step**2 / 12
        if clipping_weight is None:
            return np.asarray(underflow_cost + rounding_cost)
        clipping = np.maximum(clipping_weight * self.clipping, self.extrapolated_clipping)
        clipped = [
            np.interp(end, EDGES[0], side_costs) * (end < peak)
            for end, side_costs, peak in zip((above, below), clipping, self.peaks, strict=True)
        ]
        return np.asarray(underflow_cost + rounding_cost + sum(clipped))


class SensitivityObserver(dict[str, Sensitivity]):
    """The `Sensitivity` of each tensor, by name."""

    def __init__(self, values: Sequence[ir.Value], batch_count: int) -> None:
        super().__init__({get_name(value): Sensitivity() for value in values})
        self.batch_count = batch_count
        # An activation function is far from linear, so the cost of clipping its input is measured at its output.
        activations = {
            get_name(v): node
            for v in values
            if (node := get_sole_consumer(v)) and can_fuse(node) and not get_clamp_range(node)
        }
        self._activation_outputs = {key: get_name(node.outputs[0]) for key, node in activations.items()}
        self._at_edges = {key: np.nan_to_num(apply_chain([node], EDGES)) for key, node in activations.items()}

    def add_gradient(self, key: str, tensors: Tensors, gradients: Tensors) -> None:
        """`gradients` has that of `key`, and that of an activation function's output if `key` is its input."""
        if key in self and (result_name := self._activation_outputs.get(key, key)) in gradients:
            x, sums = np.ravel(tensors[key]), np.zeros((2 ** (32 - SHIFT), 5))
            arrays = map(np.ravel, (gradients[key], tensors[result_name], gradients[result_name]))
            _accumulate_bin_sums(x.view(np.uint32), x, *arrays, sums)
            self[key].update(sums.reshape(2, -1, 5)[:, :BINS], self._at_edges.get(key, EDGES))


def _accumulate_outward(sums: Array) -> Array:
    """The cumulative sum over each bin and all bins further from zero."""
    return sums[..., ::-1].cumsum(-1)[..., ::-1]


@kernel
def _accumulate_bin_sums(
    bits: Array, values: Array, gradients: Array, results: Array, result_gradients: Array, sums: Array
) -> None:
    for index in range(len(bits)):
        # The lowest bins affect no cost. Spreading zeros over them keeps each sum from waiting for the last.
        row = sums[max(bits[index] >> np.uint32(SHIFT), np.uint32(index & 7))]
        value, gradient = values[index], gradients[index]
        result, result_gradient = results[index], result_gradients[index]
        row[0] += result_gradient
        row[1] += result_gradient * result
        row[2] += gradient * gradient
        row[3] += gradient * value
        row[4] += 1
