"""Matches labels to samples by file name."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from zooquant.config.dataset import is_sample_file, normalize_file_name
from zooquant.data.samples import Sample
from zooquant.errors import ZooError

PathParts = tuple[str, ...]


class LabelIndex[T]:
    """Matches by the longest common path suffix. Case and file extensions only break ties."""

    def __init__(self, source: Path, named_labels: Iterable[tuple[str, T]], samples: Sequence[Sample]) -> None:
        self.source = source
        self.labels: dict[PathParts, list[tuple[str, PathParts, T]]] = {}
        for name, label in named_labels:
            parts = _split_path(name)
            for suffix in _list_suffixes(parts):
                self.labels.setdefault(suffix, []).append((name, parts, label))
        paths = (_split_path(os.path.abspath(sample.file)) for sample in samples)
        self.directories = {ancestor for parts in paths for ancestor in enumerate(reversed(parts[:-1]), 1)}
        """The samples' ancestor directories, as (distance from the file, name)."""

    def find(self, sample: Sample) -> T | None:
        suffix = next(
            (suffix for suffix in _list_suffixes(_split_path(os.path.abspath(sample.file))) if suffix in self.labels),
            (),
        )
        # `cat/1.jpg` is not the label of `dog/1.jpg`, if there are samples in `cat` too.
        matches = [
            (name, label)
            for name, parts, label in self.labels.get(suffix, [])
            if parts == suffix or (len(suffix), parts[-len(suffix) - 1]) not in self.directories
        ]
        labels = [label for name, label in matches if Path(name).name == Path(sample.file).name]
        labels = labels or [label for _, label in matches]
        if any(not np.array_equal(labels[0], other) for other in labels[1:]):  # type: ignore[arg-type]
            raise ZooError(f"{self.source}: several labels fit {sample}: {', '.join(name for name, _ in matches[:3])}")
        return labels[0] if labels else None

    def __getitem__(self, sample: Sample) -> T:
        if (label := self.find(sample)) is None:
            raise ZooError(f"{self.source}: no label for {sample}")
        return label


def _split_path(name: str) -> PathParts:
    stem = os.path.splitext(name)[0] if is_sample_file(name) or name.lower().endswith(".txt") else name
    return tuple(normalize_file_name(stem).replace("\\", "/").split("/"))


def _list_suffixes(parts: PathParts) -> list[PathParts]:
    return [parts[start:] for start in range(len(parts))]
