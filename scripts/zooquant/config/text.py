"""Splits hand-written or spreadsheet-exported text files into lines, titles and cells."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

from zooquant import sizes
from zooquant.errors import ZooError, wrap_parse_errors

SEPARATORS = ' \t,;"'
NUMBER = r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?"
DATE_OR_YEAR = r"\b(?:\d{1,4}[-/.]\d\d?[-/.]\d{1,4}(?:[ T]\d\d?:[\d:]+)?|(?:19|20)\d\d(?:[-/]\d+)?)\b"
PATH = r"\w\.[A-Za-z]|[^\W\d][/\\]\w|\w[/\\][^\W\d]"


class Line(NamedTuple):
    number: int
    text: str


def read_lines(path: Path, max_bytes: int = sizes.MAX_TEXT_BYTES, *, keep_comments: bool = False) -> list[Line]:
    """Omits blank lines and comments. A `#` within a line is part of a file name if an extension follows."""
    with wrap_parse_errors(path):
        sizes.check_file_size(path, max_bytes)
        content = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    lines = []
    for number, raw_line in enumerate(content.split("\n"), 1):
        if raw_line.lstrip().startswith("#"):
            lines += [Line(number, raw_line.strip())] if keep_comments else []
            continue
        text = re.split(r"\s#(?:\s|[^.#]*$)", raw_line, maxsplit=1)[0].rstrip().lstrip(" ")  # a tab ends an empty cell
        if re.search("[\0\udc80-\udcff]", text):
            raise ZooError(f"{path}, line {number}: this is not UTF-8 text; save the file as UTF-8")
        if text.strip(SEPARATORS):
            lines.append(Line(number, text))
    return lines


def is_heading(text: str) -> bool:
    """Whether a line can be a title or header: it has words, no path, and no numeric cell other than a date or year."""
    words = re.sub(DATE_OR_YEAR, "", text)
    has_number = re.search(rf'(?:^|[\s,;"]){NUMBER}(?:[,;"\t]|$)|^{NUMBER}\s+{NUMBER}(?:\s|$)', words)
    return not has_number and not re.search(PATH, text) and bool(re.search(r"[^\W\d]", words))


def find_separator(text: str) -> str:
    return next((separator for separator in "\t;," if separator in text.strip()), " ")


def split_cells(text: str, separator: str) -> list[str]:
    text = re.sub(r"\s", " ", text.strip()) if separator == " " else text
    return [cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])]
