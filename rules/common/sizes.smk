# Resources and shards, from the size of a model and of its data.

import math
import os
from functools import cache

from zooquant.workflow.sizes import MAX_THREAD_COUNT, Workload, sum_megabytes


@cache
def get_workload(model, step):
    entry = ZOO.models[MODEL_NAMES[model]]
    dataset = entry.get_datasets().get("calibration" if step == "calibrate" else entry.scored_split)
    samples = min(len(list_dataset_files(dataset)), dataset.samples or math.inf) if dataset else 0
    return Workload(sum_megabytes(entry.list_files()), samples)


def estimate_memory(weight_copies):
    return lambda wildcards: get_workload(wildcards.model, "run_float").estimate_memory_mb(weight_copies)


def estimate_runtime(pass_count):
    return lambda wildcards: get_workload(wildcards.model, "run_float").estimate_minutes(pass_count)


def count_threads(wildcards):
    """The cores that other rows leave idle. Results do not depend on it."""
    cores = min(snakemake_internals.get_core_count(workflow), os.process_cpu_count())
    return max(min(cores // count_running_rows(), MAX_THREAD_COUNT), 1)


@cache
def count_running_rows():
    return sum(len(model.resolve_targets()) for name, model in ZOO.models.items() if name not in ZOO.kept)


def list_shards(model, step):
    """A step's jobs, as rule name and wildcards. The rule itself is the first shard."""
    count = ZOO.models[MODEL_NAMES[model]].shards or get_workload(model, step).shard_count
    return [(step, {}), *((f"{step}_shard", {"shard": shard}) for shard in range(1, count))]


def count_shards(step):
    return lambda wildcards: len(list_shards(wildcards.model, step))


def list_shard_outputs(step, output):
    """One output of each of a step's shards, in sample order."""
    return lambda wildcards: [
        str(getattr(rules, name).output[output]).format_map(resolve_job(name, {**wildcards, **shard_wildcards}))
        for name, shard_wildcards in list_shards(wildcards.model, step)
    ]
