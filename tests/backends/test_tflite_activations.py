"""Activation functions equal each runtime on every input value, at scales from 1e-3 to 1e3 times the usual one."""

import os

import numpy as np
import pytest

from support import compute_min_sqnr, convert_onnx_text
from tflite_files import assert_equal_in_runtime, quantize
from zooquant.ir.builder import Builder
from zooquant.ir.graph import create_graph
from zooquant.simulator.executor import Simulator

RANGE_COUNT = 40 if os.environ.get("ZOOQUANT_THOROUGH") else 5
FUNCTIONS = ["Abs", "Elu", "Exp", "Gelu", "HardSwish", "LeakyRelu", "Log", "Rsqrt", "Sigmoid", "Sqrt", "Tanh"]


def make_ramp(low, high, count):
    return np.linspace(low, high, count, dtype=np.float32)[None]


@pytest.mark.parametrize("precision", ["int8", "int16"])
@pytest.mark.parametrize("target", ["tflite", "tflite-micro"])
@pytest.mark.parametrize("op_type", FUNCTIONS)
def test_every_input_value(op_type, target, precision):
    random, count = np.random.default_rng(0), 2 ** int(precision.removeprefix("int"))
    builder = Builder(create_graph())
    builder.graph.outputs.append(builder.op(op_type, builder.add_input("x", "float32", (1, count))))
    overrides = [
        {"tensor": value.name, "precision": precision} for value in (*builder.graph.inputs, *builder.graph.outputs)
    ]
    for high in np.geomspace(0.004, 40 if op_type == "Exp" else 4000, RANGE_COUNT) * random.uniform(1, 2, RANGE_COUNT):
        low = high * (1e-3 if op_type in ("Log", "Rsqrt", "Sqrt") else -random.uniform(0.1, 2))
        feeds = {"x": make_ramp(low, high, count)}
        assert_equal_in_runtime(quantize(builder.graph, target, [feeds], overrides=overrides), feeds)


def test_an_int16_exp_whose_table_overflows():
    graph, feeds = convert_onnx_text("(float[1,999] x) => (y) { y = Exp(x) }"), {"x": make_ramp(-9000, 0, 999)}
    assert_equal_in_runtime(quantize(graph, "tflite-int16", [feeds]), feeds)


@pytest.mark.parametrize("op_type", ["Elu", "Softplus"])
def test_a_decomposed_function_stays_accurate_over_a_wide_range(op_type):
    graph, feeds = convert_onnx_text(f"(float[1,999] x) => (y) {{ y = {op_type}(x) }}"), {"x": make_ramp(-900, 5, 999)}
    assert compute_min_sqnr(graph, Simulator(quantize(graph, "tflite-int16", [feeds])), feeds) > 30
