"""The data set settings, and discovery of the sample files."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from pydantic import PositiveInt

from zooquant.config.fields import AnyCase, UserPath
from zooquant.config.headers import TextTable, is_known_column, is_number, read_table
from zooquant.config.text import SEPARATORS, Line
from zooquant.errors import ZooError
from zooquant.settings import Settings

IMAGE_EXTENSIONS = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".jp2",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".ppm",
    ".pgm",
)
ARRAY_EXTENSIONS = (".npy", ".npz")
AUDIO_EXTENSIONS = (".wav", ".flac")
FILE_TYPES = (IMAGE_EXTENSIONS, ARRAY_EXTENSIONS, AUDIO_EXTENSIONS)
LIST_EXTENSIONS = (".txt", ".lst", ".list", ".csv", ".tsv")
RAW_FILE_PATTERN = re.compile(r"(.*\.(?:bin|raw))(?:_([1-9]\d*))?", re.IGNORECASE)
HIDDEN_PREFIXES = (".", "__MACOSX", "@eaDir")  # the last two hold resource forks and thumbnails
DirectoryIndex = Callable[[Path], dict[str, list[str]]]
"""Maps a directory to its entries, keyed by their normalized names."""


@dataclass(frozen=True)
class Entry:
    """One sample on disk: a file for all inputs, or one for each."""

    files: tuple[Path, ...]
    label: str | None = None
    line: str | None = None
    """The list file and line number that named the sample."""


class Dataset(Settings):
    data: UserPath | dict[str, UserPath]
    """A directory, list file, array file or raw file; or one of those for each input, by name."""
    samples: PositiveInt | None = None
    """The maximum number of samples, selected at even intervals. By default all."""
    layout: Annotated[Literal["nchw", "nhwc"] | None, AnyCase] = None
    """The layout of rank-4 data. Raw files default to NHWC, arrays to the model's own."""

    def files(self) -> list[str]:
        """The paths of all sample files; only the configured path if they cannot be listed."""
        paths = [self.data] if isinstance(self.data, str) else list(self.data.values())
        return [file for path in paths for file in list_sample_files(path)]


def list_sample_files(path: str) -> list[str]:
    try:
        return [path, *(str(file) for entry in list_entries(path) for file in entry.files)]
    except ZooError, OSError:  # the model's own `validate` job reports it
        return [path]


def list_entries(data: str) -> list[Entry]:
    path = Path(data)
    if path.is_dir():
        entries = _group_raw_files(
            _drop_minority_types([file for file in walk_files(path) if is_sample_file(file.name)])
        )
    elif path.suffix.lower() in LIST_EXTENSIONS:
        directory_index = cache(_index_directory)
        entries = [
            _parse_list_line(path, number, line, directory_index) for number, line in _select_samples(read_table(path))
        ]
    elif path.exists():
        entries = [Entry((path,))]
    else:  # `model.ms.bin` also stands for `model.ms.bin_1`, `model.ms.bin_2`...
        numbered = path.parent.iterdir() if RAW_FILE_PATTERN.fullmatch(path.name) and path.parent.is_dir() else ()
        entries = _group_raw_files([file for file in numbered if file.name.rpartition("_")[0] == path.name])
        if not entries:
            raise ZooError(f"{path}: no such file or directory")
    if not entries:
        raise ZooError(f"{path}: holds no images, arrays, audio or raw files")
    return entries


def is_sample_file(name: str) -> bool:
    return any(map(name.lower().endswith, FILE_TYPES)) or bool(RAW_FILE_PATTERN.fullmatch(name))


def walk_files(directory: Path) -> list[Path]:
    """The non-hidden files below `directory`, in sorted order. A directory with several links is visited once."""
    files, seen = [], set()
    for parent, subdirectories, names in os.walk(directory, onerror=_raise_walk_error, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            subdirectories.clear()
            continue
        seen.add(real)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith(HIDDEN_PREFIXES))
        files += [Path(parent, name) for name in sorted(names) if not name.startswith(HIDDEN_PREFIXES)]
    return files


def split_line(line: str) -> tuple[list[str], str]:
    """Splits a line into file names and the remaining text. A name may contain spaces, since its extension ends it."""
    names, start = [], 0
    for word in re.finditer(r"[^\s,;]+", line):
        if is_sample_file(word[0].strip('"')):
            names.append(line[start : word.end()].strip(SEPARATORS))
            start = word.end()
    return names, line[start:].strip(SEPARATORS)


def normalize_file_name(name: str) -> str:
    """Equal for file names that Windows or macOS treat as equal."""
    return unicodedata.normalize("NFC", name).casefold()


def _raise_walk_error(error: OSError) -> None:
    raise ZooError(f"{error.filename}: {error.strerror}")


def _drop_minority_types(files: list[Path]) -> list[Path]:
    """Drops files of another type, such as a mean file among images, if one type makes up two thirds of `files`.

    Audio is otherwise dropped too, since it may be the source of the arrays beside it.
    """
    others = [file for file in files if file.suffix.lower() not in AUDIO_EXTENSIONS]
    files = others if len(others) > len(files) / 3 else files

    def get_file_type(file: Path) -> tuple[str, ...] | None:
        return next((extensions for extensions in FILE_TYPES if file.suffix.lower() in extensions), None)

    majority_types = [
        file_type for file_type, count in Counter(map(get_file_type, files)).items() if count >= len(files) * 2 / 3
    ]
    return [file for file in files if not majority_types or get_file_type(file) in majority_types]


def _group_raw_files(files: list[Path]) -> list[Entry]:
    """Numbered raw files with one stem are the inputs of one sample."""
    samples: dict[Path, dict[int, Path]] = {}
    for file in files:
        raw = RAW_FILE_PATTERN.fullmatch(file.name)
        stem, input_number = (file.with_name(raw[1]), int(raw[2] or 0)) if raw else (file, 0)
        samples.setdefault(stem, {})[input_number] = file
    return [Entry(tuple(parts[input_number] for input_number in sorted(parts))) for parts in samples.values()]


def _select_samples(table: TextTable) -> list[Line]:
    """The lines of a list file, reduced to the sample's files and its class."""
    if not any(map(is_known_column, table.names)):
        return table.lines
    named, label = table.find_columns("file", is_sample_file), table.find_column("class", is_number)
    files = [index for index, cell in enumerate(table.rows[0]) if is_sample_file(cell) and index != label]
    if len(named) == 1 and (label is not None or len({Path(table.rows[0][index]).name for index in files}) == 1):
        files = named  # otherwise each column of files feeds one input
    if label is not None and not is_sample_file(table.rows[0][label]):
        return table.select_columns([*files, label])
    unknown = [index for index, name in enumerate(table.names) if not is_known_column(name) and index not in files]
    if len(unknown) == 1 and is_number(table.rows[0][unknown[0]]):
        name = table.names[unknown[0]]
        raise table.make_header_error(
            f"cannot tell whether '{name}' is the class column; rename it 'label', or remove it"
        )
    return table.select_columns(files) if files else table.lines


def _parse_list_line(list_file: Path, line_number: int, line: str, directory_index: DirectoryIndex) -> Entry:
    """Parses a line of the form `file`, `file class`, or several files."""
    names, label = split_line(line)
    if not names:
        raise ZooError(f"{list_file}, line {line_number}: '{line}' names no image, array or raw file")
    files = []
    for name in names:
        base_directories = (list_file.parent, Path())
        path = next((base / name for base in base_directories if os.path.exists(base / name)), None)
        path = path or next(
            filter(None, (_find_equivalent_path(base, name, directory_index) for base in base_directories)), None
        )
        if not path:
            raise ZooError(
                f"{list_file}, line {line_number}: {name} is neither beside the list nor in the zoo's directory"
            )
        files.append(path)
    return Entry(tuple(files), label or None, f"{list_file}, line {line_number}")


def _find_equivalent_path(path: Path, name: str, directory_index: DirectoryIndex) -> Path | None:
    """The unique file that matches `name` regardless of case, Unicode normalization and path separator."""
    for part in Path(name.replace("\\", "/")).parts:
        matches = [part] if os.path.exists(path / part) else directory_index(path).get(normalize_file_name(part), [])
        if len(matches) != 1:
            return None
        path /= matches[0]
    return path


def _index_directory(directory: Path) -> dict[str, list[str]]:
    index: dict[str, list[str]] = {}
    for name in os.listdir(directory) if directory.is_dir() else ():
        index.setdefault(normalize_file_name(name), []).append(name)
    return index
