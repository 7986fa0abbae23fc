"""config.yaml as a whole."""

import difflib
import os
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import Any

from zooquant.config import specs, sweep, tables
from zooquant.config.fields import Names
from zooquant.config.model import ModelConfig
from zooquant.config.report import ReportConfig
from zooquant.config.unused import describe_unused_settings, find_unused_settings
from zooquant.errors import ZooError, format_suggestion
from zooquant.settings import Settings, merge_settings, read_yaml

EXTENSION_PREFIX = "x-"
"""Top-level keys with this prefix are ignored, so that they can hold YAML anchors."""


class Config(Settings):
    defaults: dict[str, Any] | None = None
    """Default values for any model key. A model's own value takes precedence, key by key at every depth."""
    models: dict[str, dict[str, Any]] | None = None
    """One entry per model, by name."""
    tables: list[dict[str, Any]] | None = None
    """MindSpore Lite model lists. Each line of a list is one model."""
    report: ReportConfig = ReportConfig()
    """Settings of the reports and baselines."""
    only: Names = ()
    """The models to run, as `zooquant run MODEL...` sets it. The reports keep the other models' last results."""


@dataclass
class Zoo:
    report: ReportConfig
    models: dict[str, ModelConfig] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    """By model name, a config error that fails only that model's rows."""
    specs: dict[str, dict[int, dict[str, ModelConfig]]] = field(default_factory=dict)
    """The NNAPI specs that run their own cases: by entry, job and name."""
    combinations: dict[str, sweep.Combination] = field(default_factory=dict)
    """By name, the models that a `sweep` generated."""
    kept: set[str] = field(default_factory=set)
    """The names of the models that `only` excludes."""


def load_zoo(files: Iterable[str | Path], overrides: Mapping[str, Any] | None = None) -> Zoo:
    """Later `files` take precedence over earlier ones, and `overrides` over all."""
    content = reduce(merge_settings, [*map(read_yaml, files), dict(overrides or {})])
    config = Config.parse({key: content[key] for key in content if not str(key).startswith(EXTENSION_PREFIX)}, "config")
    defaults = config.defaults or {}
    _check_keys(defaults, "defaults", sweep.ModelEntry.model_fields)
    zoo = Zoo(config.report)
    for name, keys in (config.models or {}).items():
        if not name:
            raise ZooError("models: a model's name cannot be empty")
        if specs.is_spec_entry(keys):
            _add_specs(zoo, name, specs.parse_spec_models(name, keys, defaults), config.models or {})
        else:
            _reject_unused_settings(zoo, _add_model(zoo, name, defaults, keys, f"models.{name}"), keys)
    for entry in config.tables or []:
        _add_table(zoo, entry, {**defaults, "targets": ["dpico"]})
    _reject_unused_defaults(zoo, defaults, config.models or {})
    if not zoo.models and not zoo.specs:
        raise ZooError("the config lists no models")
    zoo.kept = _list_kept_models(zoo, config.only) if config.only else set()
    return zoo


def select_zoo_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the keys of an importing workflow. Near misses stay, so that a misspelt key is still refused."""
    return {key: config[key] for key in config if difflib.get_close_matches(str(key), Config.model_fields, cutoff=0.92)}


def _list_kept_models(zoo: Zoo, selected: Sequence[str]) -> set[str]:
    """The name of a sweep, or of an entry with many specs, selects all of its models."""
    entries = {name: zoo.combinations[name].sweep if name in zoo.combinations else name for name in zoo.models}
    entries |= {name: entry for entry, jobs in zoo.specs.items() for models in jobs.values() for name in models}
    known = {*entries, *entries.values()}
    for name in selected:
        if name not in known:
            raise ZooError(f"the config has no model '{name}'{format_suggestion(name, known)}")
    return {name for name, entry in entries.items() if name not in selected and entry not in selected}


def _add_model(zoo: Zoo, name: str, defaults: Mapping[str, Any], keys: Mapping[str, Any], location: str) -> list[str]:
    """Adds the model, or each combination of its sweep. Returns their names."""
    axes, has_own_sweep = sweep.read_axes(defaults, keys, location), bool(keys.get("sweep"))
    defaults, keys = _drop_sweep(defaults), _drop_sweep(keys)
    combinations = {each.name: each for each in sweep.list_combinations(name, axes, location)} if axes else {}
    models = {
        key: _parse_model(defaults, merge_settings(keys, combination.get_settings()), f"{location}.sweep")
        for key, combination in combinations.items()
    }
    # As with other defaults, a sweep of calibration settings need not apply to a quantized model.
    if not (has_own_sweep and axes) and all(model.keeps_parameters for model in models.values()):
        models, combinations = {name: _parse_model(defaults, keys, location)}, {}
    if duplicates := zoo.models.keys() & {name, *models}:
        raise ZooError(f"{location}: the model '{min(duplicates)}' is given twice")
    zoo.models |= models
    zoo.combinations |= combinations
    for key in models:
        _check_table_files(zoo, key)
    swept = reduce(merge_settings, (each.get_settings() for each in combinations.values()), dict[str, Any]())
    if swept:
        _reject_unused_settings(zoo, list(models), swept)
    return list(models)


def _drop_sweep(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if key != "sweep"}


def _parse_model(defaults: Mapping[str, Any], keys: Mapping[str, Any], location: str) -> ModelConfig:
    """A `max_metric_drop` in `defaults` replaces the built-in default: it applies only to models with labels."""
    model = ModelConfig.parse(merge_settings(defaults, keys), location)
    if "targets" not in keys and model.keeps_parameters:  # `defaults.targets` is for float models
        model = model.model_copy(update={"targets": ("source",)})
    if "max_metric_drop" in (keys.get("limits") or ()):
        return model
    return model.model_copy(update={"limits": model.limits.mark_as_default("max_metric_drop")})


def _check_table_files(zoo: Zoo, name: str) -> None:
    calibration = zoo.models[name].calibration
    for key in ("table", "qtable", "precision") if calibration and not zoo.models[name].keeps_parameters else ():
        path = getattr(calibration, key)
        if calibration and path in calibration.list_table_files() and not os.path.isfile(path):
            zoo.errors[name] = f"calibration.{key}: {path}: no such file"


def _reject_unused_settings(
    zoo: Zoo, names: Sequence[str], provided: Mapping[str, Any], alternatives: Iterable[ModelConfig] = ()
) -> None:
    """Fails the models in `names` if a setting in `provided` affects none of them, nor any of `alternatives`."""
    unused: dict[str, str] | None = None
    for model in chain((zoo.models[name] for name in names), alternatives):
        reasons = find_unused_settings(model, provided)
        unused = reasons if unused is None else {key: unused[key] for key in unused if key in reasons}
        if not unused:
            return
    message = describe_unused_settings(unused or {})
    zoo.errors |= {name: message for name in names if name not in zoo.errors}


def _reject_unused_defaults(zoo: Zoo, defaults: dict[str, Any], entries: Mapping[str, dict[str, Any]]) -> None:
    """A default need not apply to quantized models, nor to a model that overrides the setting that it depends on."""

    def parse_without_overrides() -> Iterator[ModelConfig]:
        for name, keys in entries.items():
            with suppress(ZooError):
                yield ModelConfig.parse(_drop_sweep(merge_settings(keys, defaults)), name)

    names = [name for name, model in zoo.models.items() if not model.keeps_parameters]
    _reject_unused_settings(zoo, names, defaults, parse_without_overrides())


def _add_specs(zoo: Zoo, entry: str, models: dict[str, ModelConfig], entry_names: Container[str]) -> None:
    """For any target but `source`, a spec is treated as an ordinary float model."""
    if duplicates := [name for name in models if name != entry and name in entry_names]:
        raise ZooError(f"models.{entry}: the model '{duplicates[0]}' is given twice")
    zoo.models |= {name: model for name, model in models.items() if "source" not in model.resolve_targets()}
    if source_specs := {
        name: model for name, model in models.items() if "source" in model.targets or name not in zoo.models
    }:
        zoo.specs[entry] = specs.partition_specs(source_specs)


def _add_table(zoo: Zoo, entry: dict[str, Any], defaults: dict[str, Any]) -> None:
    _check_keys(entry, "tables", [*tables.ModelTable.model_fields, *sweep.ModelEntry.model_fields])
    table = tables.ModelTable.parse(
        {key: entry[key] for key in entry if key in tables.ModelTable.model_fields}, "tables"
    )
    shared = {key: entry[key] for key in entry if key in sweep.ModelEntry.model_fields}

    def add_line(name: str, line: str, location: str) -> list[str]:
        return _add_model(zoo, name, merge_settings(defaults, tables.parse_model_keys(table, line)), shared, location)

    previous_count, sweep_names = len(zoo.models), {each.sweep for each in zoo.combinations.values()}
    for line_number, line in tables.read_model_lines(table):
        location = f"{table.file}, line {line_number}"
        name = tables.parse_model_name(line) or location
        if name in zoo.models or name in sweep_names:
            raise ZooError(f"{location}: the model '{name}' is given twice")
        try:
            add_line(name, line, name)
        except ZooError as error:
            names = add_line(name, "unreadable", "tables")  # raises if the entry itself is at fault
            zoo.errors |= dict.fromkeys(names, f"{location}: {error}")
    _reject_unused_settings(zoo, list(zoo.models)[previous_count:], shared)


def _check_keys(keys: Iterable[str], location: str, known_keys: Iterable[str]) -> None:
    for key in keys:
        if key not in known_keys:
            raise ZooError(f"{location}: unknown key '{key}'{format_suggestion(key, known_keys)}")
