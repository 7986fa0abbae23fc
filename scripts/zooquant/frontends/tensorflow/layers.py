"""Matrix multiplication, normalization and resizing."""

import numpy as np
import onnx_ir as ir

from zooquant.frontends.conversion import Converter
from zooquant.frontends.tensorflow.common import OPERATORS, apply_in_nchw, is_channels_first, transpose_and_reshape
from zooquant.frontends.tflite import layers
from zooquant.frontends.tflite.common import cast, get_int_list, get_shape, require_constant, to_int64
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_constant, is_constant


@OPERATORS.register("BiasAdd", "BiasAddV1")
def convert_bias_add(builder: Builder, x: ir.Value, bias: ir.Value, *, data_format: str = "NHWC") -> ir.Value:
    return builder.op("Add", x, _align_to_channels(builder, bias, x, data_format))


@OPERATORS.register("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def convert_batch_norm(
    builder: Builder, x: ir.Value, gain: ir.Value, shift: ir.Value, mean: ir.Value, variance: ir.Value, *,
    epsilon: float = 1e-4, data_format: str = "NHWC", is_training: bool = True, exponential_avg_factor: float = 1,
) -> ir.Value:  # fmt: skip
    """With `is_training`, uses the statistics of `x`; Keras 2 implements layer normalization this way."""
    if not is_training:
        terms = gain, shift, mean, variance
        return apply_in_nchw(builder, "BatchNormalization", x, data_format, *terms, epsilon=epsilon)
    axes = np.delete(np.arange(len(get_shape(x))), 1 if is_channels_first(data_format) else -1)
    axes = axes[1:] if get_shape(x)[0] == 1 else axes
    centred = builder.op("Sub", x, builder.op("ReduceMean", x, axes))
    batch_variance = builder.op(
        "Add", builder.op("ReduceMean", builder.op("Mul", centred, centred), axes), np.float32(epsilon)
    )
    y = builder.op("Div", centred, builder.op("Sqrt", batch_variance))
    for op_type, term, neutral in (("Mul", gain, 1), ("Add", shift, 0)):
        if not is_constant(term) or (require_constant(term) != neutral).any():
            y = builder.op(op_type, y, _align_to_channels(builder, term, x, data_format))
    return y


@OPERATORS.register("BatchNormWithGlobalNormalization")
def convert_legacy_batch_norm(
    builder: Builder, x: ir.Value, mean: ir.Value, variance: ir.Value, shift: ir.Value, gain: ir.Value, *,
    variance_epsilon: float, scale_after_normalization: bool,
) -> ir.Value:  # fmt: skip
    gain = gain if scale_after_normalization else builder.constant(np.ones_like(get_constant(shift)))
    return convert_batch_norm(builder, x, gain, shift, mean, variance, epsilon=variance_epsilon, is_training=False)


@OPERATORS.register("LRN")
def convert_local_response_normalization(
    builder: Builder, x: ir.Value, *, depth_radius: int = 5, bias: float = 1, alpha: float = 1.0, beta: float = 0.5
) -> ir.Value:
    return layers.convert_local_response_normalization(
        builder, x, radius=depth_radius, bias=bias, alpha=alpha, beta=beta
    )


@OPERATORS.register("MatMul")
def convert_matmul(
    builder: Builder, a: ir.Value, b: ir.Value, *, transpose_a: bool = False, transpose_b: bool = False
) -> ir.Value:
    return layers.convert_batch_matmul(builder, a, b, adj_x=transpose_a, adj_y=transpose_b)


@OPERATORS.register("Einsum")
def convert_einsum(builder: Builder, *operands: ir.Value, equation: str) -> ir.Value:
    """A contraction of two operands becomes a MatMul, which has an integer kernel."""
    terms, _, result = equation.partition("->")
    left, _, right = terms.partition(",")
    batch = [label for label in result if label in left and label in right]
    rows, columns = ([label for label in result if label not in other] for other in (right, left))
    summed = [label for label in left if label in right and label not in result]
    lengths = dict(zip(left + right, (n for x in operands for n in get_shape(x)), strict=False))
    if (
        "." in equation
        or len(operands) != 2
        or (sorted(left), sorted(right)) != (sorted(batch + rows + summed), sorted(batch + summed + columns))
        or len(set(left)) < len(left)
        or any(
            [lengths[label] for label in term] != get_shape(x) for term, x in zip((left, right), operands, strict=True)
        )
        or -1 in lengths.values()
    ):
        return builder.op("Einsum", *operands, equation=equation)

    def reshape_to_matrices(x: ir.Value, term: str, *groups: list[str]) -> ir.Value:
        shape = [int(np.prod([lengths[label] for label in group])) for group in (*batch, *groups)]
        return transpose_and_reshape(
            builder, x, [term.index(label) for group in (batch, *groups) for label in group], shape
        )

    y = builder.op(
        "MatMul",
        reshape_to_matrices(operands[0], left, rows, summed),
        reshape_to_matrices(operands[1], right, summed, columns),
    )
    order = batch + rows + columns
    y = builder.op("Reshape", y, to_int64([lengths[label] for label in order]))
    return builder.op("Transpose", y, perm=[order.index(label) for label in result]) if result else y


def _make_block_converter(op_type: str) -> Converter:
    def convert_block_permutation(
        builder: Builder, x: ir.Value, *, block_size: int, data_format: str = "NHWC"
    ) -> ir.Value:
        return apply_in_nchw(builder, op_type, x, data_format, blocksize=block_size)

    return convert_block_permutation


OPERATORS.update(DepthToSpace=_make_block_converter("DepthToSpace"), SpaceToDepth=_make_block_converter("SpaceToDepth"))
OPERATORS.update(dict.fromkeys(["BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"], layers.convert_batch_matmul))
OPERATORS["ResizeNearestNeighbor"] = layers.convert_resize_nearest_neighbor


@OPERATORS.register("ResizeBilinear")
def convert_resize_bilinear(
    builder: Builder, x: ir.Value, size: ir.Value, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> ir.Value:
    x = cast(builder, x, np.float32)
    if get_shape(x)[1:3] == get_int_list(size):
        return x
    return layers.convert_resize_bilinear(
        builder, x, size, align_corners=align_corners, half_pixel_centers=half_pixel_centers
    )


def _align_to_channels(builder: Builder, vector: ir.Value, x: ir.Value, data_format: str) -> ir.Value:
    trailing = len(get_shape(x)) - 2 if is_channels_first(data_format) else 0
    return transpose_and_reshape(builder, vector, [0], [-1, *[1] * trailing]) if trailing else vector
