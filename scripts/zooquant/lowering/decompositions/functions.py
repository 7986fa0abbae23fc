"""Decompositions that an operator's definition already holds: function bodies."""

import onnx
import onnx_ir as ir

from zooquant.ir import operators
from zooquant.ir.builder import Builder
from zooquant.ir.copying import copy_nodes
from zooquant.ir.functions import get_function_body
from zooquant.ir.graph import OPSET, get_subgraphs


def find_function_body(node: ir.Node) -> onnx.FunctionProto | None:
    if operator := operators.find(node):
        return operator.function
    body = get_function_body(node, OPSET) if not node.domain and onnx.defs.has(node.op_type, OPSET) else None
    return body if body and body.node else None


def inline_function(builder: Builder, node: ir.Node) -> list[ir.Value] | None:
    if not (body := find_function_body(node)):
        return None
    try:
        function = ir.serde.deserialize_function(body)
    except ir.serde.SerdeError:  # a few of ONNX's own bodies are malformed
        return None
    if any(map(get_subgraphs, function)):
        return None
    values = dict.fromkeys(function.inputs) | dict(zip(function.inputs, node.inputs, strict=False))
    return copy_nodes(builder, function, values, function.outputs[: len(node.outputs)], node.attributes)
