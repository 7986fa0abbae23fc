"""Reads an ONNX file's operator types and external data locations, without reading its weights."""

import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from zooquant.errors import ZooError

# Field numbers in onnx.proto: the children of each message that can contain an operator or external data.
CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {4: "op_type", 5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {13: "external_data"},
}
LOCATION_ENTRY = b"\x0a\x08location\x12"
FIXED_WIDTHS = {1: 8, 5: 4}


@dataclass(frozen=True)
class Header:
    operators: frozenset[str] = frozenset()
    external_data_files: tuple[str, ...] = ()


def read_header(path: str) -> Header:
    """An unreadable file gives an empty header; its `validate` job reports the cause."""
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return _parse_header(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    return Header()


def resolve_external_data(model: str, location: str) -> Path:
    """Resolves symbolic links. The directory of the model's link target is allowed too, as download caches need."""
    file = (Path(model).parent / location).resolve()
    is_relative = not os.path.isabs(location) and ".." not in Path(location).parts
    if not is_relative or not any(
        map(file.is_relative_to, (Path(model).parent.resolve(), Path(model).resolve().parent))
    ):
        raise ZooError(f"the external data file {location} is outside the model's directory")
    return file


@cache
def _parse_header(path: str, file_version: object) -> Header:
    with (
        suppress(OSError, ValueError, LookupError, RecursionError),
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        operators, external_data_files = set(), set()
        for kind, start, end in _iter_leaf_fields(data, "model", 0, len(data)):
            if kind == "op_type":
                operators.add(data[start:end].decode())
            elif data[start : start + len(LOCATION_ENTRY)] == LOCATION_ENTRY:
                _, start = _read_varint(data, start + len(LOCATION_ENTRY))
                external_data_files.add(data[start:end].decode())
        return Header(frozenset(operators), tuple(sorted(external_data_files)))
    return Header()


def _iter_leaf_fields(data: mmap.mmap, message: str, offset: int, end: int) -> Iterator[tuple[str, int, int]]:
    for number, _, start, stop in iter_fields(data, offset, end):
        if (child := CHILDREN[message].get(number or 0)) in CHILDREN:
            yield from _iter_leaf_fields(data, child, start, stop)
        elif child:
            yield child, start, stop


def iter_fields(data: mmap.mmap, offset: int, end: int) -> Iterator[tuple[int | None, int, int, int]]:
    """Each field's number if it is length-delimited, and the offsets of its tag, its payload and its end."""
    while offset < end:
        tag, start = _read_varint(data, offset)
        if tag >> 3 == 0:
            raise ValueError("field number 0 is invalid")  # as in a zero-filled file
        length, start = _read_varint(data, start) if tag & 7 in (0, 2) else (FIXED_WIDTHS[tag & 7], start)
        stop = start + length * (tag & 7 != 0)
        if stop > end:
            raise ValueError("a field is truncated")
        yield tag >> 3 if tag & 7 == 2 else None, offset, start, stop
        offset = stop


def _read_varint(data: mmap.mmap, offset: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, offset = data[offset], offset + 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, offset
    raise ValueError("not a protobuf")
