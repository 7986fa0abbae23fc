"""Removes nodes whose output equals one of their inputs."""

import numpy as np
import onnx_ir as ir

from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_attributes, get_constant, get_input, get_rank, get_static_shape


def remove_identity(builder: Builder, node: ir.Node) -> ir.Value | None:
    x, y = get_input(node, 0), node.outputs[0]
    if x is not None and y.is_graph_output() and node.op_type == "Cast" and x.dtype == y.dtype:
        return builder.op("Identity", x)  # which, unlike a Cast, keeps integers
    if x is None or y.is_graph_output():
        return None
    is_no_op = {
        "Identity": True,
        "Dropout": get_input(node, 2) is None or np.array_equal(get_constant(get_input(node, 2)), False),  # type: ignore[arg-type]
        "Cast": x.dtype is not None and x.dtype == y.dtype,
        "Concat": len(node.inputs) == 1,
        "Transpose": list(get_attributes(node).get("perm", [1])) == list(range(get_rank(x) or 0)),
    }
    same_shape = get_static_shape(x) is not None and get_static_shape(x) == get_static_shape(y)
    is_same_view = same_shape and node.op_type in ("Reshape", "Expand", "Flatten")
    return x if is_no_op.get(node.op_type) or is_same_view else None


def remove_neutral_operand(builder: Builder, node: ir.Node) -> ir.Value | None:
    """x + 0, x * 1, and a Where with a uniform condition, as exported for attention without a mask."""
    y, replacement = node.outputs[0], None
    if node.op_type == "Where" and (condition := get_constant(node.inputs[0])) is not None:
        replacement = node.inputs[1] if condition.all() else None if condition.any() else node.inputs[2]
    for x, other in (node.inputs, node.inputs[::-1]) if node.op_type in ("Add", "Mul") else ():
        if (values := get_constant(other)) is not None and (values == (node.op_type == "Mul")).all():
            replacement = x
    same_shape = get_static_shape(y) is not None and get_static_shape(y) == get_static_shape(replacement)
    return replacement if same_shape and not y.is_graph_output() else None
