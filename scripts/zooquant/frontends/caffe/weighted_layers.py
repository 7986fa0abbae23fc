"""Layers with weights."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.errors import ZooError
from zooquant.frontends.caffe.blobs import Blobs
from zooquant.frontends.caffe.common import OPERATORS, expand_per_axis, parse_enum
from zooquant.frontends.conversion import SourceNode
from zooquant.frontends.nchw_ops import get_shape, reshape, scale_channels, to_ints
from zooquant.ir.builder import Builder


@OPERATORS.register("Convolution", "Deconvolution", "ConvolutionDepthwise", "DepthwiseConvolution")
def convert_convolution(
    builder: Builder,
    *bottoms: ir.Value,
    node: SourceNode,
    blobs: Blobs,
    num_output: int,
    bias_term: bool = True,
    group: int = 1,
    axis: int = 1,
    kernel_size: Any = None,
    kernel_h: int | None = None,
    kernel_w: int | None = None,
    stride: Any = None,
    stride_h: int | None = None,
    stride_w: int | None = None,
    pad: Any = None,
    pad_h: int | None = None,
    pad_w: int | None = None,
    dilation: Any = None,
    weight_filler: Any = None,
) -> list[ir.Value]:
    """Several bottoms share the weights."""
    _, channels, *lengths = get_shape(bottoms[0])
    count, kernel = len(lengths), expand_per_axis(kernel_size, kernel_h, kernel_w, 0, len(lengths))
    group = channels if node.op_type == "ConvolutionDepthwise" else group
    if axis not in (1, -1 - count):
        raise ZooError(f"unsupported attribute 'axis: {axis}'")
    if channels % group or num_output % group or not all(kernel):
        raise ZooError(f"kernel {kernel} in {group} groups cannot map {channels} channels to {num_output}")
    transposed = node.op_type == "Deconvolution"
    shape = (channels, num_output // group, *kernel) if transposed else (num_output, channels // group, *kernel)
    if transposed and not blobs.stored and (weight_filler or {}).get("type") == "bilinear":
        weight, bias = _make_bilinear_kernel(shape), None  # fixed upsampling weights, which converted models omit
    else:
        weight, bias = blobs.read_next(*shape), blobs.read_next(num_output) if bias_term else None
    window = {
        "strides": expand_per_axis(stride, stride_h, stride_w, 1, count),
        "pads": expand_per_axis(pad, pad_h, pad_w, 0, count) * 2,
        "dilations": expand_per_axis(dilation, None, None, 1, count),
    }
    op_type = "ConvTranspose" if transposed else "Conv"
    return [builder.op(op_type, x, weight, bias, group=group, kernel_shape=kernel, **window) for x in bottoms]


def _make_bilinear_kernel(shape: tuple[int, ...]) -> Array:
    size = shape[-1]
    ramp = 1 - np.abs(np.arange(size) - (size - 1) / 2) / math.ceil(size / 2)
    return np.full(shape, np.outer(ramp, ramp), np.float32)


@OPERATORS.register("InnerProduct")
def convert_inner_product(
    builder: Builder,
    x: ir.Value,
    *,
    blobs: Blobs,
    num_output: int,
    bias_term: bool = True,
    axis: int = 1,
    transpose: bool = False,
) -> ir.Value:
    inputs = math.prod(get_shape(x)[axis:])
    weight = blobs.read_next(inputs, num_output) if transpose else blobs.read_next(num_output, inputs).T
    y = builder.op("MatMul", reshape(builder, x, [*get_shape(x)[:axis], inputs]), weight)
    return builder.op("Add", y, blobs.read_next(num_output)) if bias_term else y


@OPERATORS.register("Embed")
def convert_embed(
    builder: Builder, x: ir.Value, *, blobs: Blobs, num_output: int, input_dim: int, bias_term: bool = True
) -> ir.Value:
    table = blobs.read_next(input_dim, num_output) + (blobs.read_next(num_output) if bias_term else 0)
    return builder.op("Gather", table, builder.op("Cast", x, to=ir.DataType.INT64))


@OPERATORS.register("BatchNorm")
def convert_batch_norm(
    builder: Builder,
    x: ir.Value,
    *,
    blobs: Blobs,
    use_global_stats: bool = True,
    eps: float = 1e-5,
    moving_average_fraction: float = 0.999,
    scale_bias: bool = False,
) -> ir.Value:
    """The third blob is the normalization factor of the statistics. `scale_bias` is from NVIDIA's fork."""
    channels = get_shape(x)[1]
    mean = blobs.read_next(channels)
    variance = blobs.read_next(channels, mean=1)
    total = blobs.read_next(1, mean=1).item()
    gain, shift = (
        (blobs.read_next(channels, mean=1), blobs.read_next(channels))
        if scale_bias
        else np.eye(2, 1).repeat(channels, 1)
    )
    if not use_global_stats:
        return scale_channels(builder, _standardize_batch(builder, x, eps), gain, shift)
    factor = 1 / total if total else 0
    gain = gain / np.sqrt(variance.astype(np.float64) * factor + eps)
    return scale_channels(builder, x, gain, shift - mean * factor * gain)


@OPERATORS.register("BN")
def convert_bn(builder: Builder, x: ir.Value, *, blobs: Blobs, bn_mode: str = "LEARN") -> ir.Value:
    """From SegNet and ENet. Mode LEARN uses batch statistics, even in the test phase."""
    if parse_enum("bn_mode", bn_mode, "LEARN", "INFERENCE") == "LEARN":
        x = _standardize_batch(builder, x, 1e-9)
    return scale_channels(builder, x, blobs.read_next(get_shape(x)[1], mean=1), blobs.read_next(get_shape(x)[1]))


def _standardize_batch(builder: Builder, x: ir.Value, eps: float) -> ir.Value:
    batch, channels, *_ = get_shape(x)
    rows = builder.op("Transpose", reshape(builder, x, [batch, channels, -1]), perm=[1, 0, 2])
    ones, zeros = np.ones(channels, np.float32), np.zeros(channels, np.float32)
    y = builder.op("InstanceNormalization", reshape(builder, rows, [1, channels, -1]), ones, zeros, epsilon=float(eps))
    return reshape(builder, builder.op("Transpose", reshape(builder, y, get_shape(rows)), perm=[1, 0, 2]), get_shape(x))


@OPERATORS.register("Scale")
def convert_scale(
    builder: Builder,
    x: ir.Value,
    factor: ir.Value | None = None,
    *,
    blobs: Blobs,
    axis: int = 1,
    num_axes: int = 1,
    bias_term: bool = False,
) -> ir.Value:
    shape = _get_parameter_shape(x, axis, num_axes) if factor is None else get_shape(factor)
    if factor is None and num_axes == 1 and axis == 1:
        gain = blobs.read_next(*shape, mean=1)
        return scale_channels(builder, x, gain, blobs.read_next(*shape) if bias_term else np.zeros(shape))
    y = builder.op(
        "Mul", x, _align_to_axis(builder, x, factor or builder.constant(blobs.read_next(*shape, mean=1)), axis)
    )
    return (
        builder.op("Add", y, _align_to_axis(builder, x, builder.constant(blobs.read_next(*shape)), axis))
        if bias_term
        else y
    )


@OPERATORS.register("Bias")
def convert_bias(
    builder: Builder, x: ir.Value, term: ir.Value | None = None, *, blobs: Blobs, axis: int = 1, num_axes: int = 1
) -> ir.Value:
    term = term or builder.constant(blobs.read_next(*_get_parameter_shape(x, axis, num_axes)))
    return builder.op("Add", x, _align_to_axis(builder, x, term, axis))


def _get_parameter_shape(x: ir.Value, axis: int, num_axes: int) -> tuple[int, ...]:
    return get_shape(x)[axis:][: None if num_axes == -1 else num_axes]


def _align_to_axis(builder: Builder, x: ir.Value, term: ir.Value, axis: int) -> ir.Value:
    """Appends unit axes to `term`: Caffe aligns broadcast operands at `axis`, ONNX at the last axis."""
    return reshape(builder, term, [*get_shape(term), *[1] * (len(get_shape(x)[axis:]) - len(get_shape(term)))])


@OPERATORS.register("PReLU")
def convert_prelu(builder: Builder, x: ir.Value, *, blobs: Blobs, channel_shared: bool = False) -> ir.Value:
    slope = blobs.read_next(1 if channel_shared else get_shape(x)[1], mean=0.25)
    return builder.op("PRelu", x, slope.reshape(-1, *[1] * len(get_shape(x)[2:])))


@OPERATORS.register("Normalize")
def convert_normalize(
    builder: Builder,
    x: ir.Value,
    *,
    blobs: Blobs,
    across_spatial: bool = True,
    channel_shared: bool = True,
    eps: float = 1e-10,
) -> ir.Value:
    """SSD's L2 normalization."""
    gain = np.broadcast_to(blobs.read_next(1 if channel_shared else get_shape(x)[1], mean=1), get_shape(x)[1])
    axes = to_ints(range(1, len(get_shape(x))) if across_spatial else 1)
    return builder.op("L2Normalize", x, axes, gain.reshape(-1, *[1] * len(get_shape(x)[2:])), np.float32(eps))


@OPERATORS.register("LSTM")
def convert_lstm(
    builder: Builder, x: ir.Value, continues: ir.Value, *, blobs: Blobs, num_output: int, debug_info: bool = False
) -> ir.Value:
    """`x` is [steps, streams, ...]. The state is reset where `continues` is 0."""
    steps, streams, *rest = get_shape(x)
    weight, bias = blobs.read_next(4 * num_output, math.prod(rest)), blobs.read_next(4 * num_output)
    recurrence = blobs.read_next(4 * num_output, num_output).T
    terms = builder.op("Add", builder.op("MatMul", reshape(builder, x, [steps, streams, -1]), weight.T), bias)
    keep_masks = reshape(builder, continues, [steps, streams, 1])
    hidden = cell = builder.constant(np.zeros((1, streams, num_output), np.float32))
    results = []
    for term, keep_mask in zip(
        *(builder.ops("Split", steps, v, num_outputs=steps) for v in (terms, keep_masks)), strict=True
    ):
        gates = builder.op("Add", term, builder.op("MatMul", builder.op("Mul", hidden, keep_mask), recurrence))
        *gate_inputs, update = builder.ops("Split", 4, gates, axis=2, num_outputs=4)
        input_gate, forget_gate, output_gate = (builder.op("Sigmoid", gate) for gate in gate_inputs)
        retained = builder.op("Mul", builder.op("Mul", cell, keep_mask), forget_gate)
        cell = builder.op("Add", retained, builder.op("Mul", input_gate, builder.op("Tanh", update)))
        hidden = builder.op("Mul", output_gate, builder.op("Tanh", cell))
        results.append(hidden)
    return builder.op("Concat", *results, axis=0)
