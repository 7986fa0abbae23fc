"""SegNet's pooling and unpooling. A mask holds the index `y * width + x` of each pooled value in its plane."""

import onnx_ir as ir

from zooquant.ir.graph import get_attributes, get_static_shape
from zooquant.ir.operators import TensorType, define
from zooquant.ir.windows import Window


def _infer_pooled_types(node: ir.Node) -> list[TensorType]:
    shape = get_static_shape(node.inputs[0])
    pooled = shape and (*shape[:2], *Window.from_node(node).get_output_shape(shape[2:]))
    return [(ir.DataType.FLOAT, pooled), (ir.DataType.INT32, pooled)]


def _infer_unpooled_types(node: ir.Node) -> list[TensorType]:
    shape = get_static_shape(node.inputs[0])
    return [(ir.DataType.FLOAT, shape and (*shape[:2], *get_attributes(node)["size"]))]


# Among equal maxima, the first in row-major order is selected.
define(
    "MaxPoolMask",
    _infer_pooled_types,
    body="""<kernel_shape, strides, pads> (x) => (y, mask) {
        y, places = MaxPool <kernel_shape: ints = @kernel_shape, strides: ints = @strides, pads: ints = @pads> (x)
        plane = Shape <start = 2> (x)
        area = ReduceProd(plane)
        within = Mod(places, area)
        mask = Cast <to = 6> (within)
    }""",
)
# Scatters each value, by its index in the mask, into zero-filled planes of `size`.
define(
    "Unpool",
    _infer_unpooled_types,
    body="""<size> (x, mask) => (y) {
        planes = Shape <end = 2> (x)
        plane = Constant <value_ints: ints = @size> ()
        area = ReduceProd(plane)
        flat = Concat <axis = 0> (planes, area)
        zeros = ConstantOfShape(flat)
        rows = Constant <value_ints = [0, 0, -1]> ()
        values = Reshape(x, rows)
        places = Reshape(mask, rows)
        filled = ScatterElements <axis = 2> (zeros, places, values)
        shape = Concat <axis = 0> (planes, plane)
        y = Reshape(filled, shape)
    }""",
)
