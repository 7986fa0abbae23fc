"""Einsum has no integer kernel, so a product of two tensors becomes a MatMul."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_attributes, get_static_shape, is_float

ELLIPSIS_LABELS = "0123456789"


def convert_einsum(builder: Builder, node: ir.Node) -> ir.Value | None:
    """Leaves diagonals, broadcasts, sums over one operand's own axes, and equations without `->`."""
    if node.op_type != "Einsum" or len(node.inputs) != 2 or not is_float(node.inputs[0]):
        return None
    shapes = [get_static_shape(value) for value in (*node.inputs, *node.outputs)]
    terms = get_attributes(node)["equation"].replace(" ", "").replace("->", ",").split(",")
    if len(terms) != len(shapes) or not all(shapes):
        return None
    lengths, labels = dict[str, int](), list[str]()
    for term, shape in zip(terms, filter(None, shapes), strict=True):
        labels.append(term.replace("...", ELLIPSIS_LABELS[: max(len(shape) - len(term) + 3, 0)][::-1]))
        if len(set(labels[-1])) != len(shape):
            return None
        if any(lengths.setdefault(label, length) != length for label, length in zip(labels[-1], shape, strict=True)):
            return None
    left, right, result = labels
    batch = [label for label in result if label in left and label in right]
    rows, columns = ([label for label in result if label not in other] for other in (right, left))
    summed = [label for label in left if label not in result]
    if not summed or set(summed) != set(right) - set(result):
        return None

    def add_matrices(x: ir.Value | None, term: str, first: Sequence[str], second: Sequence[str]) -> ir.Value:
        transposed = builder.op("Transpose", x, perm=[term.index(label) for label in (*batch, *first, *second)])
        matrix_shape = (math.prod(lengths[label] for label in group) for group in (first, second))
        return builder.op("Reshape", transposed, np.array([*(lengths[label] for label in batch), *matrix_shape]))

    a, b = add_matrices(node.inputs[0], left, rows, summed), add_matrices(node.inputs[1], right, summed, columns)
    order = [*batch, *rows, *columns]
    product = builder.op("Reshape", builder.op("MatMul", a, b), np.array([lengths[label] for label in order]))
    return builder.op("Transpose", product, perm=[order.index(label) for label in result])
