"""A data set as `transpose` stores it: one memory-mapped array per input, and an index."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from zooquant.data.signature import Array, Input, StateInput, Tensors
from zooquant.progress import log_progress
from zooquant.settings import Settings

INDEX_FILE = "index.json"
STEPS_PER_MAPPING = 32  # mapping a file costs more than a step of a small model


class Placement(NamedTuple):
    """The image's bounding box in the network's input, in fractions of the input size."""

    left: float = 0
    top: float = 0
    width: float = 1
    height: float = 1


class Normalization(Settings):
    scale: tuple[float, ...]
    offset: tuple[float, ...]
    channels_last: bool
    subtracts_first: bool = False
    """`(x - offset / scale) * scale`, which rounds differently."""
    follows_mean_image: bool = False
    """Whether the stored values are pixels less `mean_file`."""

    def apply(self, pixels: Array) -> Array:
        shape = (-1,) if self.channels_last else (-1, 1, 1)
        values = pixels.astype(np.float32)
        if self.subtracts_first:
            values -= np.divide(self.offset, self.scale).astype(np.float32).reshape(shape)
            return values * np.array(self.scale, np.float32).reshape(shape)
        values *= np.array(self.scale, np.float32).reshape(shape)
        values -= np.array(self.offset, np.float32).reshape(shape)
        return values


class Ordinal(NamedTuple):
    """A sample's position in the whole data set, before `samples` selects a subset."""

    offset: int
    sample_count: int
    is_ambiguous: bool
    """Whether sorting the files by name and by number gives different orders."""


class Sample(NamedTuple):
    file: str
    position: int | None = None
    """The index in a file that contains several samples."""
    label: str | None = None
    """The class text from a list file."""
    placement: Placement = Placement()
    line: str | None = None
    """The list file and line number that named the sample."""
    ordinal: Ordinal | None = None
    step_count: int | None = None
    """None unless the sample is a sequence."""

    def __str__(self) -> str:
        return self.file if self.position is None else f"{self.file}[{self.position}]"

    def is_last_step(self, step: int) -> bool:
        return step + 1 >= (self.step_count or 1)


def assign_ordinals(samples: Sequence[Sample]) -> list[Sample]:
    files = list(dict.fromkeys(sample.file for sample in samples if not sample.line))  # a list file states the order
    by_number = sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file))
    is_ambiguous = files != by_number
    return [
        sample._replace(ordinal=Ordinal(offset, len(samples), is_ambiguous)) for offset, sample in enumerate(samples)
    ]


class SampleIndex(Settings):
    inputs: tuple[Input, ...]
    normalizations: dict[str, Normalization]
    batch_size: int
    """The number of samples per model invocation."""
    samples: tuple[Sample, ...]
    outliers: tuple[int, ...] = ()
    """Indices of the samples whose peak magnitude far exceeds the other samples'."""
    state: tuple[StateInput, ...] = ()


@dataclass(frozen=True)
class Batch:
    """The inputs of one model invocation. A partial batch is padded with repeats, which `trim` removes."""

    feeds: Tensors
    samples: Sequence[Sample]
    size: int
    step: int = 0
    """The position in a sequence. Only the feeds of step 0 include the state: see `zooquant.ir.state`."""

    def trim(self, tensor: Array) -> Array:
        if len(self.samples) == self.size or tensor.ndim == 0 or len(tensor) % self.size:
            return tensor
        return tensor[: len(tensor) // self.size * len(self.samples)]

    def split(self, tensors: Tensors) -> list[Tensors]:
        """Splits untrimmed tensors by sample. A tensor without a batch axis is repeated for each sample."""

        def get_sample_slice(tensor: Array, index: int) -> Array:
            is_shared = self.size == 1 or tensor.ndim == 0 or len(tensor) % self.size
            return tensor if is_shared else np.split(tensor, self.size)[index]

        return [
            {name: get_sample_slice(tensors[name], index) for name in tensors} for index in range(len(self.samples))
        ]


class Samples:
    """A sample is one row of the arrays; a sequence is one row per step."""

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory)
        self.index = SampleIndex.model_validate_json((self.directory / INDEX_FILE).read_bytes())

    def __len__(self) -> int:
        return len(self.index.samples)

    @property
    def has_sequences(self) -> bool:
        return self.index.samples[0].step_count is not None

    @property
    def row_count(self) -> int:
        return self._first_rows[-1]

    def get_rows(self, index: int) -> range:
        return range(*self._first_rows[index : index + 2])

    def get_inlier_indices(self) -> list[int]:
        """The indices of the samples that calibration may use: all but the outliers."""
        return [index for index in range(len(self)) if index not in self.index.outliers]

    def select_shard(self, indices: Sequence[int], shard: int, shard_count: int) -> Sequence[int]:
        """One shard's contiguous range of whole batches, so that sharding does not change the batches."""
        count = -(-len(indices) // self.index.batch_size)
        start, end = (-(-count * edge // shard_count) * self.index.batch_size for edge in (shard, shard + 1))
        return indices[start:end]

    def iter_batches(self, indices: Sequence[int] | None = None) -> Iterator[Batch]:
        """Yields batches of the samples at `indices`, by default all; for a sequence, one batch per step."""
        indices, size = range(len(self)) if indices is None else indices, self.index.batch_size
        if self.has_sequences:
            steps = (batch for index in indices for batch in self.iter_steps(self.get_rows(index)))
            return log_progress(steps, sum(len(self.get_rows(index)) for index in indices), "steps")
        starts = range(0, len(indices), size)
        batches = (self.load_batch(indices[start : start + size]) for start in starts)
        return log_progress(batches, len(starts), "batches" if size > 1 else "samples")

    def iter_steps(self, rows: range) -> Iterator[Batch]:
        for start in range(0, len(rows), STEPS_PER_MAPPING):
            arrays = self.map_arrays()
            yield from (self._create_batch(arrays, [row]) for row in rows[start : start + STEPS_PER_MAPPING])

    def iter_first_sample(self) -> Iterator[Tensors]:
        """The feeds of the first batch, or of each step of the first sequence."""
        return (batch.feeds for batch in self.iter_batches(range(min(self.index.batch_size, len(self)))))

    def load_batch(self, rows: Sequence[int]) -> Batch:
        return self._create_batch(self.map_arrays(), rows)

    def load_first_feeds(self) -> Tensors:
        return self.load_batch(range(min(self.index.batch_size, len(self)))).feeds

    @cached_property
    def _first_rows(self) -> list[int]:
        return list(accumulate((sample.step_count or 1 for sample in self.index.samples), initial=0))

    def _create_batch(self, arrays: Sequence[Array], rows: Sequence[int]) -> Batch:
        padded_rows = [rows[min(position, len(rows) - 1)] for position in range(self.index.batch_size)]
        feeds = {
            input_spec.name: self._to_tensor(input_spec, np.asarray(array)[padded_rows])
            for input_spec, array in zip(self.index.inputs, arrays, strict=True)
        }
        indices = [bisect_right(self._first_rows, row) - 1 for row in rows]
        if not (step := rows[0] - self._first_rows[indices[0]]):
            feeds |= {state.name: state.create_initial_value() for state in self.index.state}
        return Batch(feeds, [self.index.samples[index] for index in indices], self.index.batch_size, step)

    def map_arrays(self) -> list[Array]:
        """Mapped on each call, so that pages already read do not accumulate in resident memory."""
        return [np.load(self.directory / f"{index}.npy", mmap_mode="r") for index in range(len(self.index.inputs))]

    def _to_tensor(self, input_spec: Input, values: Array) -> Array:
        if input_spec.name in self.index.normalizations:
            values = self.index.normalizations[input_spec.name].apply(values)
            if np.dtype(input_spec.dtype).kind in "iu":
                values = values.round().clip(np.iinfo(input_spec.dtype).min, np.iinfo(input_spec.dtype).max)
        return values.astype(input_spec.dtype, copy=False).reshape(input_spec.shape)
