"""Fourier transforms, with complex tensors as pairs of real ones."""

import onnx_ir as ir

from zooquant.frontends.tflite.common import OPERATORS, get_int_list, get_shape, to_int64
from zooquant.ir.builder import Builder


@OPERATORS.register("RFFT2D")
def convert_rfft_2d(builder: Builder, x: ir.Value, lengths: ir.Value) -> list[ir.Value]:
    """Returns the real and imaginary parts, which ONNX stacks on the last axis."""
    height, width = get_int_list(lengths)
    spectrum = builder.op("DFT", builder.op("Unsqueeze", x, to_int64([-1])), to_int64(width), to_int64(-2), onesided=1)
    if (height, get_shape(x)[-2]) != (1, 1):
        spectrum = builder.op("DFT", spectrum, to_int64(height), to_int64(-3))
    return [builder.op("Gather", spectrum, to_int64(part), axis=-1) for part in (0, 1)]


@OPERATORS.register("COMPLEX_ABS")
def convert_complex_abs(builder: Builder, real: ir.Value, imaginary: ir.Value) -> ir.Value:
    return builder.op("Sqrt", builder.op("Add", builder.op("Mul", real, real), builder.op("Mul", imaginary, imaginary)))


OPERATORS.update(REAL=lambda builder, real, _: real, IMAG=lambda builder, _, imaginary: imaginary)
