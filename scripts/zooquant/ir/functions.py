"""The function bodies and attribute defaults in ONNX's operator schemas."""

from typing import Any

import onnx
import onnx_ir as ir


def get_default_attribute(declared: onnx.defs.OpSchema.Attribute) -> ir.Attr:
    return ir.serde.deserialize_attribute(declared.default_value)


def get_function_body(node: ir.Node, version: int) -> onnx.FunctionProto:
    """Returns an empty function if the schema defines none."""
    schema: Any = onnx.defs.get_schema(node.op_type, version)
    for key, declared in schema.attributes.items():
        if key not in node.attributes and declared.default_value.name:
            node.attributes.add(get_default_attribute(declared))
    body = onnx.FunctionProto()
    if schema.has_context_dependent_function and all(value is None or value.type for value in node.inputs):
        types = [ir.serde.serialize_value(value).type.SerializeToString() if value else b"" for value in node.inputs]
        call = ir.serde.serialize_node(node).SerializeToString()
        body.ParseFromString(schema.get_context_dependent_function(call, types))
    elif schema.has_function:
        body.CopyFrom(schema.function_body)
    return body
