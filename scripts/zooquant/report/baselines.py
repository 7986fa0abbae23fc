"""Selects the earlier result that each row is compared with."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from zooquant.config.report import ReportConfig
from zooquant.errors import ZooError, format_suggestion
from zooquant.report.history import HistoryRecord, Result, RowKey, get_row_key, read_history

SCORE_COLUMNS = ("metric", "labels", "quantized_score", "score_folds")
TIE_BREAKERS = ("settings_hash", "evaluation_hash", "calibration_hash")


class Baselines:
    def __init__(
        self, settings: ReportConfig, history: Sequence[HistoryRecord], run: str, results: Sequence[Result]
    ) -> None:
        """`run` is the id of the current run, which `history` may already hold; `results` are its rows."""
        current = {get_row_key(result): result for result in results}
        self._history, self._name, self._run = history, settings.baseline, run
        self._previous_keys = _find_renames(history, current)
        sources = _load_named_records(settings, history) if self._name else history
        self._records = _select_default_records(sources)
        self._named_runs: dict[RowKey, str] = {}
        if self._name:
            self._previous_keys |= _find_renames(sources, current)
            self._apply_named_baseline(self._name, sources)
            if self._name != settings.label and not any(map(self._find_baseline_key, current)):
                raise ZooError(f"the baseline '{self._name}' has no result for any model and target of this run")
        else:
            sources = [record for record in history if not record.is_acceptance and record.metadata["run"] != run]
        self._known_keys = {key for record in sources for key in record.summaries}
        last_run = next((record.summaries for record in reversed(sources) if not record.is_acceptance), {})
        present = {alias for key in current for alias in self._list_aliases(key)}
        self.removed_keys = [key for key in last_run if key not in present]

    def is_new(self, key: RowKey) -> bool:
        return self._known_keys.isdisjoint(self._list_aliases(key))

    def get_named_run(self, key: RowKey) -> str | None:
        """The run or file that `report.baseline` resolves to for this row."""
        return next(filter(None, map(self._named_runs.get, self._list_aliases(key))), None)

    def get_baseline(self, result: Result) -> Result | None:
        key = self._find_baseline_key(get_row_key(result))
        if key is None:
            return None
        record = self._records[key]
        if record.metadata["run"] == self._run and not (self._name or record.is_acceptance):
            return None  # as when this run was first reported
        baseline = record.read_result(key)
        return baseline if has_comparable_score(baseline, result) else baseline | self._find_score(baseline, result)

    def get_previous_result(self, key: RowKey) -> Result | None:
        """The row's last result before this run, for a row that has no baseline yet."""
        aliases = self._list_aliases(key)
        for record in reversed(self._history):
            for alias in aliases if record.metadata["run"] != self._run and not self._name else ():
                if alias in record.summaries and record.summaries[alias]["status"] != "error":
                    return record.read_result(alias)
        return None

    def _apply_named_baseline(self, name: str, records: Sequence[HistoryRecord]) -> None:
        # A named run is the baseline even for rows that missed a limit in it.
        self._records = {
            key: record for record in records[::-1] for key, row in record.summaries.items() if row["status"] != "error"
        } | self._records
        self._named_runs = {key: record.metadata["run"] or name for key, record in self._records.items()}
        for record in self._history:
            for key, row in record.summaries.items() if record.is_acceptance else ():
                if row["named_baseline"] and row["named_baseline"] == self.get_named_run(key):
                    self._records[key] = record

    def _list_aliases(self, key: RowKey) -> list[RowKey]:
        """`key`, then the row's keys before each rename."""
        aliases = [key]
        while (previous := self._previous_keys.get(aliases[-1])) and previous not in aliases:
            aliases.append(previous)
        return aliases

    def _find_baseline_key(self, key: RowKey) -> RowKey | None:
        """The newest alias with an accepted result, else the oldest with a passing one."""
        aliases = [alias for alias in self._list_aliases(key) if alias in self._records]
        return next((alias for alias in aliases if self._records[alias].is_acceptance), None) or next(
            reversed(aliases), None
        )

    def _find_score(self, baseline: Result, result: Result) -> Result:
        """After a change of metric or labels, the first comparable score since `baseline` that met its limits."""
        aliases = self._list_aliases(get_row_key(result))
        for record in self._history:
            if self._name or record.metadata["time"] >= baseline["time"]:
                for key in aliases:
                    row = record.summaries.get(key)
                    if row and row["within_limits"] and has_comparable_score(row, result):
                        return {
                            column: value
                            for column, value in record.read_result(key).items()
                            if column in SCORE_COLUMNS
                        }
        return {}


def has_comparable_score(baseline: Result, result: Result) -> bool:
    """A baseline file that the user wrote may lack the column `labels`."""
    return baseline["metric"] == result.get("metric") and baseline["labels"] in (result.get("labels"), None)


def _select_default_records(records: Iterable[HistoryRecord]) -> dict[RowKey, HistoryRecord]:
    """For each row, the record of its last acceptance, else of its first result that met its limits."""
    selected: dict[RowKey, HistoryRecord] = {}
    for record in records:
        for key, row in record.summaries.items():
            if record.is_acceptance or (key not in selected and row["within_limits"]):
                selected[key] = record
    return selected


def _find_renames(records: Iterable[HistoryRecord], current: Mapping[RowKey, Result]) -> dict[RowKey, RowKey]:
    """Maps each new row to a row of equal target and `model_hash` that is absent from the run where it appears."""
    renames: dict[RowKey, RowKey] = {}
    last_rows: dict[RowKey, Result] = {}
    for rows in [*(record.summaries for record in records if not record.is_acceptance), current]:
        absent = [row for key, row in reversed(last_rows.items()) if key not in rows]
        for key, row in rows.items():
            if not row.get("model_hash"):
                continue
            if key not in last_rows:
                matches = [old for old in absent if _may_be_renamed(old, row)]
                if matches:
                    best = max(matches, key=lambda old: [old.get(name) == row.get(name) for name in TIE_BREAKERS])
                    renames[key] = get_row_key(best)
            last_rows[key] = row
    return renames


def _may_be_renamed(old: Result, new: Result) -> bool:
    """The combinations of a sweep share a model file, but each inherits only from a row with its own settings."""
    columns = ("target", "model_hash", *(TIE_BREAKERS if old.get("sweep") or new.get("sweep") else ()))
    return all(old.get(column) == new.get(column) for column in columns)


def _load_named_records(settings: ReportConfig, history: Sequence[HistoryRecord]) -> Sequence[HistoryRecord]:
    name = settings.baseline or ""
    records = [record for record in history if name in (record.metadata["run"], record.metadata["label"])]
    if records or name == settings.label:
        return records
    if Path(name).is_dir() and (records := read_history(Path(name))):
        return records
    if Path(name).is_file():
        return [HistoryRecord(Path(name))]
    labels = {record.metadata["label"] or record.metadata["run"] for record in history}
    hint = "" if name.endswith(".parquet") else format_suggestion(name, labels)
    raise ZooError(f"the baseline '{name}' is neither a Parquet file nor a run in history/{hint}")
