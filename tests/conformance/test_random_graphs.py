"""On small random graphs: conversion preserves the outputs, each integer step stays near float, and replay is exact."""

import os

import numpy as np
from hypothesis import given, note, settings
from hypothesis import strategies as st

from random_graphs import graphs
from support import assert_replay_is_exact, convert_onnx_text, create_simulator, make_random_feeds
from zooquant.ir.graph import get_name, is_constant, iter_inputs
from zooquant.ir.runner import create_node_runner
from zooquant.targets import BUILT_IN

EXAMPLES = 1500 if os.environ.get("ZOOQUANT_THOROUGH") else 100


@settings(max_examples=EXAMPLES)
@given(
    graphs(), st.sampled_from([11, 13, 17, 21, 23]), st.sampled_from(sorted(p.stem for p in BUILT_IN.glob("*/*.yaml")))
)
def test_a_random_graph(example, opset, target):
    graph = convert_onnx_text(example[0], opset, **example[1])  # checked against onnxruntime
    feeds = make_random_feeds(graph)
    simulator = create_simulator(graph, target, [feeds])
    real = {key: simulator.dequantize(key, tensor) for key, tensor in simulator(feeds, keep_all=True).items()}
    for step in simulator.steps:
        tensors = dict(real)
        for node in filter(None, (step.layer.node, step.layer.activation)):
            tensors |= create_node_runner(node)(tensors)
        operands = [
            value.const_value.numpy() if is_constant(value) else real[get_name(value)]
            for value in iter_inputs(step.layer.node)
        ]
        for key in step.outputs:
            note(f"{step.layer.node}")
            expected, quant = tensors[key], simulator.table.activations.get(key)
            expected = expected.clip(*quant.dequantize(np.array(quant.limits))) if quant else expected
            # The step's own rounding, and that of its constants.
            sizes = [np.abs(x).max() for x in operands if x.dtype.kind == "f"]
            scale = max(np.abs(expected).max(), *sizes, np.prod(sizes[:2]))
            tolerance = 2 * (quant.scale if quant else 0) + scale * (
                0.03 if simulator.target.weights.bits == 8 else 0.4
            )
            np.testing.assert_allclose(real[key], expected, rtol=0, atol=tolerance + 1e-6, strict=True)
    assert_replay_is_exact(simulator, [make_random_feeds(graph, seed) for seed in range(4)])
