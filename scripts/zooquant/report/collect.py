"""Gathers every model's results into the zoo's reports, and adds the run to the history."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from zooquant.config.report import ReportConfig
from zooquant.errors import ZooError
from zooquant.report import history, schema
from zooquant.report.baselines import Baselines
from zooquant.report.dashboard import write_dashboard
from zooquant.report.history import HistoryRecord, Result, RowKey, get_row_key
from zooquant.report.junit import render_junit
from zooquant.report.markdown import render_markdown
from zooquant.report.regressions import compare_with_baseline
from zooquant.report.tables import gather_tables
from zooquant.report.terminal import render_summary
from zooquant.workflow.reporting import HISTORY
from zooquant.workflow.rows import Row

LayerErrors = dict[tuple[str, str, str], float]
"""SQNR by model, target and tensor."""


def write_reports(rows: Sequence[Row], settings: ReportConfig, output_directory: Path) -> None:
    records, removed, baseline_errors, failure = list[HistoryRecord](), list[RowKey](), LayerErrors(), None
    try:
        records = history.read_history(HISTORY)
    except ZooError as error:
        failure = error
    tables = gather_tables(rows, output_directory, records)
    try:
        if not failure:
            removed, baseline_errors = _check_regressions(rows, tables.results, settings, records)
    except ZooError as error:
        failure = error
    for result in tables.results:  # the reports are still written, but no row passes without its regression check
        if failure and result["status"] == "pass":
            result |= {"status": "fail", "stage": "report", "message": str(failure)}
    tables.layers = _add_baseline_column(tables.layers, baseline_errors)
    tables.write(output_directory)
    removed_rows = [dict(zip(schema.REMOVED.names, key, strict=True)) for key in removed]
    pq.write_table(pa.Table.from_pylist(removed_rows, schema.REMOVED), output_directory / "removed.parquet")
    summary = render_summary(tables.results, removed, settings.terminal_rows)
    (output_directory / "summary.txt").write_text(summary, encoding="utf-8")
    (output_directory / "summary.md").write_text(render_markdown(tables.results, removed), encoding="utf-8")
    (output_directory / "junit.xml").write_bytes(render_junit(tables.results))
    write_dashboard(output_directory, records, rows if settings.sample_images else ())


def _check_regressions(
    rows: Sequence[Row], results: list[Result], settings: ReportConfig, records: list[HistoryRecord]
) -> tuple[list[RowKey], LayerErrors]:
    """Updates `results`, and adds the run to the history and to `records`. Returns removed rows and baseline errors."""
    label, limits = settings.label or None, {row.key: row.model.limits for row in rows}  # CI's unset variables are ""
    identical_run = history.find_identical_run(results, label, records)
    run_metadata = identical_run.metadata if identical_run else history.create_run_metadata(label, records)
    baselines = Baselines(settings, records, run_metadata["run"], results)
    baseline_errors: LayerErrors = {}
    for result in results:
        key = get_row_key(result)
        result |= run_metadata | {"named_baseline": baselines.get_named_run(key)}
        if baselines.is_new(key):
            result["change"] = "new"
        elif result["status"] != "error" and (
            reference := (baseline := baselines.get_baseline(result)) or baselines.get_previous_result(key)
        ):
            columns, regression = compare_with_baseline(result, reference, limits[key])
            result |= columns
            baseline_errors |= {(*key, layer["tensor"]): layer["sqnr_db"] for layer in reference["layer_errors"] or ()}
            if regression and not baseline and result["status"] == "pass":
                result["change"] = "changed"  # the first result to meet its limits becomes the baseline
            elif regression:
                message = "; ".join(filter(None, [regression, result.get("message")]))
                result |= {"status": "fail", "stage": result.get("stage", "regression"), "message": message}
    if not identical_run:
        records.append(HistoryRecord(history.write_record(results, HISTORY)))
    return [key for key in baselines.removed_keys if key not in limits], baseline_errors


def _add_baseline_column(layers: Any, baseline_errors: LayerErrors) -> Any:
    keys = zip(*(layers[name].to_pylist() for name in ("model", "target", "tensor")), strict=True)
    column = pa.array(map(baseline_errors.get, keys), schema.FLOAT)
    return layers.set_column(schema.LAYERS.get_field_index("baseline_sqnr_db"), "baseline_sqnr_db", column)
