"""Formatting shared by the terminal, Markdown and JUnit summaries."""

from collections import Counter
from collections.abc import Sequence

from zooquant.report.history import Result

HEADERS = ["model", "target", "status", "change", "SQNR dB", "cosine", "metric", "float", "quantized"]
FORMATS = {
    "model": "", "target": "", "status": "", "change": "", "sqnr_db": ".1f", "cosine": ".4f", "metric": "",
    "float_score": ".2f", "quantized_score": ".2f",
}  # fmt: skip
ACCEPT_HINT = "If a regression is intended, `snakemake accept --cores 1` makes it the baseline."


def format_cells(result: Result) -> list[str]:
    """One cell for each of `HEADERS`."""
    shown = result | {"change": None} if result.get("change") == "unchanged" else dict(result)
    if result.get("labels") == "float":
        shown |= {"metric": f"{result['metric']} vs float", "float_score": None}
    return [
        "" if shown.get(key) is None else replace_unprintable(format(shown[key], format_spec))
        for key, format_spec in FORMATS.items()
    ]


def sort_by_severity(results: Sequence[Result]) -> list[Result]:
    return sorted(results, key=lambda row: (row["status"] == "pass", row.get("change") != "regressed"))


def format_failure(result: Result) -> str:
    message: str = result["message"]
    if result.get("change") == "regressed":
        return message
    return f"{result['stage']}: {message}{_format_progress(result)}"


def _format_progress(result: Result) -> str:
    """For a row that misses its limits, how far the last change brought it."""
    titles = {"score_change": result.get("metric"), "sqnr_db_change": "sqnr_db"}
    changes = [f"{title} {result[column]:+.2f}" for column, title in titles.items() if result.get(column)]
    cause = f", changed: {result['cause']}" if result.get("cause") else ""
    return f"; since run {result['baseline_run']}: {', '.join(changes)}{cause}" if changes else ""


def format_status_counts(results: Sequence[Result]) -> str:
    counts = Counter(result["status"] for result in results)
    return f"{counts['pass']} pass, {counts['fail']} fail, {counts['error']} error"


def has_regression(results: Sequence[Result]) -> bool:
    return any(result.get("change") == "regressed" for result in results)


def replace_unprintable(text: str) -> str:
    """Replaces control characters, which could inject terminal escapes, break a line or invalidate XML."""
    return "".join(character if character.isprintable() else "?" for character in text)
