"""Writes the zoo's reports."""

from pathlib import Path

from zooquant.workflow.job import run_job
from zooquant.report.collect import write_reports
from zooquant.workflow.reporting import list_history_files

with run_job() as step:
    write_reports(step.settings["rows"], step.settings["report"], Path(step.output.accuracy).parent)
    step.dependencies.extend(list_history_files())
