"""Finds the header of a list or label file, and selects columns by their names."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from zooquant.config.text import NUMBER, Line, find_separator, is_heading, read_lines, split_cells
from zooquant.errors import ZooError, wrap_parse_errors

_SAMPLE = "(?:image|img|image|photo|file|sample)"
_CLASS = "(?:true|gt)?(?:class|label|category|target|cls)"
COLUMN_NAMES = {
    "file": (f"{_SAMPLE}*paths?", f"{_SAMPLE}+(?:name)?s?|fname", "names?", f"{_SAMPLE}*ids?"),
    "class": (f"{_CLASS}(?:id|idx|index|num|number)?(?:e?s)?|gt|groundtruth", "y"),
    "cx": ("cx|xc|xcent(?:er|re)|cent(?:er|re)x", "x"),
    "cy": ("cy|yc|ycent(?:er|re)|cent(?:er|re)y", "y"),
    "w": ("w|b?boxw(?:idth)?", "width"),
    "h": ("h|b?boxh(?:eight)?", "height"),
    "corner": ("[xy](?:min|max|[012])|(?:min|max)[xy]|left|top|right|bottom",),
    "row index": ("|index|idx|row|no|unnamed:0",),
    "metadata": (
        "k?fold(?:id)?|split|subset|set|group|weight|size|bytes|duration|length|year|score|notes?|remarks?|comments?",
    ),
}
"""Patterns by role, most specific first. Names are compared without case, spaces, hyphens and underscores."""


@dataclass(frozen=True)
class TextTable:
    path: Path
    header: Line | None
    lines: list[Line]
    """The lines below any title and header."""

    @cached_property
    def names(self) -> list[str]:
        return _split_header(self.header.text) if self.header else []

    @cached_property
    def rows(self) -> list[list[str]]:
        """The cells of `lines`, one for each of `names`."""
        separator, width, rows = find_separator(self.header.text if self.header else ""), len(self.names), []
        for number, text in self.lines:
            with wrap_parse_errors(f"{self.path}, line {number}"):
                cells = split_cells(text, separator)
                if separator == " " and len(cells) > width and (files := self.find_columns("file")):
                    span = slice(files[0], files[0] + len(cells) - width + 1)  # a file name with spaces
                    cells[span] = [" ".join(cells[span])]
                if any(cells[width:]):
                    raise ZooError(f"has {len(cells)} columns, but the header has {width}")
            rows.append((cells + [""] * width)[:width])
        return rows

    def find_columns(self, role: str, accepts: Callable[[str], object] | None = None) -> list[int]:
        """The columns with the most specific name for `role`, among those whose first cell `accepts` takes."""
        for pattern in COLUMN_NAMES[role]:
            indices = [index for index, name in enumerate(self.names) if re.fullmatch(pattern, _normalize_name(name))]
            if indices := [index for index in indices if accepts is None or accepts(self.rows[0][index])]:
                return indices
        return []

    def find_column(self, role: str, prefers: Callable[[str], object] | None = None) -> int | None:
        """Raises `ZooError` if several columns with different values fit."""
        indices = self.find_columns(role, prefers) or self.find_columns(role)
        if any(row[index] != row[indices[0]] for row in self.rows for index in indices[1:]):
            names = " and ".join(f"'{self.names[index]}'" for index in indices)
            raise self.make_header_error(f"{names} could each be the {role} column; rename or remove one")
        return indices[0] if indices else None

    def select_columns(self, indices: Sequence[int]) -> list[Line]:
        """`lines` with only these cells, joined by tabs."""
        pairs = zip(self.lines, self.rows, strict=True)
        return [Line(line.number, "\t".join(row[index] for index in indices)) for line, row in pairs]

    def make_header_error(self, message: str) -> ZooError:
        return ZooError(f"{self.path}, line {(self.header or self.lines[0]).number}: {message}")


def read_table(path: Path) -> TextTable:
    """The header may be a comment, as `np.savetxt` writes it."""
    lines = read_lines(path, keep_comments=True)
    data = [line for line in lines if not line.text.startswith("#")]
    if not data:
        return TextTable(path, None, [])
    if is_heading(data[-1].text) and all(map(is_known_column, _split_header(data[-1].text))):
        raise ZooError(f"{path}, line {data[-1].number}: a header without rows below it")
    start = next((index for index, line in enumerate(data) if not is_heading(line.text)), 0)
    # Above rows such as `cat_2 7`, the line `cat_1 2012` is a row too, and not a title with a year.
    if start and all(re.fullmatch(r'[^\s,;.]+[\s,;"]+\d+"?', data[index].text) for index in (start - 1, start)):
        start = next(index for index in range(start + 1) if index == start or re.search(r"\d\W*$", data[index].text))
    data, candidates = data[start:], [line for line in lines if line.number < data[start].number]
    candidates.sort(key=lambda line: not line.text.startswith("#"))
    header = next((line for line in reversed(candidates) if _is_header(line.text, data[0].text)), None)
    return TextTable(path, header, [line if header else Line(line.number, line.text.strip()) for line in data])


def is_number(text: str) -> bool:
    return bool(re.fullmatch(NUMBER, text))


def is_known_column(name: str) -> bool:
    return bool(_find_roles(name))


def _is_header(text: str, first_row: str) -> bool:
    """Prose also has spaces and commas, so a comment or a space-separated line needs two known column names."""
    separator, names = find_separator(text), list(filter(None, _split_header(text)))
    if separator != " " and separator not in first_row:
        return False
    roles = {_find_roles(name)[0] for name in names if is_known_column(name)}
    if separator == " " or text.startswith("#"):
        fits = separator == find_separator(first_row) or "\t" in first_row
        return fits and len(roles) > 1 and all(map(is_known_column, names[: 2 if separator != " " else None]))
    width = len(split_cells(first_row.rstrip(",;"), separator))
    return (len(names) > 1 and len(_split_header(text)) >= width) or (bool(roles) and len(names) + 1 >= width > 1)


def _split_header(text: str) -> list[str]:
    return split_cells(text.removeprefix("#"), find_separator(text))


def _find_roles(name: str) -> list[str]:
    return [role for role, patterns in COLUMN_NAMES.items() if re.fullmatch("|".join(patterns), _normalize_name(name))]


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())
