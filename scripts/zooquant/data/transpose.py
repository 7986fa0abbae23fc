"""Writes a data set in the form that `Samples` reads, one sample at a time."""

import tempfile
from pathlib import Path

import numpy as np

from zooquant.config.dataset import Dataset
from zooquant.config.preprocess import Preprocess
from zooquant.data.reader import DatasetReader, InputReader
from zooquant.data.samples import INDEX_FILE, Placement, SampleIndex, Samples
from zooquant.data.signature import Signature, Tensors
from zooquant.errors import ZooError
from zooquant.progress import log_progress

OUTLIER_FACTOR = 20  # raw 0..255 pixels among normalized ones are about 100 times too large


def transpose_dataset(reader: DatasetReader, directory: str | Path) -> Samples:
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    batch_sizes, outliers, placements = set(), set(), []
    step_counts = [_count_steps(reader, index) for index in reader.indices]
    row_count = sum(count or 1 for count in step_counts)
    for input_index, input_reader in enumerate(reader.input_readers):
        batch_size, peaks, input_placements = _write_input(
            input_reader, reader.indices, row_count, directory / f"{input_index}.npy"
        )
        batch_sizes.add(batch_size)
        outliers |= _find_outliers(peaks)
        placements.append(input_placements)
    if len(batch_sizes) > 1:
        raise ZooError("the model's inputs differ in batch size, so give whole inputs as samples")
    index = SampleIndex(
        inputs=tuple(input_reader.input_spec for input_reader in reader.input_readers),
        normalizations=reader.get_normalizations(),
        batch_size=batch_sizes.pop(),
        samples=tuple(
            sample._replace(placement=placement, step_count=step_count)
            for sample, placement, step_count in zip(reader.samples, placements[0], step_counts, strict=True)
        ),
        state=reader.state,
        outliers=tuple(sorted(outliers)),
    )
    (directory / INDEX_FILE).write_text(index.model_dump_json(), encoding="utf-8")
    return Samples(directory)


def load_first_sample(dataset: Dataset, preprocess: Preprocess | None, signature: Signature) -> Tensors:
    with tempfile.TemporaryDirectory() as directory:
        return transpose_dataset(
            DatasetReader(dataset.model_copy(update={"samples": 1}), preprocess, signature), directory
        ).load_first_feeds()


def _count_steps(reader: DatasetReader, index: int) -> int | None:
    counts = {each.input_spec.name: each.count_steps(index) for each in reader.input_readers}
    if len(set(counts.values())) > 1:
        sample = reader.input_readers[0].samples[index]
        raise ZooError(f"{sample}: every input needs the same number of steps; found {counts}")
    return counts.popitem()[1]


def _write_input(
    input_reader: InputReader, indices: list[int], row_count: int, path: Path
) -> tuple[int, list[float], list[Placement]]:
    """Returns the batch size, and each sample's peak magnitude and placement."""
    first, _ = input_reader.load(indices[0])
    header = {"descr": first.dtype.str, "fortran_order": False, "shape": (row_count, *first.shape)}
    peaks, placements = [], []
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for index in log_progress(indices, len(indices), "samples"):
            peak, placement = 0.0, Placement()
            for values, placement in input_reader.iter_rows(index):  # noqa: B007
                if (values.shape, values.dtype) != (first.shape, first.dtype):
                    raise ZooError(f"{input_reader.samples[index]}: its shape or type differs from the first sample's")
                file.write(values.tobytes())
                peak = max(peak, float(np.abs(values).max(initial=0))) if values.dtype.kind == "f" else 0.0
            peaks.append(peak)
            placements.append(placement)
    return 1 if first.shape == input_reader.input_spec.shape else input_reader.input_spec.shape[0], peaks, placements


def _find_outliers(peaks: list[float]) -> set[int]:
    typical_peak = np.quantile(peaks, 0.9, method="lower")
    return {index for index, peak in enumerate(peaks) if len(peaks) > 2 and peak > OUTLIER_FACTOR * typical_peak > 0}
