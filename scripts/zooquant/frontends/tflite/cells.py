"""The recurrent layers that TFLite and NNAPI share. Each returns its output, then its final states.

Sequences are unrolled. An input of rank 2 is one step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.frontends.tflite.common import apply_activation, get_shape, require_constant, to_int64
from zooquant.frontends.tflite.data_movement import convert_pack
from zooquant.frontends.tflite.layers import convert_fully_connected
from zooquant.ir.annotations import SourceConstant, annotate, find_parameters, get_source_constant
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_name, is_constant
from zooquant.ir.operators.recurrent import LstmWeights, update_lstm_state
from zooquant.ir.precision import mark_wide
from zooquant.ir.table import QuantizationParameters
from zooquant.ir.weights import mark_unrolled

Operands = Sequence[ir.Value | None]


@dataclass(frozen=True)
class Cell:
    input_weights: Operands
    """One matrix per gate."""
    biases: Operands
    states: Sequence[ir.Value]
    """The initial states. The first is also the cell's output."""
    update: Callable[[ir.Value, Sequence[ir.Value]], Sequence[ir.Value]]
    """From one step's input product and the states to the next states."""


def create_rnn_cell(builder: Builder, operands: Operands, activation: str) -> Cell:
    weight, recurrent_weight, bias, hidden = require_operands(operands)

    def update(product: ir.Value, states: Sequence[ir.Value]) -> list[ir.Value]:
        logit = builder.op("Add", product, convert_fully_connected(builder, states[0], recurrent_weight))
        return [apply_activation(builder, logit, activation)]

    return Cell([weight], [bias], [hidden], update)


def create_lstm_cell(
    builder: Builder, operands: Operands, states: Operands, activation: str, cell_clip: float, projection_clip: float
) -> Cell:
    weights = LstmWeights.from_operands(operands)
    first, count = weights.gates.start, len(weights.gates)
    recurrent_weight = _concatenate_constants(builder, weights.recurrent[first:])

    def apply(op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """The gates and the cell state need 16 bits when the model is quantized."""
        for value in () if op_type == "Gemm" else inputs:
            if isinstance(value, ir.Value) and not is_constant(value):
                mark_wide(value)
        return builder.op(op_type, *inputs, **attributes)

    def activate(x: ir.Value) -> ir.Value:
        mark_wide(x)
        return apply_activation(builder, x, activation)

    def update(product: ir.Value, states: Sequence[ir.Value]) -> Sequence[ir.Value]:
        total = builder.op("Add", product, convert_fully_connected(builder, states[0], recurrent_weight))
        mark_wide(total)
        products = builder.ops("Split", count, total, axis=1, num_outputs=count)
        return update_lstm_state(apply, activate, weights, products, states[1], cell_clip, projection_clip)

    biases = () if weights.is_normalized else weights.biases[first:]
    return Cell(weights.input[first:], biases, require_operands(states), update)


def run_cell(
    builder: Builder, cell: Cell, x: ir.Value, time_major: bool = False, reverse: bool = False,
    auxiliary: tuple[ir.Value, Operands] | None = None,
) -> list[ir.Value]:  # fmt: skip
    """`auxiliary` is a second input, with its weights."""

    def multiply(x: ir.Value, weights: Operands, biases: Operands = ()) -> ir.Value:
        bias = _concatenate_constants(builder, biases) if biases else None
        return convert_fully_connected(builder, x, _concatenate_constants(builder, weights), bias, keep_num_dims=True)

    products = multiply(x, cell.input_weights, cell.biases)
    if auxiliary:
        products = builder.op("Add", products, multiply(auxiliary[0], auxiliary[1][-len(cell.input_weights) :]))
    if len(get_shape(x)) == 2:
        states = cell.update(products, cell.states)
        return [states[0], *states]
    axis, states, outputs = int(not time_major), cell.states, []
    mark_unrolled(builder.graph)
    direction = slice(None, None, -1 if reverse else 1)
    for step in range(get_shape(x)[axis])[direction]:
        states = cell.update(builder.op("Gather", products, to_int64(step), axis=axis), states)
        outputs.append(states[0])
    return [convert_pack(builder, *outputs[direction], axis=axis), *states]


def run_bidirectional(
    builder: Builder, forward: Cell, backward: Cell, x: ir.Value, auxiliary_operands: Operands, time_major: bool,
    merge_outputs: bool,
) -> list[ir.Value]:  # fmt: skip
    """`auxiliary_operands` are a second input and each direction's weights for it.

    Without those weights, the second input replaces `x` in the backward direction.
    """
    second, *weights = auxiliary_operands
    middle, has_weights = len(weights) // 2, any(weights)
    if has_weights and second is None:
        raise ZooError("it has auxiliary weights, but no auxiliary input")
    auxiliaries = [(second, part) if second and has_weights else None for part in (weights[:middle], weights[middle:])]
    backward_input = x if has_weights else second or x
    forward_y, *forward_states = run_cell(builder, forward, x, time_major, False, auxiliaries[0])
    backward_y, *backward_states = run_cell(builder, backward, backward_input, time_major, True, auxiliaries[1])
    outputs = [builder.op("Concat", forward_y, backward_y, axis=2)] if merge_outputs else [forward_y, backward_y]
    return [*outputs, *forward_states, *backward_states]


def run_svdf(
    builder: Builder, x: ir.Value, operands: Operands, rank: int, activation: str, shifts_first: bool
) -> list[ir.Value]:
    """TFLite shifts the memory before it appends the new features. NNAPI shifts afterwards, and appends a zero."""
    bias, (feature_weights, time_weights, memory) = operands[2], require_operands([*operands[:2], operands[3]])
    filter_count, length = get_shape(time_weights)
    if rank < 1 or filter_count % rank:
        raise ZooError(f"rank {rank} does not divide the filter count {filter_count}")

    def slice_steps(window: ir.Value, start: int) -> ir.Value:
        return builder.op("Slice", window, to_int64([start]), to_int64([start + length - 1]), to_int64([2]))

    history = slice_steps(builder.op("Reshape", memory, to_int64([-1, filter_count, length])), int(shifts_first))
    features = builder.op("Unsqueeze", convert_fully_connected(builder, x, feature_weights), to_int64([2]))
    window = builder.op("Concat", history, features, axis=2)
    grouped_shape = to_int64([-1, filter_count // rank, rank * length])
    grouped = builder.op("Reshape", builder.op("Mul", window, time_weights), grouped_shape)
    y = builder.op("ReduceSum", grouped, to_int64([2]), keepdims=0)
    y = apply_activation(builder, builder.op("Add", y, bias) if bias else y, activation)
    if not shifts_first:
        window = builder.op("Pad", slice_steps(window, 1), to_int64([0, 0, 0, 0, 0, 1]))
    return [y, builder.op("Reshape", window, to_int64(get_shape(memory)))]


def run_byte_lstm(
    builder: Builder, x: ir.Value, operands: Operands, states: Operands, hidden_quant: QuantizationParameters,
    gate_scales: Sequence[float] = (), *, cell_clip: float = 0, projection_clip: float = 0, time_major: bool = False,
    is_basic: bool = False,
) -> list[ir.Value]:  # fmt: skip
    """`hidden_quant` applies before the projection, and `gate_scales` before layer normalization."""
    weights = LstmWeights.from_operands(operands)
    # The kernel ignores the scales that biases declare, so the float reference takes the implied ones.
    factors = weights.norms if weights.is_normalized else weights.input
    input_scale = 2**-10 if weights.is_normalized else get_quantization(x).scale
    weights = replace(
        weights,
        biases=[rescale_bias(builder, *pair, input_scale) for pair in zip(weights.biases, factors, strict=True)],
        projection_bias=rescale_bias(builder, weights.projection_bias, weights.projection, hidden_quant.scale),
    )
    y, *next_states = builder.ops(
        "ByteLstm", 3, x, *require_operands(states), *weights.to_operands(), time_axis=int(not time_major),
        cell_clip=float(cell_clip), projection_clip=float(projection_clip), is_basic=int(is_basic),
        hidden_scale=float(hidden_quant.scale), hidden_zero_point=hidden_quant.zero_point,
        gate_scales=list(map(float, gate_scales if weights.is_normalized else [2**-12] * 4)),
    )  # fmt: skip
    return [y, *(annotate(new, get_quantization(old)) for new, old in zip(next_states, states, strict=True))]


def rescale_bias(builder: Builder, bias: ir.Value | None, weight: ir.Value | None, scale: float) -> ir.Value | None:
    """Gives the integers of `bias` the scale of `weight` times `scale`."""
    if bias is None or weight is None:
        return None
    values = stored.values if (stored := get_source_constant(bias)) else require_constant(bias)
    return builder.constant(SourceConstant.from_axis(values, get_quantization(weight).scale * scale))


def get_quantization(value: ir.Value | None) -> QuantizationParameters:
    if (parameters := find_parameters(value)) is None:
        raise ZooError(f"its input '{get_name(value)}' must be quantized, with one scale")
    return parameters


def require_operands(operands: Operands) -> list[ir.Value]:
    if None in operands:
        raise ZooError("a required input is omitted")
    return list(filter(None, operands))


def _concatenate_constants(builder: Builder, parts: Operands) -> ir.Value:
    values = require_operands(parts)
    return values[0] if len(values) == 1 else builder.constant(np.concatenate(list(map(require_constant, values))))
