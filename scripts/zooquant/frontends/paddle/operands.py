"""The Paddle converter registry, and helpers that read operands."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.errors import ZooError
from zooquant.frontends.conversion import ConverterRegistry
from zooquant.frontends.paddle.program import DTYPES
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_constant, get_name, get_rank

OPERATORS = ConverterRegistry("paddle")


class TensorList(ir.Value):
    """A list of tensors passed as one operand. It is never added to the graph."""

    def __init__(self, key: str, members: Sequence[ir.Value]) -> None:
        super().__init__(name=key)
        self.members = list(members)


def require_constant(operand: ir.Value | None) -> Array:
    """Returns the flattened values of a constant operand, or an empty array if it is absent."""
    if isinstance(operand, TensorList):
        return np.concatenate([require_constant(member) for member in operand.members])
    if operand is None:
        return np.zeros(0)
    if (array := get_constant(operand)) is None:
        raise ZooError(f"its operand '{get_name(operand)}' depends on the data")
    return array.ravel()


def get_int_list(operand: ir.Value | None) -> list[int]:
    return [int(number) for number in require_constant(operand)]


def make_constant_like(x: ir.Value, number: Any) -> Array:
    """Returns `number` with the dtype of `x`."""
    assert x.dtype is not None
    return np.asarray(number).astype(x.dtype.numpy())


def to_numpy_dtype(dtype: int | str) -> Any:
    return np.dtype(DTYPES[dtype] if isinstance(dtype, int) else dtype)


def cast(builder: Builder, x: ir.Value, dtype: int | str) -> ir.Value:
    return builder.op("Cast", x, to=ir.DataType.from_numpy(to_numpy_dtype(dtype)))


def check_attributes(**attributes: tuple[Any, ...]) -> None:
    """Each keyword maps an attribute name to (actual value, *supported values)."""
    if unsupported := [
        f"'{key}: {value}'" for key, (value, *supported) in attributes.items() if value not in supported
    ]:
        raise ZooError(f"unsupported attribute {', '.join(unsupported)}")


def apply_in_nchw(builder: Builder, x: ir.Value, data_format: str, layer: Callable[[ir.Value], ir.Value]) -> ir.Value:
    """Applies the channels-first `layer` to `x`, transposing around it if `data_format` is channels-last."""
    last = (get_rank(x) or 0) - 1
    if not data_format.endswith("C") or last < 2:
        return layer(x)
    y = layer(builder.op("Transpose", x, perm=[0, last, *range(1, last)]))
    return builder.op("Transpose", y, perm=[0, *range(2, last + 1), 1])
