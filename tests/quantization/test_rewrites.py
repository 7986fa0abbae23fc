"""The rewrites that add operators: each keeps the float function, lowers the noise, and runs in the real runtime."""

import numpy as np
import pytest
from onnx import save

from support import compute_min_sqnr, convert_onnx_text, make_normal, make_random_feeds, parse_onnx_model
from tflite_files import assert_equal_in_runtime, quantize
from zooquant.backends.onnx.qdq import build_qdq_model
from zooquant.backends.tflite.writer import write_model
from zooquant.config.source import ModelSource
from zooquant.data.samples import Batch
from zooquant.evaluation.layers import compare_layers, summarize_layers
from zooquant.frontends import convert_model
from zooquant.ir.files import save_model
from zooquant.ir.runner import FloatRunner
from zooquant.ir.session import open_session
from zooquant.simulator.executor import Simulator

SIZES = np.float32([40, 20, *[0.2] * 14])
"""Of the channels; the next layer's weights give each channel the same importance."""


def build_convolutions(activation):
    text = f"(float[1,3,8,8] x) => (y) {{ a = Conv(x, u) {activation} y = Conv(b, w) }}"
    u, w = make_normal(16, 3, 1, 1) * SIZES[:, None, None, None], make_normal(4, 16, 1, 1) / SIZES[:, None, None]
    return convert_onnx_text(text, u=u, w=w)


def build_perceptron():
    text = "(float[1,12,8] x) => (y) { a = MatMul(x, u) b = Gelu(a) y = MatMul(b, w) }"
    return convert_onnx_text(text, u=make_normal(8, 16) * SIZES, w=make_normal(16, 4) / SIZES[:, None])


def build_residual_block():
    """The layer norm's output feeds both a product and the next sum."""
    text = """(float[1,12,16] x) => (y) { h = MatMul(x, u) s = Add(h, offsets) n = LayerNormalization(s, g)
        p = MatMul(n, v) t = Add(p, n) m = LayerNormalization(t, g) y = MatMul(m, w) }"""
    offsets = np.zeros((1, 12, 16), np.float32)
    offsets[0, 0, 0] = 400
    weights = {key: make_normal(16, 16, seed=seed) / 4 for seed, key in enumerate("uvw")}
    return convert_onnx_text(text, offsets=offsets, g=np.ones(16), **weights)


def build_attention():
    """Most rows are nearly uniform, and the first has one large probability."""
    text = "(float[1,6,400] x, float[1,400,8] v) => (y) { s = Mul(x, gains) p = Softmax(s) y = MatMul(p, v) }"
    gains = np.full((1, 6, 400), 0.5, np.float32)
    gains[0, 0, 0] = 3
    return convert_onnx_text(text, gains=gains)


def build_heads():
    """The channels of the values differ in size within each of two heads, and between them."""
    text = """(float[1,6,8] x, float[1,2,6,6] s) => (y) {
        split = Constant<value_ints=[1,6,2,8]>() merged = Constant<value_ints=[1,6,16]>()
        a = MatMul(x, u) r = Reshape(a, split) b = Transpose<perm=[0,2,1,3]>(r) q = Softmax(s) h = MatMul(q, b)
        t = Transpose<perm=[0,2,1,3]>(h) n = Reshape(t, merged) y = MatMul(n, w) }"""
    return convert_onnx_text(text, u=make_normal(8, 16) * SIZES, w=make_normal(16, 4) / SIZES[:, None])


def make_feeds(graph, seeds):
    return [make_random_feeds(graph, seed) for seed in seeds]


def compute_unseen_sqnr(graph, model):
    return np.median([compute_min_sqnr(graph, Simulator(model), feeds) for feeds in make_feeds(graph, range(50, 55))])


def assert_runs_in_runtime(model, feeds, directory):
    if model.target.name != "onnx":
        return assert_equal_in_runtime(model, feeds)
    save_model(build_qdq_model(model), directory / "model.onnx")
    simulator = Simulator(model)
    actual = open_session(str(directory / "model.onnx")).run(["y"], feeds)[0]
    return np.testing.assert_array_equal(actual, simulator.dequantize("y", simulator(feeds)["y"]))


GRAPHS = {
    "hard_swish": lambda: build_convolutions("b = HardSwish(a)"),
    "swish": lambda: build_convolutions("s = Sigmoid(a) b = Mul(a, s)"),
    "gelu": build_perceptron,
    "residual": build_residual_block,
    "attention": build_attention,
}


@pytest.mark.parametrize("target", ["tflite", "onnx"])
@pytest.mark.parametrize("name", GRAPHS)
def test_a_rewrite_lowers_the_noise_with_8_bit_products(name, target, tmp_path):
    graph = GRAPHS[name]()
    feeds = make_feeds(graph, range(20))
    model = quantize(graph, target, feeds, "auto")
    narrow = quantize(graph, target, feeds, "auto", overrides=[{"tensor": "*", "precision": "int8"}])
    assert compute_unseen_sqnr(graph, model) > compute_unseen_sqnr(graph, narrow) + 5
    np.testing.assert_allclose(FloatRunner(model.graph)(feeds[0])["y"], FloatRunner(graph)(feeds[0])["y"], atol=2e-4)
    rows = compare_layers(graph, Simulator(model), [Batch(feeds[0], [None], 1)])
    assert summarize_layers(rows)["wide_mac_share"] == 0
    assert min([99, *(row["sqnr_db"] for row in rows if row["tensor"] in ("b", "h", "n", "p"))]) > 10
    assert_runs_in_runtime(model, feeds[0], tmp_path)


@pytest.mark.parametrize("limit", [0, 1, 2])
def test_a_target_limits_the_gate_adapters(limit):
    text = """(float[1,3,8,8] x) => (y) { a = Conv(x, u) b = HardSwish(a) c = Conv(b, w)
        d = Conv(x, v) e = HardSwish(d) f = Conv(e, w) y = Add(c, f) }"""
    sizes = SIZES[:, None, None, None]
    u, v, w = make_normal(16, 3, 1, 1) * sizes, make_normal(16, 3, 1, 1, seed=1) * sizes / 8, make_normal(4, 16, 1, 1)
    graph = convert_onnx_text(text, u=u, v=v, w=w / sizes[:, 0])
    updates = {"max_gate_adapters": {"HardSwish": limit}}
    model = quantize(graph, "tflite", make_feeds(graph, range(20)), "auto", target_updates=updates)
    remaining = [node.outputs[0].name for node in model.graph if node.op_type == "HardSwish"]
    assert remaining == ["b", "e"][limit:]  # the noisier one is replaced first


@pytest.mark.parametrize("target", ["tflite", "cv18xx"])
def test_equalization_passes_through_attention_heads(target):
    graph = build_heads()
    feeds = make_feeds(graph, range(20))
    model, plain = (quantize(graph, target, feeds, method) for method in ("auto", "minmax"))
    assert compute_unseen_sqnr(graph, model) > compute_unseen_sqnr(graph, plain) + 15
    np.testing.assert_allclose(FloatRunner(model.graph)(feeds[0])["y"], FloatRunner(graph)(feeds[0])["y"], atol=2e-4)
    rows = compare_layers(graph, Simulator(model), [Batch(feeds[0], [None], 1)])
    assert min(row["sqnr_db"] for row in rows) > 25


@pytest.mark.parametrize("target", ["cv18xx", "dpico-int8", "nnapi"])
def test_a_target_without_adds_operators_keeps_its_operators(target):
    graph = GRAPHS["hard_swish"]()
    model = quantize(graph, target, make_feeds(graph, range(10)), "auto")
    assert [node.op_type for node in model.graph if node.op_type != "Identity"].count("Conv") == 2


@pytest.mark.parametrize("target", ["tflite", "tflite-micro", "onnx"])
@pytest.mark.parametrize("is_tied", [True, False])
def test_an_embedding_table_takes_one_byte_per_value_and_is_stored_once(is_tied, target, tmp_path):
    table = make_normal(1000, 64) * np.geomspace(0.1, 10, 1000, dtype=np.float32)[:, None]
    text = """(int64[1,6] x) => (y) { e = Gather(table, x) n = LayerNormalization(e, g) y = MatMul(n, w) }"""
    head = table.T if is_tied else make_normal(64, 1000, seed=1)
    save(parse_onnx_model(text, table=table, g=np.ones(64), w=head), tmp_path / "source.onnx")
    graph = convert_model(ModelSource(model=str(tmp_path / "source.onnx"))).graph
    feeds = [{"x": x} for x in np.random.default_rng(0).integers(0, 1000, (10, 1, 6))]
    model = quantize(graph, target, feeds, "auto")
    expected = table[feeds[0]["x"]]
    errors = FloatRunner(model.graph, ["e"])(feeds[0])["e"] - expected
    assert (np.abs(errors) < np.abs(expected).max(-1, keepdims=True) / 100).all()
    assert_runs_in_runtime(model, feeds[0], tmp_path)
    byte_count = (tmp_path / "model.onnx").stat().st_size if target == "onnx" else len(write_model(model).content)
    weight_bytes = summarize_layers(compare_layers(graph, Simulator(model), [Batch(feeds[0], [None], 1)]))[
        "weight_bytes"
    ]
    assert byte_count // table.size == weight_bytes // table.size == (1 if is_tied else 2)


@pytest.mark.parametrize(("target", "head"), [("tflite", "MatMul"), ("onnx", "MatMul"), ("tflite", "Gemm")])
def test_logits_keep_their_differences_beside_a_large_common_offset(target, head, tmp_path):
    table = make_normal(1000, 64) + 40 * make_normal(64, seed=1)
    product = "y = MatMul(n, w)" if head == "MatMul" else "f = Flatten<axis=2>(n) p = Gemm(f, w) y = Reshape(p, shape)"
    text = f"""(int64[1,6] x) => (y) {{ shape = Constant<value_ints=[1,6,1000]>() e = Gather(table, x) c = Sub(e, mean)
        n = LayerNormalization(c, g) {product} }}"""
    source = parse_onnx_model(text, table=table, mean=table.mean(0), g=np.ones(64), w=table.T)
    save(source, tmp_path / "source.onnx")
    graph = convert_model(ModelSource(model=str(tmp_path / "source.onnx"))).graph
    *feeds, unseen = [{"x": x} for x in np.random.default_rng(0).integers(0, 1000, (21, 1, 6))]
    simulator = Simulator(model := quantize(graph, target, feeds, "auto"))
    expected, actual = FloatRunner(graph)(feeds[0])["y"], simulator.dequantize("y", simulator(feeds[0])["y"])
    assert (actual - expected).var(-1).mean() < expected.var(-1).mean() / 500
    summary = summarize_layers(compare_layers(graph, simulator, [Batch(unseen, [None], 1)]))
    assert (summary["weight_bytes"] // table.size, summary["wide_mac_share"]) == (1, 0)
    assert_runs_in_runtime(model, unseen, tmp_path)


@pytest.mark.parametrize("selector", [{"layer": "y"}, {"operator": "Linear"}])
def test_an_override_reaches_a_layer_whose_outputs_have_a_large_offset(selector):
    graph = convert_onnx_text("(float[1,6,8] x) => (y) { y = MatMul(x, w) }", w=make_normal(8, 256) + 10)
    model = quantize(graph, "onnx", make_feeds(graph, range(10)), "auto", overrides=[selector | {"weight_bits": 4}])
    (weight,) = [constant.values for constant in model.table.constants.values() if constant.values.size == 8 * 256]
    assert np.abs(weight).max() == 7


def test_a_decomposed_layer_norm_is_accurate_beside_a_row_with_one_huge_value():
    graph = convert_onnx_text("(float[1,8,768] x) => (y) { y = LayerNormalization(x, g) }", g=np.ones(768))
    feeds = make_feeds(graph, range(4))
    for feed in feeds:
        feed["x"][0, :, 1], feed["x"][0, 0, 0] = 30, 1000
    assert compute_min_sqnr(graph, Simulator(quantize(graph, "tflite-int16", feeds[1:])), feeds[0]) > 30
