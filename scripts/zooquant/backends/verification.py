"""Compares an exported file, run in its real runtime, with the simulator."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from zooquant.data.samples import Samples
from zooquant.data.signature import Array, Tensors
from zooquant.ir.runner import count_activation_bytes
from zooquant.ir.state import get_state_pairs, iter_complete_feeds
from zooquant.ir.weights import count_static_macs
from zooquant.quantization.split import sample_evenly
from zooquant.simulator.executor import Simulator
from zooquant.simulator.model import QuantizedModel

MIN_BATCH_COUNT, MAX_BATCH_COUNT = 2, 8
MAX_STEP_COUNT = 128
MAC_BUDGET = 1e9  # sets the count between those bounds; reference kernels take half a second for it
FLOAT_TOLERANCE = 1e-4  # of a tensor's largest magnitude
MAX_GROUP_BYTES = 2**29  # of activations, as float

type Verifier = Callable[[Sequence[Tensors], int], dict[str, Any]]
"""Takes feeds and the index of the first, and returns report columns."""


def select_feeds(model: QuantizedModel, samples: Samples) -> list[Tensors]:
    """Evenly spaced batches, starting with that of golden.npz; or the first steps, each with the simulator's state.

    A runtime that computes the simulator's state outputs at each step reaches the same state in a closed loop.
    """
    max_count = MAX_STEP_COUNT if samples.has_sequences else MAX_BATCH_COUNT
    count = int(np.clip(MAC_BUDGET / max(sum(map(count_static_macs, model.graph)), 1), MIN_BATCH_COUNT, max_count))
    if samples.has_sequences:
        return list(iter_complete_feeds(Simulator(model), islice((b.feeds for b in samples.iter_batches()), count)))
    indices, size = range(len(samples)), samples.index.batch_size
    return [samples.load_batch(indices[start : start + size]).feeds for start in sample_evenly(indices[::size], count)]


def verify_in_groups(verify: Verifier, model: QuantizedModel, feeds: Sequence[Tensors]) -> dict[str, Any]:
    """Bounds the memory, since `verify` holds every tensor of its feeds. The steps of a sequence stay together."""
    size = len(feeds) if get_state_pairs(model.graph) else MAX_GROUP_BYTES // count_activation_bytes(model.graph) or 1
    for start in range(0, len(feeds), size):
        if "verified" not in (columns := verify(feeds[start : start + size], start)):
            break
    return columns


def describe_first_difference(runs: Iterable[tuple[Mapping[str, Array], Tensors]], first_index: int = 0) -> str | None:
    """`runs` pairs the simulator's tensors, in execution order, with the runtime's. Integers must be equal."""
    for index, (expected, actual) in enumerate(runs, first_index):
        for key in (key for key in expected if key in actual):
            if difference := _describe_difference(np.asarray(expected[key]), np.asarray(actual[key])):
                return f"tensor '{key}' {difference} on verification sample {index}"
    return None


def _describe_difference(expected: Array, actual: Array) -> str | None:
    if (expected.dtype.name, actual.dtype.name) == ("int64", "int32"):  # a runtime without int64 kernels
        actual = actual.astype(np.int64)
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return f"is {actual.dtype} {list(actual.shape)} instead of {expected.dtype} {list(expected.shape)}"
    if np.array_equal(expected, actual):
        return None
    tolerance = 0.0
    if expected.dtype.kind == "f":
        tolerance = FLOAT_TOLERANCE * float(np.abs(expected).max(where=np.abs(expected) < 1e30, initial=0))
        # A runtime's activation clamp turns infinity and NaN into the largest float.
        actual = np.where(np.isnan(expected), 0, actual)
        expected, actual = np.nan_to_num(expected), np.nan_to_num(actual)
    errors = np.abs(expected.astype(np.float64) - actual)
    count = np.count_nonzero(errors > tolerance)
    return (
        f"differs from the simulator in {count} of {errors.size} values, by up to {errors.max():.3g},"
        if count
        else None
    )
