"""The TFLite converter registry and helpers. Tensors are NHWC; keywords are schema options, with enums as names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.errors import ZooError
from zooquant.frontends.conversion import ConverterRegistry
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_constant, get_name

OPERATORS = ConverterRegistry("TFLite")
CLIP_BOUNDS = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


def apply_activation(builder: Builder, x: ir.Value, function: str) -> ir.Value:
    if function in CLIP_BOUNDS:
        return builder.op("Clip", x, *(make_constant_like(x, bound) for bound in CLIP_BOUNDS[function]))
    if function not in ("NONE", "RELU", "TANH", "SIGMOID"):
        raise ZooError(f"unsupported fused_activation_function {function}")
    return x if function == "NONE" else builder.op(function.title(), x)


def get_shape(x: ir.Value) -> list[int]:
    """Returns the shape, with -1 for a data-dependent dimension."""
    if x.shape is None:
        raise ZooError(f"the shape of '{get_name(x)}' depends on the data")
    return [length if isinstance(length, int) else -1 for length in x.shape]


def require_constant(value: ir.Value) -> Array:
    if (array := get_constant(value)) is None:
        raise ZooError(f"its input '{get_name(value)}' must be a constant")
    return array


def get_int_list(value: ir.Value) -> list[int]:
    return list(require_constant(value).ravel().tolist())


def cast_indices(builder: Builder, value: ir.Value) -> ir.Value:
    """Returns `value` as int64, the index type that ONNX requires."""
    array = get_constant(value)
    return cast(builder, value, np.int64) if array is None else builder.constant(to_int64(array))


def cast(builder: Builder, x: ir.Value, dtype: Any) -> ir.Value:
    target_type = ir.DataType.from_numpy(np.dtype(dtype))
    return x if x.dtype == target_type else builder.op("Cast", x, to=int(target_type))


def to_int64(values: Sequence[Any] | Array | int) -> Array:
    return np.array(values, np.int64)


def make_constant_like(x: ir.Value, number: float) -> Array:
    return np.array(number, x.dtype.numpy() if x.dtype else np.float32)
