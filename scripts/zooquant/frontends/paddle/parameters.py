"""Reads Paddle's parameter files. They store no names: a combined file holds the tensors sorted by name."""

import io
import math
import struct
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from zooquant.data.signature import Array
from zooquant.errors import ZooError, wrap_parse_errors
from zooquant.frontends.paddle.program import Variable
from zooquant.frontends.paddle.protobuf_program import MESSAGES, parse_variable


def read_parameters(path: Path, declared: Mapping[str, Variable]) -> dict[str, Array]:
    """`path` is a combined file, or a directory with one file per parameter."""
    if not declared:
        return {}
    if path.is_dir():
        return {key: _read_file(path / key, {key: expected})[key] for key, expected in declared.items()}
    return _read_file(path, declared)


def _read_file(path: Path, declared: Mapping[str, Variable]) -> dict[str, Array]:
    with wrap_parse_errors(path, OverflowError, ValueError):
        stream = io.BytesIO(path.read_bytes())
        arrays = {key: _read_tensor(stream, key, declared[key]) for key in sorted(declared)}
        if stream.read(1):
            raise ZooError(f"does not match the program: it holds more than the {len(declared)} declared parameters")
    return arrays


def _read_tensor(stream: io.BytesIO, key: str, expected: Variable) -> Array:
    def read_bytes(size: int) -> bytes:
        if len(data := stream.read(size)) != size:
            raise ZooError(f"ends within parameter '{key}': it is truncated, or belongs to another model")
        return data

    version, levels = struct.unpack("<IQ", read_bytes(12))
    if version:
        raise ZooError("is not a Paddle inference parameter file")
    for _ in range(levels):  # sequence offsets, which a weight does not need
        read_bytes(int.from_bytes(read_bytes(8), "little"))
    actual = parse_variable(MESSAGES["Tensor"].FromString(read_bytes(struct.unpack("<Ii", read_bytes(8))[1])))
    shape = [length or 0 for length in actual.shape]
    is_dynamic = not expected.shape or not all(expected.shape)
    if actual != expected and not (is_dynamic and actual.dtype == expected.dtype):
        raise ZooError(
            f"does not match the program: parameter '{key}' is stored as {actual.dtype} {shape}, "
            f"instead of {expected.dtype} {expected.shape}"
        )
    return np.frombuffer(read_bytes(math.prod(shape) * np.dtype(actual.dtype).itemsize), actual.dtype).reshape(shape)
