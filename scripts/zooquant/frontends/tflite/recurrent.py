"""Recurrent layers. After its outputs, each converter returns the new values of its variable tensors."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.frontends.tflite import cells
from zooquant.frontends.tflite.common import OPERATORS, get_shape
from zooquant.ir.annotations import annotate, find_parameters
from zooquant.ir.builder import Builder
from zooquant.ir.table import QuantizationParameters


@OPERATORS.register("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def convert_lstm(
    builder: Builder, x: ir.Value, *inputs: ir.Value | None, fused_activation_function: str = "TANH",
    cell_clip: float = 0, proj_clip: float = 0, time_major: bool = False, asymmetric_quantize_inputs: bool = False,
    diagonal_recurrent_tensors: bool = False, kernel_type: str = "FULL",
    intermediates: Sequence[QuantizationParameters | None] = (),
) -> list[ir.Value]:  # fmt: skip
    """`intermediates` are the parameters of the four gates and of the hidden state before its projection."""
    if diagonal_recurrent_tensors or kernel_type != "FULL":
        raise ZooError("unsupported diagonal_recurrent_tensors or kernel_type BASIC")
    weights, states = [*inputs[:17], *inputs[19:]], inputs[17:19]
    if len(intermediates) == 5 and intermediates[4] and _is_int8(x):
        gate_scales = [parameters.scale if parameters else 1 for parameters in intermediates[:4]]
        return cells.run_byte_lstm(
            builder, x, weights, states, intermediates[4], gate_scales, cell_clip=cell_clip, projection_clip=proj_clip,
            time_major=time_major,
        )  # fmt: skip
    cell = cells.create_lstm_cell(builder, weights, states, fused_activation_function, cell_clip, proj_clip)
    return cells.run_cell(builder, cell, x, time_major)


@OPERATORS.register("BIDIRECTIONAL_SEQUENCE_LSTM")
def convert_bidirectional_lstm(
    builder: Builder, x: ir.Value, *inputs: ir.Value | None, fused_activation_function: str = "NONE",
    cell_clip: float = 0, proj_clip: float = 0, merge_outputs: bool = False, time_major: bool = True,
    asymmetric_quantize_inputs: bool = False,
) -> list[ir.Value]:  # fmt: skip
    forward, backward = (
        cells.create_lstm_cell(builder, weights, states, fused_activation_function, cell_clip, proj_clip)
        for weights, states in ((inputs[:17], inputs[34:36]), (inputs[17:34], inputs[36:38]))
    )
    return cells.run_bidirectional(builder, forward, backward, x, inputs[38:47], time_major, merge_outputs)


@OPERATORS.register("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def convert_rnn(
    builder: Builder, x: ir.Value, *inputs: ir.Value | None, fused_activation_function: str = "NONE",
    time_major: bool = False, asymmetric_quantize_inputs: bool = False,
) -> list[ir.Value]:  # fmt: skip
    return cells.run_cell(builder, cells.create_rnn_cell(builder, inputs, fused_activation_function), x, time_major)


@OPERATORS.register("BIDIRECTIONAL_SEQUENCE_RNN")
def convert_bidirectional_rnn(
    builder: Builder, x: ir.Value, *inputs: ir.Value | None, fused_activation_function: str = "NONE",
    time_major: bool = False, merge_outputs: bool = False, asymmetric_quantize_inputs: bool = False,
) -> list[ir.Value]:  # fmt: skip
    forward, backward = (
        cells.create_rnn_cell(builder, operands, fused_activation_function) for operands in (inputs[:4], inputs[4:8])
    )
    return cells.run_bidirectional(builder, forward, backward, x, inputs[8:], time_major, merge_outputs)


@OPERATORS.register("SVDF")
def convert_svdf(
    builder: Builder, x: ir.Value, *inputs: ir.Value | None, rank: int, fused_activation_function: str = "NONE",
    asymmetric_quantize_inputs: bool = False,
) -> list[ir.Value]:  # fmt: skip
    if not _is_int8(x):
        return cells.run_svdf(builder, x, inputs, rank, fused_activation_function, shifts_first=True)
    if fused_activation_function != "RELU":
        raise ZooError(f"an 8-bit SVDF needs the activation RELU, not {fused_activation_function}")
    feature_weights, time_weights, memory = cells.require_operands([*inputs[:2], inputs[3]])
    memory_quant = cells.get_quantization(memory)
    bias = inputs[2] or builder.constant(np.zeros(get_shape(time_weights)[0] // rank, np.int32))
    y, next_memory = builder.ops(
        "ByteSvdf", 2, x, memory, feature_weights, time_weights,
        cells.rescale_bias(builder, bias, time_weights, memory_quant.scale),
    )  # fmt: skip
    return [y, annotate(next_memory, memory_quant)]


def _is_int8(x: ir.Value) -> bool:
    parameters = find_parameters(x)
    return parameters is not None and parameters.dtype == "int8"
