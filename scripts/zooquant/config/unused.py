"""Finds settings that can have no effect on a model, so that they are refused instead of ignored."""

from collections.abc import Iterator, Mapping
from typing import Any

from zooquant.config.calibration import QuantizationSettings
from zooquant.config.limits import RESOURCE_COLUMNS
from zooquant.config.model import OPTION_CLASSES, ModelConfig
from zooquant.config.preprocess import AUDIO_KEYS, Preprocess
from zooquant.config.quantized import is_quantized
from zooquant.config.weight_files import WEIGHT_SUFFIXES
from zooquant.targets import list_built_in_targets, load_target

TASK_KEYS = {"ignore_label": "segmentation", "peak": "restoration", "border": "restoration", "detection": "detection"}
TASK_KEYS |= {"threshold": "binary", "blank": "ctc", "alphabet": "ctc"}


def find_unused_settings(model: ModelConfig, provided: Mapping[str, Any]) -> dict[str, str]:
    """By dotted key, why each setting in `provided`, a part of the model's config entry, has no effect."""
    return {key: reason for key, reason in _list_inapplicable_keys(model) if _is_provided(provided, key)}


def describe_unused_settings(reasons: Mapping[str, str]) -> str:
    return "; ".join(f"{key} has no effect: {reason}" for key, reason in reasons.items())


def _is_provided(settings: Any, dotted_key: str) -> bool:
    for key in dotted_key.split("."):
        settings = settings.get(key) if isinstance(settings, Mapping) else None
    return settings not in (None, [], {})


def _list_inapplicable_keys(model: ModelConfig) -> Iterator[tuple[str, str]]:
    for prefix, source in (("", model), ("reference.", model.reference)):
        if source and source.format and source.format not in WEIGHT_SUFFIXES:
            yield f"{prefix}weights", f"a model of format {source.format} has no separate weights file"
    targets = model.resolve_targets()
    option_classes = {target.options_class for name, target in targets.items() if name != "source"}
    for key, options_class in OPTION_CLASSES.items():
        if options_class not in option_classes:
            reason = f"none of the model's targets uses the back end '{key}'"
            yield key, f"{reason}; target 'source' is the unchanged file" if "source" in targets else reason
    if "source" not in targets:
        yield "dumps.source", "'source' is none of this model's targets"
    for column in RESOURCE_COLUMNS:
        if not any(column in target.resource_columns for target in targets.values()):
            yield f"limits.max_{column}", f"none of the model's targets measures {column}"
    if model.reference or is_quantized(model.model, model.format):
        reason = "the model is already quantized, and runs with its own parameters"
        if set(model.targets) != {"source"} and list(targets) == ["source"]:
            usable = [name for name in list_built_in_targets() if load_target(name).imports_parameters]
            yield "targets", f"{reason} on the targets source, {', '.join(usable)}"
        yield from ((f"calibration.{key}", reason) for key in QuantizationSettings.model_fields)
    elif model.calibration:
        yield from ((f"calibration.{key}", reason) for key, reason in _list_calibration_keys(model, model.calibration))
    for key, task in TASK_KEYS.items():
        if model.scoring.kind != task:
            yield f"evaluation.{key}", f"it needs 'task: {task}'"
    if model.scoring.detection and model.scoring.detection.head != "yolov3":
        for key in ("anchors", "scale_xy"):
            yield f"evaluation.detection.{key}", "it needs 'head: yolov3'"
    preprocess = model.preprocess
    if preprocess and preprocess.sample_rate:
        for key in (key for key in Preprocess.model_fields if key not in AUDIO_KEYS):
            yield f"preprocess.{key}", "it is for images, and 'sample_rate' for audio"
    if preprocess and not preprocess.keep_aspect_ratio and preprocess.keep_ratio_mode != "letterbox":
        yield "preprocess.keep_ratio_mode", "it needs 'keep_aspect_ratio: true'"


def _list_calibration_keys(model: ModelConfig, method: QuantizationSettings) -> Iterator[tuple[str, str]]:
    reads_tables = [target.reads_vendor_tables for target in model.resolve_targets().values()]
    if not any(reads_tables):
        for key in ("table", "qtable"):
            yield key, f"only CV18xx targets read it, and the targets are {', '.join(model.resolve_targets())}"
    elif method.table:
        if method.searches_precision:
            yield "precision", "'table' fixes the ranges, so nothing is searched; use 'qtable' or 'overrides'"
        if all(reads_tables) and method.method not in ("auto", "minmax"):
            yield "method", "'table' fixes the ranges, and tensors that it lacks get min/max ranges"
    if method.method != "percentile":
        yield "percentile", f"it needs 'method: percentile', and the method is '{method.method}'"
    if not method.searches_precision:
        yield "max_wide_share", "it needs 'precision: auto'"
