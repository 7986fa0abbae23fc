"""Tensors that 8 bits cannot hold, under default settings. Every model starts with the product `h` of `x` and weights."""

import numpy as np
import pytest

from support import convert_onnx_text, list_op_types, make_normal, run_dequantized
from tflite_files import assert_equal_in_runtime, quantize
from zooquant.ir.runner import FloatRunner
from zooquant.ir.weights import is_product
from zooquant.metrics.tensors import Difference
from zooquant.quantization.widening import search
from zooquant.simulator.executor import Simulator

TARGETS = ["tflite", "onnx", "cv18xx"]
IS_BOX = np.arange(8) < 4
CONSTANTS = {
    "w": make_normal(8, 8) / 3,
    "v": make_normal(8, 8, seed=1) / 3,
    "gain": np.linspace(0.5, 1.5, 8),
    "is_box": IS_BOX,
    "sizes": np.where(IS_BOX, 640.0, 1.0),
    "offsets": np.where(IS_BOX, 0.0, -7.0),
    "row_gains": np.where(np.arange(12) == 0, 6.0, 1.0).reshape(12, 1),
    "box_indices": np.moveaxis(np.indices((1, 12, 4)), 0, -1),
    "table": make_normal(41),
    "is_future": np.triu(np.ones((12, 8), bool), 1),
    **{"size": 640.0, "one": 1.0, "twenty": 20.0, "epsilon": 1e-6, "lowest": -3.4e38, "highest": 1e9},
    **{"zero": [0], "two": [2], "four": [4], "eight": [8], "right": [0, 0, 0, 0, 0, 4], "left": [0, 0, 4, 0, 0, 0]},
}
HEAD = "s = Sigmoid(h) p = Mul(s, size) b = Slice(p, zero, four, two) c = Slice(s, four, eight, two)"
JOINED_SCORES = {
    "concat": f"{HEAD} y = Concat<axis=2>(b, c)",
    "where": "s = Sigmoid(h) p = Mul(s, size) y = Where(is_box, p, s)",
    "scatter": f"{HEAD} y = ScatterND(s, box_indices, b)",
    "padded_sum": f"{HEAD} d = Pad(b, right) e = Pad(c, left) y = Add(d, e)",
    "scaled_columns": "s = Sigmoid(h) y = Mul(s, sizes)",
    "logits": "s = Sigmoid(h) p = Mul(s, size) b = Slice(p, zero, four, two) l = MatMul(x, v) y = Concat<axis=2>(b, l)",
}
# Each has the least SQNR that it must reach. `t` is a second input, uniform from 0 to 1.
SENSITIVE_FUNCTIONS = {
    "angle": ("a = Mul(t, twenty) b = Mul(a, gain) c = Sin(b) y = Mul(h, c)", 19),
    "lookup": (
        "a = Mul(t, twenty) b = Round(a) d = Min(b, twenty) n = Relu(d) c = Add(n, twenty) i = Cast<to=7>(c) e = Gather(table, i) y = Add(e, h)",
        10,
    ),
    "log_power": ("a = Mul(t, t) b = Mul(a, a) c = Add(b, epsilon) e = Log(c) y = Add(e, h)", 30),
    "reciprocal_norm": (
        "g = Mul(h, row_gains) a = Mul(g, g) b = ReduceMean(a, two) c = Sqrt(b) d = Reciprocal(c) e = Mul(g, d) y = MatMul(e, v)",
        26,
    ),
    "masked_maximum": ("m = Where(is_future, lowest, h) r = Transpose<perm=[0,2,1]>(m) y = ReduceMax(r, two)", 30),
    "masked_minimum": ("m = Where(is_future, highest, h) y = ReduceMin(m, two)", 30),
    "masked_exponential": ("m = Where(is_future, lowest, h) y = Sigmoid(m)", 30),
}


def build_graph(body):
    inputs = "float[1,12,8] x" + ", float[1,12,8] t" * ("(t," in body)
    constants = {key: value for key, value in CONSTANTS.items() if key in body or key == "w"}
    return convert_onnx_text(f"({inputs}) => (y) {{ h = MatMul(x, w) {body} }}", **constants)


def run_both(graph, target):
    """Returns the float and the quantized outputs, after checking the products' width and the exported file."""
    random = np.random.default_rng(0)
    draws = ({"x": make_normal(1, 12, 8, seed=seed), "t": random.random((1, 12, 8), "f")} for seed in range(12))
    feeds = [{value.name: draw[value.name] for value in graph.inputs} for draw in draws]
    model = quantize(graph, target, feeds, "auto")
    simulator = Simulator(model)
    assert {step.bits for step in simulator.steps if is_product(step.layer.node)} == {8}
    if target == "tflite":
        assert_equal_in_runtime(model, feeds[0])
    runners = FloatRunner(graph), lambda sample: run_dequantized(simulator, sample)
    return [np.array([run(sample)["y"] for sample in feeds]) for run in runners]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", JOINED_SCORES)
def test_scores_beside_boxes_keep_their_precision(name, target):
    expected, actual = run_both(build_graph(JOINED_SCORES[name]), target)
    assert Difference.between(expected[..., 4:], actual[..., 4:]).sqnr_db > 33


def test_ranges_before_a_join_cover_the_scores():
    """The scores' logits lie far below those of the boxes, whose error alone would let the range clip them."""
    graph = build_graph("l = Add(h, offsets) s = Sigmoid(l) p = Mul(s, size) y = Where(is_box, p, s)")
    expected, actual = run_both(graph, "tflite")
    assert Difference.between(expected[..., 4:], actual[..., 4:]).sqnr_db > 28


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", SENSITIVE_FUNCTIONS)
def test_sensitive_functions_stay_accurate(name, target):
    body, min_sqnr_db = SENSITIVE_FUNCTIONS[name]
    assert Difference.between(*run_both(build_graph(body), target)).sqnr_db > min_sqnr_db


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("index", ["i = ArgMax<axis=2>(h) f = Cast<to=1>(i)", "m = ReduceMax(h, two) f = Floor(m)"])
def test_an_index_beside_scores_is_an_exact_integer(index, target):
    body = f"{index} n = Add(f, one) s = Sigmoid(h) c = Concat<axis=2>(n, s) y = Transpose<perm=[0,2,1]>(c)"
    expected, actual = (y[:, :, 0] for y in run_both(build_graph(body), target))
    np.testing.assert_equal(actual, np.rint(actual))
    assert np.mean(actual == expected) > 0.9


def test_int16_is_preferred_where_it_suffices():
    graph = convert_onnx_text(
        "(float[1,12,8] x) => (y) { h = MatMul(x, w) s = Sigmoid(h) y = Mul(s, sizes) }",
        w=CONSTANTS["w"],
        sizes=np.where(IS_BOX, 24.0, 1.0),
    )
    steps = Simulator(quantize(graph, "tflite")).steps
    assert all(step.bits for step in steps) and (steps[0].bits, steps[-1].bits) == (8, 16)


def test_a_plain_network_is_not_simulated(monkeypatch):
    monkeypatch.delattr(search, "_Trials")
    graph = build_graph("a = HardSwish(h) b = Sigmoid(a) c = Mul(a, b) d = Add(c, h) y = MatMul(d, v)")
    for target in TARGETS:
        assert {item.bits for item in quantize(graph, target).table.activations.values()} == {8}


def test_a_rounded_coordinate_stays_within_its_tensor():
    body = "a = Mul(t, forty) b = Floor(a) i = Cast<to=7>(b) j = Add(i, step) e = Gather(table, j) y = Add(e, t)"
    graph = convert_onnx_text(
        f"(float[4] x) => (y) {{ t = Sigmoid(x) {body} }}", forty=40.0, step=1, table=CONSTANTS["table"]
    )
    feeds = {"x": np.float32([-1, 0, 1, 9])}
    y = run_dequantized(Simulator(quantize(graph, "cv18xx", [feeds])), feeds)["y"]
    assert y[3] == pytest.approx(CONSTANTS["table"][40] + 1, abs=0.05)


@pytest.mark.parametrize(("fill", "is_folded"), [(-np.inf, True), (-3.4e38, True), (0.0, False)])
def test_padding_with_the_lowest_float_becomes_part_of_the_pool(fill, is_folded):
    text = "(float[1,2,5,5] x) => (y) { p = Pad(x, pads, fill) y = MaxPool<kernel_shape=[3,3], strides=[2,2]>(p) }"
    graph = convert_onnx_text(text, pads=[0, 0, 1, 0, 0, 0, 1, 2], fill=fill)
    assert ("Pad" not in list_op_types(graph)) == is_folded
