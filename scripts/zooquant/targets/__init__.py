"""A chip's arithmetic, as data. Each YAML file in a directory of `zooquant/backends/` is a built-in target."""

import importlib
from functools import cache
from pathlib import Path
from typing import Any

from zooquant.errors import ZooError, format_suggestion
from zooquant.settings import merge_settings, read_yaml
from zooquant.targets.schema import Activations, BackendStep, Target, Weights

__all__ = ["Activations", "BackendStep", "Target", "Weights"]

BUILT_IN = Path(__file__).parents[1] / "backends"
ARITHMETIC_KEYS = {"activations", "rounding", "recipes", "fuse", "same_scale", "fixed_ranges", "formats"}
"""A file that changes one no longer describes its parent's runtime, so it does not inherit a verified back end."""
RUNTIME_KEYS = {"backend", "uniform_types"}


@cache
def list_target_classes() -> dict[str, type[Target]]:
    """By back end: the `TARGET` of each directory's `__init__.py`."""
    names = sorted(path.parent.name for path in BUILT_IN.glob("*/__init__.py"))
    return {name: getattr(importlib.import_module(f"zooquant.backends.{name}"), "TARGET", Target) for name in names}


@cache
def load_target(reference: str) -> Target:
    """A built-in target by name, or a user's by the path of its YAML file."""
    path, classes = _find_file(reference, Path()), list_target_classes()
    description = _read_description(path, ())
    # A key that only one back end defines selects it.
    extra_keys = description.keys() - Target.model_fields.keys()
    owners = [name for name, target_class in classes.items() if extra_keys & target_class.model_fields.keys()]
    backend = description.get("backend")
    backend = owners[0] if owners and backend not in owners else backend
    if backend is not None and backend not in list(classes):
        raise ZooError(f"{path}: unknown backend '{backend}'{format_suggestion(str(backend), classes)}")
    return classes.get(backend or "", Target).parse(description | {"name": path.stem, "backend": backend}, str(path))


def list_built_in_targets() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*/*.yaml"))


def _find_file(reference: str, directory: Path) -> Path:
    if reference.endswith((".yaml", ".yml")):
        return directory / reference
    if reference not in (names := list_built_in_targets()):
        raise ZooError(f"unknown target '{reference}'{format_suggestion(reference, names)}")
    return next(BUILT_IN.glob(f"*/{reference}.yaml"))


def _read_description(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        raise ZooError(f"{path}: a target cannot extend itself")
    description = read_yaml(path)
    if "extends" not in description:
        return description
    parent = _read_description(_find_file(str(description.pop("extends")), path.parent), (*children, path.resolve()))
    parent_class = list_target_classes().get(parent.get("backend") or "", Target)
    if parent_class.is_verified and description.keys() & ARITHMETIC_KEYS and "backend" not in description:
        parent = {key: parent[key] for key in parent.keys() & Target.model_fields.keys() - RUNTIME_KEYS}
    return merge_settings(parent, description)
