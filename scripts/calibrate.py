"""Gathers the statistics of every activation."""

from zooquant.workflow.job import run_job
from zooquant.calibration.statistics import collect_statistics
from zooquant.data.samples import Samples
from zooquant.ir.files import load_graph

with run_job() as step:
    samples = Samples(step.input.samples)
    batches = samples.iter_batches(samples.select_shard(samples.get_inlier_indices(), *step.shard))
    collect_statistics(load_graph(step.input.graph), batches).save(step.output.statistics)
