"""Rewrites Softmax, Transpose, Pad and Sum patterns into their canonical forms."""

import numpy as np
import onnx_ir as ir

from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_attributes, get_constant, get_input, get_sole_consumer, get_static_shape
from zooquant.ir.windows import Window, has_explicit_padding

MAX_POOL_FILL = -1e30  # no activation is lower


def unflatten_softmax(builder: Builder, node: ir.Node) -> ir.Value | None:
    """Reshape(Softmax(Flatten(x))) -> Softmax(x), if one axis is summed. Opsets before 13 arrive in this form."""
    inner = get_input(node, 0) if node.op_type == "Reshape" else None
    softmax = inner.producer() if inner and get_sole_consumer(inner) else None
    if softmax is None or softmax.op_type not in ("Softmax", "LogSoftmax"):
        return None
    flatten = rows.producer() if (rows := softmax.inputs[0]) else None
    if flatten is None or flatten.op_type != "Flatten" or get_attributes(softmax).get("axis", -1) not in (1, -1):
        return None
    x, shape = flatten.inputs[0], get_static_shape(node.outputs[0])
    if not shape or shape != get_static_shape(x):
        return None
    reduced_axes = [axis for axis in range(len(shape))[get_attributes(flatten).get("axis", 1) :] if shape[axis] != 1]
    return builder.op(softmax.op_type, x, axis=reduced_axes[0]) if len(reduced_axes) == 1 else None


def merge_transposes(builder: Builder, node: ir.Node) -> ir.Value | None:
    x = get_input(node, 0)
    first = x.producer() if x else None
    if first is None or not all(n.op_type == "Transpose" and "perm" in n.attributes for n in (first, node)):
        return None
    permutation = [get_attributes(first)["perm"][axis] for axis in get_attributes(node)["perm"]]
    return builder.op("Transpose", first.inputs[0], perm=permutation)


def fold_pad(builder: Builder, node: ir.Node) -> ir.Value | None:
    """Conv(Pad(x)) with zeros on the spatial axes -> Conv(x) with larger pads; MaxPool with the lowest floats too."""
    x = get_input(node, 0)
    pad = x.producer() if x and node.op_type in ("Conv", "MaxPool") and get_sole_consumer(x) else None
    if pad is None or pad.op_type != "Pad" or get_attributes(pad).get("mode", "constant") != "constant":
        return None
    pads, fill = get_constant(pad.inputs[1]), get_constant(get_input(pad, 2)) if get_input(pad, 2) else np.zeros(1)
    if pads is None or fill is None or get_input(pad, 3) or not has_explicit_padding(node):
        return None
    is_pool = node.op_type == "MaxPool"
    if fill.item() > MAX_POOL_FILL if is_pool else fill.any():
        return None
    pads, window = pads.reshape(2, -1), Window.from_node(node)
    if pads[:, :2].any() or pads.min() < 0 or not window.kernel:
        return None
    total, attributes = pads[:, 2:] + [window.begins, window.ends], get_attributes(node)
    if is_pool and (
        len(node.outputs) > 1
        or attributes.get("ceil_mode")
        or max(window.dilations) > 1
        or (total >= window.kernel).any()
    ):
        return None
    return builder.op(node.op_type, pad.inputs[0], *node.inputs[1:], **attributes | {"pads": total.ravel().tolist()})


def split_sum(builder: Builder, node: ir.Node) -> ir.Value | None:
    """Sum(a, b, c) -> Add(Add(a, b), c), and Mean likewise: NPUs add two tensors at a time."""
    if node.op_type not in ("Sum", "Mean") or node.outputs[0].dtype != ir.DataType.FLOAT:
        return None
    total = node.inputs[0]
    for value in node.inputs[1:]:
        total = builder.op("Add", total, value)
    return builder.op("Mul", total, np.float32(1 / len(node.inputs))) if node.op_type == "Mean" else total
