"""Labelled boxes by image, as rows of `x1 y1 x2 y2 class crowd` in 0..1."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from zooquant import sizes
from zooquant.config.dataset import is_sample_file
from zooquant.config.headers import TextTable, is_number, read_table
from zooquant.config.text import find_separator, split_cells
from zooquant.data.signature import Array
from zooquant.data.yolo_labels import BOX_LENGTH, TOLERANCE, Row, parse_row, read_yolo_directory
from zooquant.errors import ZooError, wrap_parse_errors

type BoxesByImage = dict[str, list[list[float]]]
BOX_COLUMNS = ("class", "cx", "cy", "w", "h")


def read_boxes(path: Path) -> list[tuple[str, Array]]:
    if path.is_dir():
        boxes = {name: list(map(_to_corners, rows)) for name, rows in read_yolo_directory(path).items()}
    elif path.suffix.lower() == ".json":
        with wrap_parse_errors(path, RecursionError):
            sizes.check_file_size(path, sizes.MAX_JSON_BYTES)
            coco = json.loads(path.read_bytes())
            try:
                boxes = _parse_coco(coco)
            except (KeyError, TypeError, ValueError) as error:
                raise ZooError(f"is not COCO's JSON of images, categories and annotations: {error!r}") from None
    else:
        boxes = _parse_table(read_table(path))
    return [(name, np.array(rows).reshape(-1, 6)) for name, rows in boxes.items()]


def _parse_table(table: TextTable) -> BoxesByImage:
    if table.header:
        indices = _find_box_columns(table)
        rows = [[row[index] for index in indices] for row in table.rows]
    else:
        with wrap_parse_errors(table.path):
            rows = [split_cells(text.rstrip(",;"), find_separator(text)) for _, text in table.lines]
    boxes: BoxesByImage = {}
    for line, (name, *cells) in zip(table.lines, rows, strict=True):
        image_boxes = boxes.setdefault(name, [])
        if any(cells) or not is_sample_file(name):  # otherwise an image without objects
            image_boxes.append(_to_corners(parse_row(cells, f"{table.path}, line {line.number}")))
    if table.header and table.names[indices[2]].lower() == "x" and any(boxes.values()):
        _check_centers(table, np.array([box[:4] for image_boxes in boxes.values() for box in image_boxes]))
    return boxes


def _find_box_columns(table: TextTable) -> list[int]:
    """The indices of the file column and of `BOX_COLUMNS`."""
    columns = {role: table.find_column(role, is_number) for role in BOX_COLUMNS}
    columns = {"image": table.find_column("file", is_sample_file)} | columns
    if columns["class"] == columns["cy"]:  # here `y` is a coordinate, and not a name for the class
        columns["class"] = next((index for index in table.find_columns("class") if index != columns["cy"]), None)
    if missing := [role for role, index in columns.items() if index is None]:
        cause = ", not corners" if table.find_columns("corner") else f"; the header lacks {', '.join(missing)}"
        raise table.make_header_error(f"expected the columns image, class, cx, cy, w and h{cause}")
    return [index for index in columns.values() if index is not None]


def _check_centers(table: TextTable, corners: Array) -> None:
    """Columns named `x` and `y` are centers in YOLO's convention, but the top left corner in COCO's."""
    shifted = corners + np.tile(corners[:, 2:] - corners[:, :2], 2) / 2
    if corners.min() < -TOLERANCE and shifted.min() >= 0 and shifted.max() <= 1 + TOLERANCE:
        raise table.make_header_error(
            "the boxes fit their images only if x and y are the top left corner; expected centers, named cx and cy"
        )


def _to_corners(row: Row) -> list[float]:
    location, values = row
    if len(values) != BOX_LENGTH:
        raise ZooError(f"{location}: expected class, cx, cy, w and h, but found {len(values)} values")
    label, x, y, width, height = values
    if not all(-0.5 <= value <= 1.5 for value in values[1:]) or min(width, height) < 0:
        raise ZooError(f"{location}: box coordinates must be fractions of the image, from 0 to 1")
    if not label.is_integer():
        raise ZooError(f"{location}: the class '{label}' is not a whole number")
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2, label, 0]


def _parse_coco(coco: dict[str, Any]) -> BoxesByImage:
    """Categories are numbered from 0 in the order of their ids, as detectors number them."""
    labels = {key: label for label, key in enumerate(sorted(category["id"] for category in coco["categories"]))}
    images = {image["id"]: image for image in coco["images"]}
    boxes: BoxesByImage = {str(image["file_name"]): [] for image in coco["images"]}
    for box in coco["annotations"]:
        image, (x, y, width, height) = images[box["image_id"]], box["bbox"]
        corners = np.array([x, y, x + width, y + height]) / ([image["width"], image["height"]] * 2)
        boxes[image["file_name"]].append([*corners, labels[box["category_id"]], box.get("iscrowd", 0)])
    return boxes
