"""Converts half- and double-precision models to float32, which quantization requires."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_name

FLOAT = ir.DataType.FLOAT
OTHER_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)
PRESERVED_IO_TYPES = (ir.DataType.FLOAT16, ir.DataType.DOUBLE)  # NumPy has no bfloat16
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "stash_type")
# Decomposed activation functions are matched by these constants, so they are restored to full precision.
ACTIVATION_CONSTANTS = (2**0.5, 0.5**0.5, 1 / 6, (2 / np.pi) ** 0.5, 0.044715)
FLOAT32_MAX = float(np.finfo(np.float32).max)


def to_float32(model: ir.Model, output_types: Sequence[int]) -> bool:
    """Returns whether anything changed. Inputs and outputs keep their dtypes through a Cast."""
    graph, input_types = model.graph, [value.dtype for value in model.graph.inputs]
    values = [
        value
        for subgraph in model.graphs()
        for value in (
            *subgraph.inputs,
            *subgraph.initializers.values(),
            *(v for node in subgraph for v in node.outputs),
        )
        if value.dtype in OTHER_FLOATS
    ]
    attributes = [
        (node, attribute)
        for node in graph.all_nodes()
        for attribute in node.attributes.values()
        if _has_other_float_type(attribute)
    ]
    if not values and not attributes:
        return False
    for value in values:
        value.dtype = FLOAT
        if value.const_value is not None:
            value.const_value = _as_float32(value.const_value)
    for node, attribute in attributes:
        is_tensor = attribute.type == ir.AttributeType.TENSOR
        node.attributes.add(
            ir.Attr(attribute.name, attribute.type, _as_float32(attribute.value) if is_tensor else int(FLOAT))
        )
    builder = Builder(graph)
    for position, (value, dtype) in enumerate(zip(list(graph.outputs), output_types, strict=True)):
        if dtype in PRESERVED_IO_TYPES and not value.is_graph_input():
            key, value.name = get_name(value), builder.make_unique_name(f"{value.name}_float32")
            graph.append(cast := ir.node("Cast", [value], {"to": dtype}, outputs=[ir.Value(name=key)]))
            graph.outputs[position] = cast.outputs[0]
    for value, input_type in zip(graph.inputs, input_types, strict=True):
        if input_type in PRESERVED_IO_TYPES:
            inner = ir.Value(name=builder.make_unique_name(f"{value.name}_float32"))
            for node, index in value.uses():
                node.replace_input_with(index, inner)
            value.dtype = input_type
            graph.append(ir.node("Cast", [value], {"to": int(FLOAT)}, outputs=[inner]))
    graph.sort()
    return True


def _has_other_float_type(attribute: ir.Attr) -> bool:
    if attribute.type == ir.AttributeType.TENSOR:
        return attribute.value.dtype in OTHER_FLOATS
    return attribute.name in TYPE_ATTRIBUTES and attribute.value in OTHER_FLOATS


def _as_float32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    array = tensor.numpy()
    if tensor.dtype == ir.DataType.DOUBLE:  # an attention mask's minimum must stay finite
        array = np.where(np.isfinite(array), array.clip(-FLOAT32_MAX, FLOAT32_MAX), array)
    elif array.size == 1:
        array = next(
            (np.full(array.shape, x) for x in ACTIVATION_CONSTANTS if array == np.array(x, array.dtype)), array
        )
    return ir.tensor(array.astype(np.float32), name=tensor.name)
