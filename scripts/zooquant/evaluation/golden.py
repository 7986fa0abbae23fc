"""One sample's tensors, for checking a chip or another tool against."""

import json
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import onnx_ir as ir

from zooquant.data.samples import Samples
from zooquant.data.signature import Array, Tensors
from zooquant.errors import ZooError
from zooquant.ir.graph import get_name, get_static_shape, to_source_layout
from zooquant.ir.state import get_state_pairs
from zooquant.ir.table import QuantizationParameters

MAX_INTERMEDIATE_STEP_COUNT = 32
MAX_SPOOLED_BYTES = 2**20


class _StackedTensor:
    """One tensor at each step. A long sequence is spooled to a temporary file."""

    def __init__(self, first: Array) -> None:
        self._shape, self._dtype, self._step_count = first.shape, first.dtype, 0
        self._file = tempfile.SpooledTemporaryFile(MAX_SPOOLED_BYTES)  # noqa: SIM115

    def append(self, key: str, tensor: Array) -> None:
        if tensor.shape != self._shape:
            raise ZooError(f"the shape of '{key}' varies between steps: {list(self._shape)}, then {list(tensor.shape)}")
        self._file.write(tensor.tobytes())
        self._step_count += 1

    def save(self, member: IO[bytes]) -> None:
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": (self._step_count, *self._shape)}
        np.lib.format.write_array_header_1_0(member, header)
        with self._file as file:
            file.seek(0)
            shutil.copyfileobj(file, member)


def write_golden(graph: ir.Graph, run: Callable[[Tensors], Tensors], samples: Samples, path: str | Path) -> None:
    """An .npz of what `run` returns for the first sample, under the source's names and in its layout.

    A sequence's tensors are stacked: inputs and outputs over all steps, the others over the first steps.
    Of a source that keeps its state in variables, only its own inputs and outputs are stacked.
    """
    values = ir.convenience.create_value_mapping(graph)
    interface = set(map(get_name, (*graph.inputs, *graph.outputs)))
    pairs = [pair for pair in get_state_pairs(graph) if pair.origin != "interface"]
    interface -= {key for pair in pairs for key in (pair.input, pair.output)}
    max_step_count = 0 if pairs else MAX_INTERMEDIATE_STEP_COUNT
    stacks: dict[str, _StackedTensor] = {}
    writers: dict[str, Callable[[IO[bytes]], None]] = {}
    for step, feeds in enumerate(samples.iter_first_sample()):
        for key, stored in run(feeds).items():
            tensor = np.asarray(to_source_layout(values[key], stored), order="C")
            if not samples.has_sequences:
                writers[key] = partial(np.save, arr=tensor)
            elif key in interface or (step < max_step_count and get_static_shape(values[key]) is not None):
                if not step:
                    stacks[key] = _StackedTensor(tensor)
                    writers[key] = stacks[key].save
                stacks[key].append(key, tensor)
    with zipfile.ZipFile(path, "w") as archive:  # `np.savez` would refuse a tensor called `file`
        for key, write in writers.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                write(member)


def write_scales(parameters: Mapping[str, QuantizationParameters], path: str | Path) -> None:
    Path(path).write_text(json.dumps({key: vars(item) for key, item in parameters.items()}, indent=1), encoding="utf-8")
