"""Operators that create, group, copy or cast tensors."""

from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.frontends.conversion import SourceNode
from zooquant.frontends.nchw_ops import get_shape, to_ints
from zooquant.frontends.paddle.operands import (
    OPERATORS,
    TensorList,
    cast,
    get_int_list,
    make_constant_like,
    require_constant,
    to_numpy_dtype,
)
from zooquant.ir.builder import Builder


@OPERATORS.register("builtin.combine")
def convert_combine(builder: Builder, *xs: ir.Value, node: SourceNode) -> ir.Value:
    return TensorList(node.outputs[0], xs)


@OPERATORS.register("builtin.split")
def convert_list_split(builder: Builder, group: TensorList) -> list[ir.Value]:
    return group.members


@OPERATORS.register("builtin.slice")
def convert_list_item(builder: Builder, group: TensorList, *, index: int) -> ir.Value:
    return group.members[index]


@OPERATORS.register("builtin.constant", "full_int_array")
def convert_constant(builder: Builder, *, value: Any, dtype: str | None = None) -> ir.Value:
    return builder.constant(np.array(float(value) if isinstance(value, str) else value, dtype))


@OPERATORS.register("assign", "share_data")
def convert_assign(builder: Builder, x: ir.Value) -> ir.Value:
    return x


@OPERATORS.register("assign_value")
def convert_assign_value(
    builder: Builder, *target: ir.Value, shape: list[int], dtype: int | str, **lists: Any
) -> ir.Value:
    """Older programs have one list of values per dtype, of which only one is non-empty."""
    values: Any = next((items for key, items in lists.items() if key.endswith("values") and items), [])
    return builder.constant(np.array(values).astype(to_numpy_dtype(dtype)).reshape(shape))


@OPERATORS.register("full")
def convert_full(builder: Builder, *, shape: list[int], value: float, dtype: int | str) -> ir.Value:
    return builder.constant(np.full(shape, value, to_numpy_dtype(dtype)))


@OPERATORS.register("full_with_tensor")
def convert_full_with_tensor(builder: Builder, value: ir.Value, shape: ir.Value, *, dtype: int | str) -> ir.Value:
    return convert_full(builder, shape=get_int_list(shape), value=require_constant(value).item(), dtype=dtype)


@OPERATORS.register("full_like", "fill_zeros_like")
def convert_full_like(
    builder: Builder, x: ir.Value, value: ir.Value | None = None, *, dtype: int | str = -1
) -> ir.Value:
    fill = (
        builder.constant(make_constant_like(x, require_constant(value).sum()))
        if dtype == -1
        else builder.constant(require_constant(value)[0])
    )
    fill = fill if dtype == -1 else cast(builder, fill, dtype)
    return builder.op("Expand", fill, builder.op("Shape", x))


@OPERATORS.register("fill_constant_batch_size_like", "full_batch_size_like")
def convert_full_batch_size_like(
    builder: Builder,
    x: ir.Value,
    *,
    shape: list[int],
    dtype: int | str,
    value: float = 0,
    str_value: str = "",
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
) -> ir.Value:
    shape = [get_shape(x)[input_dim_idx] if axis == output_dim_idx else length for axis, length in enumerate(shape)]
    return convert_full(builder, shape=shape, value=float(str_value or value), dtype=dtype)


@OPERATORS.register("arange")
def convert_arange(builder: Builder, *bounds: ir.Value, dtype: int | str | None = None) -> ir.Value:
    values = np.arange(*(require_constant(bound).item() for bound in bounds))
    return builder.constant(
        make_constant_like(bounds[0], values) if dtype is None else values.astype(to_numpy_dtype(dtype))
    )


@OPERATORS.register("meshgrid")
def convert_meshgrid(builder: Builder, vectors: TensorList, *, node: SourceNode) -> ir.Value:
    shape, count = to_ints([get_shape(vector)[0] for vector in vectors.members]), len(vectors.members)
    reshaped = (
        builder.op("Reshape", x, to_ints([-1] + [1] * (count - 1 - index))) for index, x in enumerate(vectors.members)
    )
    return TensorList(node.outputs[0], [builder.op("Expand", vector, shape) for vector in reshaped])


@OPERATORS.register("shape", "shape64")
def convert_shape(builder: Builder, x: ir.Value, *, node: SourceNode) -> ir.Value:
    return cast(builder, builder.op("Shape", x), "int32" if node.op_type == "shape" else "int64")


@OPERATORS.register("cast")
def convert_cast(builder: Builder, x: ir.Value, *, dtype: int | str, in_dtype: int = 0) -> ir.Value:
    return cast(builder, x, dtype)
