"""An activation function that acts on the accumulator, so that the layer rounds to its own type only once."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.graph import get_clamp_range
from zooquant.ir.runner import apply_chain
from zooquant.ir.table import QuantizationParameters
from zooquant.ir.traits import LOOKUP_TABLE_ACTIVATIONS
from zooquant.simulator.conversions import enumerate_values, quantize
from zooquant.simulator.kernels.elementwise import look_up
from zooquant.simulator.operators.tables import has_one_input
from zooquant.simulator.registry import Kernel, KernelContext


def can_fuse(activation: ir.Node) -> bool:
    return bool(get_clamp_range(activation)) or (
        activation.op_type in LOOKUP_TABLE_ACTIVATIONS and has_one_input(activation)
    )


def compute_accumulator_parameters(context: KernelContext) -> QuantizationParameters:
    """The int16 input of a fused function spans the smallest power of two beyond which its result is constant."""
    assert context.activation
    spans = np.exp2(np.arange(-40, 41, dtype=np.float32))
    end_values = quantize(apply_chain([context.activation], np.stack([-spans, spans])), context.output, context.target)
    changing = np.flatnonzero((end_values != end_values[:, -1:]).any(0))
    return QuantizationParameters("int16", float(spans[changing.max(initial=0) + 1]) / 2**15)


def create_fused_kernel(create_kernel: Callable[[KernelContext], Kernel], context: KernelContext) -> Kernel:
    """Kernels apply a clamp themselves. For other functions they requantize to int16, which indexes a lookup table."""
    if context.activation is None or get_clamp_range(context.activation):
        return create_kernel(context)
    chain, accumulator_parameters = [context.activation], compute_accumulator_parameters(context)
    table = quantize(
        apply_chain(chain, accumulator_parameters.dequantize(enumerate_values(accumulator_parameters))),
        context.output,
        context.target,
    )
    accumulate = create_kernel(replace(context, activation=None, outputs=[accumulator_parameters]))
    return lambda *inputs: look_up(table, cast(Array, accumulate(*inputs)))
