"""Gives each layer one activation type and the scales that its kernel requires, by requantizing around it."""

from dataclasses import replace

import numpy as np

from zooquant.ir.graph import get_constant, get_name, is_float, is_only_copied
from zooquant.ir.table import QuantizationParameters, QuantizedConstant
from zooquant.ir.weights import has_weights
from zooquant.quantization.legalization.editor import ModelEditor
from zooquant.quantization.parameters.scales import compute_fixed_parameters, quantize_operand
from zooquant.simulator.model import Layer
from zooquant.simulator.registry import KernelContext
from zooquant.targets import Activations

SPECS = {8: Activations(dtype="int8", symmetric=False), 16: Activations(dtype="int16", symmetric=True)}
WIDENING_FACTOR = 128  # an int8 value less its zero point has 9 bits, so this is exact and fits int16
COMPARING = {"Concat", "Max", "Min"}
"""These copy or compare the integers of several inputs, which must therefore have the output's parameters."""


def insert_conversions(editor: ModelEditor, layer: Layer, kernel: KernelContext) -> None:
    node, required = layer.node, editor.backend.adjust_kernel_parameters(kernel, _make_uniform(layer, kernel))
    for index, (current, parameters) in enumerate(zip(kernel.inputs, required.inputs, strict=True)):
        if current == parameters:
            continue
        if (values := get_constant(node.inputs[index])) is None:
            editor.requantize_input(node, index, parameters)
        else:
            spec = SPECS[parameters.bits]
            editor.constants[get_name(node), index] = quantize_operand(values, spec, kernel.target, parameters)
    if has_weights(node) and required.inputs[0].bits > 8 and (bias := kernel.constants.get(2)):
        factor = round(kernel.inputs[0].scale / required.inputs[0].scale)
        editor.constants[get_name(node), 2] = QuantizedConstant(
            bias.values.astype(np.int64) * factor, bias.scale / factor
        )
    outputs = filter(is_float, layer.outputs)
    for value, current, parameters in zip(outputs, kernel.outputs, required.outputs, strict=True):
        if current != parameters and current.bits == parameters.bits == 16 and is_only_copied(value):
            editor.activations[get_name(value)] = parameters
        elif current != parameters:
            editor.requantize_output(value, parameters)


def _make_uniform(layer: Layer, kernel: KernelContext) -> KernelContext:
    """`kernel` with the parameters that a runtime with one type per operator requires."""
    assert layer.operator
    op_type, target = layer.node.op_type, kernel.target
    if op_type in COMPARING:
        return replace(kernel, inputs=[kernel.output] * len(kernel.inputs))
    if layer.operator.keeps_scale or op_type in target.same_scale:
        return replace(kernel, outputs=[kernel.inputs[0]] * len(kernel.outputs))
    bits = max(parameters.bits for parameters in (*kernel.inputs, *kernel.outputs))
    inputs, outputs = (
        [widen_parameters(parameters, bits) for parameters in side] for side in (kernel.inputs, kernel.outputs)
    )
    if fixed_range := target.fixed_ranges.get(op_type):
        outputs = [compute_fixed_parameters(fixed_range, SPECS[bits])]
    return replace(kernel, inputs=inputs, outputs=outputs)


def widen_parameters(parameters: QuantizationParameters, bits: int) -> QuantizationParameters:
    return (
        parameters if parameters.bits == bits else QuantizationParameters("int16", parameters.scale / WIDENING_FACTOR)
    )
