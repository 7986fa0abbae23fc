"""Elementwise operators of two tensors, with broadcasting."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from numba.extending import register_jitable

from zooquant.data.signature import Array
from zooquant.simulator.conversions import create_requantizer
from zooquant.simulator.fixedpoint import rescale_double_narrow, shift_half_away
from zooquant.simulator.kernels.elementwise import combine
from zooquant.simulator.registry import Kernel, KernelContext, register_integer_operator


def build_binary_kernel(context: KernelContext, formula: Callable[..., Any], parameters: Array) -> Kernel:
    limits, dtype = context.limits, context.output.dtype
    return lambda a, b: combine(formula, a, b, parameters, limits, dtype)


def build_narrow_product(context: KernelContext, multiplier: Array, exponent: Array) -> Kernel:
    """A Mul with double rounding, for a product that fits 32 bits and a negative `exponent`."""
    zero_points = [quant.zero_point for quant in (*context.inputs, context.output)]
    return build_binary_kernel(context, _narrow_product, np.array([*zero_points, multiplier, exponent], np.int32))


@register_integer_operator("Add", "Sub", operand_count=2, fuses_clamp=True)
def add(context: KernelContext) -> Kernel:
    """Both terms get 31-bit multipliers with one shift, so the sum is rounded once."""
    (a, b), y = context.inputs, context.output
    factors = np.array([a.scale, b.scale if context.node.op_type == "Add" else -b.scale]) / y.scale
    shift = int(np.clip(30 - np.frexp(np.abs(factors).max())[1], 0, 62))
    first, second = np.round(np.ldexp(factors, shift)).clip(-(2**31), 2**31 - 1).astype(np.int64)
    offset = -first * a.zero_point - second * b.zero_point
    return build_binary_kernel(context, _weighted_sum, np.array([first, second, offset, shift, y.zero_point], np.int64))


@register_integer_operator("Mul", operand_count=2, fuses_clamp=True)
def mul(context: KernelContext) -> Kernel:
    (a, b), y = context.inputs, context.output
    fraction, exponent = np.frexp(min(a.scale * b.scale / y.scale, 2.0**29))
    parameters = [a.zero_point, b.zero_point, round(fraction * 2**30), min(30 - exponent, 62), y.zero_point]
    return build_binary_kernel(context, _scaled_product, np.array(parameters, np.int64))


@register_integer_operator("PRelu", operand_count=2)
def prelu(context: KernelContext) -> Kernel:
    x = context.inputs[0]
    positive, negative = create_requantizer(x, context.output, context.target), mul(context)
    return lambda a, slope: np.where(a >= x.zero_point, positive(a), negative(a, slope))


@register_integer_operator("Max", "Min", operand_count=None)
def max_or_min(context: KernelContext) -> Kernel:
    reduction = np.maximum if context.node.op_type == "Max" else np.minimum
    converters = [create_requantizer(x, context.output, context.target) for x in context.inputs]
    return lambda *xs: np.asarray(reduce(reduction, (convert(x) for convert, x in zip(converters, xs, strict=True))))


@register_jitable
def _weighted_sum(a: Any, b: Any, parameters: Array) -> Any:
    total = a.astype(np.int64) * np.int32(parameters[0]) + b.astype(np.int64) * np.int32(parameters[1]) + parameters[2]
    return shift_half_away(total, parameters[3]) + parameters[4]


@register_jitable
def _narrow_product(a: Any, b: Any, parameters: Array) -> Any:
    product = (a.astype(np.int32) - parameters[0]) * (b.astype(np.int32) - parameters[1])
    return rescale_double_narrow(product, parameters[3], parameters[4]) + parameters[2]


@register_jitable
def _scaled_product(a: Any, b: Any, parameters: Array) -> Any:
    product = (a.astype(np.int64) - parameters[0]) * (b.astype(np.int64) - parameters[1])
    return shift_half_away(product * parameters[2], parameters[3]) + parameters[4]
