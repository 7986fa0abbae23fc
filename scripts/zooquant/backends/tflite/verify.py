"""The step that runs model.tflite in the target's runtime, and compares every tensor with the simulator's."""

import json
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from zooquant.backends.isolation import RuntimeFailure, run_isolated
from zooquant.backends.request import StepRequest
from zooquant.backends.tflite import MODEL_FILE, TENSOR_FILE
from zooquant.backends.tflite.flatbuffer import pack_model
from zooquant.backends.tflite.layout import Order
from zooquant.backends.tflite.original import ORIGINAL_FILE_KEY, repair_bias_axes
from zooquant.backends.tflite.runtime import verify_sequences
from zooquant.backends.verification import describe_first_difference, select_feeds, verify_in_groups
from zooquant.data.signature import Tensors
from zooquant.data.spool import spool_tensors
from zooquant.ir.state import get_state_pairs
from zooquant.lowering.backend import load_backend
from zooquant.simulator.executor import Simulator
from zooquant.simulator.model import QuantizedModel

REPAIR_NOTE = "LiteRT refuses the quantized axis of the file's biases, so a copy with that axis corrected is verified"


def run_step(request: StepRequest) -> dict[str, Any]:
    content, locations = (request.directory / MODEL_FILE).read_bytes(), read_locations(request.directory)
    feeds = select_feeds(request.model, request.samples)
    is_source = request.model.graph.metadata_props.get(ORIGINAL_FILE_KEY) == "source"
    repaired = repair_bias_axes(content) if is_source else None
    columns = verify_in_groups(
        partial(verify_file, repaired or content, locations, request.model), request.model, feeds
    )
    return columns | ({"notes": [REPAIR_NOTE]} if repaired else {})


def read_locations(directory: Path) -> dict[str, tuple[int, Order]]:
    entries = json.loads((directory / TENSOR_FILE).read_bytes())
    return {key: (entry["index"], tuple(entry["axes"])) for key, entry in entries.items()}


def verify_file(
    content: bytes,
    locations: Mapping[str, tuple[int, Order]],
    model: QuantizedModel,
    feeds: Sequence[Tensors],
    first_index: int = 0,
) -> dict[str, Any]:
    """Returns the runtime's columns, or `verification_error`."""
    backend: Any = load_backend(model.target)  # a `TfliteBackend`, whose module imports this one
    simulator = Simulator(model)
    expected = [spool_tensors(simulator(batch, keep_all=True)) for batch in feeds]
    locations = {key: location for key, location in locations.items() if key in expected[0]}
    content, fed, computed = _remove_custom_operators(content, {index for index, _ in locations.values()})
    if not computed:
        return {"notes": ["nothing is verified, since the file has no builtin operator"]}
    samples = [
        {
            index: np.asarray(np.transpose(run[key], order), order="C")
            for key, (index, order) in locations.items()
            if index in fed
        }
        for run in expected
    ]
    try:
        sequences = [samples[start:stop] for start, stop in pairwise([*_find_sequence_starts(model, feeds), None])]
        columns, results = run_isolated(verify_sequences, backend.runtime_class, content, sequences, computed)
    except RuntimeFailure as error:
        return {"verification_error": f"the runtime cannot run {MODEL_FILE}: {error}"}
    actual = (
        {key: _restore_layout(run[index], order) for key, (index, order) in locations.items() if index in run}
        for run in results
    )
    difference = describe_first_difference(zip(expected, actual, strict=True), first_index)
    return {"verification_error": f"in {columns['verified']}, {difference}"} if difference else dict(columns)


def _find_sequence_starts(model: QuantizedModel, feeds: Sequence[Tensors]) -> list[int]:
    """The steps at which a file's variables must be reset, since `feeds` has the first step's state there."""
    keys = [pair.input for pair in get_state_pairs(model.graph) if pair.origin != "interface"]
    starts = (step for step, batch in enumerate(feeds) if all(np.array_equal(batch[k], feeds[0][k]) for k in keys))
    return list(starts) if keys else [0]


def _restore_layout(tensor: Any, order: Order) -> Any:
    return np.transpose(tensor, np.argsort(order)) if np.ndim(tensor) == len(order) else tensor


def _remove_custom_operators(content: bytes, known: Collection[int]) -> tuple[bytes, set[int], list[int]]:
    """The file with each custom operator's results as further inputs, which the simulator provides.

    Also returns the `known` tensors that are its inputs, and those that it computes.
    """
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    graph, kept, removed = model.subgraphs[0], [], set[int]()
    for operator in graph.operators or ():
        operator.inputs, operator.outputs = ([] if x is None else x for x in (operator.inputs, operator.outputs))
        # A conversion of a custom operator's float result belongs to the same step of the simulator.
        reads_unknown = any(index in removed and index not in known for index in operator.inputs)
        if reads_unknown or model.operatorCodes[operator.opcodeIndex].builtinCode == schema.BuiltinOperator.CUSTOM:
            removed.update(map(int, operator.outputs))
        else:
            kept.append(operator)
    fed = {*map(int, graph.inputs), *(int(i) for operator in kept for i in operator.inputs if i in removed)}
    computed = [int(index) for operator in kept for index in operator.outputs if index in known]
    if not removed:
        return content, fed, computed
    # Only the tensors that leave the builtin operators are outputs, so that a memory planner can reuse the others.
    results = {*graph.outputs, *(index for other in graph.operators if other not in kept for index in other.inputs)}
    graph.outputs = [int(index) for operator in kept for index in operator.outputs if index in results]
    graph.operators, graph.inputs, model.signatureDefs = kept, sorted(fed), None
    for code in model.operatorCodes:
        if code.builtinCode == schema.BuiltinOperator.CUSTOM:  # a runtime resolves unused codes too
            code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.RESHAPE
    return pack_model(model), fed, computed
