"""Type inference, shape inference and constant evaluation for one node."""

import math

import numpy as np
import onnx
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.errors import wrap_parse_errors
from zooquant.ir import operators, traits
from zooquant.ir.graph import (
    IR_VERSION,
    OPSET,
    describe,
    get_name,
    get_static_shape,
    get_subgraphs,
    is_constant,
    iter_inputs,
)
from zooquant.ir.runner import create_node_runner
from zooquant.ir.session import has_numeric_type
from zooquant.sizes import check_tensor_size

MAX_SHAPE_DATA_SIZE = 64  # larger constants cannot be shapes or axes, so shape inference does not need their values
MAX_FOLDED_ELEMENTS = 2**26


def infer(node: ir.Node) -> None:
    """Set each output's type and, as far as it does not depend on the data, its shape."""
    if operator := operators.find(node):
        for value, (dtype, shape) in zip(node.outputs, operator.types(node), strict=False):
            value.type = None if dtype is None else ir.TensorType(dtype)
            value.shape = None if shape is None else ir.Shape(shape)
    elif node.domain == "" and not get_subgraphs(node) and all(value.type for value in iter_inputs(node)):
        with wrap_parse_errors(describe(node), ValueError):
            _infer_by_schema(node)
    if any(value.type is None and value.name for value in node.outputs):
        _infer_by_execution(node)
    for value in node.outputs:
        static_dims = [length for length in value.shape or () if isinstance(length, int)]
        check_tensor_size(f"the output of {describe(node)}", static_dims)


def evaluate(node: ir.Node) -> list[Array] | None:
    """The node's outputs if they are constant, else None."""
    if node.op_type in traits.SHAPE_QUERIES and (shape := get_static_shape(node.inputs[0])) is not None:
        dims = shape[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
        return [np.array(dims if node.op_type == "Shape" else math.prod(shape), np.int64)]
    if node.op_type == "Constant" and "value" in node.attributes:
        return [node.attributes["value"].value.numpy()]
    if node.op_type in traits.NONDETERMINISTIC or not all(map(is_constant, iter_inputs(node))):
        return None
    sizes = (math.prod(get_static_shape(value) or ()) for value in node.outputs)
    if not all(map(has_numeric_type, node.outputs)) or sum(sizes) > MAX_FOLDED_ELEMENTS:
        return None
    return list(create_node_runner(node)({}).values())


def _infer_by_schema(node: ir.Node) -> None:
    types = {get_name(value): ir.serde.serialize_value(value).type for value in iter_inputs(node)}
    data = {
        get_name(value): onnx.numpy_helper.from_array(value.const_value.numpy(), value.name)
        for value in iter_inputs(node)
        if value.const_value is not None and value.const_value.size <= MAX_SHAPE_DATA_SIZE
    }
    inferred = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(node.op_type, OPSET),
        ir.serde.serialize_node(node),
        types,
        data,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
    )
    for value in node.outputs:
        if proto := inferred.get(get_name(value)):
            value.type = ir.serde.deserialize_type_proto_for_type(proto)
            value.shape = ir.serde.deserialize_type_proto_for_shape(proto)


def _infer_by_execution(node: ir.Node) -> None:
    """For operators without a schema: run the node on zeros. Data-dependent shapes are left unknown."""
    feeds = {}
    for value in iter_inputs(node):
        if not is_constant(value):
            if (shape := get_static_shape(value)) is None or not isinstance(value.type, ir.TensorType):
                return
            feeds[get_name(value)] = np.zeros(shape, value.type.dtype.numpy())
    results = create_node_runner(node)(feeds)
    for value in node.outputs:
        if isinstance(result := results.get(get_name(value)), np.ndarray):
            value.type = ir.TensorType(ir.DataType.from_numpy(result.dtype))
            if (
                node.domain == "com.microsoft"
                and not get_subgraphs(node)
                and node.op_type not in traits.DATA_DEPENDENT_SHAPE
            ):
                value.shape = ir.Shape(result.shape)
        elif isinstance(result, list):
            value.type = ir.SequenceType(ir.TensorType(ir.DataType.from_numpy(np.result_type(*result or ["f"]))))
