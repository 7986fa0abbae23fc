"""Builds `Samples` from the data arguments of the Python API: a path, arrays, or an iterable of batches."""

import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zooquant.config.dataset import Dataset
from zooquant.config.preprocess import Preprocess
from zooquant.data.reader import DatasetReader
from zooquant.data.samples import Samples
from zooquant.data.signature import Array, Signature, Tensors
from zooquant.data.transpose import transpose_dataset
from zooquant.errors import ZooError

type PathLike = str | os.PathLike[str]
type Data = PathLike | Mapping[str, PathLike] | Mapping[str, ArrayLike] | Iterable[Mapping[str, ArrayLike]]


def load_samples(
    data: Data,
    signature: Signature,
    preprocess: Preprocess | None,
    directory: str | Path,
    max_count: int | None = None,
    layout: str | None = None,
) -> Samples:
    """Stores `data` in `directory`, which must outlive the result.

    Arrays are saved as an .npz file first, so that they pass the same checks as a file, and `read_labels` finds
    their `labels`. For a model with state, each item of an iterable is one sequence, of any length.
    """
    archive = Path(directory, "data.npz")
    paths = _get_paths(data)
    if signature.state and paths is None and not isinstance(data, Mapping):
        paths = _write_sequences(Path(directory, "data"), data)
    dataset = Dataset.parse({"data": paths or str(archive), "samples": max_count, "layout": layout}, "data")
    if paths is None:
        _write_archive(archive, _to_arrays(data) if isinstance(data, Mapping) else _join_batches(data, signature))
    try:
        return transpose_dataset(DatasetReader(dataset, preprocess, signature), directory)
    except ZooError as error:  # the caller knows the archive as `data`
        raise ZooError(str(error).replace(str(archive), "data")) from error.__cause__


def _get_paths(data: Any) -> str | dict[str, str] | None:
    if isinstance(data, str | os.PathLike):
        return str(Path(data))
    if isinstance(data, Mapping) and data and all(isinstance(path, str | os.PathLike) for path in data.values()):
        return {name: str(Path(path)) for name, path in data.items()}
    return None


def _to_arrays(batch: Any) -> Tensors:
    if not isinstance(batch, Mapping):
        raise ZooError(f"data: expected a mapping of input names to arrays for each batch, not {type(batch).__name__}")
    return {name: to_array(f"data: '{name}'", values) for name, values in batch.items()}


def to_array(subject: str, values: Any) -> Array:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ZooError(f"{subject} is not an array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ZooError(f"{subject} has dtype {array.dtype}, which is not numeric")
    return array


def _iter_items(batches: Any) -> Iterator[Tensors]:
    if isinstance(batches, np.ndarray) or not isinstance(batches, Iterable):
        raise ZooError(
            "data: expected a path, a mapping of input names to arrays, or an iterable of such mappings,"
            f" not {type(batches).__name__}"
        )
    return map(_to_arrays, batches)


def _write_sequences(directory: Path, sequences: Any) -> str:
    directory.mkdir(parents=True, exist_ok=True)
    for index, arrays in enumerate(_iter_items(sequences)):
        _write_archive(directory / f"{index:06}.npz", arrays)
    return str(directory)


def _join_batches(batches: Any, signature: Signature) -> Tensors:
    chunks: dict[str, list[Array]] = {}
    for index, batch in enumerate(_iter_items(batches)):
        arrays = _add_sample_axis(batch, signature)
        if index and arrays.keys() != chunks.keys():
            raise ZooError(f"data: batch {index} has the keys {list(arrays)}, but batch 0 has {list(chunks)}")
        for name, array in arrays.items():
            chunks.setdefault(name, []).append(array.copy())  # a generator may reuse its buffer
            if array.shape[1:] != (expected := chunks[name][0].shape[1:]):
                raise ZooError(
                    f"data: the samples of '{name}' have shape {list(array.shape[1:])} in batch {index},"
                    f" but {list(expected)} in batch 0"
                )
    if not chunks:
        raise ZooError("data: the iterable yields no batches")
    return {name: np.concatenate(chunks.pop(name)) for name in list(chunks)}


def _add_sample_axis(arrays: Tensors, signature: Signature) -> Tensors:
    """A batch is one sample if it has no batch axis, or feeds whole inputs whose first dimensions differ."""
    shapes = {spec.name: spec.shape for spec in signature.inputs}
    if len(shapes) == 1:  # the key of a single input is free, as in an .npz file
        shapes = dict.fromkeys(arrays.keys() - {"labels"}, signature.inputs[0].shape)
    pairs = [(arrays[name].shape, shape) for name, shape in shapes.items() if name in arrays]
    has_batch_axis = len({shape[:1] for shape in shapes.values()}) == 1
    is_one_sample = any(len(actual) < len(shape) for actual, shape in pairs) or (
        not has_batch_axis and all(actual == shape for actual, shape in pairs)
    )
    return {name: array[None] if is_one_sample or not array.ndim else array for name, array in arrays.items()}


def _write_archive(path: Path, arrays: Tensors) -> None:
    """`np.savez` would take an input named `file` for its own parameter."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
