"""TensorFlow: frozen GraphDefs, and SavedModels with their variables and functions."""

from collections.abc import Iterator

import onnx_ir as ir

from zooquant.config.source import ModelSource
from zooquant.errors import ZooError, format_suggestion
from zooquant.frontends import ImportedModel
from zooquant.frontends.conversion import SourceNode, convert_nodes
from zooquant.frontends.tensorflow import audio, convolution, detection, graph_io, layers, state, tensors  # noqa: F401
from zooquant.frontends.tensorflow.common import OPERATORS
from zooquant.frontends.tensorflow.file import format_tensor_name, parse_tensor_name, read_file
from zooquant.frontends.tensorflow.unrolling import DEAD, Unroller
from zooquant.ir.builder import Builder
from zooquant.ir.graph import create_graph, is_constant

__all__ = ["OPERATORS", "read"]


def read(source: ModelSource) -> ImportedModel:
    file = read_file(source.model)
    requested = {key: file.outputs.get(key) or file.graph.resolve_tensor(key) for key in source.outputs}
    outputs = {key: tensor for key, tensor in requested.items() if tensor[0] in file.graph}
    nested = [key for key in requested if key not in outputs]  # may be defined inside a function
    if nested and not file.functions:
        raise ZooError(
            f"the model has no tensor '{nested[0]}'{format_suggestion(nested[0], [*file.outputs, *file.graph])}"
        )
    if nested or not outputs:
        outputs |= file.outputs or graph_io.find_sink_outputs(file.graph)
    bodies = [file.graph.values(), *(function.node for function in file.functions.values())]
    builder = Builder(create_graph(), [*outputs, *(node.name for body in bodies for node in body)])
    values = dict[str, ir.Value]()
    input_names = graph_io.add_inputs(builder, file, source, list(outputs.values()), values)
    output_names = dict[str, str]()

    def iter_nodes() -> Iterator[SourceNode]:
        results = yield from Unroller(builder, file, values).unroll_body(
            file.graph, list(outputs.values()), input_names
        )
        output_names.update(zip(outputs, results, strict=True))

    stop_tensors = nested if nested == list(requested) else []
    convert_nodes(builder, _iter_until_computed(iter_nodes(), stop_tensors, values), OPERATORS, values)
    for key in requested or outputs:
        value = values.get(output_names.get(key, format_tensor_name(parse_tensor_name(key))))
        if requested or file.outputs or not (output_names[key] == DEAD or is_constant(value)):
            if value is None:
                raise ZooError(f"the model computes no tensor '{key}'{format_suggestion(key, values)}")
            graph_io.add_output(builder, value, key, values)
    if not builder.graph.outputs:
        raise ZooError("no output follows from an input; name the tensors under 'outputs'")
    return ImportedModel(builder.graph, channels_last=graph_io.is_channels_last(builder.graph))


def _iter_until_computed(
    nodes: Iterator[SourceNode], required: list[str], values: dict[str, ir.Value]
) -> Iterator[SourceNode]:
    for node in nodes:
        yield node
        if required and all(format_tensor_name(parse_tensor_name(key)) in values for key in required):
            return
