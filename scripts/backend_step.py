"""Runs one of a back end's own steps, such as an export or its verification."""

import json
from pathlib import Path

from zooquant.workflow.job import run_job
from zooquant.backends.request import StepRequest, run_backend_step
from zooquant.data.samples import Samples
from zooquant.lowering import load_quantized_model

with run_job() as step:
    settings, files, path = step.settings, step.input, Path(step.output.columns)
    model = load_quantized_model(files.graph, files.table, settings["target"]) if settings["step"].reads_model else None
    keys = {key: settings[key] for key in ("source", "preprocess", "target", "options")}
    keys["dependencies"] = step.dependencies
    request = StepRequest(path.parent, path.parents[1].name, samples=Samples(files.samples), quantized=model, **keys)
    path.write_text(json.dumps(run_backend_step(settings["step"], request)), encoding="utf-8")
