"""The 8-bit LSTM and SVDF of a quantized source. The builtin operators update their state in variable tensors."""

from collections.abc import Sequence

from ai_edge_litert.schema_py_generated import ActivationFunctionType

from zooquant.backends.tflite.builder import UnsupportedError
from zooquant.backends.tflite.emitters.context import EmitContext, register_emitter
from zooquant.backends.tflite.flatbuffer import Operator, Tensor
from zooquant.backends.tflite.layout import View
from zooquant.ir.graph import get_name
from zooquant.ir.state import StatePair, get_state_pairs
from zooquant.ir.table import QuantizationParameters


@register_emitter("ByteLstm")
def emit_lstm(context: EmitContext) -> list[View]:
    attrs, (x, hidden, cell, *weights) = context.attributes, _read_inputs(context)
    assert x
    options = {"cellClip": attrs["cell_clip"], "projClip": attrs["projection_clip"]}
    options |= {"timeMajor": not attrs["time_axis"]} if len(x.shape) == 3 else {}
    intermediates = [QuantizationParameters("int16", scale) for scale in attrs["gate_scales"]]
    intermediates.append(QuantizationParameters("int8", attrs["hidden_scale"], attrs["hidden_zero_point"]))
    weights += [None] * (21 - len(weights))
    operator = Operator(
        "UNIDIRECTIONAL_SEQUENCE_LSTM" if len(x.shape) == 3 else "LSTM",
        [x, *weights[:17], hidden, cell, *weights[17:]],
        [Tensor(context.output_shape, context.output_type)],
        options | {"fusedActivationFunction": ActivationFunctionType.TANH},
        intermediates=[Tensor((0,), parameters) for parameters in intermediates],
    )
    return _add_with_variables(context, operator, [hidden, cell])


@register_emitter("ByteSvdf")
def emit_svdf(context: EmitContext) -> list[View]:
    x, memory, features, time_weights, bias = _read_inputs(context)
    assert features and bias
    options = {"rank": features.shape[0] // bias.size, "fusedActivationFunction": ActivationFunctionType.RELU}
    y = Tensor(context.output_shape, context.output_type)
    return _add_with_variables(
        context, Operator("SVDF", [x, features, time_weights, bias, memory], [y], options), [memory]
    )


def _read_inputs(context: EmitContext) -> list[Tensor | None]:
    return [context.read(index) if value else None for index, value in enumerate(context.node.inputs)]


def _add_with_variables(context: EmitContext, operator: Operator, states: Sequence[Tensor | None]) -> list[View]:
    """`states` are the node's inputs after the first, and their next values are its outputs after the first."""
    node = context.node
    pairs = get_state_pairs(node.graph) if node.graph else []
    for old, new in zip(node.inputs[1:], node.outputs[1:], strict=False):
        is_variable = StatePair(get_name(old), get_name(new), None, "variable_tensor") in pairs
        if not (context.kernel and is_variable and old and len(old.uses()) == 1 and not new.uses()):
            raise UnsupportedError("its state is no variable tensor of its own, which starts at zero")
    (y,), variables = context.builder.add_operator(operator), list(filter(None, states))
    for tensor in variables:
        tensor.is_variable = True
    return list(map(View.from_tensor, [y, *variables]))
