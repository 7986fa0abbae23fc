"""The step that writes model.tflite."""

import json
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from zooquant.backends.cuts import describe_cut
from zooquant.backends.request import StepRequest
from zooquant.backends.tflite import MODEL_FILE, TENSOR_FILE, TfliteOptions
from zooquant.backends.tflite.flatbuffer import list_operator_names
from zooquant.backends.tflite.original import ORIGINAL_FILE_KEY, read_original
from zooquant.backends.tflite.writer import TfliteFile, get_custom_name, list_output_parts, write_model
from zooquant.ir.graph import get_name


def run_step(request: StepRequest) -> dict[str, Any]:
    graph, notes = request.model.graph, list[str]()
    if ORIGINAL_FILE_KEY in graph.metadata_props:
        content, locations = read_original(request.source.model, graph)
    else:
        file = write_model(request.model, request.samples.index.inputs[0].channels_last)
        content, locations = file.content, file.tensor_locations
        notes = [*_describe_custom_operators(file, graph), *_describe_split_outputs(request)]
    (request.directory / MODEL_FILE).write_bytes(content)
    entries = {key: {"index": index, "axes": order} for key, (index, order) in locations.items()}
    (request.directory / TENSOR_FILE).write_text(json.dumps(entries), encoding="utf-8")
    return {"file_bytes": len(content), "custom_operators": list_operator_names(content)[1], "notes": notes}


def _describe_custom_operators(file: TfliteFile, graph: ir.Graph) -> Iterator[str]:
    reasons = {get_custom_name(node): reason for node, reason in reversed(file.custom_nodes.items())}
    if reasons:
        listed = ", ".join(f"{name} ({reason})" for name, reason in reversed(reasons.items()))
        yield f"the firmware must supply the custom operators {listed}"
        yield from describe_cut(graph, file.custom_nodes)


def _describe_split_outputs(request: StepRequest) -> Iterator[str]:
    for value in request.model.graph.outputs if request.get_options(TfliteOptions).split_outputs else ():
        if (parts := list_output_parts(value)) != [value]:
            yield f"output '{value.name}' is written as its parts {', '.join(map(get_name, parts))}"
