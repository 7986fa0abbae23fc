"""Writes layers in forms that onnxruntime computes as the simulator does, whatever its optimizer finds around them."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from zooquant.backends.onnx.coverage import PRODUCTS, has_fused_function, is_8_bit, runs_in_float
from zooquant.backends.onnx.kernels import swaps_addends
from zooquant.backends.onnx.products import write_integer_product
from zooquant.backends.onnx.writer import Inputs, QdqWriter
from zooquant.ir.graph import get_static_shape, is_float
from zooquant.ir.traits import LOOKUP_TABLE_ACTIVATIONS
from zooquant.ir.weights import get_group_count, to_rows
from zooquant.ir.windows import Window
from zooquant.simulator.registry import KernelContext

NORMALIZATIONS = {"InstanceNormalization", "LayerNormalization"}
STABLE_OPERATORS = PRODUCTS | LOOKUP_TABLE_ACTIVATIONS | NORMALIZATIONS | {
    "Add", "AveragePool", "GlobalAveragePool", "Max", "Min", "Mul", "PRelu", "Softmax", "Sub",
}  # fmt: skip
"""Between conversions, these give the same floats after any optimization. Others need a barrier."""


class ExactWriter(QdqWriter):
    def prepare_float_node(self, node: ir.Node) -> None:
        """Barriers keep the optimizer from quantizing the node, fusing it, or reordering its sums."""
        for index, value in enumerate(node.inputs):
            producer = value.producer() if value and is_float(value) else None
            if value and producer and not (producer.op_type == "DequantizeLinear" and node.op_type in NORMALIZATIONS):
                node.replace_input_with(index, self.add_barrier(value))

    def write_node(self, context: KernelContext, inputs: Inputs) -> list[ir.Value]:
        op_type, x = context.node.op_type, inputs[0]
        if x and op_type == "Linear":
            return [self._write_linear(context, x)]
        if runs_in_float(context):
            if x and op_type not in STABLE_OPERATORS and not (op_type == "Concat" and len(inputs) > 1):
                inputs = [self.add_barrier(x), *inputs[1:]]
        elif x and op_type == "ConvTranspose":
            return [self._write_conv_transpose(context, x)]
        elif op_type in PRODUCTS and _reads_accumulator(context):
            operands = [context.constants.get(index, value) for index, value in enumerate(inputs[:2])]
            return [write_integer_product(self, context, *operands, **context.attributes)]
        elif op_type == "Add":
            return self.copy_node(context.node, self._order_addends(context, inputs))
        return super().write_node(context, inputs)

    def write_activation(self, context: KernelContext, x: ir.Value) -> list[ir.Value]:
        """A clamp follows the quantization, so that the node fuses with it. Saturation replaces most clamps."""
        if has_fused_function(context):
            return super().write_activation(context, x)
        if context.limits == context.output.limits:
            return [x]
        low, high = context.output.dequantize(np.array(context.limits))
        return [self.builder.op("Clip", self.add_qdq_pair(x, context.output), low, high)]

    def _write_linear(self, context: KernelContext, x: ir.Value) -> ir.Value:
        """As Gemm, which adds the bias to the accumulator. MatMul and Add would round twice."""
        weight, op = context.constants[1], self.builder.op
        if _reads_accumulator(context) and not runs_in_float(context):
            return write_integer_product(self, context, x, weight)
        rows = op("Reshape", x, np.array([-1, weight.values.shape[1]]))
        constants = (self.add_constant(constant) for _, constant in sorted(context.constants.items()))
        y = op("Gemm", self.add_qdq_pair(rows, context.inputs[0]), *constants, transB=1)
        if not has_fused_function(context):
            y = self.add_qdq_pair(y, context.output)
        shape = op("Concat", op("Shape", x, end=-1), np.array([len(weight.values)]), axis=0)
        return op("Reshape", y, shape, allowzero=1)

    def _write_conv_transpose(self, context: KernelContext, x: ir.Value) -> ir.Value:
        """It has no integer kernel, so a Conv applies the flipped weights to the input with zeros inserted."""
        node, window, op = context.node, Window.from_node(context.node), self.builder.op
        batch, channels, *lengths = get_static_shape(x) or ()
        strides, spans = np.array(window.strides), np.array(window.spans)
        x = op("Reshape", x, np.array([batch * channels, *(n for length in lengths for n in (length, 1))]))
        gaps = [0, *(n for stride in window.strides for n in (0, stride - 1))]
        x = op("Pad", x, np.array([0] * len(gaps) + gaps))
        x = op("Reshape", x, np.array([batch, channels, *strides * lengths]))
        pads = np.array([spans - 1 - window.begins, spans - strides - window.ends])
        pads[1] += context.attributes.get("output_padding") or 0
        x = self.add_qdq_pair(op("Pad", x, np.pad(pads, [(0, 0), (2, 0)]).ravel()), context.inputs[0])
        rows = to_rows(node, context.constants[1].values)
        flipped = rows.reshape(len(rows), -1, math.prod(window.kernel))[..., ::-1]
        weight = replace(context.constants[1], values=flipped.reshape(len(rows), -1, *window.kernel))
        attributes = {"group": get_group_count(node), "dilations": list(window.dilations)}
        if _reads_accumulator(context):
            return write_integer_product(self, context, x, weight, **attributes)
        constants = (self.add_constant(constant) for _, constant in sorted((context.constants | {1: weight}).items()))
        return op("Conv", x, *constants, **attributes)

    def _order_addends(self, context: KernelContext, inputs: Inputs) -> Inputs:
        """QLinearAdd's rounding depends on the memory layout, unless its first operand has the output's shape."""
        addends = self.dequantize_constants(context, inputs)
        a, b, y = map(get_static_shape, (*addends, context.node.outputs[0]))
        if a is None or b is None or y is None or math.prod(y) <= 1:
            return addends
        first, second = (1, 0) if swaps_addends(a, b) else (0, 1)
        x = addends[first]
        if math.prod((a, b)[first]) < math.prod(y):
            x = self.add_qdq_pair(self.builder.op("Expand", x, np.array(y)), context.inputs[first])
        return [x, addends[second]]


def _reads_accumulator(context: KernelContext) -> bool:
    """Whether no QLinear operator computes this product."""
    return has_fused_function(context) or not is_8_bit(context)
