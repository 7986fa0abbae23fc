"""Determines a model's inputs and outputs, which a frozen graph does not declare."""

import re

import numpy as np
import onnx_ir as ir

from zooquant.config.source import ModelSource
from zooquant.errors import ZooError
from zooquant.frontends.inputs import DeclaredShape, add_input, resolve_input_shapes
from zooquant.frontends.tensorflow import detection
from zooquant.frontends.tensorflow.file import Body, ModelFile, Node, Tensor, format_tensor_name, parse_tensor_name
from zooquant.frontends.tensorflow.messages import NUMERIC_TYPES, get_type_name, parse_shape
from zooquant.frontends.tensorflow.unrolling import TensorNames, iter_required_nodes
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_name, get_rank

INPUT_TYPES = ("Placeholder", "PlaceholderV2", "IteratorGetNext", "DecodeWav")
NON_OUTPUT_OPERATORS = re.compile(r"Assert|Assign.*|Const|Merge.+|NoOp|Placeholder.*|Save.*|Switch|Var.*|.*Summary")
TRAINING_FLAG = re.compile("train|learning_phase", re.IGNORECASE)


def find_sink_outputs(graph: Body) -> dict[str, Tensor]:
    """Returns the outputs of the nodes that have no consumers."""
    consumed = {key for node in graph.values() for key in (*node.control_inputs, *(key for key, _ in node.inputs))}
    sinks = [node for key, node in graph.items() if key not in consumed and _is_result(graph, node)]
    return {
        format_tensor_name(end): graph.resolve_tensor(format_tensor_name(end))
        for node in sinks
        for end in _list_outputs(node)
    }


def _is_result(graph: Body, node: Node) -> bool:
    """Excludes the dangling nodes of loops and branches: Exits, and Identity copies of a Switch or a While."""
    origin = graph.get(graph.skip_identities((node.name, 0))[0], node)
    in_loop = origin.op.endswith("While") and node.name.startswith(f"{origin.name}/")
    return node.op != "Exit" and not in_loop and not NON_OUTPUT_OPERATORS.fullmatch(origin.op)


def _list_outputs(node: Node) -> list[Tensor]:
    return [(node.name, index) for index in range(4 if node.op == detection.POST_PROCESS else 1)]


def add_inputs(
    builder: Builder, file: ModelFile, source: ModelSource, outputs: list[Tensor], values: dict[str, ir.Value]
) -> TensorNames:
    """Adds the signature's inputs or the placeholders, and any other tensor named in `shapes`, as graph inputs."""
    graph, keys = file.graph, {parse_tensor_name(info.name): key for key, info in file.inputs.items()}
    shapes = {
        key if key in file.inputs else format_tensor_name(parse_tensor_name(key)): dims
        for key, dims in source.shapes.items()
    }
    cut_points = {
        graph.resolve_tensor(key): key
        for key in (*shapes, *source.constants)
        if key not in file.inputs and parse_tensor_name(key)[0] in graph
    }
    feeds = {
        (key, index) for key, node in graph.items() if node.op in INPUT_TYPES for index in range(node.output_count)
    }
    boundary = {tensor: format_tensor_name(tensor) for tensor in feeds} | keys | cut_points
    nodes = list(iter_required_nodes(graph, outputs, boundary))
    enter_nodes = [enter for node in nodes if node.op == "Exit" for enter in graph.get_loop_nodes(node)["Enter"]]
    consumed = {*outputs, *(tensor for node in (*nodes, *enter_nodes) for tensor in node.inputs)}
    node_order = {key: index for index, key in enumerate(graph)}
    used = [
        *(t for t in keys if t in consumed),
        *sorted(consumed & set(boundary) - set(keys), key=lambda t: (node_order[t[0]], t[1])),
    ]
    specs = dict[str, tuple[str, DeclaredShape]]()
    for tensor in used:
        key = boundary[tensor]
        info = file.inputs.get(key)
        dtype, dims = (get_type_name(info.dtype), parse_shape(info.shape)) if info else _get_input_spec(file, tensor)
        if dtype not in NUMERIC_TYPES.values():
            raise ZooError(f"input '{key}' is of type {dtype}; name a later tensor under 'shapes' to start from there")
        if dtype == "bool" and not dims and key not in (*shapes, *source.constants) and TRAINING_FLAG.search(key):
            values[key] = builder.assign_name(builder.constant(np.False_), key)
        else:
            specs[key] = dtype, dims
    source = source.model_copy(update={"shapes": shapes})
    for key, shape in resolve_input_shapes({key: dims for key, (_, dims) in specs.items()}, source, True).items():
        values[key] = add_input(builder, source, key, specs[key][0], shape)
    return boundary


def _get_input_spec(file: ModelFile, tensor: Tensor) -> tuple[str, DeclaredShape]:
    node, index = file.graph[tensor[0]], tensor[1]
    attributes = node.attributes
    if node.op == "DecodeWav":  # the samples, and their rate
        lengths = [attributes.get(key, -1) for key in ("desired_samples", "desired_channels")]
        return ("int32", []) if index else ("float32", lengths if min(lengths) > 0 else None)
    if node.op == "IteratorGetNext":
        return attributes["output_types"][index], attributes["output_shapes"][index]
    dtype = next((attributes[key] for key in ("DstT", "dtype", "T") if key in attributes), "float32")
    dtype, dims = "float32" if node.op == "ResizeBilinear" else dtype, attributes.get("shape")
    return dtype, dims if file.version > 21 else dims or None  # up to version 21, [] means an unknown shape


def add_output(builder: Builder, value: ir.Value, key: str, values: dict[str, ir.Value]) -> None:
    """Renames `value` to the output name, since the Identity nodes between them are not emitted."""
    if get_name(value) != key:
        if value.is_graph_input() or value.is_graph_output():
            value = builder.op("Identity", value)
        if existing := values.get(key):
            if existing.is_graph_input():
                key = builder.make_unique_name(key)
            else:
                existing.name = builder.make_unique_name(key)
        value.name = key
    builder.graph.outputs.append(value)


def is_channels_last(graph: ir.Graph) -> bool:
    """True unless an input reaches a convolution without passing through a transpose."""
    images = {value for value in graph.inputs if get_rank(value) == 4}
    for node in graph:
        if not images.isdisjoint(node.inputs):
            if node.op_type == "Conv":
                return False
            if node.op_type != "Transpose":
                images.update(node.outputs)
    return True
