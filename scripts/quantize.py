"""Chooses scales and integer weights for one target."""

from pathlib import Path

from zooquant.workflow.job import run_job
from zooquant.backends.onnx.qdq import export_qdq
from zooquant.calibration.statistics import Statistics
from zooquant.data.samples import Samples
from zooquant.ir.files import load_graph, save_graph
from zooquant.ir.runner import count_usable_threads
from zooquant.quantization.mixed_precision.constraints import AccuracyConstraints
from zooquant.quantization.pipeline import quantize_graph
from zooquant.threads import thread_count

with run_job() as step:
    graph, statistics = load_graph(step.input.graph), Statistics.load(*step.input.statistics)
    # Not one of the rule's outputs, which Snakemake deletes first: users may pin this file where it lies.
    precision_file = Path(step.output.table).with_name("precision.yaml")
    constraints = AccuracyConstraints(**step.settings["constraints"], file=precision_file)
    samples = Samples(step.input.samples)
    thread_count.set(count_usable_threads(graph, step.threads))
    model = quantize_graph(graph, statistics, samples, step.settings["method"], step.settings["target"], constraints)
    save_graph(model.graph, step.output.graph)
    model.table.save(step.output.table)
    export_qdq(model, step.output.qdq)
