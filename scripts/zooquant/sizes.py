"""Size limits for inputs, checked before memory is allocated."""

import math
import os
from collections.abc import Iterable
from pathlib import Path

from zooquant.errors import ZooError

MAX_TENSOR_ELEMENTS = 2**31
MAX_ONNX_FILE_BYTES = 2**31  # protobuf's limit; external data has none
MAX_TEXT_BYTES = 2**28
MAX_MODEL_TABLE_BYTES = 2**22
MAX_MODEL_TABLE_LINES = 10_000  # each line is about ten jobs
MAX_SWEEP_COMBINATIONS = 1000  # per model
MAX_NPZ_BYTES = 2**34  # uncompressed, since the arrays are loaded into memory
MAX_JSON_BYTES = 2**31
MAX_YAML_BYTES = 2**24
MAX_YAML_VALUES = 2**22  # with every alias expanded
MAX_YAML_DEPTH = 32


def check_tensor_size(subject: str, shape: Iterable[int]) -> None:
    dims = list(shape)
    if min(dims, default=0) < 0:
        raise ZooError(f"{subject} has the impossible shape {dims}")
    if math.prod(length or 1 for length in dims) > MAX_TENSOR_ELEMENTS:
        raise ZooError(f"{subject} has shape {dims}, over the limit of {MAX_TENSOR_ELEMENTS:,} values")


def check_file_size(path: str | Path, max_bytes: int) -> None:
    if (size := os.path.getsize(path)) > max_bytes:
        raise ZooError(f"has {size:,} bytes, over the limit of {max_bytes:,}")
