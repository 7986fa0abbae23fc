"""Runs a .tflite file in TensorFlow Lite Micro's interpreter, and measures its tensor arena."""

import faulthandler
import math
import os
import re
import resource
import tempfile
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from zooquant.backends.tflite.runtime import IndexedTensors
from zooquant.errors import import_dependency

PACKAGE = "tflite-micro"
ARENA_ALIGNMENT = 16
MAX_BYTES_PER_ELEMENT = 16  # a tensor and a kernel's scratch buffer for it
MAX_BYTES_PER_TENSOR = 4096  # descriptors and lookup tables
STDERR = 2


class MicroRuntime:
    """Only the outputs of the graph can be read, since the arena's memory is reused."""

    def __init__(self, content: bytes, arena_bytes: int | None = None) -> None:
        graph = schema.Model.GetRootAs(content).Subgraphs(0)
        self._inputs = [graph.Inputs(position) for position in range(graph.InputsLength())]
        self._outputs = [graph.Outputs(position) for position in range(graph.OutputsLength())]
        interpreter_class = import_dependency("tflite_micro", PACKAGE).runtime.Interpreter
        self._interpreter = interpreter_class.from_bytes(content, arena_size=arena_bytes or bound_arena(content))

    def run(self, inputs: IndexedTensors, output_indices: Iterable[int]) -> IndexedTensors:
        for index, array in inputs.items():
            position = self._inputs.index(index)
            dtype = self._interpreter.get_input_details(position)["dtype"] if array.dtype == "int64" else array.dtype
            self._interpreter.set_input(array.astype(dtype), position)
        self._interpreter.invoke()
        return {index: self._interpreter.get_output(self._outputs.index(index)) for index in output_indices}

    @classmethod
    def verify(
        cls, content: bytes, samples: Sequence[IndexedTensors], indices: Sequence[int]
    ) -> tuple[dict[str, Any], list[IndexedTensors]]:
        """The outputs come from the unchanged file, in an arena of the reported size."""
        arena_bytes = measure_arena(content)
        runtime, exposed = cls(content, arena_bytes), cls(_expose_tensors(content, indices))
        outputs = [index for index in indices if index in runtime._outputs]
        results: list[IndexedTensors] = [
            {**exposed.run(sample, indices), **runtime.run(sample, outputs)} for sample in samples
        ]
        return {"verified": f"TensorFlow Lite Micro {version(PACKAGE)}", "arena_bytes": arena_bytes}, results

    def read_arena_usage(self) -> int:
        saved_stderr = os.dup(STDERR)
        with tempfile.TemporaryFile() as log:
            os.dup2(log.fileno(), STDERR)  # the interpreter only prints the figure
            self._interpreter.print_allocations()
            os.dup2(saved_stderr, STDERR)
            os.close(saved_stderr)
            log.seek(0)
            return int(re.findall(rb"allocation total (\d+)", log.read())[0])


def measure_arena(content: bytes) -> int:
    """The smallest arena in which the file loads. Loading may need more memory than the loaded model uses."""
    usage, step = MicroRuntime(content).read_arena_usage(), 2**10
    if _fits_arena(content, usage):
        return usage
    while usage < bound_arena(content) and not _fits_arena(content, usage + step):
        usage, step = usage + step, step * 2
    sizes = range(usage + ARENA_ALIGNMENT, usage + step, ARENA_ALIGNMENT)
    return sizes.start + sizes.step * bisect_left(sizes, True, key=partial(_fits_arena, content))


def _fits_arena(content: bytes, arena_bytes: int) -> bool:
    """In a child process, since the interpreter may crash in an arena that is too small."""
    if process_id := os.fork():
        return os.waitpid(process_id, 0)[1] == 0
    try:
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.dup2(os.open(os.devnull, os.O_WRONLY), STDERR)
        MicroRuntime(content, arena_bytes)
        os._exit(0)
    finally:
        os._exit(1)


def bound_arena(content: bytes) -> int:
    """An arena in which no memory needs to be reused. Its pages stay untouched until they are needed."""
    model = schema.Model.GetRootAs(content)
    graphs = map(model.Subgraphs, range(model.SubgraphsLength()))
    tensors = (graph.Tensors(index) for graph in graphs for index in range(graph.TensorsLength()))
    sizes = (math.prod(np.atleast_1d(tensor.ShapeAsNumpy()).tolist()) for tensor in tensors)
    return 2**16 + sum(size * MAX_BYTES_PER_ELEMENT + MAX_BYTES_PER_TENSOR for size in sizes)


def _expose_tensors(content: bytes, indices: Sequence[int]) -> bytes:
    """The file with `indices` as its outputs. The interpreter's own way to keep tensors is limited to 1024."""
    model, builder = schema.ModelT.InitFromPackedBuf(content, 0), flatbuffers.Builder(len(content))
    model.subgraphs[0].outputs = list(dict.fromkeys(indices))
    model.metadata = None  # an offline memory plan would overwrite them
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
