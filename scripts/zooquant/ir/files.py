"""Loads and saves a graph as an ONNX file that includes the function bodies of its zooquant operators."""

from pathlib import Path

import onnx_ir as ir

from zooquant.ir import operators
from zooquant.ir.graph import IR_VERSION
from zooquant.ir.large_files import attach_weights, read_proto, write_model
from zooquant.ir.operators.custom import load_plugins

MAX_INLINE_BYTES = 2**30  # protobuf is limited to 2 GiB, so larger weights are saved as external data


def load_graph(path: str | Path) -> ir.Graph:
    proto, weights = read_proto(path)
    graph = ir.from_proto(proto).graph
    ir.external_data.set_base_dir(graph, Path(path).parent)
    attach_weights(graph, weights)
    load_plugins(graph)
    return graph


def to_model(graph: ir.Graph) -> ir.Model:
    functions = [ir.serde.deserialize_function(function) for function in operators.collect_functions(graph)]
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="zooquant", functions=functions)


def save_model(model: ir.Model, path: str | Path) -> None:
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    if size > MAX_INLINE_BYTES:
        ir.save(model, path, external_data=f"{Path(path).name}.data")
    else:
        write_model(model, path)


def save_graph(graph: ir.Graph, path: str | Path) -> None:
    save_model(to_model(graph), path)
