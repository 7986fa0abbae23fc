"""Spectral operators. A complex tensor has a trailing (real, imaginary) axis, and only these operators accept one."""

import onnx_ir as ir

from zooquant.frontends.tensorflow.common import OPERATORS
from zooquant.frontends.tflite import OPERATORS as TFLITE
from zooquant.frontends.tflite.common import get_int_list, to_int64
from zooquant.ir.builder import Builder

OPERATORS.update({key: TFLITE[key] for key in ("AudioSpectrogram", "Mfcc")})


@OPERATORS.register("RFFT")
def convert_rfft(builder: Builder, x: ir.Value, length: ir.Value, *, Tcomplex: str = "") -> ir.Value:
    return builder.op(
        "DFT", builder.op("Unsqueeze", x, to_int64([-1])), to_int64(get_int_list(length)[0]), to_int64(-2), onesided=1
    )


@OPERATORS.register("ComplexAbs")
def convert_complex_abs(builder: Builder, x: ir.Value, *, T: str = "") -> ir.Value:
    return builder.op("ReduceL2", x, to_int64([-1]), keepdims=0)


@OPERATORS.register("Real")
def convert_real(builder: Builder, x: ir.Value, *, T: str = "") -> ir.Value:
    return builder.op("Gather", x, to_int64(0), axis=-1)


@OPERATORS.register("Imag")
def convert_imaginary(builder: Builder, x: ir.Value, *, T: str = "") -> ir.Value:
    return builder.op("Gather", x, to_int64(1), axis=-1)
