"""Keeps indices that are computed from float coordinates within their tensors, whatever the rounding."""

import numpy as np
import onnx_ir as ir

from zooquant.ir import traits
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_attributes, get_name, get_static_shape, is_float


def bound_computed_indices(graph: ir.Graph) -> None:
    """A coordinate just below the last index can round up to it, and its upper neighbour is then out of bounds."""
    builder, computed = Builder(graph), set[ir.Value | None]()
    for node in list(graph):
        if node.op_type in ("Gather", "GatherElements") and (indices := node.inputs[1]) and indices in computed:
            if (shape := get_static_shape(node.inputs[0])) and indices.dtype:
                builder.before, builder.scope = node, get_name(node)
                last_index = np.array(shape[get_attributes(node).get("axis", 0)] - 1, indices.dtype.numpy())
                node.replace_input_with(1, builder.op("Min", indices, last_index))
        elif node.op_type not in traits.SHAPE_QUERIES and not is_float(node.outputs[0]):
            is_cast = node.op_type == "Cast" and is_float(source := node.inputs[0]) and source and source.producer()
            if is_cast or not computed.isdisjoint(node.inputs):
                computed.update(node.outputs)
