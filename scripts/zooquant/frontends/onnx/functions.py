"""Inlines a model's local functions."""

from collections.abc import Iterable, Iterator

import onnx
import onnx.inliner

from zooquant.errors import ZooError, wrap_parse_errors


def inline_functions(proto: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX's inliner ignores default attributes, so each level of calls is given them first, outermost first."""
    for function in proto.functions:
        _set_model_opset(function, proto)
    pending = {(function.domain, function.name, function.overload): function for function in proto.functions}
    while pending:
        nested = {(node.domain, node.op_type) for function in pending.values() for node in walk_nodes(function.node)}
        outermost = {key: pending.pop(key) for key in list(pending) if key[:2] not in nested}
        if not outermost:
            raise ZooError("its local functions call each other recursively")
        for node in walk_nodes(proto.graph.node):
            if callee := outermost.get((node.domain, node.op_type, node.overload)):
                provided = {attribute.name for attribute in node.attribute}
                node.attribute.extend(default for default in callee.attribute_proto if default.name not in provided)
        with wrap_parse_errors("local functions", RuntimeError):
            proto = onnx.inliner.inline_selected_functions(proto, [key[:2] for key in outermost])
    return proto


def _set_model_opset(function: onnx.FunctionProto, proto: onnx.ModelProto) -> None:
    """The inliner requires equal opsets; the standard only requires that they define the used operators equally."""
    model_version = next((opset.version for opset in proto.opset_import if opset.domain == ""), 0)
    for opset in function.opset_import:
        if opset.domain != "" or model_version in (0, opset.version):
            continue
        for op_type in {node.op_type for node in walk_nodes(function.node) if node.domain == ""}:
            versions = (opset.version, model_version)
            if (
                len({onnx.defs.has(op_type, v) and onnx.defs.get_schema(op_type, v).since_version for v in versions})
                > 1
            ):
                raise ZooError(
                    f"function '{function.name}' has opset {opset.version}, where {op_type} is defined differently"
                    f" from the model's opset {model_version}"
                )
        opset.version = model_version


def walk_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Includes the nodes of subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from walk_nodes(graph.node)
