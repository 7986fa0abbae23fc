"""The step that writes model.tflite as C source, with a golden input and output for a test on the device."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from zooquant.backends.request import StepRequest
from zooquant.backends.tflite import MODEL_FILE
from zooquant.backends.tflite.flatbuffer import DTYPE_NAMES, list_operator_names
from zooquant.backends.tflite.verify import read_locations
from zooquant.backends.tflite_micro import c_source
from zooquant.simulator.executor import Simulator


def run_step(request: StepRequest) -> dict[str, Any]:
    content, prefix = (request.directory / MODEL_FILE).read_bytes(), c_source.to_identifier(request.stem)
    builtins, customs = list_operator_names(content)
    files = c_source.format_model(prefix, content, builtins, customs)
    files |= c_source.format_golden(prefix, list(_compute_golden_tensors(request, content)))
    for name, text in files.items():
        (request.directory / name).write_text(text, encoding="ascii")
    return {"runtime_operators": [*builtins, *customs]}


def _compute_golden_tensors(request: StepRequest, content: bytes) -> Iterator[c_source.GoldenTensor]:
    """The simulator's values for the sample of golden.npz, in the file's order, layout and types."""
    tensors = Simulator(request.model)(request.samples.load_first_feeds(), keep_all=True)
    locations = read_locations(request.directory).items()
    stored = {index: np.transpose(tensors[key], order) for key, (index, order) in locations if key in tensors}
    graph = schema.ModelT.InitFromPackedBuf(content, 0).subgraphs[0]
    for role, indices in (("input", graph.inputs), ("output", graph.outputs)):
        for position, index in enumerate(indices):
            tensor = graph.tensors[index]
            values = stored[index].astype(DTYPE_NAMES[tensor.type])
            yield c_source.GoldenTensor(f"golden_{role}_{position}", (tensor.name or b"").decode(), values)
