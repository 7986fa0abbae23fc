"""GridSample on images, as gathers."""

import itertools
from functools import reduce

import numpy as np
import onnx_ir as ir

from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_attributes, get_static_shape, is_float
from zooquant.lowering.decompositions.registry import register_decomposition

F32 = np.float32


@register_decomposition("GridSample")
def decompose_grid_sample(builder: Builder, node: ir.Node) -> ir.Value | None:
    (image, grid), shape, output_shape = node.inputs, *map(get_static_shape, (node.inputs[0], node.outputs[0]))
    attributes = {"mode": "linear", "padding_mode": "zeros", "align_corners": 0} | get_attributes(node)
    is_covered = attributes["mode"] in ("linear", "nearest") and attributes["padding_mode"] in ("zeros", "border")
    if not (is_covered and shape and output_shape and len(shape) == 4 and is_float(image) and is_float(grid)):
        return None
    batch, channels, height, width = shape

    def list_taps(component: int, length: int) -> list[tuple[ir.Value, ir.Value]]:
        """Along one axis: each neighbor's index within the image, and its weight."""
        unit = builder.op("Slice", grid, np.array([component]), np.array([component + 1]), np.array([3]))
        half_span = F32((length - bool(attributes["align_corners"])) / 2)
        position = builder.op("Add", builder.op("Mul", unit, half_span), F32((length - 1) / 2))
        lower = builder.op("Floor" if attributes["mode"] == "linear" else "Round", position)
        fraction = builder.op("Sub", position, lower)
        neighbors = [(lower, builder.constant(F32(1)))]
        if attributes["mode"] == "linear":
            neighbors = [(lower, builder.op("Sub", F32(1), fraction)), (builder.op("Add", lower, F32(1)), fraction)]
        taps = []
        for index, weight in neighbors:
            clamped = builder.op("Clip", index, F32(0), F32(length - 1))
            if attributes["padding_mode"] == "zeros":
                weight = builder.op("Where", builder.op("Equal", clamped, index), weight, F32(0))
            taps.append((builder.op("Cast", clamped, to=ir.DataType.INT32), weight))
        return taps

    pixels = builder.op("Reshape", builder.op("Transpose", image, perm=[0, 2, 3, 1]), np.array([-1, channels]))
    origins, terms = (np.arange(batch, dtype=np.int32) * height * width).reshape(-1, 1, 1, 1), []
    for (row, row_weight), (column, column_weight) in itertools.product(list_taps(1, height), list_taps(0, width)):
        indices = builder.op("Add", builder.op("Add", builder.op("Mul", row, np.int32(width)), column), origins)
        values = builder.op("Gather", pixels, builder.op("Squeeze", indices, np.array([3])))
        terms.append(builder.op("Mul", values, builder.op("Mul", row_weight, column_weight)))
    return builder.op("Transpose", reduce(lambda a, b: builder.op("Add", a, b), terms), perm=[0, 3, 1, 2])
