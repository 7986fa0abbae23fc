"""Text labels and alphabets. Unlike in other text files, `#` is an ordinary character, as commas are outside CSV."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from statistics import mode

import numpy as np

from zooquant import sizes
from zooquant.config.dataset import is_sample_file
from zooquant.data.signature import Array
from zooquant.errors import ZooError, wrap_parse_errors

TEXT_COLUMN = re.compile(r"(normalized|raw)?[\s_-]*(text|transcript(ion)?|sentence|label|words)s?", re.IGNORECASE)
QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def read_alphabet(path: Path) -> list[str]:
    """One symbol per line, which its index may follow. A line of spaces is the space."""
    lines = [line.strip(" \t") or line[:1] for line in _read_text(path).rstrip("\n").split("\n")]
    indexed = [re.fullmatch(rf"(?:(.*?)[ \t]+)?{index}", line) for index, line in enumerate(lines)]
    has_indices = all(indexed) and any(match and match[1] for match in indexed)
    return [match[1] or " " for match in indexed if match] if has_indices else lines


def read_transcripts(path: Path) -> Iterator[tuple[str, Array]]:
    """Each row holds a file name and its text. With more columns, a header must name the text's."""
    with wrap_parse_errors(path, csv.Error):
        rows = [(number, cells) for number, cells in _split_rows(path) if any(cells)]
    start = next((index for index, (_, cells) in enumerate(rows) if any(map(is_sample_file, cells))), None)
    file_column = 0 if start is None else list(map(is_sample_file, rows[start][1])).index(True)
    header, text_column = list[str](), 1 - file_column
    for index, (_, cells) in enumerate(rows[: 1 if start is None else start]):
        if columns := [column for column, name in enumerate(cells) if TEXT_COLUMN.fullmatch(name)]:
            header, text_column, rows = cells, columns[0], rows[index + 1 :]
            break
    for number, cells in rows:
        if any(cells[len(header) or 2 :]):
            cause = f"the header has {len(header)}" if header else "no header names one 'text'"
            raise ZooError(f"{path}, line {number}: has {len(cells)} columns, but {cause}")
        padded = dict(enumerate(cells))
        if not (name := padded.get(file_column)):
            raise ZooError(f"{path}, line {number}: expected a file name, then its text")
        text = padded.get(text_column, "")
        yield name, np.array(text.replace("\N{NO-BREAK SPACE}", " "))


def _split_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number and stripped cells."""
    lines = _read_text(path).split("\n")
    separators = [match[0] for line in lines if (match := re.search(r"[\t,;]", line))]
    if path.suffix.lower() == ".csv" and separators and (separator := mode(separators)) != "\t":
        reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)
        yield from ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    else:
        yield from enumerate(map(_split_line, lines), 1)


def _split_line(line: str) -> list[str]:
    if "\t" not in line:
        line = line.strip()
        ends = [match.start() for match in re.finditer(r"\s|$", line)]
        end = next((end for end in ends if is_sample_file(line[:end])), ends[0])
        return [line[:end], line[end:].strip()]
    # A text may itself be a quotation. A spreadsheet's quoting shows in doubled quotes, or in a quoted file name.
    cells = [cell.strip() for cell in line.split("\t")]
    matches = list(map(QUOTED.fullmatch, cells))
    if all(matches) or any(match and ('""' in match[1] or is_sample_file(match[1])) for match in matches):
        return [
            match[1].replace('""', '"').strip() if match else cell for match, cell in zip(matches, cells, strict=True)
        ]
    return cells


def _read_text(path: Path) -> str:
    with wrap_parse_errors(path, UnicodeError):
        sizes.check_file_size(path, sizes.MAX_TEXT_BYTES)
        return path.read_text(encoding="utf-8-sig")
