"""Detects a quantized model file from its header, since the Snakefile must not load models."""

import mmap
import os
import struct
from contextlib import suppress
from functools import cache

from zooquant.config.onnx_header import read_header

# Field numbers in TFLite's schema.
SUBGRAPHS, TENSORS, OPERATORS, OUTPUTS, TYPE, QUANTIZATION, SCALE = 2, 0, 3, 2, 1, 4, 2
INTEGER_TYPES = (3, 7, 9)  # uint8, int16, int8


def is_quantized(path: str, format: str | None) -> bool:
    """Whether activations are quantized, not only weights. False for an unreadable file, which `validate` reports."""
    if format == "onnx":
        return any(
            op_type == "QuantizeLinear" or op_type.startswith("QLinear") for op_type in read_header(path).operators
        )
    with suppress(OSError, ValueError, LookupError, struct.error):
        status = os.stat(path)
        return format == "tflite" and _has_integer_outputs(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    return False


@cache
def _has_integer_outputs(path: str, file_version: object) -> bool:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:

        def read_scalar(position: int, struct_format: str = "<I") -> int:
            return int(struct.unpack_from(struct_format, data, position)[0])

        def find_field(table: int, index: int) -> int:
            """The field's absolute offset, or 0 if it is absent."""
            vtable, slot = table - read_scalar(table, "<i"), 4 + 2 * index
            offset = read_scalar(vtable + slot, "<H") if table and slot < read_scalar(vtable, "<H") else 0
            return offset and table + offset

        def resolve_offset(position: int) -> int:
            return position and position + read_scalar(position)

        def list_elements(table: int, index: int) -> range:
            """The absolute offsets of the vector's 4-byte elements."""
            start = resolve_offset(find_field(table, index))
            return range(start + 4, start + 4 + 4 * read_scalar(start), 4) if start else range(0)

        results = (
            tensors[read_scalar(position)]
            for graph in map(resolve_offset, list_elements(read_scalar(0), SUBGRAPHS))
            for tensors in [list_elements(graph, TENSORS)]
            for operator in list_elements(graph, OPERATORS)
            for position in list_elements(resolve_offset(operator), OUTPUTS)
        )
        return any(
            (kind := find_field(tensor, TYPE))
            and data[kind] in INTEGER_TYPES
            and any(
                read_scalar(position)
                for position in list_elements(resolve_offset(find_field(tensor, QUANTIZATION)), SCALE)
            )
            for tensor in map(resolve_offset, results)
        )
