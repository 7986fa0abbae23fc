"""onnxruntime's 8-bit kernels, which rescale in float32.

It has no 16-bit kernels, so wider tensors use the default ones.
"""

import itertools
from functools import lru_cache
from typing import Any

import numpy as np
from numba.extending import register_jitable

from zooquant.backends.onnx.coverage import is_8_bit
from zooquant.data.signature import Array
from zooquant.ir.table import QuantizationParameters
from zooquant.ir.windows import Window
from zooquant.simulator.conversions import enumerate_values, quantize, saturate
from zooquant.simulator.functions import call_libm
from zooquant.simulator.kernels.elementwise import look_up
from zooquant.simulator.kernels.softmax import Softmax
from zooquant.simulator.kernels.vectors import fused_multiply_add
from zooquant.simulator.operators import arithmetic, pooling, softmax
from zooquant.simulator.registry import Kernel, KernelContext, register_recipe

F32 = np.float32


@register_recipe("onnxruntime", "Add")
def add(context: KernelContext) -> Kernel:
    if not is_8_bit(context):
        return arithmetic.add(context)
    (a, b), y = context.inputs, context.output

    def build_kernel(first: QuantizationParameters, second: QuantizationParameters) -> Kernel:
        p, q = F32(first.scale) / F32(y.scale), F32(second.scale) / F32(y.scale)
        offset = F32(y.zero_point) - F32(float(p) * first.zero_point + float(q * F32(second.zero_point)))
        return arithmetic.build_binary_kernel(context, _sum, np.array([p, q, offset], F32))

    unswapped, swapped = build_kernel(a, b), build_kernel(b, a)
    return lambda x, z: swapped(z, x) if swaps_addends(x.shape, z.shape) else unswapped(x, z)


@register_recipe("onnxruntime", "Mul")
def mul(context: KernelContext) -> Kernel:
    if not is_8_bit(context):
        return arithmetic.mul(context)
    (a, b), y = context.inputs, context.output
    factor = F32(a.scale) * F32(b.scale) / F32(y.scale)
    return arithmetic.build_binary_kernel(
        context, _product, np.array([a.zero_point, b.zero_point, factor, y.zero_point], F32)
    )


@register_recipe("onnxruntime", "Concat")
def concat(context: KernelContext) -> Kernel:
    """Each input is dequantized and quantized again, through a lookup table."""
    y, axis = context.output, context.attributes["axis"]
    tables = [
        None if x == y else quantize(x.dequantize(enumerate_values(x)), y, context.target) for x in context.inputs
    ]
    return lambda *parts: np.concatenate(
        [part if table is None else look_up(table, part) for table, part in zip(tables, parts, strict=True)], axis
    )


@register_recipe("onnxruntime", "AveragePool")
def average_pool(context: KernelContext) -> Kernel:
    """Sums dequantized values in float32, in window order, unless the pool is global."""
    window, x, y, limits = Window.from_node(context.node), context.inputs[0], context.output, context.limits
    default_kernel = pooling.average_pool(context)

    def run(values: Array) -> Array:
        lengths = values.shape[2:]
        if lengths == window.kernel == window.get_padded_shape(lengths):
            return np.asarray(default_kernel(values))
        real = np.pad(x.dequantize(values), [(0, 0), (0, 0), *zip(window.begins, window.ends, strict=True)])
        total = np.zeros((*values.shape[:2], *window.get_output_shape(lengths)), F32)
        for tap in itertools.product(*map(range, window.kernel)):
            axes = zip(tap, window.dilations, window.strides, total.shape[2:], strict=True)
            slices = (slice(k * dilation, k * dilation + count * step, step) for k, dilation, step, count in axes)
            total += real[:, :, *slices]
        mean = total / pooling.compute_divisors(context, lengths).astype(F32)
        return saturate((mean / F32(y.scale) + F32(y.zero_point)).round() - y.zero_point, y, limits)

    return run if is_8_bit(context) else default_kernel


@register_recipe("onnxruntime", "Softmax")
def softmax_(context: KernelContext) -> Kernel:
    """Exponentials are float32, scaled up as far as their sum allows, and added sequentially.

    The quotient is float64.
    """
    x, y, axis = context.inputs[0], context.output, context.attributes.get("axis", -1)
    if not is_8_bit(context):
        return softmax.softmax(context)
    parameters = np.array([np.floor(F32(1) / F32(y.scale)), y.zero_point], F32)

    @lru_cache(8)
    def get_softmax(length: int) -> Softmax:
        headroom = (call_libm("logf", np.finfo(F32).max / np.array([max(length, 1)], F32)).item() - 5) / x.scale
        table = np.exp((headroom - np.arange(256)) * x.scale).astype(F32)
        return Softmax(table, table, parameters, y.limits, y.dtype, _divide)

    return lambda values: get_softmax(values.shape[axis])(values, axis)


def create_float_arithmetic(context: KernelContext) -> Kernel:
    """One of FLOAT_FORMULAS, which onnxruntime computes in float32 between conversions."""
    parameters = np.array([(x.scale, x.zero_point) for x in (*context.inputs, context.output)], F32).ravel()
    return arithmetic.build_binary_kernel(context, FLOAT_FORMULAS[context.node.op_type], parameters)


def swaps_addends(shape: tuple[int, ...], other_shape: tuple[int, ...]) -> bool:
    """QLinearAdd swaps its operands if the first is broadcast along the innermost axis."""
    lengths = itertools.zip_longest(reversed(shape), reversed(other_shape), fillvalue=1)
    return next((length == 1 for length, other_length in lengths if max(length, other_length) > 1), True)


@register_jitable
def _divide(exponentials: Any, total: Any, parameters: Array) -> Any:
    return (exponentials.astype(np.float64) * parameters[0] / total).round() + parameters[1]


@register_jitable
def _sum(a: Any, b: Any, parameters: Array) -> Any:
    partial = fused_multiply_add(b.astype(np.float32), parameters[1], parameters[2])
    return fused_multiply_add(a.astype(np.float32), parameters[0], partial).round()


@register_jitable
def _product(a: Any, b: Any, parameters: Array) -> Any:
    product = (a.astype(np.float32) - parameters[0]) * (b.astype(np.float32) - parameters[1])
    return (product * parameters[2] + parameters[3]).round()


@register_jitable
def _dequantize_operands(a: Any, b: Any, parameters: Array) -> Any:
    """`parameters` has the scale and the zero point of each operand, and of the result."""
    return (a.astype(np.float32) - parameters[1]) * parameters[0], (b.astype(np.float32) - parameters[3]) * parameters[
        2
    ]


@register_jitable
def _quantize_result(y: Any, parameters: Array) -> Any:
    return (y / parameters[4]).round() + parameters[5]


@register_jitable
def _add_floats(a: Any, b: Any, parameters: Array) -> Any:
    first, second = _dequantize_operands(a, b, parameters)
    return _quantize_result(first + second, parameters)


@register_jitable
def _subtract_floats(a: Any, b: Any, parameters: Array) -> Any:
    first, second = _dequantize_operands(a, b, parameters)
    return _quantize_result(first - second, parameters)


@register_jitable
def _multiply_floats(a: Any, b: Any, parameters: Array) -> Any:
    first, second = _dequantize_operands(a, b, parameters)
    return _quantize_result(first * second, parameters)


FLOAT_FORMULAS = {"Add": _add_floats, "Sub": _subtract_floats, "Mul": _multiply_floats}
"""Each step is one IEEE operation, so these equal onnxruntime's on every processor."""
