"""Runs a model over a data set, and records its outputs and its CPU time."""

import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

from zooquant.data.recording import write_recording
from zooquant.data.samples import Samples
from zooquant.data.signature import Tensors

WARM_UP_STEPS = 40  # enough for the simulator to record its tape


def run_and_record(
    model: Callable[[Tensors], Tensors], samples: Samples, shard: tuple[int, int], path: str | Path
) -> None:
    def run_timed(feeds: Tensors) -> tuple[Tensors, float]:
        start = time.process_time()
        return model(feeds), time.process_time() - start

    for batch in islice(samples.iter_batches(), WARM_UP_STEPS if samples.has_sequences else 1):  # untimed
        names = list(model(batch.feeds))
    batches = samples.iter_batches(samples.select_shard(range(len(samples)), *shard))
    write_recording(path, names, (run_timed(batch.feeds) for batch in batches))
