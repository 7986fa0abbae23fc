"""The provenance of a result: hashes of the input files' contents, and the tools' versions."""

import hashlib
import json
import platform
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

import cv2

from zooquant.config.dataset import walk_files
from zooquant.config.model import ModelConfig
from zooquant.data.reader import DatasetReader
from zooquant.data.signature import Signature

LIBRARY_DIRECTORY = Path(__file__).parents[1]
PACKAGES = ("numba", "numpy", "onnx", "onnxruntime")


def collect_provenance(model: ModelConfig, signature: Signature) -> dict[str, str]:
    """Returns columns of accuracy.parquet. File names and modification times do not affect the hashes."""
    parts = {"model": _hash_files(map(Path, model.list_files()))}
    parts |= {
        split: _hash_samples(DatasetReader(dataset, model.preprocess, signature))
        for split, dataset in model.get_datasets().items()
    }
    for labels in map(Path, model.scoring.list_label_files()):
        parts["evaluation"] += _hash_files(walk_files(labels) if labels.is_dir() else [labels])
    return {f"{name}_hash": _combine_hashes(hashes) for name, hashes in parts.items()} | {
        "tools": json.dumps(_get_tool_versions())
    }


def _hash_samples(reader: DatasetReader) -> list[bytes]:
    """Hashes the files of the selected samples, and the labels that a list file assigns them."""
    selected = [column.samples[index] for column in reader.input_readers for index in reader.indices]
    files = dict.fromkeys(sample.file for sample in selected)
    return [*_hash_files(map(Path, files)), *(sample.label.encode() for sample in selected if sample.label)]


def _get_tool_versions() -> dict[str, str]:
    """zooquant's own version is a digest of its code and targets, since it runs from any checkout."""
    files = [*LIBRARY_DIRECTORY.rglob("*.py"), *LIBRARY_DIRECTORY.rglob("*.yaml")]
    code = sorted(file for file in files if not file.is_relative_to(LIBRARY_DIRECTORY / "report"))
    versions = {
        "zooquant": _combine_hashes(_hash_files(code)),
        "python": platform.python_version(),
        "opencv": cv2.__version__,
    }
    return versions | {name: version(name) for name in PACKAGES}


def _hash_files(files: Iterable[Path]) -> list[bytes]:
    digests = []
    for path in filter(Path.is_file, files):
        with open(path, "rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").digest())
    return digests


def _combine_hashes(parts: list[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]
