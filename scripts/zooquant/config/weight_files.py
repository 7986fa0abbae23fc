"""Caffe and Paddle keep a model's structure in one file and its weights in another."""

import os
from pathlib import Path

RANDOM = "random"
"""As `weights`: seeded random values, for a Caffe topology that has no weights file."""
WEIGHT_SUFFIXES = {"caffe": ".caffemodel", "paddle": ".pdiparams"}
PADDLE_V1_NAMES = ("__model__", "model")


def find_structure_file(model: str) -> str:
    """Resolves a Paddle directory, a caffemodel, or a Caffe name without a suffix; any other `model` is unchanged."""
    path = Path(model)
    if os.path.isdir(path):
        programs = [
            file for pattern in (*PADDLE_V1_NAMES, "*.pdmodel") for file in path.glob(pattern) if file.is_file()
        ]
        programs = programs or [file.with_suffix(".json") for file in path.glob("*.pdiparams")]
        return str(programs[0]) if len(programs) == 1 else model
    if path.suffix == ".caffemodel":
        return str(path.with_suffix(".prototxt"))
    lacks_suffix = not os.path.exists(path) and any(
        os.path.exists(model + suffix) for suffix in (".prototxt", ".caffemodel")
    )
    return f"{model}.prototxt" if lacks_suffix else model


def find_default_weights(structure: str, format: str) -> str:
    """The file with the same stem. Paddle's `__model__` may instead have one file per parameter in its directory."""
    path = Path(structure.removesuffix(".txt"))
    if path.name in PADDLE_V1_NAMES:
        return str(next(filter(Path.is_file, map(path.with_name, ("__params__", "params"))), path.parent))
    return str(path.with_suffix(WEIGHT_SUFFIXES[format]))


def list_weight_files(weights: str | None) -> list[str]:
    """Only files that exist, since a model without weights needs none."""
    if weights is None or weights == RANDOM or not os.path.exists(weights):
        return []
    return sorted(map(str, filter(Path.is_file, Path(weights).iterdir()))) if os.path.isdir(weights) else [weights]
