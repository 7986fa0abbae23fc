"""Matrix products, normalizations and recurrent layers."""

import math

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.frontends.conversion import SourceNode
from zooquant.frontends.nchw_ops import get_shape, reshape, scale_and_shift, scale_channels, to_ints
from zooquant.frontends.paddle.operands import OPERATORS, TensorList, apply_in_nchw, check_attributes, require_constant
from zooquant.ir.builder import Builder

GATES = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN_TANH": [0], "RNN_RELU": [0]}
"""The permutation from Paddle's gate order to ONNX's."""


@OPERATORS.register("matmul", "bmm")
def convert_matmul(
    builder: Builder,
    x: ir.Value,
    y: ir.Value,
    *,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1,
    head_number: int = 1,
) -> ir.Value:
    def transpose_matrix(matrix: ir.Value, enabled: bool) -> ir.Value:
        last = len(get_shape(matrix)) - 1 if enabled else 0
        return builder.op("Transpose", matrix, perm=[*range(last - 1), last, last - 1]) if last else matrix

    check_attributes(head_number=(head_number, 1))
    return scale_and_shift(
        builder, builder.op("MatMul", transpose_matrix(x, transpose_x), transpose_matrix(y, transpose_y)), alpha, 0
    )


@OPERATORS.register("mul")
def convert_mul(
    builder: Builder, x: ir.Value, y: ir.Value, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1, **scales: float
) -> ir.Value:
    """Paddle 1's fully connected layer. Its `scale_*` attributes apply only to oneDNN's integer kernel."""
    check_attributes(**{key: (value,) for key, value in scales.items() if not key.startswith("scale_")})
    rows, columns = get_shape(x)[:x_num_col_dims], get_shape(y)[y_num_col_dims:]
    product = builder.op("MatMul", reshape(builder, x, [*rows, -1]), reshape(builder, y, [-1, math.prod(columns)]))
    return reshape(builder, product, [*rows, *columns])


@OPERATORS.register("einsum")
def convert_einsum(builder: Builder, terms: TensorList, *, equation: str) -> ir.Value:
    return builder.op("Einsum", *terms.members, equation=equation)


@OPERATORS.register("embedding")
def convert_embedding(builder: Builder, indices: ir.Value, table: ir.Value, *, padding_idx: int = -1) -> ir.Value:
    rows = require_constant(table).reshape(get_shape(table))
    return builder.op("Gather", rows * (np.arange(len(rows)) != padding_idx)[:, None], indices)


@OPERATORS.register("dropout")
def convert_dropout(
    builder: Builder,
    x: ir.Value,
    _: ir.Value | None = None,
    rate: ir.Value | None = None,
    *,
    p: float = 0,
    mode: str = "downgrade_in_infer",
) -> ir.Value:
    return x if mode == "upscale_in_train" else scale_and_shift(builder, x, 1 - p - require_constant(rate).sum(), 0)


@OPERATORS.register("prelu")
def convert_prelu(
    builder: Builder, x: ir.Value, slope: ir.Value, *, mode: str = "all", data_format: str = "NCHW"
) -> ir.Value:
    after_channels = 0 if data_format.endswith("C") else len(get_shape(x)[2:])
    return builder.op(
        "PRelu",
        x,
        require_constant(slope).reshape(get_shape(x)[1:] if mode == "element" else [-1] + [1] * after_channels),
    )


@OPERATORS.register("batch_norm", "sync_batch_norm")
def convert_batch_norm(
    builder: Builder,
    x: ir.Value,
    mean: ir.Value,
    variance: ir.Value,
    gain: ir.Value | None,
    shift: ir.Value | None,
    *,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
) -> ir.Value:
    terms = (*_get_affine_parameters(gain, shift, require_constant(mean).size), mean, variance)
    return apply_in_nchw(
        builder, x, data_format, lambda x: builder.op("BatchNormalization", x, *terms, epsilon=epsilon)
    )


@OPERATORS.register("affine_channel")
def convert_affine_channel(
    builder: Builder, x: ir.Value, gain: ir.Value, shift: ir.Value, *, data_format: str = "NCHW"
) -> ir.Value:
    return apply_in_nchw(
        builder, x, data_format, lambda x: scale_channels(builder, x, require_constant(gain), require_constant(shift))
    )


@OPERATORS.register("layer_norm")
def convert_layer_norm(
    builder: Builder,
    x: ir.Value,
    gain: ir.Value | None,
    shift: ir.Value | None,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> ir.Value:
    shape = get_shape(x)[begin_norm_axis:]
    terms = (term.reshape(shape) for term in _get_affine_parameters(gain, shift, math.prod(shape)))
    return builder.op("LayerNormalization", x, *terms, axis=-len(shape), epsilon=epsilon)


@OPERATORS.register("group_norm", "instance_norm")
def convert_group_norm(
    builder: Builder,
    x: ir.Value,
    gain: ir.Value | None,
    shift: ir.Value | None,
    *,
    epsilon: float = 1e-5,
    groups: int | None = None,
    data_format: str = "NCHW",
) -> ir.Value:
    def build_layer(x: ir.Value) -> ir.Value:
        batch, channels, *_ = get_shape(x)
        if groups is None:
            return builder.op(
                "InstanceNormalization", x, *_get_affine_parameters(gain, shift, channels), epsilon=epsilon
            )
        rows = reshape(builder, x, [batch, groups, -1])
        y = builder.op("InstanceNormalization", rows, *_get_affine_parameters(None, None, groups), epsilon=epsilon)
        return scale_channels(
            builder, reshape(builder, y, get_shape(x)), *_get_affine_parameters(gain, shift, channels)
        )

    return apply_in_nchw(builder, x, data_format, build_layer)


def _get_affine_parameters(gain: ir.Value | None, shift: ir.Value | None, count: int) -> tuple[Array, Array]:
    return require_constant(gain) if gain else np.ones(count, np.float32), require_constant(
        shift
    ) if shift else np.zeros(count, np.float32)


@OPERATORS.register("lrn")
def convert_lrn(
    builder: Builder,
    x: ir.Value,
    *,
    n: int = 5,
    k: float = 2.0,
    alpha: float = 1e-4,
    beta: float = 0.75,
    data_format: str = "NCHW",
) -> ir.Value:
    return apply_in_nchw(
        builder, x, data_format, lambda x: builder.op("LRN", x, size=n, alpha=alpha * n, beta=beta, bias=k)
    )


@OPERATORS.register("norm")
def convert_norm(builder: Builder, x: ir.Value, *, axis: int, epsilon: float = 1e-10) -> ir.Value:
    return builder.op("L2Normalize", x, to_ints(axis), np.float32(1), np.float32(epsilon))


@OPERATORS.register("p_norm")
def convert_p_norm(
    builder: Builder,
    x: ir.Value,
    *,
    porder: float = 2,
    axis: int = -1,
    epsilon: float = 0,
    keepdim: bool = False,
    asvector: bool = False,
) -> ir.Value:
    """`epsilon` affects only the gradient."""
    check_attributes(porder=(porder, 1, 2))
    return builder.op(f"ReduceL{porder:.0f}", x, to_ints([] if asvector else axis), keepdims=int(keepdim))


@OPERATORS.register("rnn")
def convert_rnn(
    builder: Builder,
    x: ir.Value,
    initial: TensorList,
    weights: TensorList,
    lengths: ir.Value | None = None,
    _: ir.Value | None = None,
    *,
    node: SourceNode,
    mode: str,
    hidden_size: int,
    input_size: int,
    num_layers: int = 1,
    is_bidirec: bool = False,
    dropout_prob: float = 0,
) -> list[ir.Value]:
    """`x` is [steps, batch, features]. `weights` holds two matrices per layer and direction, then the biases."""
    check_attributes(sequence_length=(lengths and lengths.name, None))
    directions, gates = 1 + is_bidirec, GATES[mode]
    arrays = [
        require_constant(operand).reshape(len(gates), -1)[gates].reshape(get_shape(operand))
        for operand in weights.members
    ]
    attributes = {
        "hidden_size": hidden_size,
        "direction": "bidirectional" if is_bidirec else "forward",
        "linear_before_reset": 1 if mode == "GRU" else None,
        "activations": ["Relu"] * directions if mode == "RNN_RELU" else None,
    }
    final_states = []
    for first in range(0, num_layers * directions, directions):
        matrices, biases = (arrays[start + 2 * first :][: 2 * directions] for start in (0, 2 * num_layers * directions))
        bias = np.reshape(biases, (directions, -1)) if biases else None
        states = [builder.op("Slice", state, to_ints(first), to_ints(first + directions)) for state in initial.members]
        inputs = x, np.stack(matrices[::2]), np.stack(matrices[1::2]), bias, None, *states
        y, *last = builder.ops(mode.partition("_")[0], 1 + len(states), *inputs, **attributes)
        x = reshape(builder, builder.op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1])
        final_states.append(last)
    joined = [builder.op("Concat", *layers, axis=0) for layers in zip(*final_states, strict=True)]
    return [x, builder.constant(np.zeros(0, np.uint8)), TensorList(node.outputs[2], joined)]
