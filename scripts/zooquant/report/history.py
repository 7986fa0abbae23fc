"""history/: one Parquet file for each run whose results changed, and one for each acceptance.

Files are only added, atomically and under a new name, so neither a killed run nor concurrent runs can damage one.
"""

import os
import secrets
import shutil
import subprocess
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from zooquant.errors import ZooError, wrap_parse_errors
from zooquant.report import schema

Result = dict[str, Any]
"""A row of accuracy.parquet or of history/."""
RowKey = tuple[str, str]

METADATA_COLUMNS = ["schema_version", "event", "run", "time", "label", "git_commit"]
"""Columns that are equal in all rows of a file."""
SUMMARY_COLUMNS = [
    *("model", "target", "status", "within_limits", "result_hash", "named_baseline"),
    *("sqnr_db", "metric", "float_score", "quantized_score", "labels"),
    *("model_hash", "settings_hash", "calibration_hash", "evaluation_hash", "sweep", "tools"),
]
"""Columns that are read from every file; the others are read on demand."""


def get_row_key(result: Result) -> RowKey:
    return result["model"], result["target"]


class HistoryRecord:
    """One Parquet file. Missing columns read as null, and unknown columns are ignored."""

    def __init__(self, path: Path) -> None:
        self.path = path
        table = self.read_columns([*METADATA_COLUMNS, *SUMMARY_COLUMNS])
        if not len(table) or table["model"].null_count or table["target"].null_count:
            raise ZooError(f"{path}: holds no results by model and target")
        self.metadata: Result = table.select(METADATA_COLUMNS).slice(0, 1).to_pylist()[0]
        self.summaries: dict[RowKey, Result] = {
            get_row_key(row): row for row in table.select(SUMMARY_COLUMNS).to_pylist()
        }
        self.row_indices = {key: index for index, key in enumerate(self.summaries)}
        if len(self.summaries) != len(table):
            raise ZooError(f"{path}: holds more than one result for a model and target")

    @property
    def is_acceptance(self) -> bool:
        return bool(self.metadata["event"] == "accept")

    def read_result(self, key: RowKey) -> Result:
        result: Result = self._table.slice(self.row_indices[key], 1).to_pylist()[0]
        return result

    @cached_property
    def _table(self) -> Any:
        return self.read_columns(schema.HISTORY.names)

    def read_columns(self, names: list[str]) -> Any:
        with wrap_parse_errors(self.path), pq.ParquetFile(self.path) as file:
            table = file.read([name for name in names if name in file.schema_arrow.names], use_threads=False)
            columns = [table[name] if name in table.column_names else pa.nulls(len(table)) for name in names]
            return pa.table(columns, names).cast(pa.schema(map(schema.HISTORY.field, names)))


def read_history(directory: Path) -> list[HistoryRecord]:
    """Oldest first."""
    records = [HistoryRecord(path) for path in sorted(directory.glob("[!._]*.parquet"))]
    for record in records:
        if record.metadata["time"] is None:
            raise ZooError(f"{record.path}: has no 'time', so it is no part of a history")
    return sorted(records, key=lambda record: record.metadata["time"])


def find_identical_run(
    results: Sequence[Result], label: str | None, history: Sequence[HistoryRecord]
) -> HistoryRecord | None:
    """The last run, if its results equal `results`. A new `label` always starts a new run."""
    last = next((record for record in reversed(history) if not record.is_acceptance), None)
    if last is None or label not in (None, last.metadata["label"]):
        return None
    before, now = (
        {(get_row_key(row), row["result_hash"], row["within_limits"]) for row in rows}
        for rows in (last.summaries.values(), results)
    )
    return last if before == now else None


def create_run_metadata(label: str | None, history: Sequence[HistoryRecord]) -> Result:
    time, commit = get_next_timestamp(history), resolve_git_revision("HEAD")
    return dict(zip(METADATA_COLUMNS, (schema.VERSION, "run", _generate_id(time), time, label, commit), strict=True))


def get_next_timestamp(history: Sequence[HistoryRecord]) -> datetime:
    """The current time, or just after the last record if that was written by a clock that is ahead."""
    return max([datetime.now(UTC), *(record.metadata["time"] + timedelta(microseconds=1) for record in history[-1:])])


def write_record(results: Sequence[Result], directory: Path) -> Path:
    first = results[0]
    path = directory / (
        f"{first['run']}.parquet" if first["event"] == "run" else f"{_generate_id(first['time'])}-accept.parquet"
    )
    partial = directory / f".{path.stem}.partial"  # Parquet readers ignore hidden files
    with wrap_parse_errors(directory):
        directory.mkdir(exist_ok=True)
        with open(partial, "xb") as file:
            pq.write_table(pa.Table.from_pylist(results, schema.HISTORY), file, compression="zstd")
            file.flush()
            os.fsync(file.fileno())
        return partial.rename(path)


def _generate_id(time: datetime) -> str:
    return f"{time:%Y%m%dT%H%M%SZ}-{secrets.token_hex(4)}"


def resolve_git_revision(revision: str) -> str | None:
    """The commit's hash in the zoo's repository, if there is one."""
    if not shutil.which("git"):
        return None
    command = ["git", "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}"]
    process = subprocess.run(command, capture_output=True, text=True)
    return process.stdout.strip() or None
