"""Per-channel statistics of a tensor: its range, and the output noise that rounding and clipping would cause."""

import math

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.runner import apply_chain
from zooquant.simulator.kernels.jit import kernel

SHIFT, BINS = 21, 64  # the top bits of a float32 give 4 bins to an octave, down from the tensor's peak


class ChannelObserver:
    """Costs are defined as in `Sensitivity`. Arrays indexed by side hold the negative side first."""

    def __init__(self, channel_count: int, axes: tuple[int, ...], peak: float) -> None:
        self._axes, self._first_bin = axes, max(int(_to_bin_positions(np.array(peak))) + 2 - BINS, 0)
        self.gains = np.ones(channel_count)
        """Per-channel multipliers applied to every reported statistic."""
        self._magnitudes = np.zeros((2, 2, channel_count))
        """The largest and the second largest peak of any batch, as [rank, side, channel]."""
        self._clipping, self._sums = np.zeros((channel_count, 2, BINS), np.float32), np.zeros((3, channel_count))
        edges = (np.arange(self._first_bin, self._first_bin + BINS, dtype=np.uint32) << SHIFT).view(np.float32)
        self._at_edges, self._floor, self._gradient_element_count = np.stack([-edges, edges]), -np.inf, 0

    def set_activation(self, node: ir.Node, floor: float) -> None:
        """Measures clipping at the output of `node`, a nonlinear function that is constant below `floor`."""
        self._at_edges, self._floor = np.nan_to_num(apply_chain([node], self._at_edges)), floor

    def update_range(self, x: Array) -> None:
        x = self._to_channel_shape(x)
        peaks = np.fmax([-x.min((0, 2), initial=0).clip(self._floor), x.max((0, 2), initial=0)], 0)
        self._magnitudes = np.fmax(self._magnitudes, [peaks, np.fmin(peaks, self._magnitudes[0])])

    def add_gradient(self, x: Array, gradient: Array, result: tuple[Array, Array] | None = None) -> None:
        """`result` is the output of the activation function and its gradient, if one is set."""
        x, *arrays = map(self._to_channel_shape, (x, gradient, *(result or (x, gradient))))
        self._gradient_element_count += x.shape[0] * x.shape[2]
        state = self._clipping, self._sums, np.empty((2, BINS + 1, 2))
        _accumulate_channel_sums(x.view(np.uint32), x, *arrays, self._first_bin, self._at_edges, *state)

    def _to_channel_shape(self, x: Array) -> Array:
        first, stop = min(self._axes), min(self._axes) + len(self._axes)
        x = np.ascontiguousarray(np.moveaxis(x, self._axes, range(first, stop)))
        return x.reshape([math.prod(part) for part in (x.shape[:first], x.shape[first:stop], x.shape[stop:])])

    @property
    def has_gradients(self) -> bool:
        return bool(self._sums[0].any() and np.isfinite(self._sums).all() and np.isfinite(self._clipping).all())

    @property
    def ends(self) -> Array:
        """The largest magnitude, as [side, channel]."""
        return self._apply_gains(self._magnitudes[0])

    @property
    def leave_one_out_ends(self) -> Array:
        """Like `ends`, but without the batch that holds each peak."""
        return self._apply_gains(self._magnitudes[1])

    def _apply_gains(self, magnitudes: Array) -> Array:
        return np.asarray(np.where(self.gains < 0, magnitudes[::-1], magnitudes) * np.abs(self.gains))

    @property
    def effects(self) -> Array:
        """The cost of noise with a variance of 1. Zeros are stored exactly, and do not count."""
        return np.asarray(self._sums[0] / self.gains**2)

    @property
    def variances(self) -> Array:
        mean, square = self._sums[1:] / max(self._gradient_element_count, 1)
        return np.asarray((square - mean**2).clip(0) * self.gains**2)

    def compute_clipping_costs(self, side: int, limits: Array) -> Array:
        """The clipping cost of each candidate in `limits`, which is [channel, candidate]."""
        channel, gains = np.arange(len(limits))[:, None], self.gains[:, None]
        positions = (_to_bin_positions(limits / gains) - self._first_bin).clip(0, BINS - 1)
        below = positions.astype(np.intp).clip(None, BINS - 2)
        low, high = (self._clipping[channel, side ^ (gains < 0), bin_index] for bin_index in (below, below + 1))
        return np.asarray(low + (positions - below) * (high - low))


def _to_bin_positions(magnitudes: Array) -> Array:
    """The fractional bin index of each magnitude; linear within a bin."""
    return np.asarray(np.abs(magnitudes).astype(np.float32).view(np.uint32) / 2**SHIFT)


@kernel
def _accumulate_channel_sums(
    bits: Array,
    x: Array,
    gradients: Array,
    results: Array,
    result_gradients: Array,
    first_bin: int,
    at_edges: Array,
    clipping: Array,
    sums: Array,
    bins: Array,
) -> None:
    """The errors of one channel in one batch are summed before they are squared."""
    for channel in range(x.shape[1]):
        bins.fill(0)
        effect = total = square = 0.0
        for outer in range(x.shape[0]):
            for inner in range(x.shape[2]):
                value, gradient = float(x[outer, channel, inner]), float(gradients[outer, channel, inner])
                pattern = int(bits[outer, channel, inner])
                side, row = 1 - (pattern >> 31), min(max(((pattern & 0x7FFFFFFF) >> SHIFT) - first_bin + 1, 0), BINS)
                result_gradient = float(result_gradients[outer, channel, inner])
                bins[side, row, 0] += result_gradient
                bins[side, row, 1] += result_gradient * results[outer, channel, inner]
                effect += gradient * gradient * (value != 0)
                total, square = total + value, square + value * value
        for index, value_sum in enumerate((effect, total, square)):
            sums[index, channel] += value_sum
        for side in range(2):
            slope = moment = 0.0
            for row in range(BINS, 0, -1):
                slope, moment = slope + bins[side, row, 0], moment + bins[side, row, 1]
                clipping[channel, side, row - 1] += (moment - slope * at_edges[side, row - 1]) ** 2
