"""Files from onnxruntime's own quantizer, against onnxruntime with kernels that do not saturate."""

import numpy as np
import onnx
import pytest

from support import (
    convert_onnx_text,
    create_simulator,
    list_op_types,
    load_reference,
    make_normal,
    parse_onnx_model,
    run_dequantized,
)
from zooquant import frontends
from zooquant.config.source import ModelSource
from zooquant.ir.annotations import extract_table
from zooquant.ir.runner import FloatRunner
from zooquant.ir.session import open_session
from zooquant.ir.weights import has_weights
from zooquant.lowering import assemble_model
from zooquant.metrics.tensors import Difference
from zooquant.simulator.executor import Simulator
from zooquant.targets import load_target

NETWORK = """(float[1,3,12,12] x) => (y, scores) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1) b = Relu(a)
    c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
    d = Conv<group = 8, pads = [1, 1, 1, 1]>(c, w2) e = Clip(d, zero, six)
    f = Add(c, e) g = Relu(f)
    h = GlobalAveragePool(g) i = Conv(h, w3) j = Sigmoid(i) k = Mul(g, j)
    l = LeakyRelu<alpha = 0.1>(i) m = Mul(l, e)
    n = Concat<axis = 1>(k, m) o = AveragePool<kernel_shape = [3, 3], strides = [3, 3]>(n)
    p = Reshape(o, rows) q = Transpose<perm = [0, 2, 1]>(p) r = MatMul(q, w4) y = Add(r, b4)
    s = Flatten(o) t = Gemm(s, w5, b5) scores = Softmax(t)
}"""
WEIGHTS = {
    "w1": make_normal(8, 3, 3, 3) / 3, "b1": make_normal(8), "w2": make_normal(8, 1, 3, 3) / 2, "w3": make_normal(8, 8, 1, 1) / 9,
    "w4": make_normal(16, 5), "b4": make_normal(5), "w5": make_normal(64, 6) / 30, "b5": make_normal(6),
    "zero": 0.0, "six": 6.0, "rows": [1, 16, 4],
}  # fmt: skip
SAMPLES = [{"x": make_normal(1, 3, 12, 12, seed=seed)} for seed in range(20)]


def load_program(path):
    graph = frontends.convert_model(ModelSource(model=str(path))).graph
    return Simulator(assemble_model(graph, extract_table(graph), load_target("onnx")))


def make_runtime_function(path, keys, signed=False):
    """Returns a function that computes the file's tensors named in `keys` with onnxruntime."""
    model = onnx.load(path)
    names = [key for node in model.graph.node for key in node.output if key in keys]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=key) for key in names)
    # Without VNNI, uint8 by int8 saturates unless optimized. The rewrite that prevents it breaks int8 by int8.
    session = open_session(model.SerializeToString(), optimize=not signed)
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def assert_equal(actual, expected):
    assert expected
    for key, reference in expected.items():
        np.testing.assert_array_equal(actual[key], reference, err_msg=key, strict=True)


def quantize_with_onnxruntime(directory, form, activations, per_channel, **options):
    from onnxruntime import quantization  # only after zooquant has switched its telemetry off

    class Reader(quantization.CalibrationDataReader):
        samples = iter(SAMPLES)

        def get_next(self):
            return next(self.samples, None)

    model = parse_onnx_model(NETWORK, **WEIGHTS)
    del model.graph.output[:]
    model.graph.output.extend(onnx.helper.make_tensor_value_info(key, 1, None) for key in ("y", "scores"))
    onnx.save(model, directory / "float.onnx")
    settings = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType[activations]}
    quantization.quantize_static(
        directory / "float.onnx",
        directory / "model.onnx",
        Reader(),
        per_channel=per_channel,
        extra_options=options,
        **settings,
    )
    return directory / "model.onnx"


def assert_matches_float_model(simulator, directory):
    """The float graph contains the activation functions that the quantizer replaced by saturation."""
    expected = open_session(str(directory / "float.onnx")).run(["y"], SAMPLES[0])[0]
    assert Difference.between(expected, FloatRunner(simulator.graph)(SAMPLES[0])["y"]).sqnr_db > 30
    assert all(step.layer.operator for step in simulator.steps if has_weights(step.layer.node))
    assert sum(has_weights(node) for node in simulator.graph) == 5


@pytest.mark.parametrize(("activations", "per_channel"), [("QUInt8", False), ("QUInt8", True), ("QInt8", True)])
def test_qoperators_equal_onnxruntime_on_every_tensor(tmp_path, activations, per_channel):
    path = quantize_with_onnxruntime(tmp_path, "QOperator", activations, per_channel)
    simulator = load_program(path)
    runtime = make_runtime_function(path, simulator.stored_names, signed=activations == "QInt8")
    assert not [kind for kind in list_op_types(simulator.graph) if kind.startswith("Q")]
    for feeds in SAMPLES:
        assert_equal(simulator(feeds, keep_all=True), runtime(feeds))
    assert_matches_float_model(simulator, tmp_path)


@pytest.mark.parametrize(
    ("activations", "per_channel", "options"),
    [
        ("QUInt8", False, {}),
        ("QInt8", True, {}),
        ("QUInt8", True, {"AddQDQPairToWeight": True, "DedicatedQDQPair": True, "QuantizeBias": False}),
        ("QInt8", True, {"ActivationSymmetric": True}),
    ],
)
def test_qdq_equals_onnxruntime(tmp_path, activations, per_channel, options):
    path = quantize_with_onnxruntime(tmp_path, "QDQ", activations, per_channel, **options)
    simulator, runtime = load_program(path), open_session(str(path))
    for feeds in SAMPLES:
        assert_equal(simulator(feeds), dict(zip(["y", "scores"], runtime.run(None, feeds), strict=True)))
    assert_matches_float_model(simulator, tmp_path)


def test_dynamically_quantized_products_do_not_saturate():
    text = "(float[4,64] x) => (y) { q, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, w, z) y = Cast<to=1>(i) }"
    graph, feeds = convert_onnx_text(text, w=np.full((64, 16), 127, np.int8)), {"x": np.full((4, 64), 255, np.float32)}
    for outputs in (FloatRunner(graph)(feeds), run_dequantized(create_simulator(graph, "onnx", [feeds]), feeds)):
        np.testing.assert_array_equal(outputs["y"], 255 * 127 * 64)


@pytest.mark.parametrize(("zero_points", "factor"), [("", 127), (", z, low", 130)])
def test_products_with_a_computed_factor_do_not_saturate(zero_points, factor):
    body = (
        f"q, s, z = DynamicQuantizeLinear(x) w = Cast<to=3>(v) i = MatMulInteger(q, w{zero_points}) y = Cast<to=1>(i)"
    )
    graph = convert_onnx_text(f"(float[4,64] x, float[64,16] v) => (y) {{ {body} }}", low=np.int8(-3))
    feeds = {"x": np.full((4, 64), 255, np.float32), "v": np.full((64, 16), 127, np.float32)}
    for outputs in (FloatRunner(graph)(feeds), run_dequantized(create_simulator(graph, "onnx", [feeds]), feeds)):
        np.testing.assert_array_equal(outputs["y"], 255 * factor * 64)


def test_16_bit_qdq_is_within_a_few_steps(tmp_path):
    """onnxruntime computes these in float."""
    path = quantize_with_onnxruntime(tmp_path, "QDQ", "QUInt16", True)
    simulator, expected = load_program(path), open_session(str(path), optimize=False).run(["y"], SAMPLES[0])[0]
    assert Difference.between(expected, simulator(SAMPLES[0])["y"]).sqnr_db > 70
    assert_matches_float_model(simulator, tmp_path)


CONSTANTS = {
    "s": 0.5, "t": 0.3, "z": np.uint8(7), "w": np.arange(-4, 4, dtype=np.int8).reshape(2, 4, 1), "wz": np.int8(0),
    "pads": [0, 0, 1, 0, 0, 2], "bias": np.array([90, -70], np.int32), "scales": [1.0, 1.0, 2.0],
}  # fmt: skip
EDGE_CASES = {
    "integers at both ends": "y = QLinearConv(x, s, z, w, s, wz, t, z)",
    "read with another scale": "a = QLinearConv(x, s, z, w, s, wz, t, z) b = DequantizeLinear(a, s) y = QuantizeLinear(b, t, z)",
    "read as plain integers": "a = QLinearConv(x, s, z, w, s, wz, t, z) y = Cast<to = 6>(a)",
    "padded with a stored zero": "a = QLinearConv(x, s, z, w, s, wz, t, z) y = Pad(a, pads)",
    "interpolated": 'a = QLinearConv(x, s, z, w, s, wz, t, z) y = Resize<mode = "linear">(a, , scales)',
    "bias of another scale": """a = DequantizeLinear(x, s, z) k = DequantizeLinear(w, s) b = DequantizeLinear(bias, s)
        c = Conv(a, k, b) y = QuantizeLinear(c, s, z)""",
}


@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_cases(tmp_path, case):
    model = parse_onnx_model(f"(uint8[1,4,9] x) => (y) {{ {EDGE_CASES[case]} }}", **CONSTANTS)
    model.graph.output[0].ClearField("type")
    onnx.save(model, path := tmp_path / "model.onnx")
    x, simulator = np.random.default_rng(0).integers(0, 24, (1, 4, 9), np.uint8), load_program(path)
    assert_equal(simulator({"x": simulator.dequantize("x", x)}), make_runtime_function(path, ["y"])({"x": x}))


def test_shufflenet_equals_onnxruntime_on_every_tensor(test_data):
    path = test_data / "zoo/onnx/shufflenet_v2_int8/shufflenet-v2-12-int8.onnx"
    (feeds, expected), simulator = load_reference(path.with_suffix(".ref.npz")), load_program(path)
    actual = simulator(feeds, keep_all=True)
    assert_equal(actual, expected | make_runtime_function(path, simulator.stored_names)(feeds))
    assert Difference.between(FloatRunner(simulator.graph)(feeds)["output"], actual["output"]).cosine > 0.9


@pytest.mark.parametrize("zero_point", [0, 100])
def test_a_convolution_between_transposes_runs_in_integers(tmp_path, zero_point):
    """Unfused, onnxruntime convolves in float, so the scale is one that gives no ties."""
    text = """(uint8[1,9,4] x) => (y) {
        a = DequantizeLinear(x, s, z) b = Transpose<perm = [0, 2, 1]>(a) k = DequantizeLinear(w, s) c = Conv(b, k)
        d = Transpose<perm = [0, 2, 1]>(c) e = QuantizeLinear(d, t, zero) y = DequantizeLinear(e, t, zero)
    }"""
    onnx.save(
        parse_onnx_model(text, **CONSTANTS | {"t": 0.37}, zero=np.uint8(zero_point)), path := tmp_path / "model.onnx"
    )
    x, simulator = np.random.default_rng(0).integers(0, 24, (1, 9, 4), np.uint8), load_program(path)
    assert_equal(simulator({"x": simulator.dequantize("x", x)}), make_runtime_function(path, ["y"])({"x": x}))
    assert [step.bits for step in simulator.steps if step.layer.node.op_type == "Conv"] == [8]


def test_a_transpose_that_changes_the_scale_is_preserved(tmp_path):
    text = """(uint8[1,4,9] x) => (y) {
        a = QLinearConv(x, s, z, w, s, wz, s, z) b = DequantizeLinear(a, s, z) c = Transpose<perm = [0, 2, 1]>(b)
        d = QuantizeLinear(c, t, z) e = DequantizeLinear(d, t, z) y = Transpose<perm = [0, 2, 1]>(e)
    }"""
    onnx.save(parse_onnx_model(text, **CONSTANTS), path := tmp_path / "model.onnx")
    x, simulator = np.random.default_rng(0).integers(0, 24, (1, 4, 9), np.uint8), load_program(path)
    assert_equal(simulator({"x": simulator.dequantize("x", x)}), make_runtime_function(path, ["y"])({"x": x}))
