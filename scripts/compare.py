"""Measures the integer model against float: outputs, task scores and layers."""

import json
from pathlib import Path

from zooquant.workflow.job import run_job
from zooquant.data.samples import Samples
from zooquant.data.signature import Signature
from zooquant.evaluation.comparison import compare_runs
from zooquant.evaluation.provenance import collect_provenance
from zooquant.ir.files import load_graph
from zooquant.ir.runner import count_usable_threads
from zooquant.lowering import load_quantized_model
from zooquant.simulator.executor import Simulator
from zooquant.threads import thread_count

with run_job() as step:
    files, signature = step.input, Signature.load(step.input.signature)
    reference = load_graph(files.reference)
    thread_count.set(count_usable_threads(reference, step.threads))
    comparison = compare_runs(
        step.unwatched,
        signature,
        Samples(files.samples),
        reference,
        Simulator(load_quantized_model(files.graph, files.table, step.settings["target"])),
        files.float_outputs,
        files.outputs,
        step.settings["external_results"],
    )
    comparison["accuracy"] |= collect_provenance(step.unwatched, signature)
    Path(step.output.comparison).write_text(json.dumps(comparison), encoding="utf-8")
