"""The `onnx` target's Softmax against QLinearSoftmax, on enough values to meet quotients next to a tie."""

import numpy as np
import onnx
import pytest

from support import convert_onnx_text
from zooquant.backends.onnx.kernels import softmax_
from zooquant.ir.session import open_session
from zooquant.ir.table import QuantizationParameters
from zooquant.simulator.registry import KernelContext
from zooquant.targets import load_target


@pytest.mark.parametrize(("length", "input_scale"), [(3, 2.0**-2), (64, 2.0**-9), (197, 2.0**-8)])
def test_softmax_equals_onnxruntime(length, input_scale):
    x = np.random.default_rng(0).integers(0, 256, (600_000 // length, length), np.uint8)
    output_scale = 2.0**-14 if length > 3 else 2.0**-10  # a fine scale makes a last-bit error visible
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 13, "com.microsoft": 1]>
        graph (uint8[N, {length}] x) => (uint8[N, {length}] y)
        <float x_scale = {{{input_scale}}}, float y_scale = {{{output_scale}}}, uint8 zero = {{0}}>
        {{ y = com.microsoft.QLinearSoftmax<axis=-1, opset=13>(x, x_scale, zero, y_scale, zero) }}
    """)
    (expected,) = open_session(model.SerializeToString()).run(None, {"x": x})
    (node,) = convert_onnx_text(f"(float[1,{length}] x) => (y) {{ y = Softmax(x) }}")
    parameters = ([QuantizationParameters("uint8", scale)] for scale in (input_scale, output_scale))
    kernel = softmax_(KernelContext(node, None, load_target("onnx"), *parameters, {}))
    np.testing.assert_array_equal(kernel(x), expected)
