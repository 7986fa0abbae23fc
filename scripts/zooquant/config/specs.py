"""Entries that name NNAPI specs. Each spec is a model with the target `source`, and many share one job."""

import glob
import math
import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zooquant.config.model import ModelConfig
from zooquant.settings import merge_settings

SPEC_SUFFIX = ".mod.py"
SPECS_PER_JOB = 100  # a few seconds, beside a second or two of start-up


def is_spec_entry(keys: Mapping[str, Any]) -> bool:
    return str(keys.get("model")).lower().endswith(SPEC_SUFFIX)


def parse_spec_models(entry: str, keys: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, ModelConfig]:
    """A spec defines its own data and types, so only `limits` is taken from `defaults`."""
    entry_keys, models = merge_settings({"targets": ["source"], "limits": defaults.get("limits", {})}, keys), {}
    for name, file in _expand_pattern(entry, os.path.expanduser(str(keys["model"]))).items():
        models[name] = ModelConfig.parse(
            merge_settings({"calibration": {"data": file}}, entry_keys) | {"model": file}, f"models.{entry}"
        )
    return models


def partition_specs(models: Mapping[str, ModelConfig]) -> dict[int, dict[str, ModelConfig]]:
    """Partitions by a checksum of the name, so that adding a spec rarely moves others to another job."""
    job_count, partitions = math.ceil(len(models) / SPECS_PER_JOB), dict[int, dict[str, ModelConfig]]()
    for name, model in models.items():
        partitions.setdefault(zlib.crc32(os.fsencode(name)) % job_count, {})[name] = model
    return partitions


def _expand_pattern(entry: str, pattern: str) -> dict[str, str]:
    """Paths by model name. A pattern without a match is returned unchanged, and fails as a missing file."""
    wildcard = None if os.path.exists(pattern) else re.search(r"[*?[]", pattern)
    matches = sorted(set(glob.glob(pattern, recursive=True))) if wildcard else []
    if not wildcard or not matches:
        return {entry: pattern}
    root = os.path.dirname(pattern[: wildcard.start()]) or "."
    return {f"{entry}/{Path(os.path.relpath(file, root)).as_posix()[: -len(SPEC_SUFFIX)]}": file for file in matches}
