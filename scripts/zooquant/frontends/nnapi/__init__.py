"""The models in Android's NNAPI test specs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from graphlib import CycleError, TopologicalSorter
from inspect import Parameter

import numpy as np
import onnx_ir as ir

from zooquant.config.source import ModelSource
from zooquant.data.signature import Array, Tensors
from zooquant.data.specs.cases import Case, Operation, Role, Tensor
from zooquant.data.specs.language import load_base_cases
from zooquant.errors import ARGUMENT_ERRORS, ZooError, format_suggestion, wrap_parse_errors
from zooquant.frontends import ImportedModel
from zooquant.frontends.control_flow import ControlFlowBuilder
from zooquant.frontends.conversion import SourceNode, convert_nodes
from zooquant.frontends.inputs import resolve_input_shapes
from zooquant.frontends.nnapi import control_flow, data_movement, detection, elementwise, hashing, layers, recurrent  # noqa: F401  (they register)
from zooquant.frontends.nnapi.common import DATA_OPERANDS, OPERATORS
from zooquant.frontends.node_passes import get_converter_parameters
from zooquant.ir.annotations import SourceConstant, annotate
from zooquant.ir.builder import Builder
from zooquant.ir.graph import create_graph, get_name, get_static_shape
from zooquant.ir.table import QuantizationParameters

__all__ = ["OPERATORS", "convert_case", "find_unsupported_operators", "read"]


def read(source: ModelSource) -> ImportedModel:
    """Imports the spec's first model, which must be a float model."""
    case = load_base_cases(source.model)[0]
    if case.is_quantized:
        raise ZooError("its first model is already quantized, so it runs under the target 'source' only")
    graph, _ = convert_case(case, ("input",), source.outputs)
    resolve_input_shapes(
        {get_name(value): get_static_shape(value) for value in graph.inputs}, source, channels_last=True
    )
    if any(shape != case.tensors[key].dims for key, shape in source.shapes.items()):
        raise ZooError("'shapes' cannot change the shapes that a spec declares")
    return ImportedModel(graph, channels_last=True)


def find_unsupported_operators(case: Case) -> list[str]:
    return sorted(case.op_types - set(OPERATORS))


def convert_case(case: Case, input_roles: tuple[Role, ...], outputs: Sequence[str] = ()) -> tuple[ir.Graph, Tensors]:
    """Returns the graph, annotated with the case's quantization parameters, and its dequantized feeds.

    Data operands with a role in `input_roles` become graph inputs; weights and parameters become constants.
    """
    builder, values, feeds = Builder(create_graph(), case.tensors), dict[str, ir.Value](), {}
    parameter_names = {key for operation in case.operations for key in _get_parameter_names(case, operation)}
    for key, tensor in case.select_tensors("input", "constant").items():
        if tensor.values is None:
            continue
        with wrap_parse_errors(f"operand '{key}'", *ARGUMENT_ERRORS):
            if tensor.role in input_roles and key not in parameter_names and tensor.dims and not tensor.channels:
                feeds[key] = tensor.get_real_values()
                values[key] = _annotate_value(builder.add_input(key, feeds[key].dtype, feeds[key].shape), tensor)
            else:
                values[key] = builder.assign_name(builder.constant(_read_constant(case, key)), key)
    convert_nodes(builder, _iter_nodes(ControlFlowBuilder(builder), case, values), OPERATORS, values)
    for key in dict.fromkeys(outputs or case.select_tensors("output", "ignored")):
        if key not in values:
            raise ZooError(f"no operation produces the output '{key}'{format_suggestion(key, values)}")
        builder.graph.outputs.append(values[key])
    return builder.graph, feeds


def _get_parameter_names(case: Case, operation: Operation) -> list[str]:
    if operation.op_type in ("IF", "WHILE") and case.is_quantized:
        # With constant counters and conditions, the bodies are inlined and run in their integer kernels.
        return [key for key in operation.inputs if not case.tensors[key].is_quantized]
    leading, data_indices = DATA_OPERANDS.get(operation.op_type, (slice(None), ()))
    count = len(operation.inputs[leading])
    return [key for index, key in enumerate(operation.inputs) if index >= count and index not in data_indices]


def _call_subgraph(flow: ControlFlowBuilder, case: Case, inputs: Sequence[ir.Value]) -> list[ir.Value]:
    builder, scope = flow.builder, flow.builder.scope
    case = case.with_prefix(builder.make_unique_name(f"{scope}/call") + "/")
    if len(inputs) != len(names := case.select_tensors("input")):
        raise ZooError(f"it passes {len(inputs)} operands to a model with {len(names)} inputs")
    values = dict(zip(names, inputs, strict=True))
    for key, tensor in case.select_tensors("constant").items():
        if tensor.values is not None:
            values[key] = builder.assign_name(builder.constant(_read_constant(case, key)), key)
    convert_nodes(builder, _iter_nodes(flow, case, values), OPERATORS, values)
    builder.scope = scope
    return [values[key] for key in case.select_tensors("output")]


def _read_constant(case: Case, key: str) -> Array | SourceConstant:
    tensor = case.tensors[key]
    if tensor.is_quantized:
        axis = tensor.channels.channelDim if tensor.channels else 0
        return SourceConstant.from_axis(tensor.get_stored_values(), tensor.scales, tensor.zero_point, axis)
    for operation in case.operations:
        if operation.op_type.endswith(("CONV_2D", "FULLY_CONNECTED")) and operation.inputs[2:3] == (key,):
            x, weight = (case.tensors[operand] for operand in operation.inputs[:2])
            if x.is_quantized:  # with per-channel weights, the bias declares no scale
                scale = np.float32(x.scale) * weight.scales.astype(np.float32)
                if not weight.channels and not np.isclose(tensor.scale, scale, rtol=2e-6, atol=0):
                    raise ZooError(f"bias scale is {tensor.scale:g}, but input scale * weight scale is {scale:g}")
                return SourceConstant.from_axis(tensor.get_stored_values(), scale)
    return tensor.get_real_values()


def _annotate_value(value: ir.Value, tensor: Tensor) -> ir.Value:
    if value.dtype and (value.dtype.numpy().kind == "f") != (tensor.is_quantized or tensor.dtype.kind == "f"):
        raise ZooError(f"output '{value.name}' is {value.dtype.numpy()}, but is declared {tensor.type}")
    if not tensor.is_quantized:
        return value
    if tensor.scale <= 0:
        raise ZooError(f"'{value.name}' is quantized, and needs a positive scale")
    return annotate(
        value, QuantizationParameters(tensor.dtype.name, float(np.float32(tensor.scale)), tensor.zero_point)
    )


def _iter_nodes(flow: ControlFlowBuilder, case: Case, values: dict[str, ir.Value]) -> Iterator[SourceNode]:
    """Yields the nodes in topological order, annotating each node's outputs before the next is converted."""
    producers = {key: operation for operation in case.operations for key in operation.outputs}
    omitted = set(case.select_tensors("input", "constant")) - set(values)
    dependencies = {
        operation: [producers[key] for key in operation.inputs if key in producers] for operation in case.operations
    }
    try:
        order = list(TopologicalSorter(dependencies).static_order())
    except CycleError:
        raise ZooError("its operations form a cycle") from None
    for operation in order:
        if not operation.outputs:
            raise ZooError(f"{operation.op_type} has no outputs; name them with .To(...)")
        inputs, first = ["" if key in omitted else key for key in operation.inputs], operation.outputs[0]
        node = SourceNode(first, operation.op_type, inputs, operation.outputs)
        available = {  # for the converters that have parameters with these names
            "result": case.tensors[first],
            "operands": [case.tensors[key] for key in operation.inputs],
            "control_flow": flow,
            "create_function": lambda subgraph: partial(_call_subgraph, flow, subgraph),
        }
        parameters = get_converter_parameters(node, OPERATORS)
        requested = [key for key in available if key in parameters and parameters[key].kind == Parameter.KEYWORD_ONLY]
        yield replace(node, attributes={key: available[key] for key in requested})
        for key in filter(values.__contains__, operation.outputs):
            _annotate_value(values[key], case.tensors[key])
