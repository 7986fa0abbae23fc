"""Fails unless every row passed."""

import pyarrow.parquet as pq

from zooquant.workflow.job import run_job
from zooquant.errors import ZooError

with run_job() as step:
    statuses = pq.ParquetFile(step.input.accuracy).read(["status"])["status"].to_pylist()
    if failed := len(statuses) - statuses.count("pass"):
        raise ZooError(f"{failed} of {len(statuses)} rows did not pass")
