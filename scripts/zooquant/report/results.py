"""Reads one row's result from its jobs' outputs, or the cause of its failure, and checks it against the limits."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from zooquant.config.limits import RESOURCE_COLUMNS
from zooquant.config.model import ModelConfig
from zooquant.metrics.limits import check_resources, find_violations
from zooquant.report.history import Result
from zooquant.workflow.logs import read_failure_cause
from zooquant.workflow.rows import Row

Layers = list[dict[str, Any]]
# Limits and shards affect no result, and files are identified by their content hashes.
EXCLUDED_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(["limits", "targets", "shards", "model", "weights", "plugins", "reference"], True),
    "calibration": {"data"},
    "evaluation": {"data", "labels"},
}
EXCLUDED_TARGET_FIELDS = {"name", "description", "approximation", "backend", "interface"}
HASHED_COLUMNS = [
    *("samples", "sqnr_db", "cosine", "top1_agreement", "metric", "float_score", "quantized_score", "layer_errors"),
    *("integer_mac_share", "wide_mac_share", "model_hash", "calibration_hash", "evaluation_hash", "settings_hash"),
]


def read_result(row: Row) -> tuple[Result, Layers]:
    outcome, layers = _read_outcome(row)
    settings = _serialize_settings(row)
    result = {"model": row.name, "target": row.target, "format": row.model.format} | outcome
    result |= {"settings": settings, "settings_hash": _hash_text(settings), "within_limits": result["status"] == "pass"}
    if row.combination:
        result |= {"sweep": row.combination.sweep, "sweep_config": row.combination.format_config()}
    failed_stage = result["stage"] if result["status"] == "error" else None
    result |= {"files": None if failed_stage else list(row.files) or None, "kept": False}
    resources = [result[column] for column in RESOURCE_COLUMNS if result.get(column) is not None]
    result["result_hash"] = _hash_text(json.dumps([failed_stage, *map(result.get, HASHED_COLUMNS), *resources]))
    return result, layers


def _read_outcome(row: Row) -> tuple[Result, Layers]:
    for stage in row.stages:
        if not all(Path(output).exists() for output in stage.outputs):
            return {"status": "error", "stage": stage.name, "message": read_failure_cause(Path(stage.log))}, []
    comparison = json.loads(Path(row.comparison).read_bytes())
    if "status" in comparison["accuracy"]:  # a test spec has its own tolerances
        return comparison["accuracy"], []
    step_columns = [json.loads(Path(path).read_bytes()) for path in row.column_files]
    return apply_limits(comparison, step_columns, row.model, row.target), comparison["layers"]


def apply_limits(comparison: Result, step_columns: Iterable[Result], model: ModelConfig, target: str) -> Result:
    """Merges a comparison with the columns of the back end's steps, and sets `status`."""
    result: Result = comparison["accuracy"] | {"scored_on": model.scored_split}
    layers = comparison["layers"]
    for columns in step_columns:
        result |= columns | {"notes": [*result["notes"], *columns.get("notes", ())]}
    result["notes"] = "; ".join([*_list_notes(result), *_list_table_notes(model, target)]) or None
    result["layer_errors"] = [{key: layer.get(key) for key in ("tensor", "sqnr_db", "scale")} for layer in layers]
    if error := result.get("verification_error"):
        return result | {"status": "fail", "stage": "verify", "message": error, "missed": error}
    overruns = check_resources(result, model.limits, model.resolve_targets()[target].resource_columns)
    inaccuracies = find_violations(result, model.limits, layers)
    misses = [violation.message for violation in (*overruns, *inaccuracies)]
    if not misses:
        return result | {"status": "pass"}
    message = "; ".join(filter(None, [*misses, result.get("advice") if inaccuracies else None]))
    return result | {"status": "fail", "stage": "compare", "message": message, "missed": "; ".join(misses)}


def _list_notes(result: Result) -> Iterator[str]:
    yield from result["notes"]
    if result["scored_on"] == "calibration":
        yield "scored on the calibration data"
    if result.get("labels") == "float":
        yield f"no labels, so {result['metric']} is scored against the float run's predictions"
    elif result.get("metric") in ("top1", "map50", "map", "miou") and result["float_score"] < 15:
        yield "the float model scores poorly too: check preprocess, and evaluation's output and label_offset"
    if result.get("shape_mismatches"):
        yield f"on {result['shape_mismatches']} samples an output's shape differs from float's"


def _list_table_notes(model: ModelConfig, target: str) -> Iterator[str]:
    """A table that no target of the model reads is refused; one that only some read is noted on the others."""
    for key in ("table", "qtable"):
        if getattr(model.calibration, key, None) and not model.resolve_targets()[target].reads_vendor_tables:
            yield f"calibration.{key} applies only to CV18xx targets"


def _serialize_settings(row: Row) -> str:
    """JSON by dotted key. Defaults are omitted, so that a release that adds a setting does not change it."""
    settings = row.model.model_dump(mode="json", exclude_defaults=True, exclude=EXCLUDED_SETTINGS)
    # A built-in target is part of the tool; one that the user describes in a file is a setting.
    is_user_target = any(Path(reference).stem == row.target != reference for reference in row.model.targets)
    if is_user_target and (target := row.model.resolve_targets().get(row.target)):
        settings["target"] = target.model_dump(mode="json", exclude_defaults=True, exclude=EXCLUDED_TARGET_FIELDS)
    return json.dumps(dict(_flatten_settings(settings, "")), sort_keys=True)


def _flatten_settings(settings: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from _flatten_settings(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
