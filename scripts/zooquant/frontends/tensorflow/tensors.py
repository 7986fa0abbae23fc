"""Arithmetic, reduction and data movement operators. Most reuse the TFLite converters."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.frontends.conversion import Converter
from zooquant.frontends.tensorflow.common import OPERATORS
from zooquant.frontends.tflite import OPERATORS as TFLITE
from zooquant.frontends.tflite import data_movement, elementwise, reductions
from zooquant.frontends.tflite.common import (
    cast,
    cast_indices,
    get_int_list,
    get_shape,
    make_constant_like,
    require_constant,
    to_int64,
)
from zooquant.ir.builder import Builder
from zooquant.ir.graph import is_constant

TFLITE_OP_TYPES = {
    "Abs": "ABS", "Add": "ADD", "AddN": "ADD_N", "AddV2": "ADD", "All": "REDUCE_ALL", "Any": "REDUCE_ANY",
    "BroadcastArgs": "BROADCAST_ARGS", "BroadcastTo": "BROADCAST_TO", "Ceil": "CEIL", "Cos": "COS",
    "Cumsum": "CUMSUM", "Div": "DIV", "Elu": "ELU", "Exp": "EXP",
    "ExpandDims": "EXPAND_DIMS", "Floor": "FLOOR", "FloorDiv": "FLOOR_DIV",
    "FloorMod": "FLOOR_MOD", "Greater": "GREATER", "GreaterEqual": "GREATER_EQUAL", "Less": "LESS",
    "LessEqual": "LESS_EQUAL", "Log": "LOG", "LogSoftmax": "LOG_SOFTMAX", "LogicalAnd": "LOGICAL_AND",
    "LogicalNot": "LOGICAL_NOT", "LogicalOr": "LOGICAL_OR", "Max": "REDUCE_MAX", "Maximum": "MAXIMUM", "Mean": "MEAN",
    "Min": "REDUCE_MIN", "Minimum": "MINIMUM", "MirrorPad": "MIRROR_PAD", "Mul": "MUL", "Neg": "NEG",
    "OneHot": "ONE_HOT", "Pack": "PACK", "Pad": "PAD", "PadV2": "PADV2", "Pow": "POW", "Prod": "REDUCE_PROD",
    "Range": "RANGE", "Rank": "RANK", "RealDiv": "DIV", "Relu": "RELU", "Relu6": "RELU6", "Reshape": "RESHAPE",
    "ReverseV2": "REVERSE_V2", "Rint": "ROUND", "Round": "ROUND", "Rsqrt": "RSQRT", "Select": "SELECT",
    "SelectV2": "SELECT_V2", "Shape": "SHAPE", "Sigmoid": "LOGISTIC", "Sign": "SIGN", "Sin": "SIN", "Slice": "SLICE",
    "Softmax": "SOFTMAX", "Sqrt": "SQRT", "Square": "SQUARE", "SquaredDifference": "SQUARED_DIFFERENCE", "Sub": "SUB",
    "Sum": "SUM", "Tanh": "TANH", "Tile": "TILE", "Transpose": "TRANSPOSE", "TruncateDiv": "DIV", "Unpack": "UNPACK",
    "Where": "WHERE", "ZerosLike": "ZEROS_LIKE",
}  # fmt: skip
ONNX_OP_TYPES = {
    **{key: key for key in ("Acos", "Asin", "Atan", "Cosh", "Erf", "Reciprocal", "Selu", "Sinh", "Softplus")},
    **{"Inv": "Reciprocal", "IsInf": "IsInf", "IsNan": "IsNaN", "Softsign": "Softsign", "Tan": "Tan"},
}


def _make_direct_converter(op_type: str) -> Converter:
    return lambda builder, x: builder.op(op_type, x)


def _make_arg_converter(key: str) -> Converter:
    return lambda builder, x, axis, *, output_type="int64": TFLITE[key](builder, x, axis, output_type=output_type)


def _make_comparison_converter(key: str) -> Converter:
    return lambda builder, a, b, *, incompatible_shape_error=True: TFLITE[key](builder, a, b)


OPERATORS.update({key: TFLITE[tflite_op_type] for key, tflite_op_type in TFLITE_OP_TYPES.items()})
OPERATORS.update({key: _make_direct_converter(op_type) for key, op_type in ONNX_OP_TYPES.items()})
OPERATORS.update(ArgMax=_make_arg_converter("ARG_MAX"), ArgMin=_make_arg_converter("ARG_MIN"))
OPERATORS.update(Equal=_make_comparison_converter("EQUAL"), NotEqual=_make_comparison_converter("NOT_EQUAL"))


@OPERATORS.register("Cast")
def convert_cast(builder: Builder, x: ir.Value, *, DstT: str) -> ir.Value:
    return cast(builder, x, DstT)


@OPERATORS.register("LeakyRelu")
def convert_leaky_relu(builder: Builder, x: ir.Value, *, alpha: float = 0.2) -> ir.Value:
    return elementwise.convert_leaky_relu(builder, x, alpha=alpha)


@OPERATORS.register("Erfc")
def convert_erfc(builder: Builder, x: ir.Value) -> ir.Value:
    return builder.op("Sub", make_constant_like(x, 1), builder.op("Erf", x))


@OPERATORS.register("Log1p")
def convert_log1p(builder: Builder, x: ir.Value) -> ir.Value:
    return builder.op("Log", builder.op("Add", x, make_constant_like(x, 1)))


@OPERATORS.register("Expm1")
def convert_expm1(builder: Builder, x: ir.Value) -> ir.Value:
    return builder.op("Sub", builder.op("Exp", x), make_constant_like(x, 1))


@OPERATORS.register("DivNoNan")
def convert_div_no_nan(builder: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.op(
        "Where", builder.op("Equal", b, make_constant_like(b, 0)), make_constant_like(a, 0), builder.op("Div", a, b)
    )


@OPERATORS.register("ClipByValue")
def convert_clip(builder: Builder, x: ir.Value, low: ir.Value, high: ir.Value) -> ir.Value:
    if get_shape(low) or get_shape(high):
        return builder.op("Max", builder.op("Min", x, high), low)
    return builder.op("Clip", x, low, high)


@OPERATORS.register("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars")
def convert_fake_quant(
    builder: Builder, x: ir.Value, *bounds: ir.Value, min: float = -6, max: float = 6, num_bits: int = 8,
    narrow_range: bool = False,
) -> ir.Value:  # fmt: skip
    low, high = (require_constant(bound).item() for bound in bounds) if bounds else (min, max)
    return elementwise.convert_fake_quant(builder, x, min=low, max=high, num_bits=num_bits, narrow_range=narrow_range)


@OPERATORS.register("Dequantize")
def convert_dequantize(
    builder: Builder, x: ir.Value, min_range: ir.Value, max_range: ir.Value, *, mode: str = "MIN_COMBINED",
    narrow_range: bool = False, axis: int = -1, dtype: str = "float32",
) -> ir.Value:  # fmt: skip
    """Dequantizes constant weights that were stored in 8 bits to reduce the file size."""
    if axis != -1:
        raise ZooError("unsupported attribute 'axis' other than -1")
    quantized, low, high = require_constant(x), require_constant(min_range).item(), require_constant(max_range).item()
    limits = np.iinfo(quantized.dtype)
    if mode == "SCALED":
        scale = max(high / limits.max, low / (limits.min + narrow_range) if limits.min else 0)
        return builder.constant(quantized * np.float32(scale))
    scale = (high - low) / (limits.max - limits.min)
    start = round(low / scale) * scale if mode == "MIN_FIRST" and scale else low
    return builder.constant(((quantized.astype(np.float64) - limits.min) * scale + start).astype(np.float32))


@OPERATORS.register("LinSpace")
def convert_linspace(builder: Builder, start: ir.Value, stop: ir.Value, count: ir.Value) -> ir.Value:
    return builder.constant(np.linspace(require_constant(start), require_constant(stop), get_int_list(count)[0]))


@OPERATORS.register("ListDiff")
def convert_list_diff(builder: Builder, a: ir.Value, b: ir.Value, *, out_idx: str = "int32") -> list[ir.Value]:
    indices = np.flatnonzero(~np.isin(require_constant(a), require_constant(b)))
    return [builder.constant(require_constant(a)[indices]), builder.constant(indices.astype(out_idx))]


@OPERATORS.register("ConcatV2")
def convert_concat(builder: Builder, *inputs: ir.Value) -> ir.Value:
    return builder.op("Concat", *inputs[:-1], axis=get_int_list(inputs[-1])[0])


@OPERATORS.register("Concat")
def convert_legacy_concat(builder: Builder, axis: ir.Value, *parts: ir.Value) -> ir.Value:
    return convert_concat(builder, *parts, axis)


@OPERATORS.register("Split")
def convert_split(builder: Builder, axis: ir.Value, x: ir.Value, *, num_split: int) -> list[ir.Value]:
    return data_movement.convert_split(builder, axis, x, num_splits=num_split)


@OPERATORS.register("SplitV")
def convert_split_v(
    builder: Builder, x: ir.Value, sizes: ir.Value, axis: ir.Value, *, num_split: int
) -> list[ir.Value]:
    return data_movement.convert_split_v(builder, x, sizes, axis)


@OPERATORS.register("StridedSlice")
def convert_strided_slice(
    builder: Builder, x: ir.Value, begin: ir.Value, end: ir.Value, strides: ir.Value, *, begin_mask: int = 0,
    end_mask: int = 0, ellipsis_mask: int = 0, new_axis_mask: int = 0, shrink_axis_mask: int = 0,
) -> ir.Value:  # fmt: skip
    """Data-dependent `begin` and `end`, as after NMS, are supported for simple slices with positive strides."""
    steps = to_int64(get_int_list(strides))
    if (is_constant(begin) and is_constant(end)) or ellipsis_mask | new_axis_mask | shrink_axis_mask or steps.min() < 0:
        return data_movement.convert_strided_slice(
            builder, x, begin, end, strides, begin_mask=begin_mask, end_mask=end_mask, ellipsis_mask=ellipsis_mask,
            new_axis_mask=new_axis_mask, shrink_axis_mask=shrink_axis_mask,
        )  # fmt: skip
    axes = np.arange(len(steps))
    bounds = (
        builder.op("Where", (mask >> axes & 1).astype(bool), to_int64(limit), cast_indices(builder, bound))
        for mask, limit, bound in ((begin_mask, 0, begin), (end_mask, data_movement.UNBOUNDED, end))
    )
    y = builder.op("Slice", x, *bounds, axes, steps)
    y.shape = ir.Shape([None] * len(steps) + [n if n >= 0 else None for n in get_shape(x)[len(steps) :]])
    return y


@OPERATORS.register("Gather", "GatherV2", "ResourceGather")
def convert_gather(
    builder: Builder, x: ir.Value, indices: ir.Value, axis: ir.Value | None = None, *, batch_dims: int = 0,
    validate_indices: bool = True, dtype: str = "",
) -> ir.Value:  # fmt: skip
    return data_movement.convert_gather(
        builder, x, indices, axis=get_int_list(axis)[0] if axis else batch_dims, batch_dims=batch_dims
    )


@OPERATORS.register("GatherNd")
def convert_gather_nd(builder: Builder, x: ir.Value, indices: ir.Value, *, bad_indices_policy: str = "") -> ir.Value:
    if bad_indices_policy == "IGNORE":
        raise ZooError("unsupported bad_indices_policy IGNORE")
    return data_movement.convert_gather_nd(builder, x, indices)


@OPERATORS.register("TopKV2")
def convert_top_k(
    builder: Builder, x: ir.Value, k: ir.Value, *, sorted: bool = True, index_type: str = "int32"
) -> Sequence[ir.Value]:
    values, indices = reductions.convert_top_k(builder, x, k)
    return values, cast(builder, indices, index_type)


@OPERATORS.register("Fill")
def convert_fill(builder: Builder, shape: ir.Value, value: ir.Value, *, index_type: str = "") -> ir.Value:
    return data_movement.convert_fill(builder, shape, value)


@OPERATORS.register("OnesLike")
def convert_ones_like(builder: Builder, x: ir.Value) -> ir.Value:
    return builder.op("Expand", make_constant_like(x, 1), builder.op("Shape", x))


@OPERATORS.register("Size")
def convert_size(builder: Builder, x: ir.Value, *, out_type: str = "int32") -> ir.Value:
    return cast(builder, builder.op("Size", x), out_type)


@OPERATORS.register("ShapeN")
def convert_shape_n(builder: Builder, *inputs: ir.Value, out_type: str = "int32") -> list[ir.Value]:
    return [data_movement.convert_shape(builder, x, out_type=out_type) for x in inputs]


@OPERATORS.register("Mod", "TruncateMod")
def convert_truncated_remainder(builder: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.op("Mod", a, b, fmod=1)
