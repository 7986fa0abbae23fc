"""Fusion of elementwise chains into lookup tables."""

import numpy as np
import pytest

from support import convert_onnx_text, create_simulator, make_normal
from zooquant.simulator.executor import Simulator
from zooquant.simulator.schedule import fuse_elementwise_chains

TEXT = """(float[2,8,40] x, float[2,8,40] z) => (y) {
    gate = Tanh(x)
    product = Mul(x, gate)
    shifted = Sub(scalar, product)
    per_column = Add(shifted, vector)
    y = Add(per_column, z)
}"""


@pytest.mark.parametrize("target", ["tflite", "tflite-int16", "nnapi"])
@pytest.mark.parametrize("extra_outputs", [[], ["gate"]])
def test_chain_of_one_tensor_becomes_one_lookup(target, extra_outputs):
    feeds = {"x": make_normal(2, 8, 40, seed=1), "z": make_normal(2, 8, 40, seed=2)}
    graph = convert_onnx_text(TEXT, scalar=make_normal(1), vector=make_normal(40))
    simulator = Simulator(create_simulator(graph, target, [feeds]).model, ["y", *extra_outputs])
    steps = fuse_elementwise_chains(
        simulator.steps, simulator.constants, simulator.table.activations, set(simulator.outputs)
    )
    assert [step.outputs[0] for step in steps] == [*extra_outputs, "shifted", "per_column", "y"]
    unfused = simulator(feeds, keep_all=True)
    assert "product" in unfused
    np.testing.assert_equal(simulator(feeds), {key: unfused[key] for key in simulator.outputs})
