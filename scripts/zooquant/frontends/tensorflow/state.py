"""Constants, variables, TensorLists and TensorArrays.

Lists need static indices, so their loops must be unrolled. A list is represented by a placeholder constant
that holds the items in its `meta`, and is never added to the IR.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.errors import ZooError
from zooquant.frontends.inputs import DeclaredShape
from zooquant.frontends.tensorflow.common import OPERATORS
from zooquant.frontends.tensorflow.messages import decode_tensor
from zooquant.frontends.tensorflow.unrolling import VARIABLES
from zooquant.frontends.tflite import data_movement
from zooquant.frontends.tflite.common import get_int_list, get_shape
from zooquant.ir.builder import Builder

Items = dict[int, ir.Value]


@OPERATORS.register("Const")
def convert_const(builder: Builder, *, value: Any, dtype: str) -> ir.Value:
    return builder.constant(decode_tensor(value))


@OPERATORS.register(*VARIABLES)
def convert_variable(builder: Builder, *, value: Array | None, shape: DeclaredShape) -> ir.Value:
    if value is None:
        raise ZooError("the file holds no value for this variable; freeze the graph, or export a SavedModel")
    if shape and None not in shape and list(shape) != list(value.shape):
        raise ZooError(f"has shape {list(shape)}, but {list(value.shape)} in a checkpoint of another model")
    return builder.constant(value)


def _make_list(builder: Builder, items: Items, length: int) -> ir.Value:
    placeholder = builder.constant(np.int32(max([length, *(index + 1 for index in items)])))
    placeholder.meta["items"] = items
    return placeholder


def _get_items(placeholder: ir.Value) -> Items:
    if "items" not in placeholder.meta:
        raise ZooError("unsupported use of a list")
    return dict(placeholder.meta["items"])


def _write_items(builder: Builder, placeholder: ir.Value, items: Items) -> ir.Value:
    return _make_list(builder, _get_items(placeholder) | items, get_int_list(placeholder)[0])


def _read_items(placeholder: ir.Value, indices: Sequence[int]) -> list[ir.Value]:
    items = _get_items(placeholder)
    if missing := set(indices) - set(items):
        raise ZooError(f"reads the unwritten list index {min(missing)}")
    return [items[index] for index in indices]


@OPERATORS.register("TensorListReserve")
def convert_list_reserve(
    builder: Builder, shape: ir.Value, length: ir.Value, *, element_dtype: str, shape_type: str
) -> ir.Value:
    return _make_list(builder, {}, get_int_list(length)[0])


@OPERATORS.register("TensorListFromTensor")
def convert_list_from_tensor(
    builder: Builder, x: ir.Value, shape: ir.Value, *, element_dtype: str, shape_type: str
) -> ir.Value:
    return _make_list(builder, dict(enumerate(data_movement.convert_unpack(builder, x, num=get_shape(x)[0]))), 0)


@OPERATORS.register("TensorListGetItem")
def convert_list_get_item(
    builder: Builder, items: ir.Value, index: ir.Value, shape: ir.Value, *, element_dtype: str
) -> ir.Value:
    return _read_items(items, get_int_list(index))[0]


@OPERATORS.register("TensorListSetItem")
def convert_list_set_item(
    builder: Builder, items: ir.Value, index: ir.Value, x: ir.Value, *, element_dtype: str,
    resize_if_index_out_of_bounds: bool = False,
) -> ir.Value:  # fmt: skip
    return _write_items(builder, items, {get_int_list(index)[0]: x})


@OPERATORS.register("TensorListStack")
def convert_list_stack(
    builder: Builder, items: ir.Value, shape: ir.Value, *, element_dtype: str, num_elements: int = -1
) -> ir.Value:
    return data_movement.convert_pack(builder, *_read_items(items, range(get_int_list(items)[0])))


# TensorFlow 1 passes a handle and a `flow` tensor that orders the writes. Here `flow` represents the list.


@OPERATORS.register("TensorArrayV3")
def convert_tensor_array(
    builder: Builder, length: ir.Value, *, dtype: str, element_shape: DeclaredShape = None, dynamic_size: bool = False,
    clear_after_read: bool = True, identical_element_shapes: bool = False, tensor_array_name: str = "",
) -> list[ir.Value]:  # fmt: skip
    return [_make_list(builder, {}, get_int_list(length)[0]) for _ in ("handle", "flow")]


@OPERATORS.register("TensorArrayScatterV3")
def convert_array_scatter(
    builder: Builder, handle: ir.Value, indices: ir.Value, x: ir.Value, flow: ir.Value
) -> ir.Value:
    return _write_items(
        builder,
        flow,
        dict(zip(get_int_list(indices), data_movement.convert_unpack(builder, x, num=get_shape(x)[0]), strict=True)),
    )


@OPERATORS.register("TensorArrayWriteV3")
def convert_array_write(builder: Builder, handle: ir.Value, index: ir.Value, x: ir.Value, flow: ir.Value) -> ir.Value:
    return _write_items(builder, flow, {get_int_list(index)[0]: x})


@OPERATORS.register("TensorArrayReadV3")
def convert_array_read(builder: Builder, handle: ir.Value, index: ir.Value, flow: ir.Value, *, dtype: str) -> ir.Value:
    return _read_items(flow, get_int_list(index))[0]


@OPERATORS.register("TensorArrayGatherV3")
def convert_array_gather(
    builder: Builder,
    handle: ir.Value,
    indices: ir.Value,
    flow: ir.Value,
    *,
    dtype: str,
    element_shape: DeclaredShape = None,
) -> ir.Value:
    return data_movement.convert_pack(builder, *_read_items(flow, get_int_list(indices)))


@OPERATORS.register("TensorArraySizeV3")
def convert_array_size(builder: Builder, handle: ir.Value, flow: ir.Value) -> ir.Value:
    return builder.constant(np.int32(get_int_list(flow)[0]))
