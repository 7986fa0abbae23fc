"""history/ in the form that the page reads. A row's result is stored only for the runs in which it changed."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from zooquant.metrics.paired import FOLD_COUNT
from zooquant.report import schema
from zooquant.report.dashboard.blobs import BlobStore
from zooquant.report.history import HistoryRecord, Result, RowKey, get_row_key

MAX_DETAILED_RESULT_COUNT = 10_000
"""Results with folds and layers, at about 1 kB each. Each row gets an equal share: its first and its latest ones."""
MIN_DETAILED_RESULTS_PER_ROW = 10
FIGURE_COLUMNS = {"score": "quantized_score", "sqnr_db": "sqnr_db", "typical_sqnr_db": "typical_sqnr_db"}
COMPARED_COLUMNS = [
    *("model", "target", "status", "within_limits", "metric", "labels", "higher_is_better", *FIGURE_COLUMNS.values()),
    *("model_hash", "calibration_hash", "evaluation_hash", "settings", "tools", *schema.COST_COLUMNS),
]
ACCEPTANCE_COLUMNS = [
    "model",
    "target",
    "message",
    "metric",
    "labels",
    *FIGURE_COLUMNS.values(),
    *schema.CHANGE_COLUMNS,
]
FOLD_LEVELS = 2000  # deviations are integers up to this, which changes an interval by about 0.1 % of the unpaired one
EMPTY_FOLD = -9999

type Trend = list[tuple[Any, ...]]
"""Run index, status, SQNR, quantized score and float score; only the index from a run on that lacks the row."""


def pack_history(
    records: Sequence[HistoryRecord], current: Mapping[RowKey, Result], current_run: str | None, blobs: BlobStore
) -> tuple[list[dict[str, Any]], dict[RowKey, dict[str, Any]]]:
    """Returns the runs, and the history of each row that is in `current` or in any run."""
    runs = [record for record in records if not record.is_acceptance]
    accepted_runs, acceptances = _read_acceptances(records, current)
    statuses = [
        _get_statuses(run, accepted_runs, current if run.metadata["run"] == current_run else {}) for run in runs
    ]
    trends = _build_trends(runs, statuses, current)
    max_count = max(MIN_DETAILED_RESULTS_PER_ROW, MAX_DETAILED_RESULT_COUNT // len(trends))
    stored: list[dict[RowKey, bool]] = [{} for _ in runs]  # whether with folds and layers
    for key, trend in trends.items():
        run_indices = [point[0] for point in trend if len(point) > 1]
        for age, run_index in enumerate(reversed(run_indices), start=1):
            is_labelled = runs[run_index].metadata["label"] and age < 2 * max_count
            stored[run_index][key] = bool(age < max_count or age == len(run_indices) or is_labelled)
    layer_histories, packed_runs = defaultdict[RowKey, _LayerHistory](_LayerHistory), []
    for run_index, run in enumerate(runs):
        columns = _select_rows(run, list(stored[run_index]), COMPARED_COLUMNS).to_pydict()
        folds = {}
        if detailed := [key for key, is_detailed in stored[run_index].items() if is_detailed]:
            fold_columns = [f"{figure}_folds" for figure in FIGURE_COLUMNS]
            table = _select_rows(run, detailed, [*FIGURE_COLUMNS.values(), *fold_columns, "layer_errors"])
            folds = {figure: _pack_folds(table, figure) for figure in FIGURE_COLUMNS}
            _add_layers(table["layer_errors"].combine_chunks(), run_index, [layer_histories[key] for key in detailed])
        blob = blobs.add({"columns": columns, "has_folds": list(stored[run_index].values()), "folds": folds})
        packed_runs.append(run.metadata | Counter(statuses[run_index].values()) | {"results_blob": blob})
    return packed_runs, {
        key: {
            "trend": trend,
            "accepted": accepted_runs[key],
            "acceptance": acceptances.get(key),
            "layers_blob": blobs.add(layer_histories[key].entries),
        }
        for key, trend in trends.items()
    }


def _read_acceptances(
    records: Sequence[HistoryRecord], current: Mapping[RowKey, Result]
) -> tuple[defaultdict[RowKey, list[str]], dict[RowKey, Result]]:
    """By row, the ids of its accepted runs; and the change that was accepted with its present baseline."""
    accepted_runs, acceptances = defaultdict[RowKey, list[str]](list), {}
    for record in (record for record in records if record.is_acceptance):
        for result in record.read_columns(ACCEPTANCE_COLUMNS).to_pylist():
            key, run = get_row_key(result), record.metadata["run"]
            accepted_runs[key].append(run)
            is_baseline = key in current and current[key]["baseline_run"] == run
            if is_baseline and result["change"] in ("regressed", "improved", "changed"):
                acceptances[key] = result | {"run": run}
    return accepted_runs, acceptances


def _get_statuses(
    run: HistoryRecord, accepted_runs: Mapping[RowKey, list[str]], current: Mapping[RowKey, Result]
) -> dict[RowKey, str]:
    """A file's statuses are those of its time. An acceptance or another baseline may have changed them since."""
    statuses = {
        key: "pass" if row["within_limits"] and run.metadata["run"] in accepted_runs.get(key, ()) else row["status"]
        for key, row in run.summaries.items()
    }
    return statuses | {key: row["status"] for key, row in current.items()}


def _build_trends(
    runs: Sequence[HistoryRecord], statuses: Sequence[Mapping[RowKey, str]], current: Mapping[RowKey, Result]
) -> dict[RowKey, Trend]:
    trends: dict[RowKey, Trend] = {key: [] for rows in (current, *statuses) for key in rows}
    for key, trend in trends.items():
        metric, last_version = current.get(key, {}).get("metric"), None
        for run_index, run in enumerate(runs):
            summary = run.summaries.get(key)
            version = summary and (
                statuses[run_index][key],
                *map(summary.get, ("result_hash", "within_limits", "tools")),
            )
            if version != last_version and summary:
                scores = ("quantized_score", "float_score") if metric in (summary["metric"], None) else ()
                figures = (summary[name] and round(summary[name], 3) for name in ("sqnr_db", *scores))
                trend.append((run_index, statuses[run_index][key], *figures))
            elif version != last_version:
                trend.append((run_index,))
            last_version = version
    return trends


def _select_rows(run: HistoryRecord, keys: Sequence[RowKey], columns: list[str]) -> Any:
    return run.read_columns(columns).take(pa.array([run.row_indices[key] for key in keys], schema.INTEGER))


def _pack_folds(table: Any, figure: str) -> dict[str, Any]:
    """Each fold's deviation from the figure, in units of the row's `scale`."""
    column = table[f"{figure}_folds"].combine_chunks()
    is_complete = column.value_lengths().fill_null(0).to_numpy() == FOLD_COUNT
    deviations = np.full((len(table), FOLD_COUNT), np.nan)
    deviations[is_complete] = column.filter(is_complete).flatten().to_numpy(False).reshape(-1, FOLD_COUNT)
    deviations -= table[FIGURE_COLUMNS[figure]].to_numpy()[:, None]
    is_present = np.isfinite(deviations)
    scales = np.abs(deviations).max(1, where=is_present, initial=1e-12) / FOLD_LEVELS
    levels = np.where(is_present, (deviations / scales[:, None]).round(), EMPTY_FOLD)
    return {"scales": scales, "levels": levels.astype(np.int16), "empty": EMPTY_FOLD}


class _LayerHistory:
    """One row's layers by run. An entry has `tensors` only if they differ from the previous entry's."""

    def __init__(self) -> None:
        self.entries: list[dict[str, Any]] = []
        self._tensors: Any = None

    def append(self, run_index: int, tensors: Any, sqnr_db: Any) -> None:
        is_repeated = self._tensors is not None and tensors.equals(self._tensors)
        self.entries.append(
            {"run": run_index, "sqnr_db": sqnr_db, "tensors": None if is_repeated else tensors.tolist()}
        )
        self._tensors = tensors


def _add_layers(layer_errors: Any, run_index: int, histories: Sequence[_LayerHistory]) -> None:
    layers, start = layer_errors.flatten(), 0
    tensors, sqnr_db = layers.field("tensor"), layers.field("sqnr_db").to_numpy(False).round(1)
    for history, length in zip(histories, layer_errors.value_lengths().fill_null(0).tolist(), strict=True):
        history.append(run_index, tensors.slice(start, length), sqnr_db[start : start + length])
        start += length
