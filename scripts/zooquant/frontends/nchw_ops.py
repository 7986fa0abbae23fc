"""Subgraph builders shared by the front ends of NCHW formats."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.errors import ZooError
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_name, get_static_shape


def get_shape(value: ir.Value) -> tuple[int, ...]:
    if (shape := get_static_shape(value)) is None:
        raise ZooError(f"the shape of '{get_name(value)}' depends on the data")
    return shape


def to_ints(values: Any) -> Array:
    """Returns `values` as a flat int64 array."""
    return np.array(values, np.int64).reshape(-1)


def reshape(builder: Builder, x: ir.Value, shape: Iterable[int]) -> ir.Value:
    return builder.op("Reshape", x, to_ints(list(shape)))


def scale_and_shift(builder: Builder, x: ir.Value, scale: Any, shift: Any) -> ir.Value:
    """Emits `x * scale + shift` for scalar `scale` and `shift`, omitting identity operations."""
    x = x if scale == 1 else builder.op("Mul", x, np.float32(scale))
    return x if shift == 0 else builder.op("Add", x, np.float32(shift))


def scale_channels(builder: Builder, x: ir.Value, scale: Array, shift: Array) -> ir.Value:
    """Emits a per-channel affine transform as a BatchNormalization, which later folds into the preceding layer."""
    scale, shift = scale.astype(np.float32), shift.astype(np.float32)
    return builder.op("BatchNormalization", x, scale, shift, np.zeros_like(scale), np.ones_like(scale), epsilon=0.0)


def resize(
    builder: Builder, x: ir.Value, size: Iterable[int], mode: str, coordinates: str, **overrides: Any
) -> ir.Value:
    """Resizes the spatial axes to `size`. `nearest_mode` defaults to `floor`."""
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": "floor"} | overrides
    return builder.op("Resize", x, None, None, to_ints([*get_shape(x)[:2], *size]), **attributes)


def shuffle_channels(builder: Builder, x: ir.Value, groups: int) -> ir.Value:
    batch, channels, *_ = get_shape(x)
    grouped = reshape(builder, x, [batch, groups, channels // groups, -1])
    return reshape(builder, builder.op("Transpose", grouped, perm=[0, 2, 1, 3]), get_shape(x))


def build_prior_boxes(builder: Builder, x: ir.Value, image: Sequence[int], **attributes: Any) -> list[ir.Value]:
    """Returns prior boxes and variances for the cells of `x`; `image` is (height, width)."""
    non_empty = {key: value for key, value in attributes.items() if value not in ([], ())}
    return builder.ops("PriorBox", 2, to_ints(get_shape(x)[2:]), to_ints(image), **non_empty)
