"""Softmax from a table of exponentials."""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from zooquant.data.signature import Array
from zooquant.simulator.fixedpoint import divide_half_up
from zooquant.simulator.kernels.softmax import Softmax
from zooquant.simulator.registry import Kernel, KernelContext, register_integer_operator

EXP_BITS = 30


@register_integer_operator("Softmax")
def softmax(context: KernelContext) -> Kernel:
    """round(e / sum(e) / scale), where e is exp(x - max) with 30 fractional bits."""
    x, y, axis = context.inputs[0], context.output, context.attributes.get("axis", -1)
    table = np.round(np.exp(-x.scale * np.arange(2**x.bits)) * 2**EXP_BITS).astype(np.int32)
    inverse_scale = round(min(1 / y.scale, 2**23) * 256)  # with 8 fractional bits
    compute = Softmax(table, table, np.array([inverse_scale, y.zero_point], np.int64), y.limits, y.dtype, _divide)
    return lambda values: compute(values, axis)


@register_jitable
def _divide(exponentials: Any, total: int, parameters: Array) -> Any:
    return divide_half_up(exponentials, parameters[0], total * 256) + parameters[1]
