"""Validates the API's keyword arguments as the config entry of one model."""

import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from zooquant.config.calibration import Calibration
from zooquant.config.evaluation import Evaluation
from zooquant.config.model import OPTION_CLASSES, ModelConfig
from zooquant.config.source import ModelSource
from zooquant.config.unused import describe_unused_settings, find_unused_settings
from zooquant.errors import ZooError, format_suggestion
from zooquant.settings import merge_settings

type Entry = dict[str, Any]

KEYWORDS = {
    "load_model": {*ModelSource.model_fields, "preprocess"} - {"model"},
    "quantize_model": {*Calibration.model_fields, *OPTION_CLASSES, "target", "limits", "evaluation"} - {"data"},
    "compare_models": {*Evaluation.model_fields, "limits", "expected", "dump"} - {"data"},
}
SECTION_OWNERS = {"calibration": "quantize_model", "evaluation": "compare_models"}
DATA_PLACEHOLDER = {"data": "data"}
"""The config requires a path for each data set, but the API passes the samples separately."""


def check_keywords(function_name: str, keywords: Collection[str]) -> None:
    for key in keywords:
        if key in KEYWORDS[function_name]:
            continue
        if key in SECTION_OWNERS:
            hint = f"; pass its keys as keywords of {SECTION_OWNERS[key]}"
        elif owner := next((name for name, keys in KEYWORDS.items() if key in keys), None):
            hint = f"; it belongs to {owner}"
        else:
            hint = format_suggestion(key, sorted(KEYWORDS[function_name]))
        raise ZooError(f"{function_name}: unknown keyword '{key}'{hint}")


def check_type(name: str, value: object, *expected_types: type) -> None:
    if not isinstance(value, expected_types):
        expected = " or ".join(expected_type.__name__ for expected_type in expected_types)
        raise ZooError(f"{name}: expected a {expected}, not {type(value).__name__}")


def to_yaml_value(value: Any) -> Any:
    """A deep copy in the types that a YAML file gives."""
    if isinstance(value, Mapping):
        return {key: to_yaml_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(to_yaml_value, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def extend_entry(function_name: str, entry: Entry, keys: Entry) -> tuple[Entry, ModelConfig]:
    """Merges `keys` into a copy of `entry` and validates it. Keys whose value is None are omitted."""
    provided = to_yaml_value({key: value for key, value in keys.items() if value is not None})
    entry = merge_settings(entry, provided)
    splits = ["calibration", "evaluation"] if "evaluation" in entry else ["calibration"]
    config = ModelConfig.parse(merge_settings(dict.fromkeys(splits, DATA_PLACEHOLDER), entry), function_name)
    if unused := find_unused_settings(config, provided):
        raise ZooError(describe_unused_settings(unused))
    return entry, config
