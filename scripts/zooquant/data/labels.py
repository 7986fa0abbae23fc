"""Labels, matched to samples by file name or by position."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from zooquant.config.dataset import ARRAY_EXTENSIONS, IMAGE_EXTENSIONS, is_sample_file, split_line, walk_files
from zooquant.config.evaluation import Scoring
from zooquant.config.headers import TextTable, is_known_column, is_number, read_table
from zooquant.config.text import SEPARATORS, Line
from zooquant.data.arrays import open_arrays, read_member
from zooquant.data.box_labels import read_boxes
from zooquant.data.images import decode_image
from zooquant.data.label_names import LabelIndex
from zooquant.data.samples import Sample, assign_ordinals
from zooquant.data.signature import Array
from zooquant.data.transcripts import read_transcripts
from zooquant.errors import ZooError, wrap_parse_errors

Labels = Callable[[Sample], Array]
"""A class, a label image, a vector, or boxes as rows of `x1 y1 x2 y2 class crowd` in 0..1."""
MAX_CHECKED_MASKS = 16


def read_labels(scoring: Scoring, samples: Sequence[Sample]) -> Labels | None:
    """Returns None if the data has no labels. Raises `ZooError` if only some samples have one."""
    path = Path(scoring.labels or samples[0].file)
    if scoring.labels and not path.exists():
        raise ZooError(f"{path}: no such file or directory")
    if scoring.kind == "ctc" and not scoring.labels and any(sample.label for sample in samples):
        raise ZooError(f"{samples[0].line}: give the texts as evaluation.labels, which may be this list file")
    if not scoring.labels and any(sample.label is not None for sample in samples):
        return _cache_labels(samples, lambda sample: _parse_class(sample.label or "", sample.line or sample.file))
    if path.suffix.lower() in ARRAY_EXTENSIONS:
        return _read_label_array(path, samples, required=bool(scoring.labels))
    if not scoring.labels:
        return None
    if scoring.kind == "detection":
        boxes = LabelIndex(path, read_boxes(path), samples)
        if path.suffix.lower() == ".json" or all(boxes.find(sample) is None for sample in samples):
            return _cache_labels(samples, boxes.__getitem__)
        # Only COCO files list images without objects.
        return lambda sample: np.zeros((0, 6)) if (matched := boxes.find(sample)) is None else matched
    if path.is_dir() and scoring.kind not in ("segmentation", "restoration") and any(path.rglob("*.npy")):
        return _read_label_arrays(path, samples)
    if path.is_dir():
        return _read_label_images(path, samples, scoring)
    if scoring.kind == "ctc":
        if not scoring.alphabet:
            raise ZooError(f"{path}: labels that are text need evaluation.alphabet")
        return _cache_labels(samples, LabelIndex(path, read_transcripts(path), samples).__getitem__)
    return _read_class_table(path, samples)


def _cache_labels(samples: Sequence[Sample], get_label: Labels) -> Labels:
    if samples[0].position is not None:
        raise ZooError(f"{samples[0].file}: its samples have no names, so give their labels in order, as an array")
    labels = {sample.file: get_label(sample) for sample in samples}
    return lambda sample: labels[sample.file]


def _read_label_array(path: Path, samples: Sequence[Sample], required: bool) -> Labels | None:
    with wrap_parse_errors(path):
        content = open_arrays(path)
        if not required and (isinstance(content, np.ndarray) or "labels" not in content):
            return None
        if not isinstance(content, np.ndarray) and "labels" not in content:
            raise ZooError("has no array called 'labels'")
        labels = content if isinstance(content, np.ndarray) else read_member(content, "labels")
        if labels.dtype.kind not in "biuf":
            raise ZooError(f"its labels must be numbers, not {labels.dtype}")
    if samples[0].position is None and not required:  # each sample's own file has its label
        return _cache_labels(samples, _read_embedded_label)
    return _match_by_position(path, np.atleast_1d(labels), samples)


def _read_label_arrays(directory: Path, samples: Sequence[Sample]) -> Labels:
    """One .npy file per sample, such as the label of each frame of an audio file."""
    named = ((str(file.relative_to(directory)), file) for file in walk_files(directory) if file.suffix == ".npy")
    index = LabelIndex(directory, named, samples)

    def load_label(sample: Sample) -> Array:
        path = index[sample]
        with wrap_parse_errors(path):
            return np.array(open_arrays(path))

    return _cache_labels(samples, load_label)


def _read_embedded_label(sample: Sample) -> Array:
    with wrap_parse_errors(sample):
        return np.asarray(open_arrays(Path(sample.file))["labels"])


def _match_by_position(path: Path, labels: Array, samples: Sequence[Sample]) -> Labels:
    """`labels` covers the whole data set, also where `samples` is a subset."""
    offsets = {}
    for sample in samples if samples[0].ordinal else assign_ordinals(samples):
        assert sample.ordinal
        offsets[str(sample)], sample_count, is_ambiguous = sample.ordinal
    if len(labels) != sample_count:
        raise ZooError(f"{path}: has {len(labels)} labels, which is not one for each sample of the {sample_count}")
    if is_ambiguous:
        raise ZooError(f"{path}: has no file names, and the samples' order is unclear: does 10 come before 2?")
    return lambda sample: np.asarray(labels[offsets[str(sample)]])


def _read_class_table(path: Path, samples: Sequence[Sample]) -> Labels:
    table = read_table(path)
    lines = _select_label_columns(table) if any(map(is_known_column, table.names)) else table.lines
    texts = [text.strip(SEPARATORS) for _, text in lines]
    if lines and all(is_number(text) and "," not in text for text in texts):
        classes = [_parse_class(text, f"{path}, line {line.number}") for line, text in zip(lines, texts, strict=True)]
        return _match_by_position(path, np.array(classes), samples)
    return _cache_labels(samples, LabelIndex(path, _parse_named_classes(path, lines), samples).__getitem__)


def _select_label_columns(table: TextTable) -> list[Line]:
    """The file and class columns; only the latter where the rows are in the samples' order."""
    if (label := table.find_column("class", is_number)) is None:
        raise table.make_header_error(f"no column of {', '.join(table.names)} is named 'label' or 'class'")
    files = table.find_columns("file", is_sample_file) or [
        index for index, cell in enumerate(table.rows[0]) if is_sample_file(cell)
    ]
    if (file := files[0] if files else table.find_column("file")) is not None:
        return table.select_columns([file, label])
    counters = [[str(number) for number in range(start, start + len(table.rows))] for start in (0, 1)]
    ignored = [label, *table.find_columns("metadata")]
    others = [index for index, cell in enumerate(table.rows[0]) if cell and index not in ignored]
    if all([row[index] for row in table.rows] in counters for index in others):
        return table.select_columns([label])
    raise table.make_header_error(f"no column of {', '.join(table.names)} is named 'path' or 'file'")


def _parse_class(text: str, location: str) -> Array:
    """Accepts `3.0`, `3,0` and `3.0e+00`, but not `3,000`, whose comma may separate thousands."""
    value = float(text.replace(",", ".")) if is_number(text) and not text.endswith(",000") else np.nan
    if not value.is_integer() or abs(value) >= 2**31:
        raise ZooError(f"{location}: the class '{text}' is not a whole number")
    return np.array(int(value))


def _parse_named_classes(path: Path, lines: list[Line]) -> Iterable[tuple[str, Array]]:
    for number, line in lines:
        names, class_text = split_line(line)
        if not names:  # a name without an extension
            separator = r"\t" if "\t" in line else r"[\s,;\"]+(?=[^\s,;\"]+$)"
            *names, class_text = re.split(separator, line.strip(SEPARATORS))
        if not names or not class_text:
            raise ZooError(f"{path}, line {number}: expected a file name and a class")
        yield names[0].strip(SEPARATORS), _parse_class(class_text.strip(SEPARATORS), f"{path}, line {number}")


def _read_label_images(directory: Path, samples: Sequence[Sample], scoring: Scoring) -> Labels:
    if scoring.kind not in ("segmentation", "restoration"):
        raise ZooError(f"{directory}: a directory cannot hold labels for {scoring.kind}; is 'task' set?")
    named = (
        (str(file.relative_to(directory)), file)
        for file in walk_files(directory)
        if file.suffix.lower() in IMAGE_EXTENSIONS
    )
    images = LabelIndex(directory, named, samples)
    files = {sample.file: images[sample] for sample in samples}
    load = _load_mask if scoring.kind == "segmentation" else _load_image
    if scoring.kind == "segmentation" and scoring.ignore_label == 255:
        seen = {
            int(value) for file in list(files.values())[:MAX_CHECKED_MASKS] for value in np.unique(_load_mask(file))
        }
        if seen == {0, 255}:
            raise ZooError(f"{directory}: its masks hold only 0 and 255, but 255 is ignore_label; save them as 0 and 1")
    return lambda sample: load(files[sample.file])


def _load_image(path: Path) -> Array:
    with wrap_parse_errors(path):
        image = decode_image(path, cv2.IMREAD_ANYCOLOR)
    return image if image.ndim == 2 else image[..., ::-1]


def _load_mask(path: Path) -> Array:
    """Loads class indices. Pillow keeps a palette image's indices, which OpenCV would convert to colors."""
    from PIL import Image, ImageOps

    with wrap_parse_errors(path, SyntaxError, ValueError), Image.open(path) as image:
        values = np.atleast_3d(np.asarray(ImageOps.exif_transpose(image)))
        if values.shape[2] > 2 and (values[..., :3] != values[..., :1]).any():
            raise ZooError("is in color; a mask must be a gray or palette image of class numbers")
    return values[..., 0].astype(np.int32)


def check_class_output(
    scoring: Scoring, output_shapes: Mapping[Any, Iterable[object] | None], batch_shape: Sequence[int]
) -> None:
    """Refuses an output that holds several score vectors per sample, which a class label cannot be compared with."""
    name = scoring.output or next(iter(output_shapes))
    shape = list(output_shapes.get(name) or ())
    sample_shape = shape[1:] if shape[:1] == list(batch_shape) else shape
    axis_count = sum(isinstance(length, int) and length > 1 for length in sample_shape)
    if scoring.kind == "classification" and not scoring.metric and axis_count > 1:
        raise ZooError(
            f"classification needs one score per class and sample, but the output '{name}' has shape {shape};"
            " set evaluation.output, evaluation.task or a plugin's evaluation.metric"
        )
