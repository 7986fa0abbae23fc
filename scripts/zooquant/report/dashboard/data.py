"""The Parquet reports in the form that the page reads."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from zooquant.report import schema
from zooquant.report.dashboard.blobs import BlobStore
from zooquant.report.dashboard.runs import pack_history
from zooquant.report.dashboard.thumbnails import add_thumbnails
from zooquant.report.history import METADATA_COLUMNS, HistoryRecord, RowKey, get_row_key
from zooquant.workflow.rows import Row

OMITTED_COLUMNS = (*METADATA_COLUMNS, "layer_errors", "sqnr_db_folds", "typical_sqnr_db_folds", "score_folds")
DETAIL_COLUMNS = (
    *("worst_samples", "settings", "tools", "model_hash", "calibration_hash", "evaluation_hash", "notes"),
    *("files", "cpu_fallbacks", "runtime_operators", "suggestions", "step_sqnr_db"),
)


def build_page_data(
    results: Path, records: Sequence[HistoryRecord], image_rows: Sequence[Row], blobs: BlobStore
) -> dict[str, Any]:
    """Returns the data of the overview. It refers to `blobs` for the other views' data."""
    accuracy = _read_table(results / "accuracy.parquet")
    rows = {get_row_key(row): row for row in accuracy.drop_columns(list(OMITTED_COLUMNS)).to_pylist()}
    run = accuracy.select(METADATA_COLUMNS).slice(0, 1).to_pylist()[0]
    add_thumbnails(rows, image_rows)
    runs, row_histories = pack_history(records, rows, run["run"], blobs)
    layers = _group_layers(_read_table(results / "layers.parquet"))
    jobs, cases = defaultdict(list), defaultdict(list)
    for job in _read_table(results / "jobs.parquet").to_pylist():
        for user in job.pop("used_by"):
            jobs[get_row_key(user)].append(job)
    for case in _read_table(results / "specs.parquet").to_pylist():
        cases[case.pop("model"), "source"].append(case)
    overview_rows = []
    for key, row in rows.items():
        details = {name: row.pop(name) for name in DETAIL_COLUMNS}
        details |= {"layers": layers.get(key, {}), "jobs": jobs[key], "cases": cases[key]}
        present = {name: value for name, value in row.items() if value is not None}
        overview_rows.append(present | row_histories.pop(key) | {"details_blob": blobs.add(details)})
    return {
        "run": run,
        "runs": runs,
        "rows": overview_rows,
        "former_rows": [{"model": model, "target": target} | each for (model, target), each in row_histories.items()],
        "removed": _read_table(results / "removed.parquet").to_pylist(),
        "cost_columns": schema.COST_COLUMNS,
    }


def _group_layers(table: Any) -> dict[RowKey, dict[str, Any]]:
    """Each row's layers, by column. Floats become float32, which serializes in half the digits."""
    columns = {
        name: _to_float32(column) if column.type == schema.FLOAT else column.to_pylist()
        for name, column in zip(table.column_names, table.columns, strict=True)
    }
    layers_by_row, start = {}, 0
    for key, members in groupby(zip(columns.pop("model"), columns.pop("target"), strict=True)):
        end = start + len(list(members))
        layers_by_row[key] = {name: values[start:end] for name, values in columns.items()}
        start = end
    return layers_by_row


def _to_float32(column: Any) -> Any:
    with np.errstate(over="ignore"):
        return column.to_numpy().astype(np.float32)


def _read_table(path: Path) -> Any:
    with pq.ParquetFile(path) as file:
        return file.read()
