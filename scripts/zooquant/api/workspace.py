"""What every API call sets up: a temporary directory, its samples, and progress messages."""

import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from zooquant import progress
from zooquant.config.dataset import Dataset
from zooquant.config.preprocess import Preprocess
from zooquant.data import loading
from zooquant.data.samples import Samples
from zooquant.data.signature import Array, Signature
from zooquant.errors import ZooError

type Data = loading.Data | NDArray[np.generic] | Iterable[NDArray[np.generic]]


class DetachedSamples(Samples):
    """Samples that outlive their directory: a memory-mapped file stays readable after it is unlinked."""

    def __init__(self, samples: Samples) -> None:
        self.directory = samples.directory
        self._arrays = samples.map_arrays()
        renamed = (item._replace(file=strip_directory(item.file, self.directory)) for item in samples.index.samples)
        self.index = samples.index.model_copy(update={"samples": tuple(renamed)})

    def map_arrays(self) -> list[Array]:
        return self._arrays


@contextmanager
def open_workspace(function_name: str, shows_progress: bool) -> Iterator[Path]:
    """Yields a temporary directory. Progress goes to stderr, unless the application has configured logging."""
    handler, previous_level = logging.StreamHandler(), progress.logger.level
    handler.setFormatter(logging.Formatter(f"{function_name}: %(message)s"))
    progress.logger.setLevel(logging.INFO if shows_progress else logging.WARNING)
    if not progress.logger.hasHandlers():
        progress.logger.addHandler(handler)
    try:
        # As in a job, since BLAS's thread count changes the order of float sums, and so the rounded weights.
        with tempfile.TemporaryDirectory(prefix="zooquant-") as directory, threadpool_limits(1, "blas"):
            try:
                yield Path(directory)
            except ZooError as error:
                error.args = (strip_directory(str(error), Path(directory)),)
                raise
    finally:
        progress.logger.removeHandler(handler)
        progress.logger.setLevel(previous_level)


def strip_directory(text: str, directory: Path) -> str:
    """Replaces the temporary files that hold the caller's arrays with the names of the arguments."""
    for file_name in ("data.npz", "labels.npy"):
        text = text.replace(os.fspath(directory / file_name), Path(file_name).stem)
    return text.replace(f"{directory}{os.sep}", "")


def load_samples(
    data: Data, signature: Signature, preprocess: Preprocess | None, directory: Path, dataset: Dataset | None = None
) -> Samples:
    """`dataset` gives `samples` and `layout`."""
    max_count, layout = (dataset.samples, dataset.layout) if dataset else (None, None)
    return loading.load_samples(_name_arrays(data, signature), signature, preprocess, directory, max_count, layout)


def _name_arrays(data: Any, signature: Signature) -> Any:
    """An array without a name, as the data or as one of its batches, feeds the model's only input."""
    if len(signature.inputs) > 1 or isinstance(data, str | Mapping) or not isinstance(data, Iterable):
        return data
    name = signature.inputs[0].name
    if hasattr(data, "__array__"):
        return {name: data}
    return ({name: batch} if hasattr(batch, "__array__") else batch for batch in data)
