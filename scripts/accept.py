"""Makes the last run's results the baseline."""

from zooquant.workflow.job import run_job
from zooquant.report.accept import accept_results

with run_job() as step:
    print(accept_results(step.settings["models"]))
