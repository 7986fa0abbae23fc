"""Takes the scales and integer weights of a file that is already quantized."""

from zooquant.workflow.job import run_job
from zooquant import frontends
from zooquant.backends.onnx.qdq import export_qdq
from zooquant.data.samples import Samples
from zooquant.ir.files import save_graph
from zooquant.quantization.importing import import_quantized_graph

with run_job() as step:
    source, samples = step.settings["source"], next(map(Samples, step.input.samples), None)
    graph = frontends.convert_model(source).graph
    model = import_quantized_graph(graph, source, step.settings["row"], step.settings["target"], samples)
    save_graph(model.graph, step.output.graph)
    model.table.save(step.output.table)
    export_qdq(model, step.output.qdq)
