"""The compiled loops of the 8-bit LSTM and SVDF."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import register_jitable

from zooquant.data.signature import Array
from zooquant.simulator.fixedpoint import quantize_multiplier, rescale_double, shift_half_away
from zooquant.simulator.gemmlowp import multiply_high
from zooquant.simulator.kernels.instructions import dot
from zooquant.simulator.kernels.jit import LANES, kernel
from zooquant.simulator.kernels.vectors import load, load_word, store

Product = tuple[Array, Array]
"""Weights, and the result of `pack_rescaling`."""
Scratch = tuple[Array, Array]
"""int32 sums, and an int16 copy of a product's input."""
INT16_MIN, INT16_MAX = -(2**15), 2**15 - 1
MAX_SUM = 2**17  # a larger rescaled sum saturates whatever 16-bit value is added to it


def pack_rescaling(weights: Array, bias: Array | int, zero_point: int, factors: Any) -> Array:
    """Each row's bias, multiplier and exponent. `zero_point` is the input's, and is folded into the bias."""
    offsets = bias - zero_point * weights.sum(1, np.int64)
    terms = np.array([offsets, *quantize_multiplier(np.broadcast_to(factors, len(weights)))]).astype(np.int32)
    return np.pad(terms, [(0, 0), (0, -len(weights) % LANES)])


def pack_product(weights: Array, bias: Array | int, zero_point: int, factors: Any) -> Product:
    """The weights become [panel of rows, pair of int16 columns, lane]."""
    padded = np.pad(np.array(weights, np.int16, order="C"), [(0, -len(weights) % LANES), (0, weights.shape[1] % 2)])
    panels = padded.view(np.int32).reshape(-1, LANES, padded.shape[1] // 2).mT
    return np.ascontiguousarray(panels), pack_rescaling(weights, bias, zero_point, factors)


def allocate_scratch(length: int, like: Array) -> Scratch:
    """For products of up to `length` rows and columns."""
    return np.empty(length + LANES, np.int32, like=like), np.empty(length + 1, np.int16, like=like)


@register_jitable
def _rescale(x: Any, multiplier: Any, exponent: Any) -> Any:
    """`fixedpoint.rescale_double` for a scalar."""
    return shift_half_away(multiply_high(np.int64(x) << max(exponent, 0), multiplier), max(-exponent, 0))


@register_jitable
def _clamp(x: Any, low: int = INT16_MIN, high: int = INT16_MAX) -> Any:
    return min(max(x, low), high)


@register_jitable
def _rescale_sums(sums: Array, terms: Array) -> None:
    length = terms.shape[1]
    for row in range(0, length, LANES):
        totals = load(sums, row, LANES) + load(terms, row, LANES)
        rescaled = rescale_double(totals, load(terms, length + row, LANES), load(terms, 2 * length + row, LANES))
        store(sums, row, rescaled.clip(-MAX_SUM, MAX_SUM), LANES)


@register_jitable
def _multiply(product: Product, x: Array, scratch: Scratch) -> None:
    """Writes the rescaled sums to `scratch[0]`."""
    (weights, terms), (sums, widened) = product, scratch
    for column in range(len(x)):
        widened[column] = x[column]
    for panel in range(len(weights)):
        totals = load(sums, 0, LANES) * 0
        for pair in range(weights.shape[1]):
            words = load(weights, (panel * weights.shape[1] + pair) * LANES, LANES)
            totals = dot(totals, load_word(widened, 2 * pair, LANES), words, 2)
        store(sums, panel * LANES, totals, LANES)
    _rescale_sums(sums, terms)


@kernel
def _compute_gates(
    gates: Array, x: Array, state: Array, products: tuple[Product, Product], scratch: Scratch, bound: int
) -> None:
    sums = scratch[0]
    _multiply(products[0], x, scratch)
    for row in range(len(gates)):
        gates[row] = _clamp(sums[row])
    _multiply(products[1], state, scratch)
    for row in range(len(gates)):
        gates[row] = _clamp(gates[row] + _clamp(sums[row], -bound, bound - 1))


@kernel
def _accumulate_peepholes(
    gates: Array, peepholes: Product, cells: Array, batch: int, gate_range: tuple[int, int]
) -> None:
    (weights, terms), cell = peepholes, cells[batch]
    for gate in range(gate_range[0], gate_range[1] if len(weights) else 0):
        for unit in range(len(cell)):
            row = gate * len(cell) + unit
            gates[row] = _clamp(gates[row] + _rescale(weights[row, batch] * cell[unit], terms[1, row], terms[2, row]))


@kernel
def _update_cell(cell: Array, gates: Array, tables: Array, settings: Array) -> None:
    units, is_coupled, bound, shift, first_shift = len(cell), settings[0], settings[1], settings[2], settings[3]

    def shift_right(x: Any, bits: int) -> Any:
        return shift_half_away((x + first_shift) >> first_shift, bits - first_shift)

    for unit in range(units):
        forget_gate = np.int64(tables[0, gates[units + unit]])
        input_gate = INT16_MAX - forget_gate if is_coupled else np.int64(tables[0, gates[unit]])
        added = np.int16(shift_right(input_gate * tables[1, gates[2 * units + unit]], shift))
        cell[unit] = _clamp(_clamp(shift_right(forget_gate * cell[unit], 15) + added), -bound, bound)


@kernel
def _compute_hidden(hidden: Array, cell: Array, gates: Array, tables: Array, settings: Array) -> None:
    units, multiplier, exponent, zero_point = len(cell), settings[4], settings[5], settings[6]
    for unit in range(units):
        product = np.int64(tables[0, gates[3 * units + unit]]) * tables[2, cell[unit]]
        hidden[unit] = _clamp(_rescale(product, multiplier, exponent) + zero_point, -128, 127)


@kernel
def _project_hidden(state: Array, hidden: Array, projection: Product, scratch: Scratch, settings: Array) -> None:
    zero_point, bound, sums = settings[7], settings[8], scratch[0]
    _multiply(projection, hidden, scratch)
    for row in range(len(state)):
        state[row] = _clamp(sums[row] + zero_point, -bound, min(bound, 127)) if len(projection[0]) else hidden[row]


@kernel
def run_lstm(
    y: Array, x: Array, states: Array, cells: Array, gates: Array, hidden: Array, scratch: Scratch,
    products: tuple[Product, Product, Product, Product], tables: Array, settings: Array,
    normalize: Callable[[Array, range], None] | None,
) -> None:  # fmt: skip
    """Writes `y`, and updates `states` and `cells`. With `normalize`, call `run_lstm.py_func`.

    `products` are for the input, the state, the peepholes and the projection; the last two may have no rows.
    The peepholes' weights are not packed, and have a column for each batch index.
    `tables` are the sigmoid and tanh of a gate and the tanh of the cell, indexed by the signed value.
    `settings` are the fields of `lstm.Settings`.
    """
    for batch in range(x.shape[0]):
        state, cell = states[batch], cells[batch]
        for step in range(x.shape[1]):
            _compute_gates(gates, x[batch, step], state, products[:2], scratch, settings[9])
            _accumulate_peepholes(gates, products[2], cells, batch, (0, 2))
            if normalize is not None:
                normalize(gates, range(settings[0], 3))
            _update_cell(cell, gates, tables, settings)
            _accumulate_peepholes(gates, products[2], cells, batch, (3, 4))
            if normalize is not None:
                normalize(gates, range(3, 4))
            _compute_hidden(hidden, cell, gates, tables, settings)
            _project_hidden(state, hidden, products[3], scratch, settings)
            for row in range(len(state)):
                y[batch, step, row] = state[row]


@kernel
def run_svdf(
    y: Array, next_memory: Array, x: Array, memory: Array, scratch: Scratch, feature_product: Product,
    time_product: Product, length: int, memory_zero_point: int, zero_point: int,
) -> None:  # fmt: skip
    """Each filter has `length` consecutive steps of memory, the newest last. The time weights are flat."""
    (time_weights, time_terms), sums, limits = time_product, scratch[0], np.iinfo(memory.dtype)
    unit_count, span = y.shape[1], len(time_weights) // y.shape[1]
    for batch in range(len(x)):
        older, window = memory[batch, 1:], next_memory[batch]
        for offset in range(len(older)):
            window[offset] = older[offset]
        _multiply(feature_product, x[batch], scratch)
        for row in range(len(window) // length):
            # TFLite Micro, which alone has an int8 memory, adds the zero point after it saturates, and wraps around.
            window[(row + 1) * length - 1] = _clamp(sums[row], limits.min, limits.max) + memory_zero_point
        for unit in range(unit_count):
            total = np.int32(0)
            for offset in range(span):
                index = np.uint64(unit * span + offset)  # unsigned, so that numba omits the test for a negative index
                total = np.int32(total + time_weights[index] * window[index])
            sums[unit] = total
        _rescale_sums(sums, time_terms)
        for unit in range(unit_count):
            y[batch, unit] = _clamp(sums[unit] + zero_point, -128, 127)
