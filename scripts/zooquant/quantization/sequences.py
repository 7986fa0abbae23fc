"""Random access to the steps of sequences, for the algorithms that are fitted to a subset of the data."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from zooquant.data.samples import Batch, Samples
from zooquant.ir.state import Runner


def select_steps(samples: Samples, indices: Sequence[int], max_count: int) -> list[int]:
    """The rows of steps of the sequences at `indices`, in order. They are random, since a stride may match a period."""
    sequences = list(map(samples.get_rows, indices))
    ends = np.cumsum(list(map(len, sequences)))
    offsets = np.sort(np.random.default_rng(0).choice(ends[-1], min(max_count, ends[-1]), replace=False))
    positions = np.searchsorted(ends, offsets, side="right")
    return [sequences[position][offset - ends[position]] for position, offset in zip(positions, offsets, strict=True)]


def iter_selected_steps(samples: Samples, rows: Iterable[int], runner: Runner) -> Iterator[Batch]:
    """The step at each of `rows`, with the state that `runner` reaches there in its closed loop."""
    next_row = 0
    for row in rows:
        batch = samples.load_batch([row])
        first_row = row - batch.step
        for earlier in samples.iter_steps(range(next_row if first_row <= next_row <= row else first_row, row)):
            runner(earlier.feeds)
        next_row = row
        yield replace(batch, feeds=runner.state | batch.feeds)
