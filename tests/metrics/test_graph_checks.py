"""The parts of the verdict that depend on the graph."""

import numpy as np
import onnx_ir as ir
import pytest

from support import convert_onnx_text, create_simulator, make_normal, make_random_feeds, run_dequantized, write_samples
from zooquant.calibration.statistics import collect_statistics
from zooquant.config.calibration import QuantizationSettings
from zooquant.data.samples import Batch
from zooquant.evaluation.layers import compare_layers, is_quantized, summarize_layers
from zooquant.evaluation.macs import count_node_macs
from zooquant.ir.runner import FloatRunner
from zooquant.quantization.pipeline import quantize_graph
from zooquant.simulator.executor import Simulator
from zooquant.targets import load_target


def measure_layers(graph):
    feeds = [make_random_feeds(graph, seed) for seed in range(4)]
    simulator = create_simulator(graph, "onnx", feeds)
    return simulator, compare_layers(graph, simulator, [Batch(each, [None], 1) for each in feeds])


@pytest.mark.parametrize(("tail", "integer_macs"), [("y = Relu(z)", 0), ("y = MatMul(z, v)", 2 * 5 * 5)])
def test_products_in_a_branch_that_is_not_inlined_count_as_float(tail, integer_macs):
    branch = "{0} () => (float[2,5] {0}_y) {{ {0}_w = RandomUniformLike<seed=1.0>(w) {0}_y = MatMul(x, {0}_w) }}"
    text = f"""(float[2,3] x) => (y) {{
        total = ReduceSum<keepdims=0>(x)
        positive = Greater(total, zero)
        z = If(positive) <then_branch = {branch.format("first")}, else_branch = {branch.format("second")}>
        {tail}
    }}"""
    simulator, layers = measure_layers(convert_onnx_text(text, w=make_normal(3, 5), v=make_normal(5, 5), zero=0.0))
    row = summarize_layers(layers)
    assert row["macs"] == 2 * 3 * 5 + integer_macs
    assert row["integer_mac_share"] == pytest.approx(integer_macs / row["macs"])
    assert is_quantized(simulator, layers) == bool(integer_macs)


@pytest.mark.parametrize(
    ("operator", "attributes", "inputs", "output", "expected"),
    [
        ("FusedMatMul", {"transA": 1}, [(2, 7, 3), (7, 5)], (2, 3, 5), 2 * 3 * 7 * 5),
        ("MatMulNBits", {"K": 32, "N": 5}, [(3, 32), (5, 1, 16)], (3, 5), 3 * 32 * 5),
        ("FusedConv", {}, [(1, 3, 6, 6), (4, 3, 3, 3)], (1, 4, 4, 4), 64 * 27),
        ("Attention", {}, [(1, 6, 8), (8, 24)], (1, 6, 8), 6 * 8 * 24 + 2 * 6 * 6 * 8),
        ("MultiHeadAttention", {}, [(1, 6, 8), (1, 9, 8), (1, 9, 8)], (1, 6, 8), 2 * 6 * 9 * 8),
    ],
)
def test_contrib_operators_have_macs(operator, attributes, inputs, output, expected):
    assert count_node_macs(ir.node(operator, [], attributes, domain="com.microsoft"), inputs, output) == expected


def test_changed_topk_order_is_named():
    text = """(float[300,6] x) => (y) {
        logits = MatMul(x, w)
        scaled = ReduceMax<keepdims=0>(logits, axes)
        best, order = TopK(scaled, count)
        rows = Gather(x, order)
        y = MatMul(rows, w)
    }"""
    _, layers = measure_layers(convert_onnx_text(text, count=[40], axes=[1], w=make_normal(6, 3)))
    assert summarize_layers(layers)["advice"].startswith("the TopK that computes 'order' selects rows in another order")


def test_precision_search_recovers_a_lost_part(tmp_path):
    weights = make_normal(8, 6) * np.float32([400, 400, 400, 400, 1, 1])
    graph = convert_onnx_text("(float[1,16,8] x) => (y) { y = MatMul(x, w) }", w=weights)
    feeds, target = [make_random_feeds(graph, seed) for seed in range(12)], load_target("onnx")
    samples, expected, errors = write_samples(feeds, tmp_path), FloatRunner(graph)(feeds[0])["y"], {}
    for precision in (None, "auto"):
        clone = graph.clone()
        method = QuantizationSettings(method="minmax", precision=precision)
        model = quantize_graph(clone, collect_statistics(clone, samples.iter_batches()), samples, method, target)
        errors[precision] = (run_dequantized(Simulator(model), feeds[0])["y"] - expected)[..., 4:].std()
    assert errors["auto"] < 0.1 and errors[None] > 1
