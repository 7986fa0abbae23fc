"""LiteRT's LSTM with 8-bit inputs and weights. Gates are 16-bit: Q3 before their activations and Q0 after."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from zooquant.backends.tflite.kernels.recurrent_loops import (
    INT16_MAX,
    INT16_MIN,
    MAX_SUM,
    Product,
    allocate_scratch,
    pack_product,
    pack_rescaling,
    run_lstm,
)
from zooquant.data.signature import Array
from zooquant.ir.graph import get_rank, get_static_shape
from zooquant.ir.operators.recurrent import INPUT_GATE, OUTPUT_GATE, LstmWeights, from_batch_major, to_batch_major
from zooquant.ir.table import QuantizedConstant
from zooquant.simulator import gemmlowp
from zooquant.simulator.fixedpoint import quantize_multiplier, rescale_double, shift_half_away
from zooquant.simulator.registry import Kernel, KernelContext, register_integer_operator, register_recipe

F32: Any = np.float32
Constants = Sequence[QuantizedConstant | None]
NO_PRODUCT = pack_product(np.zeros((0, 1), np.int16), 0, 0, 1.0)


class Settings(NamedTuple):
    """The scalar parameters of `run_lstm`."""

    is_coupled: bool
    cell_bound: int
    update_shift: int
    """From the product of two gates to the cell state."""
    first_shift: int
    """1 if the products of the cell update are rounded twice, first by one bit; otherwise 0."""
    hidden_multiplier: Array
    hidden_exponent: Array
    hidden_zero_point: int
    state_zero_point: int
    projection_bound: int
    recurrent_bound: int
    """At which the recurrent product saturates before it is added to the input's."""


@register_recipe("litert", "ByteLstm")
@register_integer_operator("ByteLstm", operand_count=3)
def create_lstm_kernel(context: KernelContext) -> Kernel:
    if context.attributes["is_basic"]:
        return _create_basic_kernel(context, get_weights(context))
    return build_lstm_kernel(context, compute_settings(context), _create_tables(15 + get_cell_power(context)))


def get_weights(context: KernelContext) -> LstmWeights[QuantizedConstant]:
    return LstmWeights.from_operands([context.constants.get(index) for index in range(3, len(context.node.inputs))])


def get_cell_power(context: KernelContext) -> int:
    if not -15 <= (power := round(math.log2(context.inputs[2].scale))) <= -9:
        raise ValueError(f"the cell state's scale {context.inputs[2].scale:g} is not between 2^-15 and 2^-9")
    return power


def compute_settings(context: KernelContext) -> Settings:
    (_, state, cell), attrs, weights = context.inputs, context.attributes, get_weights(context)

    def quantize_bound(bound: float, scale: float, limit: int) -> int:
        return int(min(F32(bound) / F32(scale), limit - 1)) or limit if bound > 0 else limit

    multiplier, exponent = quantize_multiplier(F32(2**-30 / attrs["hidden_scale"]))
    return Settings(
        is_coupled=INPUT_GATE not in weights.gates,
        cell_bound=quantize_bound(attrs["cell_clip"], cell.scale, 2**15),
        update_shift=30 + get_cell_power(context),
        first_shift=0,
        hidden_multiplier=multiplier,
        hidden_exponent=exponent,
        # Before a projection, LiteRT stores hidden values with the opposite zero point, which changes their saturation.
        hidden_zero_point=attrs["hidden_zero_point"] * (-1 if weights.projection else 1),
        state_zero_point=state.zero_point,
        projection_bound=quantize_bound(attrs["projection_clip"], context.output.scale, 2**7),
        recurrent_bound=MAX_SUM,
    )


def build_lstm_kernel(context: KernelContext, settings: Settings, tables: Array, factor_type: Any = F32) -> Kernel:
    """`factor_type` is the float type in which the float32 scales of a matrix product are multiplied."""
    weights, time_axis = get_weights(context), context.attributes["time_axis"]
    products, parameters = _pack_products(context, factor_type), np.array(settings, np.int64)
    (unit_count, input_size), (_, state_size) = (_stack_gates(x).shape[1:] for x in (weights.input, weights.recurrent))
    if (len(weights.projection.values) if weights.projection else unit_count) != state_size:
        raise ValueError(f"its recurrent weights have {state_size} columns, which is not the output size")
    normalize = _create_normalizer(weights) if weights.is_normalized else None
    run_loops = run_lstm.py_func if normalize else run_lstm

    def run(values: Array, states: Array, cells: Array, *_: Array) -> list[Array]:
        x, states, cells = (each.copy() for each in (to_batch_major(values, time_axis), states, cells))
        if (x.shape[2], states.shape, cells.shape) != (input_size, (len(x), state_size), (len(x), unit_count)):
            raise ValueError(f"input {list(values.shape)} or a state does not fit its weights")
        y = np.empty((*x.shape[:2], state_size), np.int8, like=x)
        gates, hidden = (np.empty(count * unit_count, np.int16, like=x) for count in (4, 1))
        scratch = allocate_scratch(max(len(gates), input_size, state_size), x)
        run_loops(y, x, states, cells, gates, hidden, scratch, products, tables, parameters, normalize)
        return [from_batch_major(y, values.ndim, time_axis), states, cells]

    return run


@cache
def _create_tables(cell_integer_bits: int) -> Array:
    """The sigmoid and tanh of a gate, and the tanh of the cell state. Each is indexed by the signed value."""
    levels = np.arange(2**16).astype(np.int16).astype(np.int64)
    tanh_tables = (gemmlowp.compute_tanh(levels, bits, 16) for bits in (3, cell_integer_bits))
    return np.array([gemmlowp.compute_logistic(levels, 3, 16), *tanh_tables], np.int16)


def _pack_products(context: KernelContext, factor_type: Any) -> tuple[Product, ...]:
    (x, state, _), attrs, weights = context.inputs, context.attributes, get_weights(context)
    unit_count = len(_stack_gates(weights.input)[0])

    def compute_factors(gates: Constants, scale: float) -> Array:
        weight_scales = factor_type([gate.scale if gate else 1 for gate in gates])
        return np.repeat(weight_scales * F32(scale) / F32(attrs["gate_scales"]), unit_count)

    def pack_gates(gates: Constants, scale: float, zero_point: int, bias: Any = 0) -> Product:
        rows = _stack_gates(gates).reshape(4, unit_count, -1).reshape(4 * unit_count, -1)
        return pack_product(rows, bias, zero_point, compute_factors(gates, scale))

    bias = 0 if weights.is_normalized else _stack_gates(weights.biases).ravel()
    peepholes, projection = (np.zeros((0, 1), np.int64), NO_PRODUCT[1]), NO_PRODUCT
    if weights.peepholes[OUTPUT_GATE]:
        columns = _expand_peepholes(context, _stack_gates(weights.peepholes).reshape(4, unit_count))
        factors = compute_factors(weights.peepholes, 2 ** get_cell_power(context))
        peepholes = columns, pack_rescaling(columns, 0, 0, factors)
    if weights.projection:
        if weights.projection.values.shape[1:] != (unit_count,):
            raise ValueError(f"its projection weights must have {unit_count} columns")
        projection = pack_product(
            weights.projection.values,
            weights.projection_bias.values if weights.projection_bias else 0,
            -attrs["hidden_zero_point"],
            weights.projection.scale * F32(attrs["hidden_scale"]) / F32(state.scale),
        )
    input_product = pack_gates(weights.input, x.scale, x.zero_point, bias)
    return input_product, pack_gates(weights.recurrent, state.scale, state.zero_point), peepholes, projection


def _expand_peepholes(context: KernelContext, vectors: Array) -> Array:
    """[gate * unit, batch]. LiteRT indexes the cell state as if its rows had the output's size.

    That differs from the cell's size with a projection. A batch-major sequence runs one batch index at a time.
    """
    (batch_size, state_size), unit_count = get_static_shape(context.node.inputs[1]) or (), vectors.shape[1]
    row_count = 1 if get_rank(context.node.inputs[0]) == 3 and context.attributes["time_axis"] else batch_size
    indices = np.arange(unit_count)[:, None] + np.arange(batch_size) % row_count * unit_count
    expanded = vectors[:, indices % min(state_size, unit_count)] * (indices < row_count * state_size)
    return np.ascontiguousarray(expanded.reshape(-1, batch_size))


def _stack_gates(gates: Constants) -> Array:
    """int64 values without their zero points, and zeros for an absent gate."""
    if (last := gates[OUTPUT_GATE]) is None:
        raise ValueError("a weight or bias of the output gate is omitted, or has several scales")
    return np.stack([gate.values.astype(np.int64) - gate.zero_point if gate else 0 * last.values for gate in gates])


def _create_normalizer(weights: LstmWeights[QuantizedConstant]) -> Callable[[Array, range], None]:
    """Layer normalization, with 10 fractional bits for the mean and the normalized values."""
    factors, biases = _stack_gates(weights.norms), _stack_gates(weights.biases)
    scales = F32([[norm.scale if norm else 1] for norm in weights.norms])
    multipliers, exponents = quantize_multiplier(scales)
    min_variances, unit_count = np.maximum((10000 * scales).astype(np.int64), 1), factors.shape[1]

    def divide(x: Array, divisor: int) -> Any:
        return np.sign(x) * (np.abs(x) // divisor)

    def normalize(gates: Array, indices: range) -> None:
        rows = gates.reshape(4, -1)
        x = rows[indices].astype(np.int64)
        mean = divide(1024 * x.sum(1, keepdims=True), unit_count)
        variance = divide(np.square(x).sum(1, keepdims=True) * (2**20 // unit_count) - mean**2, 2**20)
        inverse_deviation = gemmlowp.compute_inverse_sqrt(np.where(variance < 1, min_variances[indices], variance))
        scaled = rescale_double(1024 * x - mean, *inverse_deviation) * factors[indices] + biases[indices]
        logits = rescale_double(shift_half_away(scaled, 10), multipliers[indices], exponents[indices] + 12)
        rows[indices] = logits.clip(INT16_MIN, INT16_MAX)

    return normalize


def _create_basic_kernel(context: KernelContext, weights: LstmWeights[QuantizedConstant]) -> Kernel:
    """NNAPI's QUANTIZED_16BIT_LSTM: one step in uint8, with one accumulator for both products and a Q4 cell state."""
    matrices = np.concatenate([_stack_gates(weights.input), _stack_gates(weights.recurrent)], 2).swapaxes(1, 2)
    biases, (sigmoid, tanh) = _stack_gates(weights.biases)[:, None], _create_tables(4)[:2].astype(np.int64)
    factor = quantize_multiplier(4096 * next(bias.scale for bias in weights.biases if bias))

    def multiply(a: Array, b: Array) -> Any:
        return gemmlowp.multiply_high(a, b, 16)

    def run(x: Array, state: Array, cell: Array, *_: Array) -> list[Array]:
        sums = (np.concatenate([x, state], 1).astype(np.int64) - 128) @ matrices + biases
        input_logit, forget_logit, cell_logit, output_logit = rescale_double(sums, *factor).clip(INT16_MIN, INT16_MAX)
        added = shift_half_away(multiply(sigmoid[input_logit], tanh[cell_logit]), 4)
        cell = (multiply(sigmoid[forget_logit], cell) + added).clip(INT16_MIN, INT16_MAX)
        hidden = multiply(sigmoid[output_logit], tanh[(2 * cell).clip(INT16_MIN, INT16_MAX)])
        y = (shift_half_away(hidden, 8) + 128).clip(0, 255).astype(np.uint8)
        return [y, y, cell.astype(np.int16)]

    return run
