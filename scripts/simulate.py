"""Runs the integer model on every evaluation sample."""

from zooquant.workflow.job import run_job
from zooquant.data.samples import Samples
from zooquant.evaluation.golden import write_scales
from zooquant.evaluation.quantized_golden import write_quantized_golden
from zooquant.evaluation.runs import run_and_record
from zooquant.ir.postprocessing import list_recorded_tensors
from zooquant.lowering import load_quantized_model
from zooquant.simulator.executor import Simulator

with run_job() as step:
    model = load_quantized_model(step.input.graph, step.input.table, step.settings["target"])
    simulator = Simulator(model, list_recorded_tensors(model.graph))
    samples = Samples(step.input.samples)
    if step.shard[0] == 0:
        write_quantized_golden(simulator, samples, step.output.golden)
        write_scales(simulator.table.activations, step.output.scales)
    run_and_record(simulator, samples, step.shard, step.output.outputs)
