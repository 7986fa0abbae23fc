"""Gathers the Parquet tables of a run, from the jobs' outputs and, for rows that are kept, from the last reports."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from zooquant.errors import wrap_parse_errors
from zooquant.report import schema
from zooquant.report.history import METADATA_COLUMNS, HistoryRecord, Result, RowKey, get_row_key
from zooquant.report.jobs import list_jobs
from zooquant.report.results import read_result
from zooquant.report.specs import list_spec_cases
from zooquant.workflow.rows import Row

COPY_DIRECTORY = ".last"
"""Holds a copy of the tables, since Snakemake deletes a job's outputs before it runs the job."""
SCHEMAS = {"accuracy": schema.ACCURACY, "layers": schema.LAYERS, "jobs": schema.JOBS, "specs": schema.SPECS}


@dataclass
class RunTables:
    results: list[Result]
    layers: Any
    jobs: list[dict[str, Any]]
    cases: list[dict[str, Any]]

    def write(self, directory: Path) -> None:
        (directory / COPY_DIRECTORY).mkdir(parents=True, exist_ok=True)
        for name, content in zip(SCHEMAS, (self.results, self.layers, self.jobs, self.cases), strict=True):
            path, copy = directory / f"{name}.parquet", directory / COPY_DIRECTORY / f"{name}.parquet"
            pq.write_table(pa.Table.from_pylist(content, SCHEMAS[name]) if isinstance(content, list) else content, path)
            Path(shutil.copyfile(path, copy.with_suffix(".partial"))).replace(copy)


def gather_tables(rows: Sequence[Row], directory: Path, history: Sequence[HistoryRecord]) -> RunTables:
    """A kept row that has no earlier result is left out."""
    kept_keys = {row.key for row in rows if row.is_kept}
    kept = _read_kept_tables(kept_keys, directory / COPY_DIRECTORY, history)
    results = {get_row_key(result): result for result in kept.results}
    selected, layers = [row for row in rows if not row.is_kept], [kept.layers]
    for row in selected:
        results[row.key], row_layers = read_result(row)
        identity = {"model": row.name, "target": row.target}
        layers.append(pa.Table.from_pylist([layer | identity for layer in row_layers], schema.LAYERS))
    jobs = {(job["model"], job["job"]): job for job in kept.jobs}
    for job in list_jobs(selected):
        key = job["model"], job["job"]
        jobs[key] = job | {"used_by": [*jobs.get(key, {}).get("used_by", ()), *job["used_by"]]}
    return RunTables(
        [results[row.key] for row in rows if row.key in results],
        pa.concat_tables(layers),
        list(jobs.values()),
        [*kept.cases, *list_spec_cases(selected)],
    )


def _read_kept_tables(keys: set[RowKey], directory: Path, history: Sequence[HistoryRecord]) -> RunTables:
    """Without the last reports, as in a fresh clone, the last run in `history` has the main columns."""
    if not keys:
        return RunTables([], schema.LAYERS.empty_table(), [], [])
    accuracy, layers, jobs, cases = (_read_copy(directory, name) for name in SCHEMAS)
    last_run = next((record for record in reversed(history) if not record.is_acceptance), None)
    results = {get_row_key(result): result for result in accuracy.to_pylist()}
    if last_run:
        results |= {key: last_run.read_result(key) for key in (keys & last_run.summaries.keys()) - results.keys()}
    layer_keys = zip(layers["model"].to_pylist(), layers["target"].to_pylist(), strict=True)
    return RunTables(
        [_reset_verdict(result) for key, result in results.items() if key in keys],
        layers.filter(pa.array([key in keys for key in layer_keys], schema.BOOLEAN)),
        [
            job | {"used_by": users}
            for job in jobs.to_pylist()
            if (users := [user for user in job["used_by"] if get_row_key(user) in keys])
        ],
        [case for case in cases.to_pylist() if (case["model"], "source") in keys],
    )


def _read_copy(directory: Path, name: str) -> Any:
    """Columns that an earlier release did not write are null."""
    path = directory / f"{name}.parquet"
    with wrap_parse_errors(path):
        return pq.read_table(path, schema=SCHEMAS[name]) if path.exists() else SCHEMAS[name].empty_table()


def _reset_verdict(result: Result) -> Result:
    """Removes the comparison with the baseline, which may have changed since, as by an acceptance."""
    dropped = {*METADATA_COLUMNS, *schema.CHANGE_COLUMNS, *(("stage", "message") if result["within_limits"] else ())}
    result = {column: value for column, value in result.items() if value is not None and column not in dropped}
    if result["within_limits"]:
        result["status"] = "pass"
    elif "missed" in result:
        result["message"] = "; ".join(filter(None, [result["missed"], result.get("advice")]))
    return result | {"kept": True}
