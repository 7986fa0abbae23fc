"""Data movement and shape operators."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.frontends.tflite.common import (
    OPERATORS,
    apply_activation,
    cast,
    cast_indices,
    get_int_list,
    get_shape,
    make_constant_like,
    require_constant,
    to_int64,
)  # fmt: skip
from zooquant.ir.builder import Builder
from zooquant.passes.layout_propagation import to_channels_first, to_channels_last

UNBOUNDED = 2**62  # exceeds the length of any axis


@OPERATORS.register("RESHAPE")
def convert_reshape(
    builder: Builder, x: ir.Value, shape: ir.Value | None = None, *, new_shape: Sequence[int] = ()
) -> ir.Value:
    """Old files store the shape in `new_shape`, where [0] denotes a scalar."""
    if shape is None or len(get_shape(shape)) != 1:
        shape = builder.constant(to_int64([] if list(new_shape) == [0] else new_shape))
    return builder.op("Reshape", x, cast_indices(builder, shape))


@OPERATORS.register("SQUEEZE")
def convert_squeeze(builder: Builder, x: ir.Value, *, squeeze_dims: Sequence[int] = ()) -> ir.Value:
    axes = {axis % len(get_shape(x)) for axis in squeeze_dims} or [
        axis for axis, n in enumerate(get_shape(x)) if n == 1
    ]
    return builder.op("Squeeze", x, to_int64(sorted(axes))) if axes else x


@OPERATORS.register("EXPAND_DIMS")
def convert_expand_dims(builder: Builder, x: ir.Value, axis: ir.Value) -> ir.Value:
    return builder.op("Unsqueeze", x, to_int64(get_int_list(axis)))


@OPERATORS.register("TRANSPOSE")
def convert_transpose(builder: Builder, x: ir.Value, order: ir.Value | None = None) -> ir.Value:
    count = len(get_shape(x))
    return builder.op("Transpose", x, perm=[a % count for a in (get_int_list(order) if order else range(count)[::-1])])


@OPERATORS.register("CONCATENATION")
def convert_concatenation(
    builder: Builder, *parts: ir.Value, axis: int = 0, fused_activation_function: str = "NONE"
) -> ir.Value:
    return apply_activation(builder, builder.op("Concat", *parts, axis=axis), fused_activation_function)


@OPERATORS.register("PACK")
def convert_pack(builder: Builder, *parts: ir.Value, axis: int = 0, values_count: int = 0) -> ir.Value:
    return builder.op("Concat", *(builder.op("Unsqueeze", part, to_int64([axis])) for part in parts), axis=axis)


@OPERATORS.register("UNPACK")
def convert_unpack(builder: Builder, x: ir.Value, *, num: int, axis: int = 0) -> list[ir.Value]:
    return [builder.op("Gather", x, to_int64(index), axis=axis) for index in range(num)]


@OPERATORS.register("SPLIT")
def convert_split(builder: Builder, axis: ir.Value, x: ir.Value, *, num_splits: int) -> list[ir.Value]:
    return builder.ops("Split", num_splits, x, axis=get_int_list(axis)[0], num_outputs=num_splits)


@OPERATORS.register("SPLIT_V")
def convert_split_v(
    builder: Builder, x: ir.Value, sizes: ir.Value, axis: ir.Value, *, num_splits: int = 0
) -> list[ir.Value]:
    split_axis, split_sizes = get_int_list(axis)[0], get_int_list(sizes)
    lengths = [get_shape(x)[split_axis] - sum(split_sizes) - 1 if length < 0 else length for length in split_sizes]
    return builder.ops("Split", len(lengths), x, to_int64(lengths), axis=split_axis)


@OPERATORS.register("SLICE")
def convert_slice(builder: Builder, x: ir.Value, begin: ir.Value, size: ir.Value) -> ir.Value:
    starts, sizes = cast_indices(builder, begin), cast_indices(builder, size)
    is_unbounded = builder.op("Less", sizes, to_int64(0))
    return builder.op(
        "Slice", x, starts, builder.op("Where", is_unbounded, to_int64(UNBOUNDED), builder.op("Add", starts, sizes))
    )


@OPERATORS.register("STRIDED_SLICE")
def convert_strided_slice(
    builder: Builder, x: ir.Value, begin: ir.Value, end: ir.Value, strides: ir.Value, *, begin_mask: int = 0,
    end_mask: int = 0, ellipsis_mask: int = 0, new_axis_mask: int = 0, shrink_axis_mask: int = 0, offset: bool = False,
) -> ir.Value:  # fmt: skip
    """NumPy-style indexing: bit i of each mask applies to entry i of the index."""
    entries = list(zip(get_int_list(begin), get_int_list(end), get_int_list(strides), strict=True))
    slices, dropped, added, axis = [], list[int](), list[int](), 0
    for index, (start, stop, step) in enumerate(entries):
        bit = 1 << index
        if ellipsis_mask & bit:
            axis = len(get_shape(x)) - sum(not new_axis_mask >> later & 1 for later in range(index + 1, len(entries)))
        elif new_axis_mask & bit:
            added.append(axis - len(dropped) + len(added))
        else:
            first, end_bound = (0, UNBOUNDED) if step > 0 else (-1, -UNBOUNDED)
            start, stop = first if begin_mask & bit else start, end_bound if end_mask & bit else stop + start * offset
            slices.append(
                (start, start + 1 or UNBOUNDED, axis, 1) if shrink_axis_mask & bit else (start, stop, axis, step)
            )
            dropped += [axis] if shrink_axis_mask & bit else []
            axis += 1
    x = builder.op("Slice", x, *to_int64(slices).T) if slices else x
    x = builder.op("Squeeze", x, to_int64(dropped)) if dropped else x
    return builder.op("Unsqueeze", x, to_int64(added)) if added else x


@OPERATORS.register("REVERSE_V2")
def convert_reverse(builder: Builder, x: ir.Value, axes: ir.Value) -> ir.Value:
    return builder.op("Slice", x, *to_int64([(-1, -UNBOUNDED, axis, -1) for axis in get_int_list(axes)]).T)


@OPERATORS.register("PAD", "PADV2")
def convert_pad(builder: Builder, x: ir.Value, paddings: ir.Value, fill: ir.Value | None = None) -> ir.Value:
    scalar = [builder.op("Reshape", fill, to_int64([]))] if fill else []
    return builder.op("Pad", x, to_int64(require_constant(paddings).T.ravel()), *scalar)


@OPERATORS.register("MIRROR_PAD")
def convert_mirror_pad(builder: Builder, x: ir.Value, paddings: ir.Value, *, mode: str = "REFLECT") -> ir.Value:
    if mode == "REFLECT":
        return builder.op("Pad", x, to_int64(require_constant(paddings).T.ravel()), mode="reflect")
    for axis, (length, widths) in enumerate(zip(get_shape(x), require_constant(paddings), strict=True)):
        if widths.any():  # ONNX Pad has no symmetric mode
            x = builder.op("Gather", x, np.pad(np.arange(length), widths, "symmetric"), axis=axis)
    return x


@OPERATORS.register("TILE")
def convert_tile(builder: Builder, x: ir.Value, repeats: ir.Value) -> ir.Value:
    return builder.op("Tile", x, cast_indices(builder, repeats))


@OPERATORS.register("BROADCAST_TO")
def convert_broadcast_to(builder: Builder, x: ir.Value, shape: ir.Value) -> ir.Value:
    return builder.op("Expand", x, cast_indices(builder, shape))


@OPERATORS.register("GATHER")
def convert_gather(builder: Builder, x: ir.Value, indices: ir.Value, *, axis: int = 0, batch_dims: int = 0) -> ir.Value:
    if not batch_dims:
        return builder.op("Gather", x, indices, axis=axis)
    if axis % len(get_shape(x)) != batch_dims % len(get_shape(indices)):
        raise ZooError("unsupported batch_dims other than the axis")
    columns = builder.op("Unsqueeze", cast_indices(builder, indices), to_int64([-1]))
    return builder.op("GatherND", x, columns, batch_dims=axis % len(get_shape(x)))


@OPERATORS.register("GATHER_ND")
def convert_gather_nd(builder: Builder, x: ir.Value, indices: ir.Value) -> ir.Value:
    return builder.op("GatherND", x, cast_indices(builder, indices))


@OPERATORS.register("SCATTER_ND")
def convert_scatter_nd(builder: Builder, indices: ir.Value, updates: ir.Value, shape: ir.Value) -> ir.Value:
    zeros = builder.op("Expand", make_constant_like(updates, 0), cast_indices(builder, shape))
    return builder.op("ScatterND", zeros, cast_indices(builder, indices), updates, reduction="add")


@OPERATORS.register("EMBEDDING_LOOKUP")
def convert_embedding_lookup(builder: Builder, indices: ir.Value, table: ir.Value) -> ir.Value:
    return builder.op("Gather", table, indices)


@OPERATORS.register("SPACE_TO_DEPTH")
def convert_space_to_depth(builder: Builder, x: ir.Value, *, block_size: int) -> ir.Value:
    return to_channels_last(builder, builder.op("SpaceToDepth", to_channels_first(builder, x), blocksize=block_size))


@OPERATORS.register("DEPTH_TO_SPACE")
def convert_depth_to_space(builder: Builder, x: ir.Value, *, block_size: int) -> ir.Value:
    return to_channels_last(builder, builder.op("DepthToSpace", to_channels_first(builder, x), blocksize=block_size))


@OPERATORS.register("SPACE_TO_BATCH_ND")
def convert_space_to_batch(builder: Builder, x: ir.Value, block_shape: ir.Value, paddings: ir.Value) -> ir.Value:
    blocks, count = get_int_list(block_shape), len(get_int_list(block_shape))
    x = builder.op(
        "Pad", x, to_int64(np.pad(require_constant(paddings), [(1, len(get_shape(x)) - count - 1), (0, 0)]).T.ravel())
    )
    batch, outer, rest = get_shape(x)[0], to_int64(get_shape(x)[1 : count + 1]) // blocks, get_shape(x)[count + 1 :]
    x = builder.op("Reshape", x, to_int64([batch, *np.column_stack([outer, blocks]).ravel(), -1]))
    x = builder.op("Transpose", x, perm=[*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2)])
    return builder.op("Reshape", x, to_int64([batch * math.prod(blocks), *outer, *rest]))


@OPERATORS.register("BATCH_TO_SPACE_ND")
def convert_batch_to_space(
    builder: Builder, x: ir.Value, block_shape: ir.Value, crops: ir.Value | None = None
) -> ir.Value:
    blocks, count = get_int_list(block_shape), len(get_int_list(block_shape))
    batch = get_shape(x)[0] // math.prod(blocks)
    outer = to_int64(get_shape(x)[1 : count + 1])
    rest = get_shape(x)[count + 1 :]
    x = builder.op("Reshape", x, to_int64([*blocks, batch, *outer, -1]))
    pairs = [axis for block in range(count) for axis in (count + 1 + block, block)]
    x = builder.op("Transpose", x, perm=[count, *pairs, 2 * count + 1])
    x = builder.op("Reshape", x, to_int64([batch, *outer * blocks, *rest]))
    if crops is None or not require_constant(crops).any():
        return x
    before, after = to_int64(require_constant(crops)).T
    return builder.op("Slice", x, before, outer * blocks - after, np.arange(1, count + 1))


@OPERATORS.register("SHAPE")
def convert_shape(builder: Builder, x: ir.Value, *, out_type: str = "INT32") -> ir.Value:
    return cast(builder, builder.op("Shape", x), out_type.lower())


@OPERATORS.register("RANK")
def convert_rank(builder: Builder, x: ir.Value) -> ir.Value:
    return builder.constant(np.int32(len(get_shape(x))))


@OPERATORS.register("BROADCAST_ARGS")
def convert_broadcast_args(builder: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.constant(np.array(np.broadcast_shapes(get_int_list(a), get_int_list(b)), require_constant(a).dtype))


@OPERATORS.register("FILL")
def convert_fill(builder: Builder, shape: ir.Value, value: ir.Value) -> ir.Value:
    return convert_broadcast_to(builder, value, shape)


@OPERATORS.register("ZEROS_LIKE")
def convert_zeros_like(builder: Builder, x: ir.Value) -> ir.Value:
    return builder.op("Expand", make_constant_like(x, 0), builder.op("Shape", x))


@OPERATORS.register("RANGE")
def convert_range(builder: Builder, start: ir.Value, limit: ir.Value, step: ir.Value) -> ir.Value:
    return builder.op("Range", start, limit, step)


@OPERATORS.register("WHERE")
def convert_where(builder: Builder, condition: ir.Value) -> ir.Value:
    return builder.op("Transpose", builder.op("NonZero", condition), perm=[1, 0])


@OPERATORS.register("ONE_HOT")
def convert_one_hot(
    builder: Builder, indices: ir.Value, depth: ir.Value, on: ir.Value, off: ir.Value, *, axis: int = -1
) -> ir.Value:
    """Avoids ONNX's OneHot, which wraps negative indices."""
    axis %= len(get_shape(indices)) + 1
    ramp = np.arange(get_int_list(depth)[0]).reshape(-1, *[1] * (len(get_shape(indices)) - axis))
    is_hot = builder.op("Equal", builder.op("Unsqueeze", cast_indices(builder, indices), to_int64([axis])), ramp)
    return builder.op("Where", is_hot, on, off)
