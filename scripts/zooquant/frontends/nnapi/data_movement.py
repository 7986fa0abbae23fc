"""Data movement and reduction operators."""

from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.frontends.nnapi.common import DATA_OPERANDS, OPERATORS, apply_in_nhwc, register_converter
from zooquant.frontends.tflite import OPERATORS as TFLITE
from zooquant.frontends.tflite.common import get_int_list, get_shape, make_constant_like, to_int64
from zooquant.ir.annotations import get_source_parameters
from zooquant.ir.builder import Builder

TFLITE_OP_TYPES = {
    "ARGMAX": "ARG_MAX", "ARGMIN": "ARG_MIN", "EXPAND_DIMS": "EXPAND_DIMS", "PAD": "PAD", "RESHAPE": "RESHAPE",
    "REVERSE": "REVERSE_V2", "SLICE": "SLICE", "TILE": "TILE", "TOPK_V2": "TOPK_V2",
}  # fmt: skip
REDUCTIONS = {key: key for key in ("MEAN", "REDUCE_ALL", "REDUCE_ANY", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")}


def _define_equivalent(op_type: str, tflite_op_type: str) -> None:
    @register_converter(op_type)
    def convert_equivalent(builder: Builder, x: ir.Value, *operands: Any) -> Any:
        return TFLITE[tflite_op_type](
            builder, x, *(builder.constant(to_int64(s)) if type(s) is int else s for s in operands)
        )


def _define_reduction(op_type: str, tflite_op_type: str) -> None:
    @register_converter(op_type)
    def convert_reduction(builder: Builder, x: ir.Value, axes: ir.Value, keep_dims: int) -> Any:
        return TFLITE[tflite_op_type](builder, x, axes, keep_dims=keep_dims > 0)


for _names in TFLITE_OP_TYPES.items():
    _define_equivalent(*_names)
for _names in (*REDUCTIONS.items(), ("REDUCE_SUM", "SUM")):
    _define_reduction(*_names)
register_converter("EMBEDDING_LOOKUP", data_count=2)(TFLITE["EMBEDDING_LOOKUP"])
OPERATORS["RANK"], DATA_OPERANDS["RANK"] = TFLITE["RANK"], (slice(1), ())  # no other operator has a scalar output


@register_converter("CONCATENATION", data_count=-1)
def convert_concatenation(builder: Builder, *inputs: Any) -> Any:
    if (rank := len(get_shape(inputs[0]))) > 4:
        raise ZooError(f"its inputs have rank {rank}, but NNAPI allows at most 4")
    return TFLITE["CONCATENATION"](builder, *inputs[:-1], axis=inputs[-1])


@register_converter("PACK", data_count=None)
def convert_pack(builder: Builder, axis: ir.Value, *parts: ir.Value) -> Any:
    return TFLITE["PACK"](builder, *parts, axis=get_int_list(axis)[0])


@register_converter("SPLIT")
def convert_split(builder: Builder, x: ir.Value, axis: int, count: int) -> Any:
    if get_shape(x)[axis] % count:
        raise ZooError(f"a length of {get_shape(x)[axis]} does not split evenly in {count}")
    return TFLITE["SPLIT"](builder, builder.constant(to_int64(axis)), x, num_splits=count)


@register_converter("TRANSPOSE")
def convert_transpose(builder: Builder, x: ir.Value, order: ir.Value | None = None) -> Any:
    """An empty `order` is treated as omitted."""
    return TFLITE["TRANSPOSE"](builder, x, order if order and get_int_list(order) else None)


@register_converter("SQUEEZE")
def convert_squeeze(builder: Builder, x: ir.Value, axes: ir.Value | None = None) -> Any:
    return TFLITE["SQUEEZE"](builder, x, squeeze_dims=get_int_list(axes) if axes else ())


@register_converter("STRIDED_SLICE")
def convert_strided_slice(
    builder: Builder, x: ir.Value, begin: ir.Value, end: ir.Value, strides: ir.Value, begin_mask: int, end_mask: int,
    shrink_mask: int,
) -> Any:  # fmt: skip
    """NNAPI requires a shrunk axis to select exactly one element, whereas TFLite takes the first."""
    entries = zip(get_shape(x), get_int_list(begin), get_int_list(end), get_int_list(strides), strict=True)
    for axis, (length, start, stop, step) in enumerate(entries):
        selected = range(length)[
            None if begin_mask >> axis & 1 else start : None if end_mask >> axis & 1 else stop : step
        ]
        if shrink_mask >> axis & 1 and (step < 0 or len(selected) != 1):
            raise ZooError(f"axis {axis} can be dropped only with a positive stride that picks one element")
    masks = {"begin_mask": begin_mask, "end_mask": end_mask, "shrink_axis_mask": shrink_mask}
    return TFLITE["STRIDED_SLICE"](builder, x, begin, end, strides, **masks)


@register_converter("GATHER", data_count=3)
def convert_gather(builder: Builder, x: ir.Value, axis: ir.Value, indices: ir.Value) -> Any:
    return TFLITE["GATHER"](builder, x, indices, axis=get_int_list(axis)[0])


@register_converter("CHANNEL_SHUFFLE")
def convert_channel_shuffle(builder: Builder, x: ir.Value, groups: int, axis: int) -> ir.Value:
    return builder.op("Gather", x, np.arange(get_shape(x)[axis]).reshape(groups, -1).T.ravel(), axis=axis)


@register_converter("PAD_V2")
def convert_pad_v2(builder: Builder, x: ir.Value, paddings: ir.Value, fill: float) -> Any:
    """For a quantized tensor, `fill` is a quantized value."""
    real = quant.dequantize(np.array(fill)) if (quant := get_source_parameters(x)) else make_constant_like(x, fill)
    return TFLITE["PADV2"](builder, x, paddings, builder.constant(real))


@register_converter("MIRROR_PAD")
def convert_mirror_pad(builder: Builder, x: ir.Value, paddings: ir.Value, repeats_edge: int) -> Any:
    return TFLITE["MIRROR_PAD"](builder, x, paddings, mode="SYMMETRIC" if repeats_edge else "REFLECT")


@register_converter("FILL", data_count=0)
def convert_fill(builder: Builder, shape: ir.Value, value: float) -> Any:
    return TFLITE["FILL"](builder, shape, builder.constant(np.array(value, "f4" if isinstance(value, float) else "i4")))


@register_converter("DEPTH_TO_SPACE")
def convert_depth_to_space(builder: Builder, x: ir.Value, block_size: int, nchw: bool = False) -> ir.Value:
    return apply_in_nhwc(TFLITE["DEPTH_TO_SPACE"], builder, x, nchw=nchw, block_size=block_size)


@register_converter("SPACE_TO_DEPTH")
def convert_space_to_depth(builder: Builder, x: ir.Value, block_size: int, nchw: bool = False) -> ir.Value:
    return apply_in_nhwc(TFLITE["SPACE_TO_DEPTH"], builder, x, nchw=nchw, block_size=block_size)


@register_converter("BATCH_TO_SPACE_ND")
def convert_batch_to_space(builder: Builder, x: ir.Value, blocks: ir.Value, nchw: bool = False) -> ir.Value:
    return apply_in_nhwc(TFLITE["BATCH_TO_SPACE_ND"], builder, x, blocks, nchw=nchw)


@register_converter("SPACE_TO_BATCH_ND")
def convert_space_to_batch(
    builder: Builder, x: ir.Value, blocks: ir.Value, paddings: ir.Value, nchw: bool = False
) -> ir.Value:
    return apply_in_nhwc(TFLITE["SPACE_TO_BATCH_ND"], builder, x, blocks, paddings, nchw=nchw)
