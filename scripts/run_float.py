"""Runs the float model on every evaluation sample."""

from zooquant.workflow.job import run_job
from zooquant.data.samples import Samples
from zooquant.evaluation.golden import write_golden
from zooquant.evaluation.runs import run_and_record
from zooquant.ir.files import load_graph
from zooquant.ir.graph import get_name
from zooquant.ir.postprocessing import list_recorded_tensors
from zooquant.ir.runner import FloatRunner

with run_job() as step:
    graph, samples = load_graph(step.input.graph), Samples(step.input.samples)
    run = FloatRunner(graph, list_recorded_tensors(graph))
    if step.shard[0] == 0:
        interface = map(get_name, (*graph.inputs, *graph.outputs))
        write_golden(graph, FloatRunner(graph, interface), samples, step.output.golden)
    run_and_record(run, samples, step.shard, step.output.outputs)
