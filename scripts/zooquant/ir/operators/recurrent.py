"""The LSTM cell of TFLite and NNAPI, and their 8-bit LSTM and SVDF.

The 8-bit operators are not decomposed, because their integer kernels have 16-bit internal values.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.operators import TensorType, define

INPUT_GATE, FORGET_GATE, CELL_GATE, OUTPUT_GATE = range(4)


@dataclass(frozen=True)
class LstmWeights[Tensor]:
    """Each sequence has one entry per gate. Without an input gate (CIFG), that gate is 1 - forget gate."""

    input: Sequence[Tensor | None]
    recurrent: Sequence[Tensor | None]
    peepholes: Sequence[Tensor | None]
    biases: Sequence[Tensor | None]
    projection: Tensor | None
    projection_bias: Tensor | None
    norms: Sequence[Tensor | None]
    """The factors of layer normalization, which precedes the bias."""

    @classmethod
    def from_operands(cls, operands: Sequence[Tensor | None]) -> Self:
        """`operands` are in the order of TFLite's and NNAPI's, without the input and the states."""
        padded = [*operands, *[None] * (21 - len(operands))]
        peepholes = [*padded[8:10], None, padded[10]]
        return cls(padded[:4], padded[4:8], peepholes, padded[11:15], padded[15], padded[16], padded[17:])

    def to_operands(self) -> list[Tensor | None]:
        peepholes = [*self.peepholes[:CELL_GATE], self.peepholes[OUTPUT_GATE]]
        gates = [*self.input, *self.recurrent, *peepholes, *self.biases]
        return [*gates, self.projection, self.projection_bias, *self.norms]

    @property
    def gates(self) -> range:
        return range(FORGET_GATE if self.input[INPUT_GATE] is None else INPUT_GATE, 4)

    @property
    def is_normalized(self) -> bool:
        return self.norms[FORGET_GATE] is not None


def update_lstm_state[Tensor](
    apply: Callable[..., Tensor], activate: Callable[[Tensor], Tensor], weights: LstmWeights[Tensor],
    products: Sequence[Tensor], cell: Tensor, cell_clip: float, projection_clip: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns the next hidden and cell states. `apply` evaluates an ONNX operator, or adds it to a graph.

    `products` has each gate's sum of matrix products, with the bias unless the gates are normalized.
    """

    def compute_logit(gate: int, state: Tensor) -> Tensor:
        logit = products[gate - 4]
        if weights.peepholes[gate] is not None and gate in weights.gates:
            logit = apply("Add", logit, apply("Mul", state, weights.peepholes[gate]))
        if weights.is_normalized:
            logit = apply("LayerNormalization", logit, weights.norms[gate], weights.biases[gate], epsilon=1e-8)
        return logit

    def clip_symmetric(x: Tensor, bound: float) -> Tensor:
        return apply("Clip", x, np.float32(-bound), np.float32(bound)) if bound > 0 else x

    forget_gate = apply("Sigmoid", compute_logit(FORGET_GATE, cell))
    if INPUT_GATE in weights.gates:
        input_gate = apply("Sigmoid", compute_logit(INPUT_GATE, cell))
    else:
        input_gate = apply("Sub", np.float32(1), forget_gate)
    update = apply("Mul", input_gate, activate(compute_logit(CELL_GATE, cell)))
    cell = clip_symmetric(apply("Add", apply("Mul", forget_gate, cell), update), cell_clip)
    hidden = apply("Mul", apply("Sigmoid", compute_logit(OUTPUT_GATE, cell)), activate(cell))
    if weights.projection is not None:
        bias = [] if weights.projection_bias is None else [weights.projection_bias]
        hidden = clip_symmetric(apply("Gemm", hidden, weights.projection, *bias, transB=1), projection_clip)
    return hidden, cell


def _normalize_layer(x: Array, factor: Array, bias: Array, epsilon: float) -> Any:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon) * factor + bias


NUMPY_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Clip": np.clip,
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "Gemm": lambda x, weight, bias=0, **_: x @ weight.T + bias,
    "LayerNormalization": _normalize_layer,
}


def to_batch_major(x: Array, time_axis: int) -> Array:
    """[batch, time, features]. An input of rank 2 is one step."""
    return x[:, None] if x.ndim == 2 else x.swapaxes(time_axis, 1)


def from_batch_major(y: Array, rank: int, time_axis: int) -> Array:
    return y[:, 0] if rank == 2 else y.swapaxes(time_axis, 1)


def _run_lstm(
    x: Array, hidden: Array, cell: Array, *operands: Any, time_axis: int, cell_clip: float, projection_clip: float,
    **_: Any,
) -> tuple[Array, Array, Array]:  # fmt: skip
    def apply(op_type: str, *inputs: Array, **attributes: Any) -> Any:
        return NUMPY_OPERATORS[op_type](*inputs, **attributes)

    weights: Any = LstmWeights.from_operands(operands)
    first, outputs = weights.gates.start, []
    input_products = to_batch_major(x, time_axis).swapaxes(0, 1)[:, None] @ np.stack(weights.input[first:]).mT
    if not weights.is_normalized:
        input_products += np.stack(weights.biases[first:])[:, None]
    recurrent_weights = np.stack(weights.recurrent[first:]).mT
    for input_product in input_products:
        products = input_product + hidden @ recurrent_weights
        hidden, cell = update_lstm_state(apply, np.tanh, weights, products, cell, cell_clip, projection_clip)
        outputs.append(hidden)
    return from_batch_major(np.stack(outputs, 1), x.ndim, time_axis), hidden, cell


def _infer_lstm_types(node: ir.Node) -> list[TensorType]:
    x, hidden, cell = node.inputs[:3]
    assert x is not None and x.shape is not None and hidden is not None and hidden.shape is not None and cell
    return [(x.dtype, [*x.shape[:-1], hidden.shape[-1]]), (x.dtype, hidden.shape), (x.dtype, cell.shape)]


def _infer_svdf_types(node: ir.Node) -> list[TensorType]:
    x, memory, _, _, bias = node.inputs
    assert x is not None and x.shape is not None and memory is not None and bias is not None and bias.shape is not None
    return [(x.dtype, [x.shape[0], bias.shape[0]]), (x.dtype, memory.shape)]


# (x, hidden, cell, *LstmWeights.to_operands()) => (y, hidden, cell)
define("ByteLstm", _infer_lstm_types, kernel=_run_lstm)
define(
    "ByteSvdf",
    _infer_svdf_types,
    body="""(x, memory, feature_weights, time_weights, bias) => (y, next_memory) {
        first = Constant<value_ints = [0]>() one = Constant<value_ints = [1]>() last = Constant<value_ints = [-1]>()
        end = Constant<value_ints = [2147483647]>()
        filter_shape = Shape(time_weights) window_shape = Concat<axis = 0>(last, filter_shape)
        previous = Reshape(memory, window_shape) history = Slice(previous, one, end, last)
        features = Gemm<transB = 1>(x, feature_weights) newest = Unsqueeze(features, last)
        window = Concat<axis = 2>(history, newest)
        memory_shape = Shape(memory) next_memory = Reshape(window, memory_shape)
        units = Shape(bias) unit_shape = Concat<axis = 0>(first, units, last)
        weighted = Mul(window, time_weights) grouped = Reshape(weighted, unit_shape)
        sums = ReduceSum<keepdims = 0>(grouped, last) biased = Add(sums, bias) y = Relu(biased)
    }""",
)
