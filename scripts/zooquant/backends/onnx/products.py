"""Products that no QLinear operator computes: those with a 16-bit operand or result, or with a fused function."""

from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from zooquant.backends.onnx.coverage import has_fused_function
from zooquant.backends.onnx.writer import QdqWriter, to_unsigned
from zooquant.ir.builder import Builder, Operand
from zooquant.ir.graph import get_constant
from zooquant.ir.table import QuantizationParameters, QuantizedConstant
from zooquant.ir.traits import CONVOLUTIONS, FULLY_CONNECTED
from zooquant.simulator.fusion import compute_accumulator_parameters
from zooquant.simulator.registry import KernelContext

MAX_STEP_COUNT = 2.0**17  # saturates every activation type


class BytePlane(NamedTuple):
    """One byte of each integer of an operand."""

    values: Operand
    zero_point: Operand
    multiplier: int


def write_integer_product(writer: QdqWriter, context: KernelContext, a: Any, b: Any, **attributes: Any) -> ir.Value:
    """ConvInteger or MatMulInteger, and the rescaling. `a` and `b` are dequantized values, or quantized constants."""
    op_type, builder, op = context.node.op_type, writer.builder, writer.builder.op
    is_wide, is_convolution = any(x.bits > 8 for x in context.inputs), op_type in CONVOLUTIONS
    b_scale = context.inputs[1].scale if op_type == "MatMul" else b.scale
    channel_shape = [-1, *[1] * (b.values.ndim - 2 if is_convolution else 0)]
    if op_type in FULLY_CONNECTED:
        b, attributes = replace(b, values=b.values.T), {}
    terms = []
    for left, right in product(_split_bytes(builder, a), _split_bytes(builder, b)):
        operands = left.values, right.values, left.zero_point, right.zero_point
        term = op("ConvInteger" if is_convolution else "MatMulInteger", *operands, **attributes)
        if is_wide:  # sums of up to 48 bits are exact in float64
            term = op("Mul", op("Cast", term, to=ir.DataType.DOUBLE), np.float64(left.multiplier * right.multiplier))
        terms.append(term)
    sums = op("Sum", *terms) if is_wide else terms[0]
    if bias := context.constants.get(2):
        sums = op("Add", sums, bias.values.reshape(channel_shape).astype(np.float64 if is_wide else np.int32))
    y = compute_accumulator_parameters(context) if has_fused_function(context) else context.output
    factor, _ = context.get_rescaling(is_wide).encode((context.inputs[0].scale, b_scale), y.scale)
    factor = factor.reshape(channel_shape if factor.size > 1 else ())
    if is_wide:
        steps = op("Cast", _round_half_away(builder, op("Mul", sums, factor)), to=ir.DataType.FLOAT)
    else:
        steps = op("Mul", op("Cast", sums, to=ir.DataType.FLOAT), factor)
    integers = op("QuantizeLinear", steps, *writer.add_parameters(QuantizationParameters(y.dtype, 1, y.zero_point)))
    return op("DequantizeLinear", integers, *writer.add_parameters(y))


def _split_bytes(builder: Builder, operand: ir.Value | QuantizedConstant) -> list[BytePlane]:
    values: Operand
    if isinstance(operand, QuantizedConstant):
        values = to_unsigned(operand.values)
        zero_point = to_unsigned(np.array(operand.zero_point, operand.values.dtype))
    else:
        dequantizer = operand.producer()
        assert dequantizer
        # Quantized again, so that the named tensor stays in the file, where verification reads it.
        values = builder.op("QuantizeLinear", operand, *dequantizer.inputs[1:])
        zero_point = np.asarray(get_constant(dequantizer.inputs[2]))
    if zero_point.dtype == np.uint8:
        return [BytePlane(values, zero_point, 1)]
    integers = builder.op("Cast", values, to=ir.DataType.INT32)
    planes = (builder.op(op_type, integers, np.int32(256)) for op_type in ("Div", "Mod"))
    return [
        BytePlane(builder.op("Cast", plane, to=ir.DataType.UINT8), np.uint8(zero_byte), multiplier)
        for plane, zero_byte, multiplier in zip(planes, divmod(int(zero_point), 256), (256, 1), strict=True)
    ]


def _round_half_away(builder: Builder, x: ir.Value) -> ir.Value:
    x = builder.op("Clip", x, np.float64(-MAX_STEP_COUNT), np.float64(MAX_STEP_COUNT))
    magnitude = builder.op("Floor", builder.op("Add", builder.op("Abs", x), np.float64(0.5)))
    return builder.op("Mul", magnitude, builder.op("Sign", x))
