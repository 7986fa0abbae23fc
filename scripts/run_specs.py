"""Runs every case of some NNAPI specs."""

import json
from pathlib import Path

from zooquant.workflow.job import run_job
from zooquant.evaluation.specs import run_spec

with run_job() as step:
    output_directory = Path(step.output.results).absolute()
    output_directory.mkdir(parents=True, exist_ok=True)
    for index, spec in enumerate(step.settings["specs"]):
        results = run_spec(spec, step.settings["target"])
        (output_directory / f"{index}.json").write_text(json.dumps(results), encoding="utf-8")
