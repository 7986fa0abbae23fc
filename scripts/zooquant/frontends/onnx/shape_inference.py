"""Makes node names unique, infers output shapes, and folds constants."""

import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.frontends.onnx.plugin_nodes import apply_plugin_converter
from zooquant.frontends.onnx.quantized import fold_weight
from zooquant.ir.builder import Builder
from zooquant.ir.graph import describe, get_constant, get_name, iter_inputs
from zooquant.ir.session import has_numeric_type


def infer_graph_shapes(graph: ir.Graph) -> None:
    for value in graph.inputs:
        _check_type(value, f"input '{value.name}'")
    builder, seen, pending = Builder(graph), {""}, list(reversed(graph))
    while pending:
        node = pending.pop()
        builder.scope = get_name(node.outputs[0])
        for value in iter_inputs(node):
            _check_defined(value, f"{describe(node)}: nothing computes its input")
        if node.op_type == "If" and (condition := get_constant(node.inputs[0])) is not None:
            pending += reversed(_inline_branch(builder, node, "then_branch" if condition.item() else "else_branch"))
            continue
        if node.op_type == "CastLike" and (like := node.inputs[1]) is not None and like.dtype is not None:
            node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", int(like.dtype))
            node.resize_inputs(1)
        if node.op_type == "Resize" and _is_identity_resize(node):
            node.op_type = "Identity"
            node.attributes.clear()
            node.resize_inputs(1)
        _normalize_operands(builder, node)
        if get_name(node) in seen:
            node.name = builder.make_unique_name(f"{builder.scope}_{node.op_type}")
        seen.add(get_name(node))
        if not (apply_plugin_converter(builder, node) or fold_weight(builder, node)):
            builder.infer_and_fold(node)
    for value in graph.outputs:
        _check_defined(value, "nothing computes the output")
        producer = value.producer()
        _check_type(value, f"output '{value.name}'" + (f" of {describe(producer)}" if producer else ""))


def _is_identity_resize(node: ir.Node) -> bool:
    """A Resize of opset 10 is split into a reduction and an enlargement, of which one may do nothing."""
    scales = get_constant(node.inputs[2]) if len(node.inputs) == 3 else None
    is_asymmetric = node.attributes.get_string("coordinate_transformation_mode") == "asymmetric"
    return is_asymmetric and scales is not None and scales.size > 0 and bool((scales == 1).all())


def _normalize_operands(builder: Builder, node: ir.Node) -> None:
    """Normalizes constant inputs that onnxruntime accepts, but ONNX's shape inference rejects."""
    for index, array in enumerate(map(get_constant, node.inputs) if node.op_type in ("Range", "Pad") else ()):
        if array is not None and node.op_type == "Range" and array.shape == (1,):
            node.replace_input_with(index, builder.constant(array[0]))
        if array is not None and node.op_type == "Pad" and index == 3:
            node.replace_input_with(index, builder.constant(array.astype("int64")))


def _inline_branch(builder: Builder, node: ir.Node, key: str) -> list[ir.Node]:
    """Replaces an If by the nodes of one branch. Exporters branch on shapes, which are constant here."""
    branch = node.attributes[key].as_graph()
    nodes, results, weights = list(branch), list(branch.outputs), list(branch.initializers.values())
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(nodes)
    for value in (*weights, *(value for inner in nodes for value in inner.outputs if value.name)):
        value.name = builder.make_unique_name(f"{builder.scope}_{value.name}")  # names may repeat across branches
        if value.producer():
            value.type = value.shape = None
        else:
            builder.graph.register_initializer(value)
    copies = [ir.Value(name=value.name) for value in node.outputs]
    nodes += [ir.node("Identity", [result], outputs=[copy]) for result, copy in zip(results, copies, strict=True)]
    builder.graph.insert_before(node, nodes)
    ir.convenience.replace_all_uses_with(node.outputs, copies, replace_graph_outputs=True)
    for other in (attribute.as_graph() for attribute in node.attributes.values()):
        for unused in other.all_nodes():
            unused.resize_inputs(0)
    builder.graph.remove(node, safe=True)
    return nodes


def _check_defined(value: ir.Value, message: str) -> None:
    if not (value.producer() or value.is_initializer() or value.is_graph_input()):
        raise ZooError(f"{message} '{value.name}'")


def _check_type(value: ir.Value, subject: str) -> None:
    """An output's type may be unknown until the model runs."""
    if not has_numeric_type(value) and (value.type is not None or value.is_graph_input()):
        raise ZooError(f"{subject} is not a tensor of ordinary numbers, but {value.type or 'of unknown type'}")
