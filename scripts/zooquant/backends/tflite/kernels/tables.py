"""LiteRT's activation functions. Each is evaluated once for every input value, into a lookup table."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from zooquant.backends.tflite.kernels.arithmetic import subtract_zero_point
from zooquant.data.signature import Array
from zooquant.ir.graph import get_clamp_range
from zooquant.ir.table import QuantizationParameters
from zooquant.simulator import gemmlowp
from zooquant.simulator.conversions import enumerate_values, quantize, saturate
from zooquant.simulator.fixedpoint import (
    quantize_multiplier,
    rescale_double,
    round_half_away,
    shift_half_away,
    shift_half_up,
)
from zooquant.simulator.functions import call_libm
from zooquant.simulator.kernels.elementwise import look_up
from zooquant.simulator.operators.tables import build_lookup_table
from zooquant.simulator.registry import Kernel, KernelContext, register_integer_operator, register_recipe

F32 = np.float32
Formula = Callable[[KernelContext, QuantizationParameters, QuantizationParameters, Array], Array | None]
"""Maps inputs to outputs, both without zero point; None if LiteRT has no kernel for the types or scales."""

register_integer_operator("Rsqrt")(build_lookup_table)


def register_formula(*op_types: str, recipe: str = "litert") -> Callable[[Formula], Formula]:
    def register(function: Formula) -> Formula:
        @register_recipe(recipe, *op_types)
        def lower(context: KernelContext) -> Kernel:
            x, y = context.inputs[0], context.output
            with np.errstate(all="ignore"):
                is_supported = x.dtype == y.dtype and (x.bits == 8 or x.zero_point == y.zero_point == 0)
                results = function(context, x, y, subtract_zero_point(enumerate_values(x), x)) if is_supported else None
            if results is None:
                return build_lookup_table(context)
            table = saturate(results, y)
            return lambda values, *_: look_up(table, values)

        return function

    return register


@register_formula("Relu", "Clip")
def clamp(context: KernelContext, x: QuantizationParameters, y: QuantizationParameters, values: Array) -> Array:
    low, high = subtract_zero_point(quantize(np.array(get_clamp_range(context.node)), y, context.target), y)
    return np.asarray(_rescale(values, x.scale / y.scale).clip(low, high))


@register_formula("LeakyRelu")
def leaky_relu(context: KernelContext, x: QuantizationParameters, y: QuantizationParameters, values: Array) -> Array:
    alpha = float(F32(context.attributes.get("alpha", 0.01)))
    negative = np.sign(alpha) * _rescale(values, x.scale * abs(alpha) / y.scale)
    return np.where(values >= 0, _rescale(values, x.scale / y.scale), negative)


@register_formula("Abs")
def absolute(context: KernelContext, x: QuantizationParameters, y: QuantizationParameters, values: Array) -> Array:
    return _rescale(np.abs(values), x.scale / y.scale)


@register_formula("HardSwish")
def hard_swish(
    context: KernelContext, x: QuantizationParameters, y: QuantizationParameters, values: Array
) -> Array | None:
    """In 16 bits: x on the output's scale, times a gate that saturates at -3 and 3."""

    def multiply_high(values: Array, multiplier: Array) -> Array:
        return np.asarray(shift_half_up(values * min(shift_half_up(int(multiplier), 16), 2**15 - 1), 15))

    high_resolution, step = values << 7, F32(x.scale / 128)
    to_output, output_exponent = quantize_multiplier(float(step / F32(y.scale)))
    to_gate, gate_exponent = quantize_multiplier(float(step / F32(3 / 2**15)))
    if x.bits > 8 or output_exponent > 0:
        return None
    gate = multiply_high((high_resolution << max(int(gate_exponent) - 1, 0)).clip(-(2**15), 2**15 - 1), to_gate)
    gate = (gate * 2).clip(-(2**15), 2**15 - 1) if gate_exponent > 0 else shift_half_away(gate, -int(gate_exponent))
    gated = np.trunc(((gate + 2**15) >> 1) * multiply_high(high_resolution, to_output) / 2**15).astype(np.int64)
    return np.asarray(shift_half_away(gated, -int(output_exponent)))


@register_formula("Sigmoid", "Tanh")
def sigmoid_or_tanh(
    context: KernelContext, x: QuantizationParameters, y: QuantizationParameters, values: Array
) -> Array | None:
    is_tanh = context.node.op_type == "Tanh"
    if x.bits == 8:
        return _sample_function(
            partial(call_libm, "tanhf") if is_tanh else lambda v: 1 / (1 + call_libm("expf", -v)), x, y, values
        )
    return interpolate_sigmoid_or_tanh(values, x.scale, is_tanh) if y.scale == 2.0**-15 else None


def interpolate_sigmoid_or_tanh(values: Array, scale: float, is_tanh: bool) -> Array:
    """From int16 to Q0. Both interpolate one table of sigmoid(i / 24), since tanh(x) = 2 sigmoid(2x) - 1."""
    factor, shift, power = scale * 4096 * 3, 0, math.log2(scale)
    if abs(power - round(power)) < 1e-3 and round(power) + 12 in range(1 + is_tanh):
        factor = 3 << (round(power) + 12)
    else:
        while factor <= 32767 / 2 and shift <= 30:
            factor, shift = factor * 2, shift + 1
    # Each entry is raised by a quarter of the error that interpolation makes on either side.
    exact = 2**16 / (1 + np.exp(-np.arange(-1, 257) / 24))
    table = np.round(exact[1:-1] - np.diff(exact, 2) / 16).astype(np.int64)
    table[-1] = 2**16 - 1
    bits, coordinates = 9 - is_tanh, shift_half_up(values * int(factor), shift)
    index, fraction = np.divmod(np.abs(coordinates), 2**bits)
    inner = (table[index.clip(0, 254)] << bits) + fraction * np.diff(table)[index.clip(0, 254)]
    level = np.where(index < 255, inner, (2**16 - 2 + is_tanh) << bits)
    level = np.where(coordinates >= 0, level, 2 ** (16 + bits) - 1 - level)
    return np.asarray(shift_half_up(level - 2**23, 8) if is_tanh else shift_half_up(level, 10))


@register_formula("Exp", "Log", "Elu", "Gelu")
def sampled_activation(
    context: KernelContext, x: QuantizationParameters, y: QuantizationParameters, values: Array
) -> Array | None:
    def compute_gelu(v: Array) -> Any:
        if context.attributes.get("approximate") == "tanh":
            return 0.5 * v * (1 + call_libm("tanhf", math.sqrt(2 / math.pi) * (v + 0.044715 * v * v * v)))
        return 0.5 * v * call_libm("erfcf", v * -math.sqrt(0.5))

    lowest, alpha = F32(y.limits[0] - y.zero_point) * F32(y.scale), F32(context.attributes.get("alpha", 1))
    functions: dict[str, Callable[[Array], Array]] = {
        "Exp": partial(call_libm, "expf"),
        "Log": lambda v: np.where(v > 0, call_libm("logf", v), lowest),
        "Elu": lambda v: np.where(v < 0, alpha * call_libm("expm1f", v), v),
        "Gelu": compute_gelu,
    }
    return _sample_function(functions[context.node.op_type], x, y, values)


@register_formula("Sqrt")
def sqrt(context: KernelContext, x: QuantizationParameters, y: QuantizationParameters, values: Array) -> Array:
    return np.asarray(np.trunc(np.sqrt(values.clip(0).astype(F32) * F32(x.scale)) / F32(y.scale)))


@register_formula("Rsqrt")
def rsqrt(context: KernelContext, x: QuantizationParameters, y: QuantizationParameters, values: Array) -> Array:
    if x.bits > 8:
        return _sample_function(lambda v: np.where(v > 0, 1 / np.sqrt(v), 32767 * F32(y.scale)), x, y, values)
    return compute_fixed_point_rsqrt(values, float(np.sqrt(F32(x.scale)) * F32(y.scale)))


def compute_fixed_point_rsqrt(values: Array, divisor: float) -> Array:
    """1 / sqrt(values) / divisor. Zero saturates the output."""
    multiplier, exponent = gemmlowp.compute_inverse_sqrt(values.clip(1))
    roots = rescale_double(np.ones_like(values), multiplier, exponent + 20)
    return np.where(values > 0, _rescale(roots, 2.0**-20 / divisor), 2**16)


def build_interpolator(function: Callable[[Array], Array], low: Any, high: Any, gain: Any) -> Callable[[Array], Array]:
    """A function of int16 values that span [low, high], interpolating 513 samples of `function` times `gain`.

    Each sample is biased by half the interpolation error at the next midpoint, as in LiteRT's LUTPopulate.
    """

    def round_large(values: Array) -> Array:
        return np.where(np.abs(values) < 2**30, round_half_away(values), values)

    step = (high - low) / 512
    coordinates = low + np.arange(513, dtype=type(step)) * step
    samples, midpoints = function(coordinates) * gain, round_large(function(coordinates[:-1] + step / 2) * gain)
    rounded = round_large(samples)
    errors = round_large((samples[1:] + rounded[:-1]) / 2) - midpoints
    last = round_large(function(np.array([high])) * gain)
    entries = np.append(rounded[:-1] - round_large(errors / 2), last).clip(-(2**15), 2**15 - 1)
    table = np.nan_to_num(entries).astype(np.int64)  # where `function` overflows, the error is inf - inf
    slopes = np.diff(table).astype(np.int16).astype(np.int64)

    def interpolate(values: Array) -> Array:
        indices = 256 + (values >> 7)
        sums: Array = table[indices] + shift_half_up(slopes[indices] * (values & 127), 7)
        return sums.astype(np.int16).astype(np.int64)  # slopes and sums wrap around, as in LiteRT

    return interpolate


def _sample_function(
    function: Callable[[Array], Array], x: QuantizationParameters, y: QuantizationParameters, values: Array
) -> Array:
    if x.bits == 8:
        return np.asarray(round_half_away(function(values.astype(F32) * F32(x.scale)) * (1 / F32(y.scale))))
    (low, high), (output_min, output_max) = (F32(quant.scale) * np.array(quant.limits, F32) for quant in (x, y))
    return build_interpolator(function, low, high, 2**16 / (output_max - output_min))(values)


def _rescale(values: Array, factor: float) -> Array:
    return np.asarray(rescale_double(values, *quantize_multiplier(factor)))
