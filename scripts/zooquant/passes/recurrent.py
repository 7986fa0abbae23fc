"""Unrolls LSTM, GRU and RNN into fully connected layers and elementwise operators, which every integer runtime has.

The products have 8-bit operands. The gates and the accumulated state are marked 16 bits wide.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_attributes, get_constant, get_input, get_name, get_static_shape, is_constant, is_float
from zooquant.ir.precision import mark_wide
from zooquant.ir.weights import mark_unrolled
from zooquant.passes.unrolling import MAX_UNROLLED_NODE_COUNT, replace_outputs, slice_step, stack_steps

DEFAULT_ACTIVATIONS = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}
ACTIVATIONS = {"sigmoid": "Sigmoid", "tanh": "Tanh", "relu": "Relu"}
WEIGHTS, RECURRENT_WEIGHTS, BIAS, LENGTHS, INITIAL_HIDDEN, INITIAL_CELL, PEEPHOLES = range(1, 8)
NODES_PER_STEP = 16


class UnrollRecurrentLayersPass(ir.passes.InPlacePass):
    """A layer that `_can_unroll` refuses stays as it is, and runs in float."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        nodes = list(filter(_can_unroll, model.graph))
        builder = Builder(model.graph) if nodes else None
        for node in nodes:
            assert builder
            builder.before, builder.scope = node, next(filter(None, map(get_name, node.outputs)))
            replace_outputs(builder, node, _unroll_layer(builder, node))
            mark_unrolled(model.graph)
        return ir.passes.PassResult(model, bool(nodes))


def _can_unroll(node: ir.Node) -> bool:
    if node.domain or node.op_type not in DEFAULT_ACTIVATIONS or not is_float(node.inputs[0]):
        return False
    attributes, shape = get_attributes(node), get_static_shape(node.inputs[0])
    parameters = [get_input(node, index) for index in (WEIGHTS, RECURRENT_WEIGHTS, BIAS, LENGTHS, PEEPHOLES)]
    if not shape or not all(map(is_constant, filter(None, parameters))):
        return False
    lengths = get_constant(get_input(node, LENGTHS))
    return (
        0 < shape[0] <= MAX_UNROLLED_NODE_COUNT // NODES_PER_STEP
        and (lengths is None or bool((lengths == shape[0]).all()))
        and not any(map(attributes.get, ("layout", "input_forget")))
        and all(name.lower() in ACTIVATIONS for name in attributes.get("activations", ()))
    )


def _unroll_layer(builder: Builder, node: ir.Node) -> list[ir.Value]:
    """The sequence of hidden states, the last hidden state, and for an LSTM the last cell state."""
    direction, sequences, final_states = get_attributes(node).get("direction", "forward"), [], []
    for index, is_reversed in enumerate((False, True) if direction == "bidirectional" else (direction == "reverse",)):
        cell, outputs = _Cell(builder, node, index), list[ir.Value]()
        projections = cell.project_inputs()
        for projection in reversed(projections) if is_reversed else projections:
            outputs.append(cell.advance(projection))
        sequences.append(stack_steps(builder, outputs[::-1] if is_reversed else outputs))
        final_states.append(cell.states)
    return [stack_steps(builder, sequences, 1), *(stack_steps(builder, xs) for xs in zip(*final_states, strict=True))]


class _Cell:
    """One direction of a layer. The formulas are those of the ONNX operators."""

    def __init__(self, builder: Builder, node: ir.Node, direction: int) -> None:
        self._builder, self._node, self._direction, self._attributes = builder, node, direction, get_attributes(node)
        self._step_count, batch_size, _ = get_static_shape(node.inputs[0]) or ()
        self._recurrent_weights = self._get_parameter(RECURRENT_WEIGHTS)
        row_count, self._size = self._recurrent_weights.shape
        self._biases = np.split(self._get_parameter(BIAS, 2 * row_count), 2)
        self._peepholes = np.split(self._get_parameter(PEEPHOLES, 3 * self._size), 3)
        defaults = DEFAULT_ACTIVATIONS[node.op_type]
        names = self._attributes.get("activations", ())[direction * len(defaults) :] or defaults
        self._activations = [ACTIVATIONS[name.lower()] for name in names]
        self._constants: dict[bytes, ir.Value] = {}
        zeros = np.zeros((batch_size, self._size), np.float32)
        self.states = [
            slice_step(builder, initial, direction) if (initial := get_input(node, index)) else builder.constant(zeros)
            for index in (INITIAL_HIDDEN, INITIAL_CELL)[: 1 + (node.op_type == "LSTM")]
        ]

    def project_inputs(self) -> list[ir.Value]:
        """One product serves all steps. It adds both biases, except one that a GRU's reset gate multiplies."""
        builder, weights, bias = self._builder, self._get_parameter(WEIGHTS), self._biases[0] + self._biases[1]
        if self._attributes.get("linear_before_reset"):
            bias[-self._size :] = self._biases[0][-self._size :]
        rows = builder.op("Reshape", self._node.inputs[0], np.array([-1, weights.shape[1]]))
        product = builder.op("Gemm", rows, weights, bias, transB=1)
        return self._split(product, self._step_count, axis=0)

    def advance(self, projection: ir.Value) -> ir.Value:
        """Computes one step, and returns the hidden state."""
        match self._node.op_type:
            case "LSTM":
                self.states = self._compute_lstm(projection, *self.states)
            case "GRU":
                self.states = self._compute_gru(projection, *self.states)
            case _:
                self.states = self._compute_rnn(projection, *self.states)
        return self.states[0]

    def _compute_rnn(self, projection: ir.Value, hidden: ir.Value) -> list[ir.Value]:
        return [self._activate(0, self._add(projection, self._multiply_weights(hidden, self._recurrent_weights)))]

    def _compute_gru(self, projection: ir.Value, hidden: ir.Value) -> list[ir.Value]:
        gate_weights, weights = np.split(self._recurrent_weights, [2 * self._size])
        gates, candidate = self._split(projection, [2 * self._size, self._size])
        gates = self._add(gates, self._multiply_weights(hidden, gate_weights))
        update, reset = self._split(self._activate(0, gates), 2)
        if self._attributes.get("linear_before_reset"):
            product = self._multiply_weights(hidden, weights, self._biases[1][-self._size :])
            product = self._multiply(reset, product)
        else:
            product = self._multiply_weights(self._multiply(reset, hidden), weights)
        candidate = self._activate(1, self._add(candidate, product))
        return [self._add(candidate, self._multiply(update, self._add_wide_node("Sub", hidden, candidate)))]

    def _compute_lstm(self, projection: ir.Value, hidden: ir.Value, cell: ir.Value) -> list[ir.Value]:
        sums = self._add(projection, self._multiply_weights(hidden, self._recurrent_weights))
        input_sum, output_sum, forget_sum, candidate = self._split(sums, 4)

        def compute_gate(gate_sum: ir.Value, index: int, cell: ir.Value) -> ir.Value:
            return self._activate(0, self._add(gate_sum, self._multiply(cell, self._share(self._peepholes[index]))))

        kept = self._multiply(compute_gate(forget_sum, 2, cell), cell)
        cell = self._add(self._multiply(compute_gate(input_sum, 0, cell), self._activate(1, candidate)), kept)
        squashed = self._add_wide_node(self._activations[2], cell)
        return [self._builder.op("Mul", compute_gate(output_sum, 1, cell), squashed), cell]

    def _get_parameter(self, index: int, default_size: int = 0) -> Array:
        array = get_constant(get_input(self._node, index))
        return np.zeros(default_size, np.float32) if array is None else np.asarray(array[self._direction])

    def _share(self, array: Array) -> ir.Value:
        """One constant for all steps."""
        key = repr(array.shape).encode() + array.tobytes()
        return self._constants.get(key) or self._constants.setdefault(key, self._builder.constant(array))

    def _multiply_weights(self, x: ir.Value, weights: Array, bias: Array | None = None) -> ir.Value:
        if self._node.op_type != "LSTM":  # the state is wide, and the product needs an 8-bit copy
            x = self._builder.op("Identity", x)
        bias = np.zeros(len(weights), np.float32) if bias is None else bias
        return self._builder.op("Gemm", x, self._share(weights), self._share(bias), transB=1)

    def _activate(self, index: int, x: ir.Value) -> ir.Value:
        if (bound := self._attributes.get("clip")) is not None:
            x = self._add_wide_node("Clip", x, np.float32(-bound), np.float32(bound))
        return self._add_wide_node(self._activations[index], x)

    def _add(self, x: ir.Value, y: ir.Value) -> ir.Value:
        return x if _is_zero(y) else self._add_wide_node("Add", x, y)

    def _multiply(self, x: ir.Value, y: ir.Value) -> ir.Value:
        """A constant zero factor gives a constant, which `_add` omits."""
        return y if _is_zero(y) else self._add_wide_node("Mul", x, y)

    def _split(self, x: ir.Value, parts: int | Sequence[int], axis: int = 1) -> list[ir.Value]:
        if isinstance(parts, int):
            return [x] if parts == 1 else self._builder.ops("Split", parts, x, axis=axis, num_outputs=parts)
        return self._builder.ops("Split", len(parts), x, np.array(parts), axis=axis)

    def _add_wide_node(self, op_type: str, *inputs: Any) -> ir.Value:
        mark_wide(result := self._builder.op(op_type, *inputs))
        return result


def _is_zero(value: ir.Value) -> bool:
    return (array := get_constant(value)) is not None and not array.any()
