"""The TensorFlow converter registry and helpers. Keyword defaults match TensorFlow's, since files omit defaults."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.frontends.conversion import ConverterRegistry
from zooquant.frontends.tflite.common import to_int64
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_constant
from zooquant.passes.layout_propagation import to_channels_first, to_channels_last

OPERATORS = ConverterRegistry("TensorFlow")


def is_channels_first(data_format: str) -> bool:
    if data_format not in ("NHWC", "NDHWC", "NCHW", "NCDHW"):
        raise ZooError(f"unsupported data_format {data_format}")
    return data_format.startswith("NC")


def apply_in_nchw(
    builder: Builder, op_type: str, x: ir.Value, data_format: str, *operands: ir.Value, **attributes: Any
) -> ir.Value:
    if is_channels_first(data_format):
        return builder.op(op_type, x, *operands, **attributes)
    return to_channels_last(builder, builder.op(op_type, to_channels_first(builder, x), *operands, **attributes))


def get_spatial_entries(key: str, entries: Sequence[int], data_format: str, neutral: int = 1) -> list[int]:
    """Returns the spatial entries of a per-axis attribute. The batch and channel entries must be `neutral`."""
    kept = list(entries[2:] if is_channels_first(data_format) else entries[1:-1])
    if len(entries) and (entries[0], entries[1 if is_channels_first(data_format) else -1]) != (neutral, neutral):
        raise ZooError(f"unsupported attribute '{key}': its batch and channel entries must be {neutral}")
    return kept


def transpose_and_reshape(
    builder: Builder, weight: ir.Value, order: Sequence[int], shape: Sequence[int] | None = None
) -> ir.Value:
    """Transposes and then reshapes `weight`. A constant is folded directly, without onnxruntime."""
    if (array := get_constant(weight)) is not None:
        array = array.transpose(order)
        return builder.constant(array.reshape(shape or array.shape))
    weight = builder.op("Transpose", weight, perm=list(order))
    return builder.op("Reshape", weight, to_int64(shape)) if shape else weight
