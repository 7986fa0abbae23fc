"""Writes layers as ONNX operators between DequantizeLinear and QuantizeLinear nodes."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from zooquant.backends.onnx.coverage import is_irregular_pool
from zooquant.data.signature import Array
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_constant, get_name
from zooquant.ir.table import QuantizationParameters, QuantizedConstant
from zooquant.ir.weights import get_group_count, to_rows
from zooquant.simulator.registry import KernelContext

type Inputs = Sequence[ir.Value | None]


class QdqWriter:
    """Every 8-bit tensor is written as uint8: runtimes saturate on some int8 products, never on these."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def write_layer(self, context: KernelContext, inputs: Inputs) -> list[ir.Value]:
        """From the node's dequantized activations and float constants to the outputs, before their quantization."""
        outputs = self.write_node(context, inputs)
        return self.write_activation(context, outputs[0]) if context.activation else outputs

    def write_node(self, context: KernelContext, inputs: Inputs) -> list[ir.Value]:
        if context.node.op_type == "RoundToBytes":  # in integers, the static quantization replaces it
            return [self.builder.op("Identity", inputs[0])]
        if is_irregular_pool(context.node):
            inputs = [value and self.add_barrier(value) for value in inputs]
        return self.copy_node(context.node, self.dequantize_constants(context, inputs))

    def write_activation(self, context: KernelContext, x: ir.Value) -> list[ir.Value]:
        assert context.activation
        arrays = map(get_constant, context.activation.inputs[1:])
        constants = [None if array is None else self.builder.constant(array) for array in arrays]
        return self.copy_node(context.activation, [x, *constants])

    def prepare_float_node(self, node: ir.Node) -> None:
        """Adjusts, in place, a node that has no quantized operands of its own."""
        if is_irregular_pool(node) and (x := node.inputs[0]):
            node.replace_input_with(0, self.add_barrier(x))
        _remove_unit_dilations(node)

    def copy_node(self, node: ir.Node, inputs: Inputs) -> list[ir.Value]:
        outputs = [
            ir.Value(
                name=self.builder.make_unique_name(f"{get_name(value)}_result"), type=value.type, shape=value.shape
            )
            for value in node.outputs
        ]
        copy = ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs, name=node.name)
        self.builder.graph.append(copy)
        _remove_unit_dilations(copy)
        return outputs

    def add_barrier(self, x: ir.Value) -> ir.Value:
        """`x` unchanged, through two views that onnxruntime's optimizer neither removes nor moves anything across."""
        result = self.builder.op(
            "Reshape", self.builder.op("Flatten", x, axis=0), self.builder.op("Shape", x), allowzero=1
        )
        result.shape = x.shape
        return result

    def add_qdq_pair(self, x: ir.Value, parameters: QuantizationParameters) -> ir.Value:
        if parameters.bits == 32:  # QuantizeLinear has no such type
            scale = np.float32(parameters.scale)
            return self.builder.op("Mul", self.builder.op("Round", self.builder.op("Div", x, scale)), scale)
        operands = self.add_parameters(parameters)
        return self.builder.op("DequantizeLinear", self.builder.op("QuantizeLinear", x, *operands), *operands)

    def add_parameters(self, parameters: QuantizationParameters) -> list[ir.Value]:
        """The scale and the zero point."""
        zero_point = to_unsigned(np.array(parameters.zero_point, parameters.dtype))
        return [self.builder.constant(np.float32(parameters.scale)), self.builder.constant(zero_point)]

    def dequantize_constants(self, context: KernelContext, inputs: Inputs) -> list[ir.Value | None]:
        values = list(inputs)
        for index, constant in context.constants.items():
            is_transposed = index == 1 and context.node.op_type == "ConvTranspose" and constant.scale.size > 1
            values[index] = (
                self._add_transposed_weight(context.node, constant) if is_transposed else self.add_constant(constant)
            )
        return values

    def add_constant(self, constant: QuantizedConstant, axis: int = 0) -> ir.Value:
        values, scale = constant.values, constant.scale.astype(np.float32)
        if values.dtype == np.int64:  # DequantizeLinear has no int64; the dropped bits exceed float32 precision anyway
            divisor = 2.0 ** (np.frexp(values)[1] - 30).clip(0)
            values, scale = np.rint(values / divisor).astype(np.int32), (scale * divisor).astype(np.float32)
        arrays = [to_unsigned(values), scale, to_unsigned(np.full(scale.shape, constant.zero_point, values.dtype))]
        # Added directly, since the builder would fold it back into a float constant.
        result = ir.val(self.builder.make_unique_name(f"{self.builder.scope}_input"), ir.DataType.FLOAT, values.shape)
        inputs = list(map(self.builder.constant, arrays))
        self.builder.graph.append(
            ir.node("DequantizeLinear", inputs, {"axis": axis}, outputs=[result], name=result.name)
        )
        return result

    def _add_transposed_weight(self, node: ir.Node, weight: QuantizedConstant) -> ir.Value:
        """With several groups, the output channels of a ConvTranspose lie along no single axis."""
        group_count, shape, op = get_group_count(node), weight.values.shape, self.builder.op
        if group_count == 1:
            return self.add_constant(weight, axis=1)
        rows = self.add_constant(QuantizedConstant(to_rows(node, weight.values), weight.scale, weight.zero_point))
        blocks = op("Reshape", rows, np.array([group_count, shape[1], shape[0] // group_count, -1]))
        return op("Reshape", op("Transpose", blocks, perm=[0, 2, 1, 3]), np.array(shape))


def to_unsigned(values: Array) -> Array:
    return np.asarray(values.view(np.uint8) ^ 128) if values.dtype == np.int8 else values


def _remove_unit_dilations(node: ir.Node) -> None:
    """onnxruntime would copy the attribute to QLinearAveragePool, and then refuse the file."""
    if node.op_type == "AveragePool" and not is_irregular_pool(node):
        node.attributes.pop("dilations", None)
