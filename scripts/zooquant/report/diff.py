"""`zooquant diff`: the rows that differ between two runs. dashboard/compare.js shows the same comparison."""

import heapq
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from zooquant.config.limits import Limits
from zooquant.errors import ZooError, format_suggestion
from zooquant.report import history, markdown, regressions, schema
from zooquant.report.formatting import replace_unprintable
from zooquant.report.history import HistoryRecord, Result, RowKey
from zooquant.workflow.reporting import HISTORY

HEADERS = ["", "before", "after", "change", "95 % interval"]
ALIGNMENTS = ["left", "right", "right", "right", "right"]
MIN_PREFIX_LENGTH = 4
MAX_LAYER_COUNT = 3
MAX_MARKDOWN_LENGTH = 60_000  # a GitHub comment holds 65,536 characters
VERDICTS = ("worse", "better", "changed", "added", "removed")


class RowDifference(NamedTuple):
    key: RowKey
    verdict: str
    cells: Sequence[Sequence[str]] = ()
    """Under `HEADERS`."""
    remarks: Sequence[tuple[str, str]] = ()


def diff_runs(first: str | None, second: str | None, as_markdown: bool = False) -> str:
    """By default `second` is the last run, and `first` the one before it."""
    runs = [record for record in history.read_history(HISTORY) if not record.is_acceptance]
    if not first and len(runs) < 2:
        raise ZooError(f"{HISTORY}/ holds fewer than two runs, so there is nothing to compare")
    before, after = (find_run(name, runs, default) for name, default in ((first, -2), (second, -1)))
    differences = sorted(list_differences(before, after), key=lambda each: VERDICTS.index(each.verdict))
    verdicts = [difference.verdict for difference in differences]
    counts = [f"{verdicts.count(verdict)} {verdict}" for verdict in VERDICTS if verdict in verdicts]
    counts.append(f"{len(before.summaries | after.summaries) - len(differences)} unchanged")
    render = _render_markdown if as_markdown else _render_text
    return render(", ".join(counts), [("before", _describe_run(before)), ("after", _describe_run(after))], differences)


def find_run(name: str | None, runs: Sequence[HistoryRecord], default_index: int) -> HistoryRecord:
    """`name` is a label, a Parquet file, a git revision, or the start of an id, UTC time or commit.

    Of several matching runs, the last is returned.
    """
    if name and name.endswith(".parquet") and Path(name).is_file():
        return HistoryRecord(Path(name))
    if not runs:
        raise ZooError(f"{HISTORY}/ holds no run; run the workflow in this directory first")
    if not name:
        return runs[default_index]
    matches = [run for run in runs if run.metadata["label"] == name]
    if not matches and len(name) >= MIN_PREFIX_LENGTH:
        matches = [run for run in runs if any(text.startswith(name.replace(" ", "T")) for text in _list_names(run))]
    if not matches and (commit := history.resolve_git_revision(name)):
        matches = [run for run in runs if run.metadata["git_commit"] == commit]
        if not matches:
            raise ZooError(f"no run in {HISTORY}/ was recorded at '{name}' (commit {commit[:8]})")
    if not matches:
        hint = format_suggestion(name, (run.metadata["label"] or run.metadata["run"] for run in runs))
        raise ZooError(f"no run in {HISTORY}/ has the id, label, date or commit '{name}'{hint}")
    return matches[-1]


def list_differences(before: HistoryRecord, after: HistoryRecord) -> Iterator[RowDifference]:
    for key in after.summaries | before.summaries:
        if key not in before.summaries or key not in after.summaries:
            yield RowDifference(key, "added" if key in after.summaries else "removed")
        elif difference := _compare_results(key, before.read_result(key), after.read_result(key)):
            yield difference


def _compare_results(key: RowKey, old: Result, new: Result) -> RowDifference | None:
    """A row is worse or better if its outcome changed, or if an interval excludes zero."""
    metrics = [metric for metric in regressions.compare_metrics(old, new, Limits()) if metric.change.value]
    outcomes = [_get_outcome(result) for result in (old, new)]
    cells = [["limits", *outcomes, "", ""]] if outcomes[0] != outcomes[1] else []
    for metric in metrics:
        value, low, high = metric.change
        interval = "" if low is None else f"{low:+.2f} to {high:+.2f}"
        cells.append([metric.title, f"{metric.before:.2f}", f"{metric.after:.2f}", f"{value:+.2f}", interval])
    for column in schema.COST_COLUMNS:
        if None not in (old[column], new[column]) and old[column] != new[column]:
            cells.append([column, f"{old[column]:,}", f"{new[column]:,}", f"{new[column] - old[column]:+,}", ""])
    causes, layers = dict(regressions.list_causes(old, new)), regressions.list_changed_layers(old, new)
    if not cells and not layers and not causes.keys() - {"tool"}:
        return None
    remarks = [("changed", regressions.format_causes(causes) or "nothing that is recorded")]
    remarks += [("first layer that moved", str(layer)) for layer in layers[:1]]
    largest = heapq.nlargest(MAX_LAYER_COUNT, layers[1:], key=lambda layer: abs(layer.after_db - layer.before_db))
    remarks += [("largest later changes", ", ".join(map(str, largest)))] if largest else []
    ranks = [["error", "missed", "met"].index(outcome) for outcome in outcomes]
    signs = [ranks[1] - ranks[0], *(metric.get_significant_sign() for metric in metrics)]
    verdict = "worse" if min(signs) < 0 else "better" if max(signs) > 0 else "changed"
    return RowDifference(key, verdict, cells, remarks)


def _get_outcome(result: Result) -> str:
    """Regressions are left out, since they depend on the baseline at that time."""
    return "error" if result["status"] == "error" else "missed" if result["within_limits"] is False else "met"


def _list_names(run: HistoryRecord) -> list[str]:
    return [run.metadata["run"], run.metadata["time"].isoformat(), run.metadata["git_commit"] or ""]


def _describe_run(record: HistoryRecord) -> str:
    run, label, time, commit = map(record.metadata.get, ("run", "label", "time", "git_commit"))
    parts = [label, time and f"{time:%Y-%m-%d %H:%M} UTC", commit and f"commit {commit[:8]}", run or str(record.path)]
    return ", ".join(filter(None, parts))


def _render_text(counts: str, runs: Sequence[tuple[str, str]], differences: Sequence[RowDifference]) -> str:
    lines = [f"{title + ':':8}{description}" for title, description in runs]
    for (model, target), verdict, cells, remarks in differences:
        rows = [list(map(replace_unprintable, row)) for row in cells]
        table = tabulate(rows, HEADERS, "plain", disable_numparse=True, colalign=ALIGNMENTS) if rows else ""
        lines += ["", f"{model} on {target}: {verdict}"]
        lines += [f"  {line}".rstrip() for line in (*table.splitlines(), *map(": ".join, remarks))]
    return "\n".join(map(replace_unprintable, [*lines, "", counts]))


def _render_markdown(counts: str, runs: Sequence[tuple[str, str]], differences: Sequence[RowDifference]) -> str:
    def format_list(items: Sequence[tuple[str, str]]) -> str:
        return "\n".join(f"- {title}: {markdown.format_code_span(text)}" for title, text in items)

    text = f"## zooquant diff: {counts}\n\n{format_list(runs)}"
    for index, (key, verdict, cells, remarks) in enumerate(differences):
        rows = [HEADERS, ["---", *4 * ["---:"]], *([markdown.format_code_cell(name), *rest] for name, *rest in cells)]
        table = "\n".join(map(markdown.format_table_row, rows)) if cells else ""
        heading = f"### {markdown.format_row_name(*key)}: {verdict}"
        section = "\n\n".join(filter(None, [heading, table, format_list(remarks)]))
        if len(text) + len(section) > MAX_MARKDOWN_LENGTH:
            return f"{text}\n\n{len(differences) - index} more are in the dashboard."
        text += f"\n\n{section}"
    return text
