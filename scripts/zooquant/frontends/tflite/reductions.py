"""Reduction and selection operators."""

import numpy as np
import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.frontends.conversion import Converter
from zooquant.frontends.tflite.common import (
    OPERATORS,
    cast,
    cast_indices,
    get_int_list,
    get_shape,
    require_constant,
    to_int64,
)
from zooquant.ir.builder import Builder

REDUCTIONS = {
    "MEAN": "ReduceMean", "SUM": "ReduceSum", "REDUCE_PROD": "ReduceProd", "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin", "REDUCE_ANY": "ReduceMax", "REDUCE_ALL": "ReduceMin",
}  # fmt: skip


def _make_reduction_converter(op_type: str) -> Converter:
    def convert_reduction(builder: Builder, x: ir.Value, axes: ir.Value, *, keep_dims: bool = False) -> ir.Value:
        reduced_axes = sorted({axis % len(get_shape(x)) for axis in get_int_list(axes)} if get_shape(x) else ())
        return builder.op(op_type, x, to_int64(reduced_axes), keepdims=int(keep_dims)) if reduced_axes else x

    return convert_reduction


def _make_arg_converter(op_type: str) -> Converter:
    def convert_arg_reduction(builder: Builder, x: ir.Value, axis: ir.Value, *, output_type: str = "INT32") -> ir.Value:
        return cast(builder, builder.op(op_type, x, axis=get_int_list(axis)[0], keepdims=0), output_type.lower())

    return convert_arg_reduction


OPERATORS.update({key: _make_reduction_converter(op_type) for key, op_type in REDUCTIONS.items()})
OPERATORS.update(ARG_MAX=_make_arg_converter("ArgMax"), ARG_MIN=_make_arg_converter("ArgMin"))


@OPERATORS.register("TOPK_V2")
def convert_top_k(builder: Builder, x: ir.Value, k: ir.Value) -> list[ir.Value]:
    values, indices = builder.ops("TopK", 2, x, builder.op("Reshape", cast_indices(builder, k), to_int64([1])))
    return [values, cast(builder, indices, np.int32)]


@OPERATORS.register("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def convert_non_max_suppression(
    builder: Builder, boxes: ir.Value, scores: ir.Value, max_count: ir.Value, iou_threshold: ir.Value,
    min_score: ir.Value, sigma: ir.Value | None = None,
) -> list[ir.Value]:  # fmt: skip
    """Returns the selected indices, their scores (V5 only) and their count. Outputs are zero-padded."""
    if sigma and require_constant(sigma).any():
        raise ZooError("unsupported soft_nms_sigma other than 0")
    batch = builder.op("Unsqueeze", boxes, to_int64([0])), builder.op("Unsqueeze", scores, to_int64([0, 1]))
    limit, size = (
        np.nextafter(require_constant(iou_threshold), np.float32(0)),
        to_int64(get_int_list(max_count)),
    )  # ONNX keeps ties
    selected = builder.op(
        "Gather", builder.op("NonMaxSuppression", *batch, size, limit, min_score), to_int64(2), axis=1
    )
    padded = [
        builder.op("Gather", builder.op("Pad", column, np.append(0, size)), np.arange(size[0]))
        for column in (cast(builder, selected, np.int32), *([builder.op("Gather", scores, selected)] if sigma else []))
    ]
    return [*padded, cast(builder, builder.op("Size", selected), np.int32)]


@OPERATORS.register("CUMSUM")
def convert_cumsum(
    builder: Builder, x: ir.Value, axis: ir.Value, *, exclusive: bool = False, reverse: bool = False
) -> ir.Value:
    return builder.op("CumSum", x, axis, exclusive=int(exclusive), reverse=int(reverse))
