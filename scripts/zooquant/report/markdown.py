"""The summary for a pull request or a CI job's page."""

import re
from collections.abc import Iterable, Sequence

from zooquant.report import formatting
from zooquant.report.history import Result, RowKey

MAX_FAILURE_COUNT, MAX_ROW_COUNT = 30, 200  # a GitHub comment holds 65,536 characters


def render_markdown(results: Sequence[Result], removed: Sequence[RowKey]) -> str:
    ordered = formatting.sort_by_severity(results)
    failed = [row for row in ordered if row["status"] != "pass"]
    failure_lines = [
        f"- {format_row_name(row['model'], row['target'])}: {format_code_span(formatting.format_failure(row))}"
        for row in failed
    ]
    blocks = [
        [f"## zooquant: {formatting.format_status_counts(results)}"],
        _truncate_lines(failure_lines, MAX_FAILURE_COUNT),
    ]
    blocks.append([formatting.ACCEPT_HINT] if formatting.has_regression(results) else [])
    blocks.append(_truncate_lines([f"- {format_row_name(*key)}: removed" for key in removed], MAX_FAILURE_COUNT))
    rows = [
        format_table_row(map(_format_cell, formatting.HEADERS, formatting.format_cells(row), strict=False))
        for row in ordered
    ]
    blocks.append(
        [
            format_table_row(formatting.HEADERS),
            format_table_row("---" for _ in formatting.HEADERS),
            *_truncate_lines(rows, MAX_ROW_COUNT),
        ]
    )
    if any(row.get("labels") == "float" for row in results):
        blocks.append(['"vs float": there are no labels, so the float run\'s predictions serve as labels.'])
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def _truncate_lines(lines: list[str], max_count: int) -> list[str]:
    return (
        lines
        if len(lines) <= max_count
        else [*lines[:max_count], "", f"{len(lines) - max_count} more are in the dashboard."]
    )


def format_table_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def _format_cell(header: str, content: str) -> str:
    return format_code_cell(content) if content and header in ("model", "target", "metric") else content


def format_code_cell(content: str) -> str:
    return format_code_span(content).replace("|", "\\|")


def format_row_name(model: str, target: str) -> str:
    return f"{format_code_span(model)} on {format_code_span(target)}"


def format_code_span(content: str) -> str:
    """Only a code span prevents arbitrary text from becoming markup, a link or a mention."""
    fence = "`" * (max(map(len, re.findall("`+", content)), default=0) + 1)
    space = " " if len(fence) > 1 else ""
    return f"{fence}{space}{formatting.replace_unprintable(content)}{space}{fence}"
