"""MindSpore Lite model lists: `name;inputs;shapes;threads;extra  accuracy_limit  size_limit`."""

import re
from itertools import takewhile
from pathlib import Path
from typing import Any

from zooquant import sizes
from zooquant.config.fields import UserPath
from zooquant.config.text import Line, is_heading, read_lines
from zooquant.errors import ZooError
from zooquant.settings import Settings

MAX_FIELD_COUNT = 7


class ModelTable(Settings):
    file: UserPath
    """The model list. Required. Any model key beside it applies to every line."""
    models: UserPath = "models"
    """The directory of the model files."""
    inputs: UserPath = "input"
    """The directory of the `.ms.bin` files."""
    expected: UserPath | None = None
    """The directory of the `.ms.out` files."""


def read_model_lines(table: ModelTable) -> list[Line]:
    """Omits a header, and any title above it. A single word is no header: Caffe models have no extension."""
    rows = [Line(number, text.strip()) for number, text in read_lines(Path(table.file), sizes.MAX_MODEL_TABLE_BYTES)]
    if len(rows) > sizes.MAX_MODEL_TABLE_LINES:
        raise ZooError(f"{table.file}: has {len(rows):,} lines, over the limit of {sizes.MAX_MODEL_TABLE_LINES:,}")
    for index, row in enumerate(takewhile(lambda row: is_heading(row.text), rows)):
        if re.match(r"[^;]+;[\s\"]*[^\W\d]|[^,\t]+[,\t][\s\"]*(?i:input|shape)", row.text):
            _check_header(row.text, f"{table.file}, line {row.number}")
            return rows[index + 1 :]
    return rows


def _check_header(text: str, location: str) -> None:
    """The format is positional, so a header that states another order or separator is refused."""
    names = text.lower().split(";")
    shape_indices = [index for index, name in enumerate(names) if "shape" in name]
    if len(names) < 2 or shape_indices not in ([], [2]) or re.search("input|thread", names[0]):
        raise ZooError(f"{location}: expected the columns name;inputs;shapes, in that order and separated by ';'")


def split_columns(line: str) -> list[str]:
    """Splits a line at whitespace, ignoring spaces around separators and a trailing comment."""
    line = re.sub(r'\s#.*|"', "", line)
    line = re.sub(r"\s*([,:])\s*", r"\1", re.sub(r"\s+;", ";", line))
    return re.sub(r";\s+(?=\S*[;,:])", ";", line).split()


def parse_model_name(line: str) -> str:
    return split_columns(line)[0].split(";")[0]


def parse_model_keys(table: ModelTable, line: str) -> dict[str, Any]:
    """The config entry equivalent to `line`."""
    first, *limits = split_columns(line)
    fields = first.rstrip(";").split(";")
    if len(fields) > MAX_FIELD_COUNT or len(limits) > 2 or not fields[0]:
        raise ZooError("expected 'name;inputs;shapes;threads;extra  accuracy_limit  size_limit'")
    name, inputs, shapes, layout = [*fields, "", "", ""][:4]
    if name.lower().endswith(".py"):
        raise ZooError("a spec is Python, and runs only if the config itself names it")
    layout = layout.upper()
    count_text, _, names = inputs.partition(":")
    count = _parse_number(count_text or "1", int, "input count")
    keys: dict[str, Any] = {
        "model": str(Path(table.models, name)),
        "calibration": {
            "data": _find_data_file(Path(table.inputs), name),
            "layout": "nchw" if layout == "NCHW" else None,
        },
        "input_count": count,
        "listed_names": names.split(",") if names else [],
        "listed_shapes": [_parse_shape(shape, layout) for shape in shapes.split(":")] if shapes else [],
    }
    for description in ("names", "shapes"):
        if len(keys[f"listed_{description}"]) not in (0, count):
            raise ZooError(f"{count} inputs, but {len(keys[f'listed_{description}'])} {description}")
    if table.expected:
        cloud = Path(table.expected, f"{name}.out")
        keys["expected"] = str(cloud if cloud.exists() else Path(table.expected, f"{name}.ms.out"))
    if limits:
        keys["limits"] = {"max_mean_bias": _parse_number(limits[0], float, "accuracy limit")}
    return keys


def _find_data_file(directory: Path, name: str) -> str:
    """MindSpore's cloud model lists omit `.ms` from file names."""
    cloud = any((directory / f"{name}{extension}").exists() for extension in (".bin", ".bin_1"))
    return str(directory / f"{name}{'.bin' if cloud else '.ms.bin'}")


def _parse_shape(text: str, layout: str) -> list[float]:
    dims = [_parse_number(dim, int, "dimension") for dim in text.split(",")]
    return [dims[axis] for axis in (0, 2, 3, 1)] if layout == "NCHW" and len(dims) == 4 else dims


def _parse_number(text: str, number_type: type[float], description: str) -> float:
    try:
        return number_type(text)
    except ValueError:
        raise ZooError(f"'{text}' is not a valid {description}") from None
