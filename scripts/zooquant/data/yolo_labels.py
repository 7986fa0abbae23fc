"""YOLO label files. Polygon and pose rows are reduced to their boxes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from zooquant.config.dataset import walk_files
from zooquant.config.text import read_lines
from zooquant.data.signature import Array
from zooquant.errors import ZooError

EXCLUDED_FILES = ("classes.txt", "readme.txt")
BOX_LENGTH = 5  # class, cx, cy, w, h
TOLERANCE = 0.02  # of the image, for keypoints on a box's edge and boxes on the image's edge
MAX_INSPECTED_ROWS = 200
type Row = tuple[str, list[float]]
"""A row's file and line, and its values."""


def read_yolo_directory(directory: Path) -> dict[str, list[Row]]:
    """Rows of `class cx cy w h` by label file. One row is too little to tell polygons from poses, so all decide."""
    files = [file for file in walk_files(directory) if file.suffix.lower() == ".txt"]
    rows = {
        str(file.relative_to(directory)): [
            parse_row(text.split(), f"{file}, line {number}") for number, text in read_lines(file)
        ]
        for file in files
        if file.name.lower() not in EXCLUDED_FILES
    }
    is_pose = _is_pose([row for file_rows in rows.values() for row in file_rows if len(row[1]) > BOX_LENGTH])
    return {name: [_reduce_to_box(row, is_pose) for row in file_rows] for name, file_rows in rows.items()}


def parse_row(cells: Sequence[str], location: str) -> Row:
    try:
        return location, [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        raise ZooError(f"{location}: expected numbers for class, cx, cy, w and h, not '{' '.join(cells)}'") from None


def _reduce_to_box(row: Row, is_pose: bool) -> Row:
    location, values = row
    if is_pose or len(values) <= BOX_LENGTH:
        return location, values[:BOX_LENGTH]
    if len(values) % 2 == 0:
        raise ZooError(f"{location}: has {len(values)} values, which is not a class followed by a box, polygon or pose")
    points = np.reshape(values[1:], (-1, 2))
    return location, [values[0], *(points.min(0) + points.max(0)) / 2, *np.ptp(points, axis=0)]


def _is_pose(rows: list[Row]) -> bool:
    """A pose is a box followed by a fixed number of `x y visibility` or `x y` keypoints."""
    if len({len(values) for _, values in rows}) != 1:
        return False
    table = np.array([values for _, values in rows])
    boxes, keypoints = table[:, None, 1:BOX_LENGTH], table[:, BOX_LENGTH:]
    count = keypoints.shape[1]
    if count % 3 == 0 and (count % 2 or np.isin(keypoints[:, 2::3], (0, 1, 2)).all()):
        return True
    if count % 2:
        return False
    points, centers, half_sizes = keypoints.reshape(len(table), -1, 2), boxes[..., :2], boxes[..., 2:] / 2
    is_in_box = (abs(points - centers) <= half_sizes + TOLERANCE).all(2) | (points <= 0).all(2)  # 0 0: not labelled
    is_in_image = (abs(centers - 0.5) + half_sizes <= 0.5 + TOLERANCE).all(2)
    if min(is_in_box.mean(), is_in_image.mean()) < 0.8:
        return False
    polygons = table[:MAX_INSPECTED_ROWS, 1:].reshape(-1, count // 2 + 2, 2)
    if polygons.shape[1] == 4 and np.allclose(polygons[:, ::2].sum(1), polygons[:, 1::2].sum(1), atol=1e-3):
        return False  # oriented boxes
    if np.mean([_is_self_intersecting(polygon[:MAX_INSPECTED_ROWS]) for polygon in polygons]) >= 0.25:
        return True
    raise ZooError(
        f"{rows[0][0]}: rows of {table.shape[1]} values fit both polygons and poses without visibility;"
        " add a visibility after each keypoint, or reduce the rows to class, cx, cy, w and h"
    )


def _is_self_intersecting(vertices: Array) -> bool:
    edges, offsets = np.roll(vertices, -1, 0) - vertices, vertices[None] - vertices[:, None]
    sides = edges[:, None, 0] * offsets[..., 1] - edges[:, None, 1] * offsets[..., 0]  # of vertex j from edge i
    straddles = sides * np.roll(sides, -1, 1) < -1e-12
    return bool((straddles & straddles.T).any())
