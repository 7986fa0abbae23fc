"""The cost of each job: wall time from Snakemake's `benchmark:` file, the rest from the job's own record."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from zooquant.workflow.records import read_record
from zooquant.workflow.rows import Row, Stage


def list_jobs(rows: Iterable[Row]) -> Iterator[dict[str, Any]]:
    """Rows of jobs.parquet. A job that failed or was blocked has no outputs, and its record is from an older run."""
    users = defaultdict[Stage, list[Row]](list)
    for row in rows:
        for stage in row.stages:
            users[stage].append(row)
    for stage, stage_rows in users.items():
        if stage.benchmark and all(map(os.path.exists, stage.outputs)) and (record := read_record(stage.log)):
            yield {
                "model": stage_rows[0].name,
                "step": stage.name,
                "job": "/".join(Path(stage.benchmark).with_suffix("").parts[3:]),
                "seconds": _read_seconds(Path(stage.benchmark)),
                "cpu_seconds": record.cpu_seconds,
                "peak_mb": record.peak_mb,
                "used_by": [{"model": row.name, "target": row.target} for row in stage_rows],
            }


def _read_seconds(benchmark: Path) -> float | None:
    """The first column of the first data line; None if the file is missing or truncated."""
    try:
        seconds, _ = benchmark.read_bytes().splitlines()[1].split(b"\t", 1)
        return float(seconds)
    except OSError, ValueError, IndexError:
        return None
