"""The integer kernels in which TensorFlow Lite Micro differs from LiteRT: the recipe `micro`."""

import math
from functools import cache

import numpy as np

from zooquant.backends.tflite.kernels import layers, lstm, softmax, tables
from zooquant.backends.tflite.kernels.tables import F32, build_interpolator
from zooquant.data.signature import Array
from zooquant.ir.table import QuantizationParameters
from zooquant.simulator import gemmlowp
from zooquant.simulator.fixedpoint import quantize_multiplier, rescale_double, shift_half_away
from zooquant.simulator.functions import call_libm
from zooquant.simulator.registry import Kernel, KernelContext, register_recipe

register_recipe("micro", "Gemm", "Linear")(layers.convolution)


@tables.register_formula("Rsqrt", recipe="micro")
def rsqrt(context: KernelContext, x: QuantizationParameters, y: QuantizationParameters, values: Array) -> Array:
    """In fixed point for int16 too, with a multiplier from float64."""
    return tables.compute_fixed_point_rsqrt(values, math.sqrt(x.scale) * y.scale)


@tables.register_formula("Sigmoid", "Tanh", recipe="micro")
def sigmoid_or_tanh(
    context: KernelContext, x: QuantizationParameters, y: QuantizationParameters, values: Array
) -> Array | None:
    """For int8, in gemmlowp's fixed point. Inputs that might not fit Q4 saturate the output."""
    if x.bits > 8:
        return tables.sigmoid_or_tanh(context, x, y, values)
    radius = math.floor(math.ldexp(15, -math.frexp(x.scale)[1]))
    q4 = rescale_double(values.clip(-radius, radius), *quantize_multiplier(x.scale * 2**27))
    if context.node.op_type == "Tanh":
        results = shift_half_away(gemmlowp.compute_tanh(q4, 4), 24)
    else:
        results = shift_half_away(gemmlowp.compute_logistic(q4, 4), 23)
    return np.select([values <= -radius, values >= radius], [-256, 256], results)


@register_recipe("micro", "ByteLstm")
def micro_lstm(context: KernelContext) -> Kernel:
    """It is composed of the kernels of FULLY_CONNECTED, LOGISTIC, TANH and MUL, and has no optional operands."""
    weights, state = lstm.get_weights(context), context.inputs[1]
    has_options = weights.gates.start or any(weights.peepholes) or weights.projection or weights.is_normalized
    if has_options or context.attributes["is_basic"]:
        return lstm.create_lstm_kernel(context)
    multiplier, exponent = quantize_multiplier(2**-30 / state.scale)
    settings = lstm.compute_settings(context)._replace(
        first_shift=1,
        hidden_multiplier=multiplier,
        hidden_exponent=exponent,
        hidden_zero_point=state.zero_point,
        recurrent_bound=2**15,
    )
    levels = np.arange(2**16).astype(np.int16).astype(np.int64)
    functions = (2**-12, False), (2**-12, True), (2 ** lstm.get_cell_power(context), True)
    activations = [tables.interpolate_sigmoid_or_tanh(levels, *function) for function in functions]
    return lstm.build_lstm_kernel(context, settings, np.array(activations, np.int16), np.float64)


@register_recipe("micro", "Softmax")
def micro_softmax(context: KernelContext) -> Kernel:
    return softmax.softmax(context, _build_softmax_tables)


@cache
def _build_softmax_tables() -> softmax.Interpolators:
    """They are filled in float32."""
    exp_range, unit_range, output_range = (F32(length) / F32(65535) * F32(65535) for length in (10, 1, 2))
    gain = F32(65536) / output_range
    return (
        build_interpolator(lambda values: call_libm("expf", values), -exp_range, F32(0), gain),
        build_interpolator(lambda values: np.reciprocal(1 + values), F32(0), unit_range, gain),
    )
