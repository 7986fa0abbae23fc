"""Converts a QDQ or QOperator graph to a float graph with quantization annotations.

An annotated float tensor takes each integer tensor's name, and a QuantizeLinear of it replaces the integer tensor. That
node remains only if a consumer requires integers.
"""

import numpy as np
import onnx_ir as ir

from zooquant.frontends.onnx import qoperators
from zooquant.frontends.onnx.qoperators import (
    dequantize_operand,
    get_float_source,
    read_parameters,
    to_parameter_inputs,
)
from zooquant.ir.annotations import annotate, get_source_constant, get_source_parameters, is_quantized
from zooquant.ir.builder import Builder, Operand
from zooquant.ir.graph import (
    get_attributes,
    get_clamp_range,
    get_constant,
    get_input,
    get_name,
    get_sole_consumer,
    is_constant,
)
from zooquant.ir.table import QuantizationParameters
from zooquant.ir.traits import SCALE_PRESERVING
from zooquant.ir.weights import has_weights, to_rows
from zooquant.passes import drop_unused

COMPUTED_IN_INTEGERS = (
    "Add", "AveragePool", "Clip", "Concat", "Conv", "ConvTranspose", "Gelu", "Gemm", "GlobalAveragePool", "HardSigmoid",
    "HardSwish", "LeakyRelu", "Linear", "MatMul", "Mul", "Relu", "Sigmoid", "Softmax", "Tanh",
)  # fmt: skip
"""Operators that run in integers between DequantizeLinear and QuantizeLinear, as in onnxruntime."""
SIGN_PRESERVING = ("AveragePool", "Concat", "GlobalAveragePool", "ReduceMean", "Resize")


def fold_weight(builder: Builder, node: ir.Node) -> bool:
    """Replaces a DequantizeLinear of a constant by a float constant, annotated with the integers."""
    if node.op_type != "DequantizeLinear" or not is_constant(node.inputs[0]):
        return False
    if (stored := qoperators.read_quantized_constant(node, 0, get_attributes(node).get("axis", 1))) is None:
        return False
    weight = builder.constant(stored)
    _replace_uses(node.outputs[0], weight)
    weight.name = node.outputs[0].name
    builder.graph.remove(node, safe=True)
    return True


def annotate_quantized_graph(graph: ir.Graph) -> bool:
    """Annotates the graph in place. Returns whether it has quantized activations."""
    if not any(node.op_type in ("QuantizeLinear", *qoperators.QOPERATORS) for node in graph):
        return False
    builder = Builder(graph)
    for value in graph.inputs:
        _annotate_input(builder, value)
    for node in [node for node in graph if not get_float_source(node.outputs[0])]:
        if node.graph is graph:
            builder.before, builder.scope = node, get_name(node.outputs[0])
            _convert_node(builder, node)
    drop_unused(graph)
    for node in filter(has_weights, graph):
        _check_bias(builder, node)
    return is_quantized(graph)


def _convert_node(builder: Builder, node: ir.Node) -> None:
    x, y = get_input(node, 0), node.outputs[0]
    if node.op_type == "DequantizeLinear":
        if (real := dequantize_operand(builder, node, 0)) and y.is_graph_output():
            builder.replace(y, builder.op("Identity", real))
        elif real:
            _replace_uses(y, real)
            builder.graph.remove(node, safe=True)
    elif node.op_type == "QuantizeLinear":
        if x and (quant := read_parameters(node, 1, y)):
            _merge_duplicate_quantizers(builder, x, y, quant)
            _annotate_output(builder, x, y, quant, get_sole_consumer(x) is node)
    elif node.op_type in qoperators.QOPERATORS:
        if (quant := qoperators.read_output_parameters(node)) and (real := qoperators.to_float_operator(builder, node)):
            producer = real.producer()
            _annotate_output(
                builder, (producer and qoperators.to_linear_layer(builder, producer)) or real, y, quant, True
            )
    elif (real := get_float_source(x)) and (quant := get_source_parameters(real)) and _is_data_movement(node):
        _apply_data_movement(builder, node, real, quant)
    elif layer := qoperators.to_linear_layer(builder, node):
        builder.replace(y, layer)


def _merge_duplicate_quantizers(builder: Builder, x: ir.Value, y: ir.Value, quant: QuantizationParameters) -> None:
    """Merges the identical QuantizeLinear nodes that some tools insert for each consumer of `x`."""
    for node in x.consumers():
        copy = node.outputs[0]
        is_duplicate = (
            node.op_type == "QuantizeLinear" and read_parameters(node, 1, copy) == quant and node.graph is builder.graph
        )
        if is_duplicate and copy is not y and not copy.is_graph_output() and not get_float_source(copy):
            _replace_uses(copy, y)
            builder.graph.remove(node, safe=True)


def _is_data_movement(node: ir.Node) -> bool:
    settings, x = get_attributes(node), node.inputs[0]
    return {
        "Cast": x is not None and x.dtype == node.outputs[0].dtype,
        "MaxPool": len(node.outputs) == 1,
        "Pad": get_input(node, 2) is None or is_constant(node.inputs[2]),
        "Resize": settings.get("mode", "nearest") == "nearest" and "extrapolation_value" not in settings,
    }.get(node.op_type, node.op_type in (*SCALE_PRESERVING, "Identity", "Split", "ReduceMax", "ReduceMin"))


def _apply_data_movement(builder: Builder, node: ir.Node, x: ir.Value, quant: QuantizationParameters) -> None:
    """Applies the data movement operator of `node` to the float tensor `x`."""
    others: list[Operand] = list(node.inputs[1:])
    if node.op_type == "Pad":
        fill = get_constant(get_input(node, 2))
        others[1:2] = [quant.dequantize(np.zeros(()) if fill is None else fill)]
    op_type, settings = ("Identity", {}) if node.op_type == "Cast" else (node.op_type, get_attributes(node))
    for real, y in zip(builder.ops(op_type, len(node.outputs), x, *others, **settings), node.outputs, strict=True):
        _replace_with_float(builder, real, y, quant)


def _annotate_output(
    builder: Builder, x: ir.Value, y: ir.Value, quant: QuantizationParameters, is_sole_consumer: bool
) -> None:
    """Annotates `x` with the parameters of its quantized form `y`.

    An Identity separates it if it must also stay in float.
    """
    node = x.producer()
    if _is_nonnegative_range(quant) and node and not _is_nonnegative(x):
        # Quantizers replace a Relu or Relu6 by saturation, so it is restored for the float model.
        upper_bound = float(quant.dequantize(np.array(quant.limits[1])))
        x = (
            builder.op("Relu", x)
            if upper_bound > 6.1
            else builder.op("Clip", x, np.float32(0), np.float32(max(upper_bound, 6)))
        )
    elif not is_sole_consumer or not node or get_source_parameters(x) or not _can_output_integers(node):
        x = builder.op("Identity", x)
    _replace_with_float(builder, x, y, quant)


def _can_output_integers(node: ir.Node) -> bool:
    if not _is_data_movement(node):
        return node.op_type in COMPUTED_IN_INTEGERS
    return get_source_parameters(node.inputs[0]) is not None or _is_layer_output(node)


def _is_layer_output(node: ir.Node) -> bool:
    """Whether only data movement separates `node` from a weighted layer, which can then use its output scale."""
    x = node.inputs[0]
    source = (
        x.producer()
        if x and get_sole_consumer(x) and (node.op_type in SCALE_PRESERVING or get_clamp_range(node))
        else None
    )
    return source is not None and (has_weights(source) or _is_layer_output(source))


def _is_nonnegative_range(quant: QuantizationParameters) -> bool:
    return quant.zero_point == quant.limits[0]


def _is_nonnegative(x: ir.Value | None) -> bool:
    node = x.producer() if x else None
    if quant := get_source_parameters(x):
        return _is_nonnegative_range(quant)
    if node is None:
        return False
    if node.op_type in SIGN_PRESERVING or _is_data_movement(node):
        return all(map(_is_nonnegative, node.inputs if node.op_type == "Concat" else node.inputs[:1]))
    return node.op_type in ("HardSigmoid", "Sigmoid", "Softmax") or (get_clamp_range(node) or (-1,))[0] >= 0


def _replace_with_float(builder: Builder, real: ir.Value, y: ir.Value, quant: QuantizationParameters) -> None:
    key, y.name = get_name(y), builder.make_unique_name(get_name(y))
    annotate(real, quant).name = key
    if y.is_graph_output():
        builder.graph.outputs[builder.graph.outputs.index(y)] = real
    _replace_uses(y, builder.op("QuantizeLinear", real, *to_parameter_inputs(quant)))
    if (node := y.producer()) and y is node.outputs[-1]:
        builder.graph.remove(node, safe=True)


def _replace_uses(old: ir.Value, new: ir.Value) -> None:
    ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)


def _annotate_input(builder: Builder, x: ir.Value) -> None:
    """Converts an integer input to an annotated float input, if all consumers use equal parameters."""
    uses = list(x.uses())
    quants = {
        read_parameters(node, index + 1, x) if index in qoperators.get_data_indices(node) else None
        for node, index in uses
    }
    if len(quants) == 1 and (quant := quants.pop()) and not x.is_graph_output():
        x.dtype, builder.before, builder.scope = ir.DataType.FLOAT, builder.graph[0], get_name(x)
        stored = builder.op("QuantizeLinear", annotate(x, quant), *to_parameter_inputs(quant))
        for node, index in uses:
            node.replace_input_with(index, stored)


def _check_bias(builder: Builder, layer: ir.Node) -> None:
    """A bias must have the accumulator's scale. Any other is dequantized here, and requantized later."""
    x, weight, bias = (
        get_source_parameters(layer.inputs[0]),
        get_source_constant(layer.inputs[1]),
        get_source_constant(get_input(layer, 2)),
    )
    if bias and weight:
        scales = to_rows(layer, np.broadcast_to(weight.scale, weight.values.shape))[:, 0]
        if (
            not x
            or bias.zero_point
            or bias.values.dtype != np.int32
            or not np.allclose(bias.scale, scales * x.scale, 1e-5, 0)
        ):
            layer.replace_input_with(2, builder.constant(bias.dequantize()))
