"""Reads any form of `data` as a sequence of samples for a model's inputs."""

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache, partial
from pathlib import Path

import numpy as np

from zooquant.config.dataset import (
    ARRAY_EXTENSIONS,
    AUDIO_EXTENSIONS,
    IMAGE_EXTENSIONS,
    RAW_FILE_PATTERN,
    Dataset,
    Entry,
    list_entries,
)
from zooquant.config.preprocess import Preprocess
from zooquant.data import arrays
from zooquant.data.audio import AudioFramer
from zooquant.data.images import ImagePreprocessor
from zooquant.data.quantized import adjust_normalization, dequantize_sample, with_storage_dtype
from zooquant.data.samples import Normalization, Placement, Sample, assign_ordinals
from zooquant.data.signature import Array, Input, Signature
from zooquant.errors import ZooError, wrap_parse_errors


class InputReader:
    """The samples of one input."""

    def __init__(
        self,
        input_spec: Input,
        entries: list[Entry],
        input_index: int,
        input_count: int,
        layout: str | None,
        preprocess: Preprocess | None,
    ) -> None:
        """`entries` provides `input_count` inputs, of which `input_spec` has the index `input_index`."""
        self.input_spec, self.layout, self.preprocess = input_spec, layout, preprocess
        self.samples: list[Sample] = []
        for entry in entries:
            shared = len(entry.files) == 1 and arrays.is_array_file(entry.files[0])
            if len(entry.files) != input_count and not shared:
                raise ZooError(
                    f"{entry.files[0]}: a sample of {len(entry.files)} files, but the model has {input_count} inputs"
                )
            self.samples.append(
                Sample(str(entry.files[0 if shared else input_index]), label=entry.label, line=entry.line)
            )
        is_only_input = len(entries[0].files) == input_count
        self._load_array: Callable[[Path], Array] = lru_cache(1)(
            partial(arrays.load_array, input_spec=input_spec, is_only_input=is_only_input)
        )
        first = Path(self.samples[0].file)
        self.is_image = first.suffix.lower() in IMAGE_EXTENSIONS or bool(
            preprocess
            and not preprocess.sample_rate
            and first.suffix.lower() in ARRAY_EXTENSIONS
            and len(input_spec.shape) == 4
        )
        if len(entries) == 1 and arrays.is_array_file(first):
            with wrap_parse_errors(first):
                if self._has_sample_axis(self._load_array(first)):
                    self.samples = [Sample(str(first), position) for position in range(len(self._load_array(first)))]

    @cached_property
    def image_preprocessor(self) -> ImagePreprocessor:
        return ImagePreprocessor(self.input_spec, self.preprocess or Preprocess())

    def load(self, index: int) -> tuple[Array, Placement]:
        """The sample with a leading batch axis; images are not yet normalized."""
        sample = self.samples[index]
        path = Path(sample.file)
        with wrap_parse_errors(sample):
            if (path.suffix.lower() in IMAGE_EXTENSIONS) != (
                Path(self.samples[0].file).suffix.lower() in IMAGE_EXTENSIONS
            ):
                raise ZooError(f"has another file type than {self.samples[0].file}; a data set needs one type")
            if path.suffix.lower() in IMAGE_EXTENSIONS:
                pixels, placement = self.image_preprocessor.from_file(path)
                return pixels[None], placement
            if RAW_FILE_PATTERN.fullmatch(path.name):
                raw = arrays.load_raw(path, with_storage_dtype(self.input_spec), self.layout)
                return _require_finite(dequantize_sample(raw, self.input_spec)), Placement()
            if not arrays.is_array_file(path):
                raise ZooError("is not an image, array, raw file or list")
            return self._convert_array(self._get_array(sample))

    def count_steps(self, index: int) -> int | None:
        """None unless the sample is a sequence."""
        return None

    def iter_rows(self, index: int) -> Iterator[tuple[Array, Placement]]:
        """What `load` returns, for each step of a sequence."""
        yield self.load(index)

    def _get_array(self, sample: Sample) -> Array:
        array = self._load_array(Path(sample.file))
        return np.asarray(array if sample.position is None else array[sample.position])

    def _convert_array(self, array: Array) -> tuple[Array, Placement]:
        if self.is_image:
            if self.preprocess and self.preprocess.raw_scale != 255 and _is_already_scaled(array):
                raise ZooError(
                    "holds only small fractions, but preprocess takes images from 0 to 255;"
                    " for preprocessed tensors, set 'preprocess: null'"
                )
            pixels, placement = self.image_preprocessor.from_array(_require_finite(array), self.layout)
            return pixels[None], placement
        values = dequantize_sample(array, self.input_spec)
        return _require_finite(arrays.to_input_tensor(values, self.input_spec, self.layout)), Placement()

    def _has_sample_axis(self, array: Array) -> bool:
        if self.is_image:
            planes = self.layout == "nchw" and len(array) == 3 if array.ndim == 3 else False
            return array.ndim > 3 or (
                array.ndim == 3 and array.shape[2] > 4 and not planes and array.shape != self.input_spec.shape[1:]
            )
        shape = arrays.get_file_shape(self.input_spec, self.layout)
        return array.ndim > 0 and array.shape != shape[1:] and not (array.shape == shape and shape[0] == 1)


class SequenceReader(InputReader):
    """Each sample is a sequence: an array whose first axis is the step, or an audio file."""

    def load(self, index: int) -> tuple[Array, Placement]:
        self.count_steps(index)
        return next(self.iter_rows(index))

    def count_steps(self, index: int) -> int:
        sample = self.samples[index]
        with wrap_parse_errors(sample):
            if _is_audio_file(sample.file):
                return self._audio_framer.count_frames(Path(sample.file))
            if not arrays.is_array_file(Path(sample.file)):
                raise ZooError("is no sequence: a model with state takes arrays of steps, or audio files")
            shape = self._get_array(sample).shape
            if not (shape and shape[0] and self._is_step_shape(shape[1:])):
                raise ZooError(f"has shape {list(shape)}, which is not a sequence [steps, ...] for {self.input_spec}")
            return int(shape[0])

    def iter_rows(self, index: int) -> Iterator[tuple[Array, Placement]]:
        sample = self.samples[index]
        with wrap_parse_errors(sample):
            if _is_audio_file(sample.file):
                frames = self._audio_framer.iter_frames(Path(sample.file))
                yield from ((_require_finite(frame), Placement()) for frame in frames)
            else:
                yield from map(self._convert_array, map(np.asarray, self._get_array(sample)))

    def has_step_axis(self) -> bool:
        """False for images, raw files, and arrays of one step or of one step per sample."""
        first = self.samples[0]
        if not arrays.is_array_file(Path(first.file)):
            return _is_audio_file(first.file)
        if first.position is not None or len(self.samples) == 1:
            return first.position is not None
        with wrap_parse_errors(first):
            return not self._is_step_shape(self._get_array(first).shape)

    @cached_property
    def _audio_framer(self) -> AudioFramer:
        return AudioFramer(self.input_spec, self.preprocess)

    def _has_sample_axis(self, array: Array) -> bool:
        is_one_sequence = array.shape[1:] == arrays.get_file_shape(self.input_spec, self.layout)
        return array.ndim > 1 and not is_one_sequence and self._is_step_shape(array.shape[2:])

    def _is_step_shape(self, shape: tuple[int, ...]) -> bool:
        expected = arrays.get_file_shape(self.input_spec, self.layout)
        return len(shape) == 3 or expected == shape if self.is_image else expected in (shape, (1, *shape))


class DatasetReader:
    def __init__(self, dataset: Dataset, preprocess: Preprocess | None, signature: Signature) -> None:
        inputs, data = signature.inputs, dataset.data
        if isinstance(data, str):
            entries = list_entries(data)
            parts = [(entries, input_index, len(inputs)) for input_index in range(len(inputs))]
        elif set(data) == {input_spec.name for input_spec in inputs}:
            parts = [(list_entries(data[input_spec.name]), 0, 1) for input_spec in inputs]
        else:
            raise ZooError(f"'data' names {', '.join(data)}, but the model has {', '.join(map(str, inputs))}")
        self.state = signature.state
        has_sequences = bool(self.state) or any(_is_audio_file(entries[0].files[0]) for entries, _, _ in parts)
        if {state.origin for state in self.state} == {"variable_tensor"}:  # a classifier's LSTM starts anew each time
            has_sequences = SequenceReader(inputs[0], *parts[0], dataset.layout, preprocess).has_step_axis()
        self.input_readers = [
            (SequenceReader if has_sequences else InputReader)(input_spec, *part, dataset.layout, preprocess)
            for input_spec, part in zip(inputs, parts, strict=True)
        ]
        counts = {input_reader.input_spec.name: len(input_reader.samples) for input_reader in self.input_readers}
        if len(set(counts.values())) != 1 or not all(counts.values()):
            raise ZooError(f"{data}: every input needs the same number of samples, at least one; found {counts}")
        total = len(self.input_readers[0].samples)
        count = min(dataset.samples or total, total)
        self.indices = [step * total // count for step in range(count)]
        all_samples = assign_ordinals(self.input_readers[0].samples)
        self.samples = [all_samples[index] for index in self.indices]

    def get_normalizations(self) -> dict[str, Normalization]:
        return {
            input_reader.input_spec.name: adjust_normalization(
                input_reader.image_preprocessor.get_normalization(), input_reader.input_spec
            )
            for input_reader in self.input_readers
            if input_reader.is_image
        }

    def check_samples(self) -> None:
        """Loads the first sample, and every raw file, since only its size validates a raw file."""
        self.get_normalizations()
        for input_reader in self.input_readers:
            raw = RAW_FILE_PATTERN.fullmatch(input_reader.samples[0].file)
            for index in self.indices if raw else self.indices[:1]:
                input_reader.load(index)


def _is_audio_file(path: str | Path) -> bool:
    return Path(path).suffix.lower() in AUDIO_EXTENSIONS


def _is_already_scaled(image: Array) -> bool:
    return image.dtype.kind == "f" and np.abs(image).max(initial=0) < 4 and bool((image % 1).any())


def _require_finite(array: Array) -> Array:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ZooError("holds NaN or infinity")
    return array
