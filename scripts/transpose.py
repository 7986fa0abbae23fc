"""Stores a data set in the model's layout."""

from zooquant.workflow.job import run_job
from zooquant.data.reader import DatasetReader
from zooquant.data.signature import Signature
from zooquant.data.transpose import transpose_dataset

with run_job() as step:
    reader = DatasetReader(step.settings["dataset"], step.settings["preprocess"], Signature.load(step.input.signature))
    transpose_dataset(reader, step.output.samples)
