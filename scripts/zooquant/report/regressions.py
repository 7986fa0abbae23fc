"""Compares a result with its baseline: detects significant regressions, and lists what changed."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from zooquant.config.limits import RESOURCE_COLUMNS, Limits
from zooquant.metrics import paired
from zooquant.metrics.limits import get_score_sign
from zooquant.report.baselines import has_comparable_score
from zooquant.report.history import Result

EXACT_DB = 100  # above this SQNR, only float rounding differs
MIN_LAYER_CHANGE_DB = 0.5
MAX_KEY_COUNT = 5
MAX_NAME_LENGTH = 80  # TFLite's converter joins the names of all the operators that it fused
HASH_DESCRIPTIONS = {
    "model_hash": "model",
    "calibration_hash": "calibration data",
    "evaluation_hash": "evaluation data",
}


class MetricChange(NamedTuple):
    column: str
    title: str
    before: float
    after: float
    change: paired.Change
    sign: int
    tolerance: float | None

    def has_changed(self, direction: int) -> bool:
        """Whether it improved (`direction` 1) or regressed (-1) beyond the tolerance, with statistical significance."""
        size, *bounds = (direction * self.sign * value for value in self.change if value is not None)
        return self.tolerance is not None and round(size, 9) > self.tolerance and all(end > 0 for end in bounds)

    def get_significant_sign(self) -> int:
        """1 if it is better and its interval excludes zero, -1 if it is worse likewise, else 0."""
        _, low, high = self.change
        return 0 if low is None or high is None or low <= 0 <= high else self.sign if low > 0 else -self.sign

    def __str__(self) -> str:
        value, low, high = self.change
        interval = "too few samples for an interval" if low is None else f"95 % interval {low:+.2f} to {high:+.2f}"
        verb = "fell" if value < 0 else "rose"
        return f"{self.title} {verb} from {self.before:.2f} to {self.after:.2f} ({value:+.2f}, {interval})"


class ResourceChange(NamedTuple):
    """These figures are exact, so they need no test of significance."""

    title: str
    before: int
    after: int
    tolerance_percent: float | None

    def has_changed(self, direction: int) -> bool:
        saving = direction * (self.before - self.after)
        return self.tolerance_percent is not None and saving > self.before * self.tolerance_percent / 100

    def __str__(self) -> str:
        return f"{self.title} rose from {self.before} to {self.after}"


class LayerChange(NamedTuple):
    tensor: str
    before_db: float
    after_db: float
    scales: tuple[float | None, float | None]

    def __str__(self) -> str:
        before, after = self.scales
        scale = f", scale {before:.3g} → {after:.3g}" if before and after and abs(after / before - 1) > 0.01 else ""
        name, kept = self.tensor, MAX_NAME_LENGTH // 2
        name = name if len(name) <= MAX_NAME_LENGTH else f"{name[:kept]}…{name[1 - kept :]}"
        return f"'{name}' ({self.before_db:.1f} → {self.after_db:.1f} dB{scale})"


def compare_with_baseline(result: Result, baseline: Result, limits: Limits) -> tuple[dict[str, Any], str | None]:
    """Columns of accuracy.parquet, and the message if the result is a regression."""
    metrics, causes = list(compare_metrics(baseline, result, limits)), dict(list_causes(baseline, result))
    resources = list(_compare_resources(baseline, result, limits))
    figures: list[MetricChange | ResourceChange] = [*metrics, *resources]
    if not figures:
        return {}, None
    regressed, changed_layer = (
        [figure for figure in figures if figure.has_changed(-1)],
        next(iter(list_changed_layers(baseline, result)), None),
    )
    if regressed or any(figure.has_changed(1) for figure in figures):
        change = "regressed" if regressed else "improved"
    else:
        change = "changed" if any(figure.before != figure.after for figure in figures) or changed_layer else "unchanged"
    cause = format_causes(causes)
    columns: dict[str, Any] = {"change": change, "baseline_run": baseline["run"], "causes": list(causes)}
    columns |= {"cause": cause or None, "first_moved_layer": changed_layer.tensor if changed_layer else None}
    columns["resource_changes"] = [
        {"column": column, "before": before, "after": after}
        for column, before, after, _ in resources
        if before != after
    ]
    for metric in metrics:
        columns |= zip((f"{metric.column}_change{end}" for end in ("", "_low", "_high")), metric.change, strict=True)
    if not regressed:
        return columns, None
    reported = {metric.title.removeprefix("typical_"): metric for metric in reversed(regressed)}  # one SQNR is enough
    parts = [" and ".join(map(str, reversed(reported.values()))), f"changed: {cause or 'nothing that is recorded'}"]
    parts += [f"first layer that moved: {changed_layer}"] if changed_layer else []
    return columns, "regression: " + "; ".join(parts)


def compare_metrics(old: Result, new: Result, limits: Limits) -> Iterator[MetricChange]:
    def compare_column(
        column: str, source: str, title: str, sign: int, tolerance: float | None
    ) -> Iterator[MetricChange]:
        before, after, folds = old[source], new.get(source), f"{column}_folds"
        if before is not None and after is not None:
            change = (
                paired.estimate_change(before, after, old[folds], new.get(folds))
                if after != before
                else paired.Change(0)
            )
            yield MetricChange(column, title, before, after, change, sign, tolerance)

    exact = min(old["sqnr_db"] or 0, new.get("sqnr_db") or 0) > EXACT_DB
    tolerance_db = None if exact else limits.max_regression_db
    if has_comparable_score(old, new):
        # PSNR against the float model is equivalent to the SQNR.
        tolerance = tolerance_db if (old["metric"], old["labels"]) == ("psnr", "float") else limits.max_regression
        yield from compare_column("score", "quantized_score", old["metric"], get_score_sign(new), tolerance)
    # One clipped sample can widen the pooled SQNR's interval enough to hide a loss on all other samples.
    for column in ("sqnr_db", "typical_sqnr_db"):
        yield from compare_column(column, column, column, 1, tolerance_db)


def _compare_resources(old: Result, new: Result, limits: Limits) -> Iterator[ResourceChange]:
    for column in RESOURCE_COLUMNS:
        if old[column] is not None and new.get(column) is not None:
            yield ResourceChange(column, old[column], new[column], limits.max_resource_regression)


def format_causes(causes: dict[str, str]) -> str:
    return ", ".join(f"{name} ({detail})" if detail else name for name, detail in causes.items())


def list_causes(old: Result, new: Result) -> Iterator[tuple[str, str]]:
    for column, name in HASH_DESCRIPTIONS.items():
        if old["model_hash"] and new.get("model_hash") and old[column] != new.get(column):
            yield name, ""
    for column, name, placeholder in (("settings", "settings", "default"), ("tools", "tool", "unknown")):
        if old[column] and new.get(column) and old[column] != new[column]:
            before, after = json.loads(old[column]), json.loads(new[column])
            keys = [key for key in before | after if before.get(key, placeholder) != after.get(key, placeholder)]
            descriptions = [
                f"{key}: {before.get(key, placeholder)} → {after.get(key, placeholder)}" for key in keys[:MAX_KEY_COUNT]
            ]
            yield (
                name,
                ", ".join(descriptions)
                + (f" and {len(keys) - MAX_KEY_COUNT} more" if len(keys) > MAX_KEY_COUNT else ""),
            )


def list_changed_layers(old: Result, new: Result) -> list[LayerChange]:
    """The tensors whose SQNR changed by `MIN_LAYER_CHANGE_DB` or more, in order of computation."""
    before, after = (
        {layer["tensor"]: layer for layer in result.get("layer_errors") or () if layer["sqnr_db"] is not None}
        for result in (old, new)
    )
    return [
        LayerChange(tensor, previous["sqnr_db"], layer["sqnr_db"], (previous["scale"], layer["scale"]))
        for tensor, layer in after.items()
        if (previous := before.get(tensor))
        and abs(min(layer["sqnr_db"], EXACT_DB) - min(previous["sqnr_db"], EXACT_DB)) >= MIN_LAYER_CHANGE_DB
    ]
