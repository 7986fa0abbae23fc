"""Applies plugin converters to ONNX nodes. Other nodes need no converter, since the IR is ONNX."""

import onnx
import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.frontends.conversion import ConverterRegistry, SourceNode, convert_nodes
from zooquant.ir.builder import Builder
from zooquant.ir.graph import DOMAIN, describe, get_attributes, get_name

OPERATORS = ConverterRegistry("onnx")


def isolate_plugin_nodes(proto: onnx.ModelProto) -> bool:
    """Returns whether plugins convert any node. Non-standard ones move to a domain that the version converter skips."""
    nodes = [node for node in proto.graph.node if node.op_type in OPERATORS]
    non_standard = [node for node in nodes if node.domain not in ("", "ai.onnx") or not onnx.defs.has(node.op_type)]
    for node in non_standard:
        node.domain = DOMAIN
    if non_standard:
        proto.opset_import.append(onnx.helper.make_opsetid(DOMAIN, 1))
    return bool(nodes)


def apply_plugin_converter(builder: Builder, node: ir.Node) -> bool:
    """Replaces `node` by the output of its plugin converter. Returns whether it has one."""
    if node.op_type not in OPERATORS:
        return False
    node_attributes = {
        key: x.numpy() if isinstance(x, ir.TensorProtocol) else x for key, x in get_attributes(node).items()
    }
    source = SourceNode(
        get_name(node),
        node.op_type,
        list(map(get_name, node.inputs)),
        list(map(get_name, node.outputs)),
        node_attributes,
    )
    values = {get_name(value): value for value in node.inputs if value is not None}
    builder.before = node
    convert_nodes(builder, [source], OPERATORS, values)
    builder.before = None
    for old in node.outputs:
        if old.name in values:
            ir.convenience.replace_all_uses_with(old, values[get_name(old)], replace_graph_outputs=True)
        elif old.uses() or old.is_graph_output():
            raise ZooError(f"{describe(node)}: its converter returned nothing for the output '{old.name}'")
    builder.graph.remove(node, safe=True)
    return True
