"""Range selection from a histogram: minmax, percentile, mse and kl. Every range includes zero."""

import numpy as np

from zooquant.calibration.statistics import Histogram
from zooquant.data.signature import Array

Range = tuple[float, float]
KL_BINS, KL_LEVELS = 2048, 128


def choose_range(histogram: Histogram, method: str, *, bits: int, symmetric: bool, percentile: float) -> Range:
    values, counts = histogram.get_finite_bins()
    low, high = histogram.low, histogram.high
    if method == "minmax" or low == high:
        return low, high
    if method == "percentile":
        return _find_percentile_range(values, counts, percentile, symmetric, (low, high))
    if method == "mse":
        return _find_mse_range(values, counts, 2**bits, symmetric, (low, high))
    threshold = _find_kl_threshold(values, counts, max(-low, high)) if bits == 8 else np.inf
    return max(low, -threshold), min(high, threshold)


def _find_percentile_range(values: Array, counts: Array, percentile: float, symmetric: bool, extremes: Range) -> Range:
    def find_upper_edge(magnitudes: Array, extreme: float) -> float:
        edge = float(np.percentile(magnitudes, percentile, weights=counts, method="inverted_cdf"))
        # Keep the full range of a sparse tensor, whose percentile is zero.
        return extreme if edge <= 0 or edge == magnitudes.max() else edge

    if symmetric:
        threshold = find_upper_edge(np.abs(values), max(-extremes[0], extremes[1]))
        return max(extremes[0], -threshold), min(extremes[1], threshold)
    return -find_upper_edge(-values, -extremes[0]), find_upper_edge(values, extremes[1])


def _find_mse_range(values: Array, counts: Array, levels: int, symmetric: bool, extremes: Range) -> Range:
    """The error of a clipped value is its distance to the limit; other nonzero values contribute step^2 / 12."""
    shares = np.geomspace(1, 1 / 64, 97)
    if symmetric:
        lows, highs = (sign * shares * max(-extremes[0], extremes[1]) for sign in (-1, 1))
    else:
        lows, highs = (grid.ravel() for grid in np.meshgrid(shares * extremes[0], shares * extremes[1]))
    counts = np.where(values == 0, 0, counts)
    n, first, second = (np.concatenate([[0], np.cumsum(counts * values**power)]) for power in range(3))
    below, above = np.searchsorted(values, lows), np.searchsorted(values, highs, "right")

    def compute_clipping_error(start: Array | int, end: Array | int, edge: Array) -> Array:
        return np.asarray(
            second[end] - second[start] - 2 * edge * (first[end] - first[start]) + edge**2 * (n[end] - n[start])
        )

    rounding = (n[above] - n[below]) * ((highs - lows) / (levels - 1)) ** 2 / 12
    best = np.argmin(
        compute_clipping_error(0, below, lows) + compute_clipping_error(above, len(values), highs) + rounding
    )
    return max(float(lows[best]), extremes[0]), min(float(highs[best]), extremes[1])


def _find_kl_threshold(values: Array, counts: Array, peak: float) -> float:
    """The threshold on |x| at which 128 levels lose the least information; zeros do not count."""
    order = np.argsort(np.abs(values[values != 0]))
    magnitudes, counts = np.abs(values[values != 0])[order], counts[values != 0][order]
    if not counts.size:
        return peak
    # The upper bins are wider than the uniform bins needed here, so each count is spread over its bin's width.
    total = np.cumsum(counts)
    edges = np.maximum.accumulate(np.column_stack([magnitudes * (1 - 2**-8), magnitudes * (1 + 2**-8)]).ravel())
    cumulative_counts = np.interp(
        np.linspace(0, peak, KL_BINS + 1)[:-1], edges, np.column_stack([total - counts, total]).ravel()
    )
    uniform_counts = np.diff(cumulative_counts, append=total[-1])

    def compute_divergence(bin_count: int) -> float:
        reference = np.append(uniform_counts[: bin_count - 1], uniform_counts[bin_count - 1 :].sum())
        levels = uniform_counts[:bin_count].reshape(KL_LEVELS, -1)
        coarse = ((levels > 0) * levels.sum(1, keepdims=True) / (levels > 0).sum(1, keepdims=True).clip(1)).ravel()
        p, q = reference / reference.sum(), coarse / max(coarse.sum(), 1)
        return float(p @ (np.log(p + 1e-30) - np.log(q + 1e-30)))

    # Clipping all values to one bin has zero divergence, so 95 % of the values must stay unclipped.
    candidates = (
        bin_count for bin_count in range(KL_BINS, 0, -KL_LEVELS) if uniform_counts[:bin_count].sum() >= 0.95 * total[-1]
    )
    return peak * min(candidates, key=compute_divergence) / KL_BINS
