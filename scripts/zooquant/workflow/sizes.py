"""Resource estimates for a model's jobs, from the size of its files and of its data set."""

import math
import os
from dataclasses import dataclass

MAX_SHARD_COUNT = 32
MAX_THREAD_COUNT = 4  # beyond this, a job's serial part dominates
WORK_PER_SHARD = 10_000  # model megabytes times samples: several seconds, against one second of start-up


@dataclass(frozen=True)
class Workload:
    model_mb: float
    sample_count: int
    """The number of files, so an array of many samples counts as one."""

    @property
    def shard_count(self) -> int:
        return max(1, min(round(self.model_mb * self.sample_count / WORK_PER_SHARD), MAX_SHARD_COUNT))

    def estimate_memory_mb(self, weight_copies: int) -> int:
        """The constant term covers libraries and activations."""
        return math.ceil(1000 + weight_copies * self.model_mb)

    def estimate_minutes(self, pass_count: int) -> int:
        """An upper bound for a step that runs the model `pass_count` times on each sample."""
        return math.ceil(10 + pass_count * self.model_mb * max(self.sample_count, 1000) / WORK_PER_SHARD)


def sum_megabytes(files: list[str]) -> float:
    return sum(os.path.getsize(file) for file in files if os.path.isfile(file)) / 1e6
