"""The short table that ends a run."""

from collections.abc import Sequence

from tabulate import tabulate

from zooquant.report import formatting
from zooquant.report.history import Result, RowKey


def render_summary(results: Sequence[Result], removed: Sequence[RowKey], max_row_count: int) -> str:
    shown = formatting.sort_by_severity(results)[:max_row_count]
    rows_by_message: dict[str, list[str]] = {}  # rows with the same remark share a line
    for row in shown:
        for message in filter(
            None, [formatting.format_failure(row) if row["status"] != "pass" else None, row.get("notes")]
        ):
            rows_by_message.setdefault(message, []).append(f"{row['model']} on {row['target']}")
    lines = [f"{', '.join(names)}: {message}" for message, names in rows_by_message.items()]
    lines += [f"{model} on {target}: removed" for model, target in removed[:max_row_count]]
    lines += [formatting.ACCEPT_HINT] if formatting.has_regression(results) else []
    lines.append(f"{formatting.format_status_counts(results)}; see results/dashboard.html and results/accuracy.parquet")
    table = tabulate(map(formatting.format_cells, shown), formatting.HEADERS, disable_numparse=True)
    return "\n".join([table, "", *map(formatting.replace_unprintable, lines), ""])
