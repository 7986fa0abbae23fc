"""Checks a result row against `Limits`. The report and `precision: auto` share these checks."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from zooquant.config.limits import RESOURCE_COLUMNS, Limits
from zooquant.metrics.parts import Measurement

type Row = Mapping[str, Any]

# A limit `min_<column>` or `max_<column>` bounds that column of the row. The value says when the column is missing.
COLUMN_LIMITS = {
    "min_cosine": "no output could be compared",
    "min_sqnr_db": "no output could be compared",
    "min_top1_agreement": "the scored output is not one score per class",
    "max_false_accept_rate": "it needs 'task: binary' and negative examples",
    "max_false_reject_rate": "it needs 'task: binary' and positive examples",
    "max_mean_bias": "the model has no expected outputs",
}
MEASUREMENT_LIMITS = {
    "centered_sqnr_db": "min_centered_sqnr_db",
    "discrete_agreement": "min_discrete_agreement",
    "probability_sum_error": "max_probability_sum_error",
}
NO_SCORE = "there is no score: give labels, or name the task"


class Violation(NamedTuple):
    limit: str | None
    """None for a defect that no limit allows."""
    message: str
    error_ratio: float = math.inf
    """The error over the error that the limit allows; infinite if no more precision would help."""


def find_violations(row: Row, limits: Limits, layers: Sequence[Row] = ()) -> list[Violation]:
    """`row` and `layers` are as `zooquant.evaluation.comparison` returns them. The row passes if there is none."""
    return [
        *(Violation(None, message) for message in _find_defects(row)),
        *_check_columns(row, limits),
        *_check_score(row, limits),
        *_check_measurements(row, limits),
        *_check_layers(layers, limits),
    ]


def check_resources(row: Row, limits: Limits, expected_columns: Container[str]) -> Iterator[Violation]:
    """A limit does not apply to a target that has no such column, since a model's targets share their limits."""
    for column in RESOURCE_COLUMNS:
        limit, value = f"max_{column}", row.get(column)
        if value is None and column in expected_columns:
            yield from _check_unmeasured(limit, limits, f"{column} could not be measured")
        elif value is not None and limits.is_explicit(limit) and value > (bound := getattr(limits, limit)):
            yield Violation(limit, f"{column} {value} is above {limit} {bound}")


def get_score_sign(row: Row) -> int:
    """The sign of an improvement in the row's score."""
    return -1 if row.get("higher_is_better") is False else 1


def _find_defects(row: Row) -> Iterator[str]:
    for name, count in row["nan_sample_counts"].items():
        yield f"the float model's output '{name}' holds NaN on {count} of {row['samples']} samples"
    if row.get("is_quantized") is False:
        yield f"nothing was quantized: {', '.join(row['float_operators']) or 'the model'} ran in float"
    if (chance := row.get("chance_score")) is not None and (row["quantized_score"] - chance) * get_score_sign(row) <= 0:
        bound = f"{'up to' if get_score_sign(row) > 0 else 'from'} {chance:.2f}"
        yield (
            f"{row['metric']} {row['quantized_score']:.2f} is at chance level ({bound});"
            f" the float model scores {row['float_score']:.2f}"
        )
    if row.get("first_difference"):
        yield row["first_difference"]
    if (unmatched := row["unmatched_outputs"]) and row.get("labels") != "given":
        yield f"output '{unmatched[0]}' never has the same shape as in float, unless it is empty"
    elif row["cosine"] is None and not row.get("metric"):
        yield "no output could be compared with float: their shapes differ, or they hold no finite value"


def _check_columns(row: Row, limits: Limits) -> Iterator[Violation]:
    for limit, cause in COLUMN_LIMITS.items():
        column = limit.partition("_")[2]
        if (value := row.get(column)) is None:
            yield from _check_unmeasured(limit, limits, cause)
        else:
            suffix = {"cosine": f" of output '{row['worst_output']}'", "mean_bias": " %"}.get(column, "")
            yield from _check_bound(limit, getattr(limits, limit), value, f"{column} {value:.6g}{suffix}")


def _check_score(row: Row, limits: Limits) -> Iterator[Violation]:
    if not row.get("metric"):
        for limit in ("min_score", "max_score", "max_metric_drop"):
            yield from _check_unmeasured(limit, limits, NO_SCORE)
        return
    before, after = row["float_score"], row["quantized_score"]
    against = " against the float model's predictions" if row["labels"] == "float" else ""
    for limit, bound in _get_score_bounds(row, limits).items():
        yield from _check_bound(limit, bound, after, f"quantized_score {after:.6g}{against}")
    drop, max_drop = round((before - after) * get_score_sign(row), 9), _get_max_drop(row, limits)
    if max_drop is not None and not drop <= max_drop:
        change = f"{row['metric']}{against} {'fell' if after < before else 'rose'} from {before:.2f} to {after:.2f}"
        message = f"{change}, more than max_metric_drop {max_drop:g}"
        yield Violation("max_metric_drop", message, _compute_error_ratio("max_metric_drop", max_drop, drop))


def _get_score_bounds(row: Row, limits: Limits) -> dict[str, float]:
    configured = {"min_score": limits.min_score, "max_score": limits.max_score}
    bounds = {key: row.get(f"default_{key}") if bound == "auto" else bound for key, bound in configured.items()}
    return {key: bound for key, bound in bounds.items() if bound is not None}


def _get_max_drop(row: Row, limits: Limits) -> float | None:
    """The default applies only to a score against labels."""
    return limits.max_metric_drop if row.get("labels") == "given" or limits.is_explicit("max_metric_drop") else None


def _check_measurements(row: Row, limits: Limits) -> Iterator[Violation]:
    """One violation for each limit: its worst."""
    # The default drop of 2 points bounds nothing in the units of a plugin's metric.
    is_drop_bounded = row.get("has_known_units") or limits.is_explicit("max_metric_drop")
    is_score_bounded = bool(_get_score_bounds(row, limits)) or (
        is_drop_bounded and _get_max_drop(row, limits) is not None
    )
    worst: dict[str | None, Violation] = {}
    for measurement in row["measurements"]:
        limit = _select_limit(measurement, limits)
        if measurement.get("evidence") == "score" and is_score_bounded and not limits.is_explicit(limit):
            continue
        subject = "{figure} {value:.4g} of output '{output}'{part}".format_map(measurement)
        for violation in _check_bound(limit, getattr(limits, limit), measurement["value"], subject):
            worst[limit] = max(worst.get(limit, violation), violation, key=lambda each: each.error_ratio)
    yield from worst.values()


def _select_limit(measurement: Measurement, limits: Limits) -> str:
    limit = MEASUREMENT_LIMITS[measurement["figure"]]
    keeps_decisions = measurement.get("evidence") == "decisions" and not limits.is_explicit(limit)
    return "min_part_sqnr_db" if limit == "min_centered_sqnr_db" and (measurement["part"] or keeps_decisions) else limit


def _check_layers(layers: Sequence[Row], limits: Limits) -> Iterator[Violation]:
    checked = [layer for layer in layers if layer["tensor"] not in limits.excepts]
    for column, bound in limits.get_layer_minimums().items():
        measured, limit = [layer for layer in checked if layer[column] is not None], f"min_layer_{column}"
        if below := [layer for layer in measured if not layer[column] >= bound]:
            first = f"the first is '{below[0]['tensor']}' with {below[0][column]:.6g}"
            yield Violation(limit, f"{column} is below {bound:g} in {len(below)} of {len(checked)} layers; {first}")
        elif not measured:
            yield Violation(limit, f"a limit is set on the {column} of every layer, but no layer could be compared")


def _check_unmeasured(limit: str, limits: Limits, cause: str) -> Iterator[Violation]:
    if limits.is_explicit(limit):
        yield Violation(limit, f"{limit} is set, but {cause}")


def _check_bound(limit: str, bound: float | None, value: float, subject: str) -> Iterator[Violation]:
    is_minimum = limit.startswith("min_")
    if bound is not None and not (value >= bound if is_minimum else value <= bound):
        message = f"{subject} is {'below' if is_minimum else 'above'} {limit} {bound:.6g}"
        yield Violation(limit, message, _compute_error_ratio(limit, bound, value))


def _compute_error_ratio(limit: str, bound: float, value: float) -> float:
    if limit.endswith("_db"):
        return float(10 ** (min(bound - value, 1000) / 10))
    ideal = 0 if limit.startswith("max_") else 1 if limit == "min_cosine" else 100
    return abs(ideal - value) / max(abs(ideal - bound), 1e-12)
