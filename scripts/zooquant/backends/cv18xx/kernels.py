"""The integer kernels that tpu-mlir compiles for a CV18xx. All tensors are symmetric int8.

Except in layers with weights and products, the chip's multipliers have 8 bits. They are truncated,
not rounded, so the float type in which each ratio is computed affects the result.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from numba.extending import register_jitable

from zooquant.data.signature import Array
from zooquant.ir.graph import get_constant
from zooquant.ir.table import QuantizationParameters
from zooquant.ir.windows import Window
from zooquant.simulator.conversions import Conversion, enumerate_values, saturate
from zooquant.simulator.fixedpoint import (
    Q0_HALF,
    multiply_high_int32,
    quantize_multiplier,
    rescale_single,
    round_half_away,
    shift_half_up,
)
from zooquant.simulator.functions import FUNCTIONS, get_float64_function
from zooquant.simulator.kernels.elementwise import look_up
from zooquant.simulator.kernels.pooling import compute_window_sum
from zooquant.simulator.kernels.rescaling import OutputStage
from zooquant.simulator.operators.arithmetic import build_binary_kernel, build_narrow_product, prelu
from zooquant.simulator.operators.pooling import build_sum_kernel, compute_divisors
from zooquant.simulator.registry import Kernel, KernelContext, register_recipe

NAME = "tpu-mlir"
QMAX = 127
MAX_FACTOR = 0.999999
"""Replaces any larger factor of a 31-bit multiplier, since the chip cannot shift left."""
THRESHOLD_TOLERANCE = 1e-5


def get_threshold(parameters: QuantizationParameters) -> float:
    """Rounding to 12 digits recovers the exact value in the calibration table."""
    return float(f"{parameters.scale * QMAX:.12g}")


def compute_8_bit_multiplier(factor: float) -> tuple[int, int]:
    """factor ~ multiplier / 2^shift, with the least shift that brings the multiplier to 63.5."""
    shift = next((bits for bits in range(62) if factor * 2 ** (bits + 1) >= QMAX), 0)
    return min(int(factor * 2**shift), QMAX), shift


def _rescale(x: Array, factor: float) -> Array:
    multiplier, shift = compute_8_bit_multiplier(abs(factor))
    return np.asarray(shift_half_up(x.astype(np.int64) * (multiplier if factor >= 0 else -multiplier), shift))


@register_recipe(NAME, "Add", "Sub")
def create_add(context: KernelContext) -> Kernel:
    factors = [float(np.float32(get_threshold(x) / get_threshold(context.output))) for x in context.inputs]
    _, shift = compute_8_bit_multiplier(max(factors))
    first, second = (min(int(factor * 2**shift), QMAX) for factor in factors)
    coefficients = [first, second if context.node.op_type == "Add" else -second, min(shift, 30)]
    return build_binary_kernel(context, _add_scaled, np.array(coefficients, np.int32))


@register_recipe(NAME, "Mul")
def create_mul(context: KernelContext) -> Kernel:
    factor = math.prod(x.scale for x in context.inputs) / context.output.scale
    multiplier, exponent = quantize_multiplier(factor if factor < 1 else MAX_FACTOR)
    if exponent < 0:
        return build_narrow_product(context, multiplier, exponent)
    return build_binary_kernel(context, _multiply_scaled, np.array([multiplier], np.int32))


@register_recipe(NAME, "Concat")
def create_concat(context: KernelContext) -> Kernel:
    def create_converter(x: QuantizationParameters) -> Conversion:
        if abs(get_threshold(x) - get_threshold(context.output)) <= THRESHOLD_TOLERANCE * min(get_threshold(x), 1):
            return lambda part: part
        table = saturate(
            _rescale(enumerate_values(x), get_threshold(x) / get_threshold(context.output)), context.output
        )
        return lambda part: look_up(table, part)

    axis, converters = context.attributes["axis"], list(map(create_converter, context.inputs))
    return lambda *parts: np.concatenate([convert(part) for convert, part in zip(converters, parts, strict=True)], axis)


@register_recipe(NAME, "LeakyRelu")
def create_leaky_relu(context: KernelContext) -> Kernel:
    x, (ratio, positive) = enumerate_values(context.inputs[0]), _rescale_positive_inputs(context)
    negative = _rescale(x, float(np.float32(ratio * context.attributes.get("alpha", 0.01))))
    table = saturate(np.where(x < 0, negative, positive), context.output)
    return lambda values: look_up(table, values)


@register_recipe(NAME, "PRelu")
def create_prelu(context: KernelContext) -> Kernel:
    """The slopes are the multipliers, with one shift for all."""
    slopes, (ratio, positive) = get_constant(context.node.inputs[1]), _rescale_positive_inputs(context)
    if slopes is None:
        return prelu(context)
    _, shift = compute_8_bit_multiplier(float(np.abs(slopes).max()) * ratio)
    factor = np.float32(get_threshold(context.inputs[0])) / np.float32(get_threshold(context.output)) * 2**shift
    multipliers = np.floor((slopes * factor).astype(np.float64) + 0.5).clip(-QMAX - 1, QMAX).astype(np.int64)
    table = saturate(positive, context.output)
    return lambda x, _: np.where(
        x < 0, saturate(shift_half_up(x * multipliers, shift), context.output), look_up(table, x)
    )


@register_recipe(NAME, "AveragePool")
def create_average_pool(context: KernelContext) -> Kernel:
    window, limits = Window.from_node(context.node), context.limits
    size = math.prod(window.kernel)
    factor = get_threshold(context.inputs[0]) / (get_threshold(context.output) * size)
    counts = lru_cache(8)(lambda lengths: compute_divisors(context, lengths).astype(np.float32))

    def run(x: Array) -> Array:
        full_window_sums = np.floor(
            compute_window_sum(x, window, 0).astype(np.float32) / counts(x.shape[2:]) * size + 0.5
        )
        return saturate(_rescale(full_window_sums, factor), context.output, limits)

    return run


@register_recipe(NAME, "GlobalAveragePool", "ReduceMean", "ReduceSum")
def create_mean(context: KernelContext) -> Kernel:
    def create_stage(count: int) -> OutputStage:
        divisor = 1 if context.node.op_type == "ReduceSum" else max(count, 1)
        factor = get_threshold(context.inputs[0]) / (get_threshold(context.output) * divisor)
        multiplier, shift = compute_8_bit_multiplier(factor)
        return context.create_output_stage(rescale_single, *np.array([multiplier, 31 - shift], np.int32))

    return build_sum_kernel(context, create_stage)


@register_recipe(NAME, *FUNCTIONS)
def create_lookup_table(context: KernelContext) -> Kernel:
    x, function = context.inputs[0], get_float64_function(context.node)
    assert function
    table = saturate(round_half_away(function(enumerate_values(x) * x.scale) / context.output.scale), context.output)
    return lambda values: look_up(table, values)


def _rescale_positive_inputs(context: KernelContext) -> tuple[float, Array]:
    """The ratio of the thresholds, and every input value scaled by it."""
    x, y, values = get_threshold(context.inputs[0]), get_threshold(context.output), enumerate_values(context.inputs[0])
    return x / y, values.astype(np.int64) if abs(x - y) < THRESHOLD_TOLERANCE * min(x, y) else _rescale(values, x / y)


@register_jitable
def _add_scaled(a: Any, b: Any, coefficients: Array) -> Any:
    return shift_half_up(a.astype(np.int32) * coefficients[0] + b.astype(np.int32) * coefficients[1], coefficients[2])


@register_jitable
def _multiply_scaled(a: Any, b: Any, coefficients: Array) -> Any:
    return multiply_high_int32(a.astype(np.int32) * b.astype(np.int32), coefficients[0], Q0_HALF)
