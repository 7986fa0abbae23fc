"""Data movement and reduction layers."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.frontends.caffe.common import OPERATORS, as_list, parse_enum
from zooquant.frontends.conversion import SourceNode
from zooquant.frontends.nchw_ops import get_shape, reshape, scale_and_shift, shuffle_channels, to_ints
from zooquant.ir.builder import Builder

REDUCTIONS = {"SUM": "ReduceSum", "ASUM": "ReduceL1", "SUMSQ": "ReduceSumSquare", "MEAN": "ReduceMean"}


@OPERATORS.register("Split", "Silence")
def convert_split(builder: Builder, x: ir.Value, *, node: SourceNode) -> list[ir.Value]:
    """Each top is a copy; Silence has none."""
    return [x] * len(node.outputs)


@OPERATORS.register("Concat")
def convert_concat(builder: Builder, *xs: ir.Value, axis: int = 1, concat_dim: int | None = None) -> ir.Value:
    return builder.op("Concat", *xs, axis=axis if concat_dim is None else concat_dim)


@OPERATORS.register("Slice")
def convert_slice(
    builder: Builder,
    x: ir.Value,
    *,
    node: SourceNode,
    axis: int = 1,
    slice_dim: int | None = None,
    slice_point: Any = None,
) -> list[ir.Value]:
    axis, count = axis if slice_dim is None else slice_dim, len(node.outputs)
    length = get_shape(x)[axis]
    lengths = np.diff([0, *as_list(slice_point), length]) if slice_point else np.full(count, length // count)
    if len(lengths) != count or lengths.sum() != length or lengths.min() < 1:
        raise ZooError(f"cannot split a dimension of {length} into {count} tops")
    return builder.ops("Split", count, x, to_ints(lengths), axis=axis)


@OPERATORS.register("Flatten")
def convert_flatten(builder: Builder, x: ir.Value, *, axis: int = 1, end_axis: int = -1) -> ir.Value:
    return reshape(builder, x, [*get_shape(x)[:axis], -1, *get_shape(x)[end_axis:][1:]])


@OPERATORS.register("Reshape")
def convert_reshape(
    builder: Builder, x: ir.Value, *, shape: dict[str, Any], axis: int = 0, num_axes: int = -1
) -> ir.Value:
    """`shape` replaces `num_axes` axes starting at `axis`. An `axis` of -1 is the position after the last axis."""
    start = axis if axis >= 0 else len(get_shape(x)) + axis + 1
    after = get_shape(x)[start + num_axes :] if num_axes >= 0 else ()
    new = [length or get_shape(x)[start + index] for index, length in enumerate(as_list(shape.get("dim")))]
    y = reshape(builder, x, [*get_shape(x)[:start], *new, *after])
    if math.prod(get_shape(y)) != math.prod(get_shape(x)):
        raise ZooError(f"cannot reshape {list(get_shape(x))} to {list(get_shape(y))}")
    return y


@OPERATORS.register("Permute")
def convert_permute(builder: Builder, x: ir.Value, *, order: Any = None) -> ir.Value:
    rest = [axis for axis in range(len(get_shape(x))) if axis not in as_list(order)]
    return builder.op("Transpose", x, perm=as_list(order) + rest)


@OPERATORS.register("ShuffleChannel")
def convert_shuffle_channel(builder: Builder, x: ir.Value, *, group: int = 1) -> ir.Value:
    return shuffle_channels(builder, x, group)


@OPERATORS.register("Reorg")
def convert_reorg(builder: Builder, x: ir.Value, *, stride: int, reverse: bool = False) -> ir.Value:
    """From YOLOv2. As in Darknet, the input is reinterpreted with fewer channels and a larger spatial size."""
    batch, channels, height, width = get_shape(x)
    if reverse:
        return builder.op("DepthToSpace", x, blocksize=stride)
    y = builder.op("SpaceToDepth", reshape(builder, x, [batch, -1, height * stride, width * stride]), blocksize=stride)
    return reshape(builder, y, [batch, channels * stride**2, height // stride, width // stride])


@OPERATORS.register("Crop")
def convert_crop(builder: Builder, x: ir.Value, reference: ir.Value, *, axis: int = 2, offset: Any = None) -> ir.Value:
    starts = to_ints(np.broadcast_to(offset or 0, len(get_shape(x)[axis:])))
    ends = starts + get_shape(reference)[axis:]
    if (ends > get_shape(x)[axis:]).any():
        raise ZooError(f"cannot crop {list(get_shape(x))} to {list(get_shape(reference))} at offset {offset}")
    return builder.op("Slice", x, starts, ends, to_ints(range(len(get_shape(x)))[axis:]))


@OPERATORS.register("Tile")
def convert_tile(builder: Builder, x: ir.Value, *, tiles: int, axis: int = 1) -> ir.Value:
    repeats = np.ones(len(get_shape(x)), np.int64)
    repeats[axis] = tiles
    return builder.op("Tile", x, repeats)


@OPERATORS.register("BatchReindex")
def convert_batch_reindex(builder: Builder, x: ir.Value, indices: ir.Value) -> ir.Value:
    return builder.op("Gather", x, builder.op("Cast", indices, to=ir.DataType.INT64))


@OPERATORS.register("Reduction")
def convert_reduction(
    builder: Builder, x: ir.Value, *, operation: str = "SUM", axis: int = 0, coeff: float = 1
) -> ir.Value:
    op_type = REDUCTIONS[parse_enum("operation", operation, *REDUCTIONS, first=1)]
    return scale_and_shift(
        builder, builder.op(op_type, x, to_ints(range(len(get_shape(x)))[axis:]), keepdims=0), coeff, 0
    )


@OPERATORS.register("ArgMax")
def convert_arg_max(
    builder: Builder, x: ir.Value, *, out_max_val: bool = False, top_k: int = 1, axis: int | None = None
) -> ir.Value:
    """Returns integer indices, whereas Caffe stores floats. As in Caffe, ties select the last index."""
    if axis is None:  # over each flattened sample, with the values as a second row
        flat = reshape(builder, x, [get_shape(x)[0], 1, -1, *[1] * len(get_shape(x)[3:])])
        indices = convert_arg_max(builder, flat, top_k=top_k, axis=2)
        if not out_max_val:
            return indices
        values = builder.op("GatherElements", flat, indices, axis=2)
        return builder.op("Concat", builder.op("Cast", indices, to=ir.DataType.FLOAT), values, axis=1)
    if top_k == 1:
        indices = builder.op("ArgMax", x, axis=axis, select_last_index=1)
    else:
        reversed_x = builder.op("Gather", x, to_ints(range(get_shape(x)[axis])[::-1]), axis=axis)
        reversed_indices = builder.ops("TopK", 2, reversed_x, to_ints(top_k), axis=axis)[1]
        indices = builder.op("Sub", np.int64(get_shape(x)[axis] - 1), reversed_indices)
    return builder.op("GatherElements", x, indices, axis=axis) if out_max_val else indices
