"""Folds constant scales and offsets, including batch normalization, into weighted layers."""

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.builder import Builder
from zooquant.ir.graph import (
    get_attributes,
    get_constant,
    get_input,
    get_rank,
    get_sole_consumer,
    is_constant,
    is_float,
)
from zooquant.ir.weights import from_rows, get_channel_axis, has_weights, to_rows


def normalize_gemm(builder: Builder, node: ir.Node) -> ir.Value | None:
    """A product with a constant matrix -> Gemm or Linear with weight [N, K] and bias [N]."""
    if node.op_type not in ("Gemm", "MatMul") or not is_float(node.inputs[0]) or has_weights(node):
        return None
    attrs, x, weight, bias = get_attributes(node), node.inputs[0], get_constant(node.inputs[1]), get_input(node, 2)
    alpha, beta = np.float32(attrs.get("alpha", 1)), np.float32(attrs.get("beta", 1))
    if (weight is not None and weight.ndim != 2) or (weight is None and node.op_type == "MatMul"):
        return None
    x = builder.op("Transpose", x, perm=[1, 0]) if attrs.get("transA") else x
    if weight is None:
        right = builder.op("Transpose", node.inputs[1], perm=[1, 0]) if attrs.get("transB") else node.inputs[1]
        y = builder.op("MatMul", x, right)
        y = y if alpha == 1 else builder.op("Mul", y, alpha)
    else:
        weight = alpha * (weight if attrs.get("transB") else weight.T)
        zeros = np.zeros(len(weight), np.float32)
        is_matrix = get_rank(x) == 2 or node.op_type == "Gemm"
        y = builder.op("Gemm", x, weight, zeros, transB=1) if is_matrix else builder.op("Linear", x, weight, zeros)
    # `fold_affine` then folds the bias, if its shape allows.
    return y if bias is None else builder.op("Add", y, bias if beta == 1 else builder.op("Mul", bias, beta))


def fold_affine(builder: Builder, node: ir.Node) -> ir.Value | None:
    """a * Layer(x; w, b) + c -> Layer(x; a * w, a * b + c), for a and c per channel."""
    affine = _match_affine(node)
    layer = affine[0].producer() if affine and get_sole_consumer(affine[0]) else None
    if affine is None or layer is None:
        return None
    last_axes = -1, (get_rank(affine[0]) or 0) - 1
    is_norm = layer.op_type == "LayerNormalization" and get_attributes(layer).get("axis", -1) in last_axes
    weight, bias = get_constant(get_input(layer, 1)), get_constant(get_input(layer, 2))
    if not (has_weights(layer) or is_norm) or weight is None or (bias is None and get_input(layer, 2)):
        return None
    rows = weight.reshape(-1, 1) if is_norm else to_rows(layer, weight)
    axis = -1 if is_norm else get_channel_axis(layer)
    scale, offset = (_to_per_channel(term, get_rank(affine[0]), axis, len(rows)) for term in affine[1:])
    if scale is None or offset is None:
        return None
    rows = (rows * scale[:, None]).astype(np.float32)
    weight = rows.reshape(weight.shape) if is_norm else from_rows(layer, rows, weight.shape)
    bias = ((0 if bias is None else bias) * scale + offset).astype(np.float32)
    return builder.op(layer.op_type, layer.inputs[0], weight, bias, **get_attributes(layer))


def convert_batch_norm(builder: Builder, node: ir.Node) -> ir.Value | None:
    """An unfolded BatchNormalization -> a 1x1 depthwise convolution, which rounds only once."""
    affine = _match_affine(node) if node.op_type == "BatchNormalization" else None
    if affine is None:
        return None
    x, scale, offset = affine[0], affine[1].astype(np.float32), affine[2].astype(np.float32)
    if get_rank(x) == 2:
        return builder.op("Add", builder.op("Mul", x, scale), offset)
    return builder.op("Conv", x, scale[:, None], offset.ravel(), group=len(scale))


def convert_div_to_mul(builder: Builder, node: ir.Node) -> ir.Value | None:
    """x / c -> x * (1 / c)."""
    affine = _match_affine(node) if node.op_type == "Div" else None
    return None if affine is None else builder.op("Mul", affine[0], affine[1].astype(np.float32))


def _match_affine(node: ir.Node) -> tuple[ir.Value, Array, Array] | None:
    """x, a and c, if the node computes a * x + c with finite constants."""
    variables = [value for value in node.inputs if value is not None and not is_constant(value)]
    if (
        len(variables) != 1
        or not is_float(variables[0])
        or node.op_type not in ("Add", "Sub", "Mul", "Div", "BatchNormalization")
    ):
        return None
    x, one, zero = variables[0], np.ones(()), np.zeros(())
    terms = [array.astype(np.float64) for array in map(get_constant, node.inputs) if array is not None]
    is_first_input = node.inputs[0] is x
    with np.errstate(all="ignore"):
        match node.op_type:
            case "Add":
                scale, offset = one, terms[0]
            case "Sub":
                scale, offset = (one, -terms[0]) if is_first_input else (-one, terms[0])
            case "Mul":
                scale, offset = terms[0], zero
            case "Div" if is_first_input:
                scale, offset = 1 / terms[0], zero
            case "BatchNormalization" if (
                is_first_input and get_rank(x) and not get_attributes(node).get("training_mode")
            ):
                gain, shift, mean, variance = (term.reshape(-1, *[1] * ((get_rank(x) or 0) - 2)) for term in terms)
                scale = gain / np.sqrt(variance + get_attributes(node).get("epsilon", 1e-5))
                offset = shift - mean * scale
            case _:
                return None
        finite = all(np.isfinite(np.asarray(term, np.float32)).all() for term in (scale, offset))
    return (x, np.asarray(scale), np.asarray(offset)) if finite else None


def _to_per_channel(term: Array, tensor_rank: int | None, axis: int, channels: int) -> Array | None:
    """`term` as one value per channel, if it varies along no other axis and does not increase the rank."""
    if tensor_rank is None or term.ndim > tensor_rank:
        return None
    length = ((1,) * (tensor_rank - term.ndim) + term.shape)[axis]
    return np.broadcast_to(term.ravel(), channels) if term.size == length and length in (1, channels) else None
