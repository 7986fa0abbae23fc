"""Recurrent layers. NNAPI passes each state as an input and returns it as an output."""

from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.frontends.nnapi.common import ACTIVATIONS, decode_enum, register_converter
from zooquant.frontends.tflite import OPERATORS as TFLITE
from zooquant.frontends.tflite import cells
from zooquant.frontends.tflite.common import get_shape
from zooquant.ir.annotations import SourceConstant, get_source_constant
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_static_shape
from zooquant.ir.table import QuantizationParameters

UINT8_ACTIVATION = QuantizationParameters("uint8", 2**-7, 128)


def _decode_activation(code: int) -> str:
    return decode_enum(code, ACTIVATIONS | {4: "TANH", 6: "SIGMOID"}, "activation")


def _omit_empty(operands: tuple[Any, ...]) -> list[Any]:
    """Specs omit an optional tensor by giving it no elements."""
    return [None if isinstance(x, ir.Value) and 0 in (get_static_shape(x) or ()) else x for x in operands]


def _create_lstm_cell(builder: Builder, weights: list[Any], states: list[Any], settings: list[Any]) -> cells.Cell:
    activation, cell_clip, projection_clip = settings
    return cells.create_lstm_cell(builder, weights, states, _decode_activation(activation), cell_clip, projection_clip)


@register_converter("LSTM", data_indices=(18, 19))
def convert_lstm(builder: Builder, x: ir.Value, *operands: Any) -> list[ir.Value]:
    """The first output is a scratch buffer, whose values are unspecified."""
    inputs = _omit_empty(operands)
    cell = _create_lstm_cell(builder, inputs[:17] + inputs[22:], inputs[17:19], inputs[19:22])
    y, hidden, state = cells.run_cell(builder, cell, x)
    batch_size, unit_count = get_shape(state)
    return [builder.constant(np.zeros((batch_size, unit_count * len(cell.input_weights)), "f")), hidden, state, y]


@register_converter("UNIDIRECTIONAL_SEQUENCE_LSTM", data_indices=(18, 19))
def convert_sequence_lstm(builder: Builder, x: ir.Value, *operands: Any) -> list[ir.Value]:
    inputs = _omit_empty(operands)
    cell = _create_lstm_cell(builder, inputs[:17] + inputs[23:], inputs[17:19], inputs[19:22])
    return cells.run_cell(builder, cell, x, time_major=inputs[22])


@register_converter("BIDIRECTIONAL_SEQUENCE_LSTM", data_indices=range(35, 40))
def convert_bidirectional_lstm(builder: Builder, x: ir.Value, *operands: Any) -> list[ir.Value]:
    inputs = _omit_empty(operands)
    forward = _create_lstm_cell(builder, inputs[:17] + inputs[52:56], inputs[34:36], inputs[47:50])
    backward = _create_lstm_cell(builder, inputs[17:34] + inputs[56:], inputs[36:38], inputs[47:50])
    merge_outputs, time_major = inputs[50:52]
    return cells.run_bidirectional(builder, forward, backward, x, inputs[38:47], time_major, merge_outputs)


@register_converter("QUANTIZED_LSTM", data_indices=(18, 19))
def convert_quantized_lstm(builder: Builder, x: ir.Value, *operands: Any) -> list[ir.Value]:
    inputs = _omit_empty(operands)
    cell_clip, projection_clip, *gate_scales, zero_point, scale = inputs[23:]
    y, hidden, cell = cells.run_byte_lstm(
        builder, x, inputs[:17] + inputs[19:23], inputs[17:19], QuantizationParameters("int8", scale, zero_point),
        [gate_scale or 1 for gate_scale in gate_scales], cell_clip=cell_clip, projection_clip=projection_clip,
    )  # fmt: skip
    return [hidden, cell, y]


@register_converter("QUANTIZED_16BIT_LSTM", data_indices=(13, 14))
def convert_basic_lstm(builder: Builder, x: ir.Value, *operands: ir.Value) -> list[ir.Value]:
    cell, hidden = operands[12:]
    expected = [UINT8_ACTIVATION, UINT8_ACTIVATION, QuantizationParameters("int16", 2**-11)]
    if list(map(cells.get_quantization, (x, hidden, cell))) != expected:
        raise ZooError("its input and output need scale 2^-7 and zero point 128, and its cell state scale 2^-11")
    pairs = [_regroup_columns(builder, operands[gate], operands[4 + gate]) for gate in range(4)]
    input_weights, recurrent_weights = zip(*pairs, strict=True)
    weights = [*input_weights, *recurrent_weights, None, None, None, *operands[8:12]]
    y, _, cell = cells.run_byte_lstm(builder, x, weights, [hidden, cell], UINT8_ACTIVATION, is_basic=True)
    return [cell, y]


def _regroup_columns(builder: Builder, weight: ir.Value, recurrent_weight: ir.Value) -> list[ir.Value]:
    """Android multiplies [input, state] by [recurrent weights, input weights], and its specs expect that result."""
    quant, stored = cells.get_quantization(weight), filter(None, map(get_source_constant, (recurrent_weight, weight)))
    parts = np.split(np.concatenate([part.values for part in stored], 1), [get_shape(weight)[1]], 1)
    return [builder.constant(SourceConstant.from_axis(part, quant.scale, quant.zero_point)) for part in parts]


@register_converter("UNIDIRECTIONAL_SEQUENCE_RNN", "RNN", data_indices=(4,))
def convert_rnn(builder: Builder, x: ir.Value, *operands: Any) -> list[ir.Value]:
    """RNN returns the state before the output, which has the same values."""
    cell = cells.create_rnn_cell(builder, operands[:4], _decode_activation(operands[4]))
    return cells.run_cell(builder, cell, x, *operands[5:6])


@register_converter("BIDIRECTIONAL_SEQUENCE_RNN", data_indices=(4, 8, 9))
def convert_bidirectional_rnn(builder: Builder, x: ir.Value, *operands: Any) -> Any:
    *tensors, activation, time_major, merge_outputs = _omit_empty(operands)
    return TFLITE["BIDIRECTIONAL_SEQUENCE_RNN"](
        builder, x, *tensors, fused_activation_function=_decode_activation(activation), time_major=time_major,
        merge_outputs=merge_outputs,
    )  # fmt: skip


@register_converter("SVDF", data_indices=(4,))
def convert_svdf(builder: Builder, x: ir.Value, *operands: Any) -> list[ir.Value]:
    *tensors, rank, activation = _omit_empty(operands)
    return cells.run_svdf(builder, x, tensors, rank, _decode_activation(activation), shifts_first=False)[::-1]
