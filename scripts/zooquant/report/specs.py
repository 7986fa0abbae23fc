"""results/specs.parquet: a row for each case of every NNAPI spec."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from zooquant.workflow.logs import read_failure_cause
from zooquant.workflow.rows import Row


def list_spec_cases(rows: Iterable[Row]) -> Iterator[dict[str, Any]]:
    """A spec whose cases could not be read has one row without a case."""
    for row in (row for row in rows if (row.model.format, row.target) == ("nnapi", "source")):
        if Path(row.comparison).exists():
            cases = json.loads(Path(row.comparison).read_bytes())["cases"]
        else:
            cases = [{"status": "error", "message": read_failure_cause(Path(row.stages[-1].log))}]
        yield from ({"model": row.name, "spec": row.model.model} | case for case in cases)
