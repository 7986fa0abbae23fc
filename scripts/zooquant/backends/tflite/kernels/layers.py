"""LiteRT's convolution, pooling, mean, resize and concatenation kernels, where they differ from the defaults."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.backends.tflite.kernels.tables import F32
from zooquant.data.signature import Array
from zooquant.ir.graph import get_attributes, get_constant, get_input, get_static_shape
from zooquant.ir.windows import Window
from zooquant.simulator.conversions import create_requantizer, enumerate_values, saturate
from zooquant.simulator.fixedpoint import quantize_multiplier, rescale_double, round_half_away, shift_half_away
from zooquant.simulator.kernels.elementwise import look_up
from zooquant.simulator.kernels.pooling import compute_window_sum
from zooquant.simulator.kernels.rescaling import OutputStage
from zooquant.simulator.kernels.staging import to_channels_first, to_channels_last
from zooquant.simulator.operators import linear, movement, pooling
from zooquant.simulator.operators.resize import resize as ordinary_resize
from zooquant.simulator.registry import INTEGER_OPERATORS, Kernel, KernelContext, register_recipe

movement.register_movement("RoundToBytes")(lambda x, **_: x)  # the target's static quantization replaces it


register_recipe("litert", "Gemm", "Linear")(linear.linear)


@register_recipe("litert", "Conv", "ConvTranspose")
def convolution(context: KernelContext) -> Kernel:
    """A 32-bit bias implies a 32-bit accumulator, even for 16-bit inputs."""
    x, rounding = context.inputs[0], context.target.rounding
    if x.bits > 8 and 2 in context.constants and context.constants[2].values.dtype == np.int32:
        narrow = rounding.model_copy(update={"wide_accumulator": rounding.accumulator})
        context = replace(context, target=context.target.model_copy(update={"rounding": narrow}))
    return INTEGER_OPERATORS[context.node.op_type].create_kernel(context)


@register_recipe("litert", "AveragePool")
def average_pool(context: KernelContext) -> Kernel:
    """The mean of the quantized values, without subtracting the zero point, rounded half away from zero."""
    window, x, y, limits = Window.from_node(context.node), context.inputs[0], context.output, context.limits
    if (x.dtype, x.zero_point) != (y.dtype, y.zero_point) or not math.isclose(x.scale, y.scale, rel_tol=1e-5):
        return pooling.average_pool(context)
    fill = x.zero_point if context.attributes.get("count_include_pad") else 0
    divisors = lru_cache(8)(lambda lengths: pooling.compute_divisors(context, lengths))

    def run(values: Array) -> Array:
        sums, counts = compute_window_sum(values, window, fill), divisors(values.shape[2:])
        means = np.trunc(sums / counts + np.copysign(0.5, sums))  # float64 represents these ties exactly
        return np.minimum(np.maximum(means, limits[0]), limits[1]).astype(y.dtype)

    return run


@register_recipe("litert", "GlobalAveragePool", "ReduceMean")
def mean(context: KernelContext) -> Kernel:
    """The integer multiplier is divided by the element count, rounding down."""
    x = context.inputs[0]
    multiplier, exponent = map(int, quantize_multiplier(x.scale / context.output.scale))

    def create_stage(count: int) -> OutputStage:
        if not 0 < count << x.bits <= 2**32:  # LiteRT's own sum would overflow
            return pooling.create_mean_stage(context, count)
        shift = min(count.bit_length() - 1, 31 + exponent)
        factor = np.array([(multiplier << shift) // count, exponent - shift], np.int32)
        return context.create_output_stage(rescale_double, *factor)

    return pooling.build_sum_kernel(context, create_stage)


@register_recipe("litert", "Concat")
def concat(context: KernelContext) -> Kernel:
    """Only uint8 inputs may differ in scale, and they are requantized in float32."""
    y = context.output
    if {quant.dtype for quant in (*context.inputs, y)} != {"uint8"} or set(context.inputs) == {y}:
        return movement.concat(context)
    gains = [F32(x.scale) * (1 / F32(y.scale)) for x in context.inputs]
    tables = [
        saturate(round_half_away(enumerate_values(x) * gain + -x.zero_point * gain), y)
        for x, gain in zip(context.inputs, gains, strict=True)
    ]
    return lambda *parts: np.concatenate(list(map(look_up, tables, parts, strict=False)), context.attributes["axis"])


@register_recipe("litert", "Resize")
def resize(context: KernelContext) -> Kernel:
    """Bilinear resizing has coordinates with 10 fractional bits for int8 and int16, and in float32 for uint8."""
    x, mode = context.inputs[0], context.attributes.get("coordinate_transformation_mode", "half_pixel")
    input_shape, output_shape = (
        get_static_shape(context.node.inputs[0]) or (),
        get_static_shape(context.node.outputs[0]) or (),
    )
    if context.attributes.get("mode") != "linear" or not is_builtin_bilinear(context.node):
        return ordinary_resize(context)
    convert, in_float = create_requantizer(x, context.output, context.target), x.dtype == "uint8"
    (top, bottom, row_weights), (left, right, column_weights) = (
        _compute_taps(input_shape[a], output_shape[a], mode, in_float) for a in (2, 3)
    )
    dtype: Any = F32 if in_float else np.int32 if x.bits == 8 else np.int64
    row_weights, column_weights = row_weights.astype(dtype)[:, None, None], column_weights.astype(dtype)[:, None]

    def run(values: Array, *_: Array) -> Array:
        upper, lower = (to_channels_last(values).take(rows, 1).astype(dtype) for rows in (top, bottom))
        if in_float:
            upper, lower = upper * (1 - row_weights), lower * row_weights
            near, far = ([rows.take(columns, 2) for rows in (upper, lower)] for columns in (left, right))
            left_weights = 1 - column_weights
            result = near[0] * left_weights + near[1] * left_weights + far[0] * column_weights + far[1] * column_weights
            result = result + 0.5
        else:
            rows = upper * (1024 - row_weights) + lower * row_weights
            total = rows.take(left, 2) * (1024 - column_weights) + rows.take(right, 2) * column_weights
            result = shift_half_away(total, 20)
        return convert(to_channels_first(result.astype(x.dtype)))

    return run


def is_builtin_bilinear(node: ir.Node) -> bool:
    """Whether RESIZE_BILINEAR computes the same function: it takes output sizes only, not scales."""
    input_shape, output_shape = get_static_shape(node.inputs[0]) or (), get_static_shape(node.outputs[0]) or ()
    mode = get_attributes(node).get("coordinate_transformation_mode", "half_pixel")
    if len(input_shape) != 4 or input_shape[:2] != output_shape[:2] or min(output_shape) < 1:
        return False
    scales = get_constant(get_input(node, 2))
    ratios = np.divide(output_shape, input_shape)[2:]
    by_size = scales is None or not scales.size or np.allclose(scales[-2:], ratios, rtol=1e-6)
    is_half_pixel = mode == "half_pixel" or (mode == "pytorch_half_pixel" and min(output_shape[2:]) > 1)
    is_supported_mode = is_half_pixel or mode in ("align_corners", "asymmetric")
    return is_supported_mode and by_size


def _compute_taps(input_length: int, output_length: int, mode: str, in_float: bool) -> tuple[Array, Array, Array]:
    """For each output position, the two neighbouring input indices and the weight of the second."""
    inset, centred = mode == "align_corners" and output_length > 1, mode.endswith("half_pixel")
    coordinates: Array
    if in_float:
        unit, half = 1, F32(centred / 2)
        ratio = F32(input_length - inset) / F32(output_length - inset)
        coordinates = (np.arange(output_length, dtype=F32) + half) * ratio - half
    else:
        unit, step = 1024, (1024 * (input_length - inset) + (output_length - inset) // 2) // (output_length - inset)
        coordinates = np.arange(output_length) * step + centred * (step // 2 - 512)
    first, second = (bound(coordinates / unit).clip(0, input_length - 1) for bound in (np.floor, np.ceil))
    return first.astype(np.intp), second.astype(np.intp), coordinates - first * unit
