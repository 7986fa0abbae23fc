"""Converts the QLinear operators of ONNX and onnxruntime to the equivalent float operators.

Each function returns None for an unsupported form. Such a node is left unchanged, and onnxruntime computes it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.ir.annotations import SourceConstant, annotate, get_source_constant, get_source_parameters
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_attributes, get_constant, get_input, get_rank, get_static_shape, is_constant
from zooquant.ir.table import QuantizationParameters

STORAGE_DTYPES = ("int8", "uint8", "int16", "uint16")
PRODUCTS = ("QLinearConv", "QLinearMatMul", "QGemm")
BINARY_OPERATORS = ("QLinearAdd", "QLinearMul")
UNARY_OPERATORS = (
    "QLinearAveragePool",
    "QLinearGlobalAveragePool",
    "QLinearLeakyRelu",
    "QLinearSigmoid",
    "QLinearSoftmax",
)
QOPERATORS = (*PRODUCTS, *BINARY_OPERATORS, *UNARY_OPERATORS, "QLinearConcat")


def read_parameters(node: ir.Node, index: int, tensor: ir.Value | None) -> QuantizationParameters | None:
    """The parameters of `tensor` from the inputs at `index` and `index + 1`, if both are scalar constants."""
    scale, zero = get_constant(get_input(node, index)), get_constant(get_input(node, index + 1))
    zero = np.zeros(1) if get_input(node, index + 1) is None else zero
    dtype = tensor.dtype.numpy().name if tensor and tensor.dtype else ""
    if scale is None or zero is None or scale.size != 1 or dtype not in STORAGE_DTYPES or not 0 < scale.item() < np.inf:
        return None
    return QuantizationParameters(dtype, float(scale.item()), int(zero.item()))


def read_quantized_constant(node: ir.Node, index: int, axis: int) -> SourceConstant | None:
    """The quantized constant at input `index`, whose scale and zero point are the next two inputs."""
    operands = [get_input(node, index + offset) for offset in range(3)]
    values, scale, zero = map(get_constant, operands)
    if values is None or scale is None or (operands[2] and zero is None) or scale.ndim > 1:
        return None
    if node.attributes.get_int("block_size") or "int" not in values.dtype.name:
        return None
    values = values.astype(np.int8) if values.dtype.name.endswith("int4") else values
    stored = SourceConstant.from_axis(np.atleast_1d(values), scale, 0 if zero is None else zero, axis)
    return replace(stored, values=stored.values.reshape(values.shape))


def dequantize_operand(builder: Builder, node: ir.Node, index: int, axis: int = 0) -> ir.Value | None:
    """Dequantizes input `index`. If a QuantizeLinear with equal parameters produced it, returns that node's input."""
    x = node.inputs[index]
    if x is None or is_constant(x):
        stored = read_quantized_constant(node, index, axis)
        return builder.constant(stored) if stored else None
    if (quant := read_parameters(node, index + 1, x)) is None:
        return None
    if (real := get_float_source(x)) and get_source_parameters(real) == quant:
        return real
    return annotate(builder.op("DequantizeLinear", x, *to_parameter_inputs(quant)), quant)


def get_float_source(x: ir.Value | None) -> ir.Value | None:
    """The annotated float tensor from which a QuantizeLinear computes `x`."""
    node = x.producer() if x else None
    quant = read_parameters(node, 1, x) if node and node.op_type == "QuantizeLinear" else None
    return node.inputs[0] if node and quant and quant == get_source_parameters(node.inputs[0]) else None


def to_parameter_inputs(quant: QuantizationParameters) -> list[Any]:
    return [np.float32(quant.scale), np.array(quant.zero_point, quant.dtype)]


def get_data_indices(node: ir.Node) -> Sequence[int]:
    """The indices of the quantized inputs. Each is followed by its scale and its zero point."""
    if node.op_type == "QLinearConcat":
        return range(2, len(node.inputs), 3)
    return (
        (0, 3)
        if node.op_type in (*PRODUCTS, *BINARY_OPERATORS)
        else (0,) * (node.op_type in (*UNARY_OPERATORS, "DequantizeLinear"))
    )


def read_output_parameters(node: ir.Node) -> QuantizationParameters | None:
    index = {"QLinearConcat": 0, "QGemm": 7}.get(node.op_type, 3 if node.op_type in UNARY_OPERATORS else 6)
    return read_parameters(node, index, node.outputs[0])


def to_float_operator(builder: Builder, node: ir.Node) -> ir.Value | None:
    settings = get_attributes(node)
    along_rows = node.op_type == "QLinearConv" or settings.get("transB")
    inputs = [dequantize_operand(builder, node, index, 0 if along_rows else -1) for index in get_data_indices(node)]
    if not all(inputs) or settings.pop("channels_last", 0):
        return None
    if node.op_type in PRODUCTS and (bias := get_input(node, 6 if node.op_type == "QGemm" else 8)):
        quantized_bias, x, weight = get_constant(bias), get_source_parameters(inputs[0]), get_constant(node.inputs[4])
        if quantized_bias is None or x is None or weight is None or settings.get("alpha", 1) != 1:
            return None
        inputs.append(builder.constant(SourceConstant.from_axis(quantized_bias, np.float32(x.scale) * weight, axis=-1)))
    trailing_dims = (get_static_shape(inputs[0]) or (0, 0))[settings.get("axis", -1) :][1:]
    if (
        settings.pop("opset", 13) < 13 and np.prod(trailing_dims) != 1
    ):  # before opset 13, Softmax includes all later axes
        return None
    return builder.op(node.op_type.removeprefix("QLinear").removeprefix("Q"), *inputs, **settings)


def to_linear_layer(builder: Builder, node: ir.Node) -> ir.Value | None:
    """Rewrites a product with a quantized matrix for the integer kernel, with weights as [outputs, inputs]."""
    x, weight, bias, settings = node.inputs[0], get_input(node, 1), get_input(node, 2), get_attributes(node)
    is_plain_product = (settings.get("alpha", 1), settings.get("beta", 1), settings.get("transA", 0)) == (1, 1, 0)
    if (
        node.op_type not in ("Gemm", "MatMul")
        or not get_source_constant(weight)
        or get_rank(weight) != 2
        or not is_plain_product
    ):
        return None
    weight = weight if settings.get("transB") else builder.op("Transpose", weight, perm=[1, 0])
    units = (get_static_shape(weight) or ())[:1]
    if bias and get_static_shape(bias) == (1, *units):
        bias = builder.op("Reshape", bias, np.array(units))
    if get_rank(x) == 2 or node.op_type == "Gemm":
        return builder.op("Gemm", x, weight, *([bias] if bias else []), transB=1)
    return builder.op("Linear", x, weight, np.zeros(units, np.float32))
