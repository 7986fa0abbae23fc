"""Marks on tensors that need more than 8 bits. A graph rewrite sets them, and `PrecisionPlan` reads them."""

from typing import Literal, cast

import onnx_ir as ir

type WidePrecision = Literal["int16", "float"]

PRECISION = "zooquant.precision"
"""Metadata key of a value."""
PARTIAL_SUM = "zooquant.partial_sum"
"""Metadata key of a term that takes the range of the sum that reads it."""


def mark_wide(value: ir.Value, precision: WidePrecision = "int16") -> None:
    """A mark never widens a multiply-accumulate. Give such a consumer its own 8-bit copy with an Identity."""
    value.metadata_props[PRECISION] = precision


def mark_narrow(value: ir.Value) -> None:
    """Keeps the copy of a 16-bit tensor from inheriting that width."""
    value.metadata_props[PRECISION] = "int8"


def get_range_source(value: ir.Value) -> ir.Value:
    return value.consumers()[0].outputs[0] if PARTIAL_SUM in value.metadata_props else value


def get_marked_precision(value: ir.Value) -> WidePrecision | Literal["int8"] | None:
    return cast("WidePrecision | Literal['int8'] | None", value.metadata_props.get(PRECISION))
