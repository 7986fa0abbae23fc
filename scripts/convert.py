"""Converts a model to the IR, and checks it on a real sample."""

from zooquant.workflow.job import run_job
from zooquant.data.signature import Signature
from zooquant.data.transpose import load_first_sample
from zooquant.errors import call_until_success
from zooquant.frontends.float_reference import load_float_graph
from zooquant.ir.files import save_graph

with run_job() as step:
    signature = Signature.load(step.input.signature)
    sample = call_until_success(
        lambda model: load_first_sample(next(iter(model.get_datasets().values())), model.preprocess, signature),
        step.unwatched,
    )
    save_graph(load_float_graph(step.settings["source"], sample), step.output.graph)
