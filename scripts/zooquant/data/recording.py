"""Streams a model's outputs for every batch, and its run time, through one file. Shapes may vary."""

import json
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from zooquant.data.signature import Tensors
from zooquant.errors import ZooError

SECONDS = struct.Struct("<d")


def write_recording(path: str | Path, names: list[str], runs: Iterable[tuple[Tensors, float]]) -> None:
    """`runs` yields each batch's outputs and its duration in seconds."""
    with open(path, "wb") as file:
        total = 0.0
        file.write(SECONDS.pack(total) + json.dumps(names).encode() + b"\n")
        for tensors, seconds in runs:
            total += seconds
            # The header of an .npy file takes longer to write and to parse than a small model takes to run.
            arrays = [np.asarray(tensors[name], order="C") for name in names]
            file.write(json.dumps([(x.dtype.str, x.shape) for x in arrays]).encode() + b"\n")
            file.writelines(x.ravel().view(np.uint8).data for x in arrays)
        file.seek(0)
        file.write(SECONDS.pack(total))


def read_recording(*shards: str | Path) -> Iterator[Tensors]:
    for path in shards:
        with open(path, "rb") as file:
            file.seek(SECONDS.size)
            names = json.loads(file.readline())
            while line := file.readline():
                arrays = [np.empty(shape, dtype) for dtype, shape in json.loads(line)]
                if any(file.readinto(x.ravel().view(np.uint8).data) != x.nbytes for x in arrays):
                    raise ZooError(f"{path}: the file is truncated")
                yield dict(zip(names, arrays, strict=True))


def read_duration(*shards: str | Path) -> float:
    return float(sum(np.fromfile(path, SECONDS.format, 1)[0] for path in shards))
