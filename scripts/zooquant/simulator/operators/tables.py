"""Unary activations, as a lookup table with an entry for every input value."""

import onnx_ir as ir

from zooquant.ir.graph import get_static_shape, is_constant
from zooquant.ir.runner import apply_chain
from zooquant.ir.traits import LOOKUP_TABLE_ACTIVATIONS
from zooquant.simulator.conversions import enumerate_values, quantize
from zooquant.simulator.kernels.elementwise import look_up
from zooquant.simulator.registry import Kernel, KernelContext, register_integer_operator


def has_one_input(node: ir.Node) -> bool:
    """Whether all inputs after the first are scalar constants."""
    others = [value for value in node.inputs[1:] if value is not None]
    return all(is_constant(value) and get_static_shape(value) in ((), (1,)) for value in others)


@register_integer_operator(*LOOKUP_TABLE_ACTIVATIONS, accepts=has_one_input)
def build_lookup_table(context: KernelContext) -> Kernel:
    x = context.inputs[0]
    table = quantize(apply_chain([context.node], x.dequantize(enumerate_values(x))), context.output, context.target)
    return lambda values, *_: look_up(table, values)
