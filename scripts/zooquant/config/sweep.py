"""Expands a model's `sweep` into one model per combination of the swept values."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, get_origin

import yaml

from zooquant import sizes
from zooquant.config.model import ModelConfig
from zooquant.errors import ZooError
from zooquant.settings import merge_settings

MAX_VALUE_LENGTH = 48  # of one value in a combination's name

type Axes = dict[str, list[Any]]
"""By dotted key, the values to try."""


class ModelEntry(ModelConfig):
    """A model's entry as users write it, for the JSON Schema. `sweep` is expanded before an entry is parsed."""

    sweep: dict[str, list[Any] | dict[str, Any] | None] | None = None
    """By dotted model key, a list of values. Each combination gives one row per target."""


@dataclass(frozen=True)
class Combination:
    sweep: str
    """The name of the model that has the `sweep`."""
    values: dict[str, Any]
    """By dotted key."""

    @property
    def name(self) -> str:
        """Depends on neither the order of the keys nor the other combinations, so history can refer to it."""
        return f"{self.sweep}@" + ",".join(f"{key}={_format_value(self.values[key])}" for key in sorted(self.values))

    def get_settings(self) -> dict[str, Any]:
        """The values as nested model keys."""
        nested = (
            reduce(lambda value, key: {key: value}, reversed(_split_key(key)), self.values[key])
            for key in sorted(self.values)
        )
        return reduce(merge_settings, nested, {})

    def format_config(self) -> str:
        """The lines that select this combination, in place of `sweep` in the model's entry."""
        return yaml.safe_dump(self.get_settings(), default_flow_style=False, allow_unicode=True, width=math.inf)


def read_axes(defaults: Mapping[str, Any], keys: Mapping[str, Any], location: str) -> Axes:
    """A model's own value for a key takes precedence over a sweep of that key in `defaults`."""
    inherited = {} if keys.get("sweep", {}) is None else dict(_flatten_axes(defaults.get("sweep"), "defaults.sweep"))
    axes = {key: values for key, values in inherited.items() if not _has_key(keys, key)}
    axes |= _flatten_axes(keys.get("sweep"), f"{location}.sweep")
    return {key: values for key, values in axes.items() if values is not None}


def list_combinations(name: str, axes: Axes, location: str) -> list[Combination]:
    if (count := math.prod(map(len, axes.values()))) > sizes.MAX_SWEEP_COMBINATIONS:
        raise ZooError(
            f"{location}.sweep: has {count:,} combinations, over the limit of {sizes.MAX_SWEEP_COMBINATIONS:,}"
        )
    for key, values in axes.items():
        if len(set(map(_format_value, values))) < len(values):
            raise ZooError(f"{location}.sweep.{key}: a value is given twice")
    return [Combination(name, dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values())]


def _flatten_axes(sweep: Any, location: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Accepts `calibration: {method: [...]}` as well as `calibration.method: [...]`."""
    if sweep is not None and not isinstance(sweep, dict):
        raise ZooError(f"{location}: expected a mapping such as {{calibration.method: [minmax, auto]}}")
    for key, values in (sweep or {}).items():
        if isinstance(values, dict):
            yield from _flatten_axes(values, location, f"{prefix}{key}.")
        elif values is None or (isinstance(values, list) and values):
            yield f"{prefix}{key}", values
        else:
            raise ZooError(f"{location}.{prefix}{key}: expected a list of one or more values")


def _split_key(key: str) -> list[str]:
    """The keys of a mapping such as `shapes` are tensor names, which may contain dots."""
    field = ModelConfig.model_fields.get(key.partition(".")[0])
    return key.split(".", 1 if field and get_origin(field.annotation) is dict else -1)


def _has_key(settings: Any, key: str) -> bool:
    for part in _split_key(key):
        if not isinstance(settings, Mapping) or part not in settings:
            return False
        settings = settings[part]
    return True


def _format_value(value: Any) -> str:
    text = value
    if not isinstance(value, str):
        text = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=math.inf).strip()[1:-1]
        text = text.replace(", ", ",").replace(": ", ":")
    if len(text) <= MAX_VALUE_LENGTH:
        return str(text)
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
    return f"{digest}~{text[9 - MAX_VALUE_LENGTH :]}"  # the end of a path is its informative part
