"""Which quantized layers onnxruntime computes in integers. It computes the others in float, between conversions."""

import onnx_ir as ir

from zooquant.ir.annotations import get_source_parameters
from zooquant.ir.graph import get_axis_length, get_static_shape
from zooquant.ir.runner import has_python_kernel
from zooquant.ir.traits import WEIGHTED
from zooquant.simulator.registry import INTEGER_OPERATORS, KernelContext

PRODUCTS = WEIGHTED | {"MatMul"}
QLINEAR_OPERATORS = {"Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid", "Softmax"}
"""With 8-bit inputs and outputs, the optimizer replaces these and their conversions by integer kernels."""


def runs_in_float(context: KernelContext) -> bool:
    node = context.node
    if has_python_kernel(node) or _is_copy(context):
        return False
    if node.op_type in PRODUCTS:
        has_unknown_shape = node.op_type == "ConvTranspose" and not get_static_shape(node.inputs[0])
        return has_unknown_shape or _is_wide_source_layer(context)
    if node.op_type == "Concat" and len(node.inputs) == 1:  # the optimizer may remove it
        return True
    if node.op_type == "Softmax" and get_axis_length(node) == 1:  # QLinearSoftmax overflows, and gives 0
        return True
    is_fusible = node.op_type in QLINEAR_OPERATORS and not is_irregular_pool(node)
    return not is_fusible or not is_8_bit(context) or has_fused_function(context)


def is_8_bit(context: KernelContext) -> bool:
    return all(parameters.bits == 8 for parameters in (*context.inputs, context.output))


def has_fused_function(context: KernelContext) -> bool:
    """Whether an activation other than a clamp is fused."""
    return context.activation is not None and context.clamp is None


def is_irregular_pool(node: ir.Node) -> bool:
    """QLinearAveragePool has no dilations, and counts the padding that `ceil_mode` adds."""
    if node.op_type != "AveragePool":
        return False
    counts_ceil_padding = all(node.attributes.get_int(key) for key in ("ceil_mode", "count_include_pad"))
    return counts_ceil_padding or max(node.attributes.get_ints("dilations") or [1]) > 1


def _is_wide_source_layer(context: KernelContext) -> bool:
    """onnxruntime computes a source file's 16-bit products in float. Others are composed of 8-bit products."""
    return any(x.bits > 8 for x in context.inputs) and any(map(get_source_parameters, context.node.inputs))


def _is_copy(context: KernelContext) -> bool:
    """Whether each output integer is one of the input integers."""
    op_type = context.node.op_type
    interpolates = op_type == "Resize" and context.attributes.get("mode", "nearest") != "nearest"
    selects = INTEGER_OPERATORS[op_type].keeps_scale or op_type == "Concat"
    return selects and not interpolates and len({*context.inputs, *context.outputs}) == 1
