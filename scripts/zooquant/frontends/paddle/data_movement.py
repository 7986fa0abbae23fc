"""Data movement operators."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.frontends.conversion import SourceNode
from zooquant.frontends.nchw_ops import get_shape, reshape, to_ints
from zooquant.frontends.paddle.operands import (
    OPERATORS,
    TensorList,
    apply_in_nchw,
    cast,
    check_attributes,
    get_int_list,
    make_constant_like,
    require_constant,
)
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_rank

UNBOUNDED = 2**62
PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "edge": "edge", "circular": "wrap"}


@OPERATORS.register("reshape")
def convert_reshape(builder: Builder, x: ir.Value, shape: ir.Value) -> ir.Value:
    return reshape(builder, x, get_int_list(shape))


@OPERATORS.register("flatten")
def convert_flatten(builder: Builder, x: ir.Value, *, start_axis: int = 0, stop_axis: int = -1) -> ir.Value:
    return reshape(builder, x, [*get_shape(x)[:start_axis], -1, *get_shape(x)[stop_axis:][1:]])


@OPERATORS.register("flatten2")
def convert_flatten_to_matrix(builder: Builder, x: ir.Value, *, axis: int = 1) -> ir.Value:
    return builder.op("Flatten", x, axis=axis)


@OPERATORS.register("squeeze")
def convert_squeeze(builder: Builder, x: ir.Value, axes: ir.Value | None = None) -> ir.Value:
    """Axes with a length other than 1 are kept."""
    assert x.shape is not None
    unit_axes = [axis for axis in get_int_list(axes) or range(len(x.shape)) if x.shape[axis] == 1]
    return builder.op("Squeeze", x, to_ints(unit_axes)) if unit_axes else x


@OPERATORS.register("unsqueeze")
def convert_unsqueeze(builder: Builder, x: ir.Value, axes: ir.Value) -> ir.Value:
    for axis in get_int_list(axes):  # each axis refers to the result of the previous insertion
        x = builder.op("Unsqueeze", x, to_ints(axis))
    return x


@OPERATORS.register("transpose")
def convert_transpose(builder: Builder, x: ir.Value, *, perm: list[int]) -> ir.Value:
    return builder.op("Transpose", x, perm=[axis % len(perm) for axis in perm])


@OPERATORS.register("concat")
def convert_concat(builder: Builder, parts: TensorList, axis: ir.Value) -> ir.Value:
    return builder.op("Concat", *parts.members, axis=get_int_list(axis)[0])


@OPERATORS.register("stack")
def convert_stack(builder: Builder, parts: TensorList, *, axis: int = 0) -> ir.Value:
    return builder.op("Concat", *(builder.op("Unsqueeze", part, to_ints(axis)) for part in parts.members), axis=axis)


@OPERATORS.register("split", "split_with_num")
def convert_split(
    builder: Builder, x: ir.Value, *operands: ir.Value | None, node: SourceNode, num: int = 0
) -> ir.Value:
    """The last operand is the axis. It may be preceded by the section lengths, one of which may be -1."""
    axis = get_int_list(operands[-1])[0]
    lengths = to_ints([get_shape(x)[axis] // num] * num if num else get_int_list(operands[0]))
    if (lengths < 0).any():
        lengths[lengths < 0] = get_shape(x)[axis] - lengths[lengths >= 0].sum()
    return TensorList(node.outputs[0], builder.ops("Split", len(lengths), x, lengths, axis=axis))


@OPERATORS.register("unbind", "unstack")
def convert_unbind(builder: Builder, x: ir.Value, *, node: SourceNode, axis: int = 0, num: int = 0) -> ir.Value:
    return TensorList(
        node.outputs[0], [builder.op("Gather", x, np.int64(index), axis=axis) for index in range(get_shape(x)[axis])]
    )


@OPERATORS.register("slice", "strided_slice")
def convert_slice(
    builder: Builder,
    x: ir.Value,
    starts: ir.Value,
    ends: ir.Value,
    strides: ir.Value | None = None,
    *,
    axes: list[int],
    decrease_axis: Sequence[int] = (),
) -> ir.Value:
    steps = to_ints(get_int_list(strides) or [1] * len(axes))
    first, end = to_ints(get_int_list(starts)), to_ints(get_int_list(ends))
    # Older versions encode a reverse slice to the start as end -1, and the index -1 as the range [-1, 0).
    end[(end == -1) & (steps < 0)] = -UNBOUNDED
    end[(first == -1) & (end == 0) & np.isin(axes, decrease_axis)] = UNBOUNDED
    y = builder.op("Slice", x, first, end, to_ints(axes), steps)
    return builder.op("Squeeze", y, to_ints(decrease_axis)) if decrease_axis else y


@OPERATORS.register("set_value_with_tensor")
def convert_set_slice(
    builder: Builder,
    x: ir.Value,
    updates: ir.Value,
    *bounds: ir.Value,
    axes: list[int],
    decrease_axes: Sequence[int] = (),
    none_axes: Sequence[int] = (),
    shape: Sequence[int] = (),
    dtype: int = -1,
) -> ir.Value:
    """`x[slices] = updates`. Constant values are flattened, and `shape` is their shape."""
    check_attributes(none_axes=(list(none_axes), []))
    indices = builder.constant(np.arange(math.prod(get_shape(x))).reshape(get_shape(x)))
    indices = convert_slice(builder, indices, *bounds, axes=axes, decrease_axis=decrease_axes)
    updates = builder.op("Cast", reshape(builder, updates, shape or get_shape(updates)), to=x.dtype)
    parts = x, indices, builder.op("Expand", updates, to_ints(get_shape(indices)))
    y = builder.op("ScatterElements", *(reshape(builder, part, [-1]) for part in parts))
    return reshape(builder, y, get_shape(x))


@OPERATORS.register("set_value")
def convert_set_constants(
    builder: Builder, x: ir.Value, *bounds: ir.Value, values: list[float], **attributes: Any
) -> ir.Value:
    return convert_set_slice(builder, x, builder.constant(np.array(values)), *bounds, **attributes)


@OPERATORS.register("flip")
def convert_flip(builder: Builder, x: ir.Value, *, axis: list[int]) -> ir.Value:
    minus_ones = to_ints([-1] * len(axis))
    return builder.op("Slice", x, minus_ones, minus_ones * UNBOUNDED, to_ints(axis), minus_ones)


@OPERATORS.register("roll")
def convert_roll(builder: Builder, x: ir.Value, shifts: ir.Value, *, axis: list[int]) -> ir.Value:
    y = x if axis else reshape(builder, x, [-1])
    for roll_axis, shift in zip(axis or [0], get_int_list(shifts), strict=True):
        y = builder.op("Gather", y, np.roll(to_ints(range(get_shape(y)[roll_axis])), shift), axis=roll_axis)
    return reshape(builder, y, get_shape(x))


@OPERATORS.register("tile")
def convert_tile(builder: Builder, x: ir.Value, repeats: ir.Value) -> ir.Value:
    multiples = [1] * (len(get_shape(x)) - len(get_int_list(repeats))) + get_int_list(repeats)
    return builder.op(
        "Tile", reshape(builder, x, [*[1] * (len(multiples) - len(get_shape(x))), *get_shape(x)]), to_ints(multiples)
    )


@OPERATORS.register("expand")
def convert_expand(builder: Builder, x: ir.Value, shape: ir.Value) -> ir.Value:
    return builder.op("Expand", x, np.abs(to_ints(get_int_list(shape))))  # -1 keeps a length, as 1 does in ONNX


@OPERATORS.register("expand_as")
def convert_expand_as(
    builder: Builder, x: ir.Value, y: ir.Value | None, *, target_shape: Sequence[int] = ()
) -> ir.Value:
    return builder.op("Expand", x, builder.op("Shape", y) if y else np.abs(to_ints(target_shape)))


@OPERATORS.register("gather", "index_select")
def convert_gather(
    builder: Builder, x: ir.Value, indices: ir.Value, axis_operand: ir.Value | None = None, *, axis: int = 0
) -> ir.Value:
    indices = reshape(builder, indices, [-1]) if get_rank(indices) == 2 else indices
    return builder.op("Gather", x, indices, axis=get_int_list(axis_operand)[0] if axis_operand else axis)


@OPERATORS.register("gather_nd")
def convert_gather_nd(builder: Builder, x: ir.Value, indices: ir.Value) -> ir.Value:
    return builder.op("GatherND", x, cast(builder, indices, "int64"))


@OPERATORS.register("take_along_axis")
def convert_take_along_axis(builder: Builder, x: ir.Value, indices: ir.Value, *, axis: int) -> ir.Value:
    return builder.op("GatherElements", x, indices, axis=axis)


@OPERATORS.register("pad")
def convert_pad(
    builder: Builder, x: ir.Value, fill: ir.Value | None = None, *, paddings: list[int], pad_value: float = 0
) -> ir.Value:
    return builder.op(
        "Pad",
        x,
        to_ints(paddings[::2] + paddings[1::2]),
        make_constant_like(x, require_constant(fill).sum() + pad_value),
    )


@OPERATORS.register("pad2d", "pad3d")
def convert_pad_spatial(
    builder: Builder,
    x: ir.Value,
    paddings: ir.Value,
    *,
    node: SourceNode,
    mode: str = "constant",
    pad_value: float = 0,
    data_format: str = "NCHW",
) -> ir.Value:
    """`pad3d` lists the last axis first."""
    pairs = to_ints(get_int_list(paddings)).reshape(-1, 2)[:: -1 if node.op_type == "pad3d" else 1]
    pads, fill = to_ints(np.pad(pairs.T, [(0, 0), (2, 0)])), make_constant_like(x, pad_value)
    return apply_in_nchw(builder, x, data_format, lambda x: builder.op("Pad", x, pads, fill, mode=PAD_MODES[mode]))
