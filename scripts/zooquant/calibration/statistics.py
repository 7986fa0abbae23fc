"""Histograms of every activation, from one pass in constant memory.

A value's bin is the top 16 bits of its float32 pattern: its sign, exponent and 7 bits of mantissa.
So no range is needed beforehand, every bin is under 0.8 % wide, and histograms merge by addition.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from zooquant.data.samples import Batch
from zooquant.data.signature import Array
from zooquant.ir.graph import get_clamp_range, get_name, get_sole_consumer, is_float
from zooquant.ir.padding import Padding
from zooquant.ir.segments import SegmentedRunner
from zooquant.simulator.kernels.jit import LANES, kernel
from zooquant.simulator.kernels.vectors import load, select_max, select_min, store

BINS = 2**16


@dataclass
class Histogram:
    """The occupied bins of one tensor, and its exact finite extremes."""

    bins: Array
    counts: Array
    low: float = 0
    high: float = 0

    def get_finite_bins(self) -> tuple[Array, Array]:
        """Bin centers in ascending order, and their counts."""
        usable = self.bins & 0x7F80 != 0x7F80
        bins = self.bins[usable].astype(np.uint32)
        centers = np.where(bins & 0x7FFF, (bins << 16 | 0x8000).view(np.float32), 0).astype(np.float64)
        order = np.argsort(centers)
        return centers[order].clip(self.low, self.high), self.counts[usable][order]

    @property
    def non_finite_count(self) -> int:
        return int(self.counts[self.bins & 0x7F80 == 0x7F80].sum())

    def select_range(self, low: float, high: float) -> Histogram:
        """Without the finite bins that lie wholly outside `low` to `high`."""
        edges = (self.bins.astype(np.uint32) << 16).view(np.float32)
        is_kept = ~np.isfinite(edges) | ((edges >= low) & (edges <= high))
        return Histogram(self.bins[is_kept], self.counts[is_kept], low, high)

    def __add__(self, other: Histogram) -> Histogram:
        counts = np.zeros(BINS, np.int64)
        for part in (self, other):
            counts[part.bins] += part.counts
        return _create_histogram(counts, min(self.low, other.low), max(self.high, other.high))


@dataclass
class Statistics:
    histograms: dict[str, Histogram]
    sample_count: int

    def get_histogram(self, value: ir.Value) -> Histogram:
        """A copy that a rewrite added after calibration has the histogram of its source."""
        key, producer = get_name(get_observed_value(value)), value.producer()
        if key not in self.histograms and producer and producer.op_type == "Identity" and producer.inputs[0]:
            return self.get_histogram(producer.inputs[0])
        return self.histograms[key]

    def __add__(self, other: Statistics) -> Statistics:
        return Statistics(
            {key: histogram + other.histograms[key] for key, histogram in self.histograms.items()},
            self.sample_count + other.sample_count,
        )

    def save(self, path: str | Path) -> None:
        parts = self.histograms.values()
        header = {
            "samples": self.sample_count,
            "tensors": {k: [len(h.bins), h.low, h.high] for k, h in self.histograms.items()},
        }
        bins, counts = (
            np.concatenate([np.zeros(0, np.int64), *(getattr(h, part) for h in parts)]) for part in ("bins", "counts")
        )
        np.savez(path, header=json.dumps(header).encode(), bins=bins.astype(np.uint16), counts=counts)

    @classmethod
    def load(cls, path: str | Path, *other_shards: str | Path) -> Statistics:
        with np.load(path) as arrays:
            header, bins, counts = json.loads(arrays["header"].item()), arrays["bins"], arrays["counts"]
        histograms, start = {}, 0
        for key, (length, low, high) in header["tensors"].items():
            histograms[key] = Histogram(bins[start : start + length], counts[start : start + length], low, high)
            start += length
        return sum(map(cls.load, other_shards), cls(histograms, header["samples"]))


def collect_statistics(graph: ir.Graph, batches: Iterable[Batch], names: Sequence[str] = ()) -> Statistics:
    """`names` defaults to all float activations."""
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    names = names or [
        get_name(value) for value in values if is_float(value) and value.name and get_observed_value(value) is value
    ]
    run, padding, sample_count = SegmentedRunner(graph, names), Padding.from_graph(graph), 0
    counts = {key: np.zeros(BINS, np.int64) for key in names}
    extremes = {key: np.zeros((2, LANES), np.float32) for key in names}
    for batch in batches:
        sample_count += len(batch.samples)
        for key, tensor in run(batch.feeds).items():
            flat = padding.select_valid_values(key, batch.trim(tensor), batch.feeds)
            _accumulate_histogram(flat, flat.view(np.uint32), counts[key], extremes[key])
    return Statistics(
        {key: _create_histogram(counts[key], extremes[key].min(), extremes[key].max()) for key in names}, sample_count
    )


def get_observed_value(value: ir.Value) -> ir.Value:
    """A clamp's input takes the statistics of its output, since clamped values do not affect the result."""
    while (consumer := get_sole_consumer(value)) and get_clamp_range(consumer):
        value = consumer.outputs[0]
    return value


def _create_histogram(counts: Array, low: float | np.floating, high: float | np.floating) -> Histogram:
    bins = np.flatnonzero(counts).astype(np.uint16)
    return Histogram(bins, counts[bins], float(low), float(high))


@kernel
def _accumulate_histogram(values: Array, bits: Array, counts: Array, extremes: Array) -> None:
    low, high = load(extremes, 0, LANES), load(extremes, LANES, LANES)
    vector_end = len(values) // LANES * LANES
    for start in range(0, vector_end, LANES):
        x = load(values, start, LANES)
        x = x + (x - x)  # infinity becomes NaN, which the vector minimum and maximum ignore
        low, high = select_min(x, low), select_max(x, high)
        for index in range(LANES):
            counts[bits[np.uint64(start + index)] >> np.uint32(16)] += 1
    store(extremes, 0, low, LANES)
    store(extremes, LANES, high, LANES)
    for index in range(vector_end, len(values)):
        counts[bits[index] >> np.uint32(16)] += 1
        if np.isfinite(values[index]):
            extremes[0, 0], extremes[1, 0] = min(extremes[0, 0], values[index]), max(extremes[1, 0], values[index])
