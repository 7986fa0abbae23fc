"""Without VNNI, onnxruntime saturates uint8 times int8, unless the int8 factor is a weight that it can rewrite."""

import numpy as np
import onnx_ir as ir

from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_input, get_name, is_constant

UINT8, INT8 = ir.DataType.UINT8, ir.DataType.INT8


def convert_factors_to_uint8(graph: ir.Graph) -> bool:
    """Shifts each such factor and its zero point to uint8. Returns whether the graph changed."""
    products = [node for node in graph.all_nodes() if node.op_type == "MatMulInteger" and _can_saturate(node)]
    for node in products:
        builder = Builder(node.graph or graph)
        builder.before, builder.scope = node, get_name(node.outputs[0])
        node.resize_inputs(4)
        for index in (1, 3):
            wide = builder.op("Cast", get_input(node, index) or np.int8(0), to=ir.DataType.INT32)
            node.replace_input_with(index, builder.op("Cast", builder.op("Add", wide, np.int32(128)), to=UINT8))
    return bool(products)


def _can_saturate(node: ir.Node) -> bool:
    return [value and value.dtype for value in node.inputs[:2]] == [UINT8, INT8] and not is_constant(node.inputs[1])
