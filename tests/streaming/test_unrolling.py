"""Control flow and recurrent layers. `convert_onnx_text` compares each converted graph with onnxruntime."""

import numpy as np
import onnx
import pytest

import zooquant
from support import convert_onnx_text, list_op_types, make_normal, make_random_feeds, parse_onnx_model
from zooquant.ir.runner import FloatRunner

WEIGHTS = {"w": make_normal(4, 4) / 2, "v": make_normal(4, 4, seed=1) / 2}
IF = """(float[1,4] x, int64 mode) => (y) {
    is_first = Equal(mode, one)
    z = If(is_first) <then_branch = a () => (float[1,4] p) { p = MatMul(x, w) },
        else_branch = b () => (float[1,4] q) { m = MatMul(x, v) q = Relu(m) }>
    shape = Shape(z)
    y = Reshape(z, shape)
}"""
BODY = "body (int64 i, bool go, float[1,4] h) => (bool again, float[1,4] g{}) {{ m = MatMul(h, w) g = Tanh(m) {} }}"
STOPS = "total = ReduceSum<keepdims=0>(g) again = Less(total, bound)"
GATE_COUNTS = {"LSTM": 4, "GRU": 3, "RNN": 1}


def load_text(directory, text, weights, **settings):
    onnx.save(parse_onnx_model(text, **weights), directory / "model.onnx")
    return zooquant.load_model(directory / "model.onnx", **settings)


def assert_runs_in_integers(model, data, target="tflite", min_sqnr_db=25):
    quantized = zooquant.quantize_model(model, data, target)
    result = zooquant.compare_models(model, quantized, data, layer_samples=1)
    assert (result.status, result.integer_mac_share, result.wide_mac_share) == ("pass", 1, 0), result
    assert min_sqnr_db < result.sqnr_db < 60
    assert result.verified or target == "onnx"
    assert not result.custom_operators
    return quantized, result


def test_both_branches_of_an_if_are_quantized(tmp_path):
    model = load_text(tmp_path, IF, WEIGHTS | {"one": 1})
    data = {"x": make_normal(20, 4), "mode": np.arange(20) % 2}
    expected = np.where(data["mode"][:, None], data["x"] @ WEIGHTS["w"], np.maximum(data["x"] @ WEIGHTS["v"], 0))
    np.testing.assert_allclose(zooquant.run_model(model, data)["y"], expected, atol=1e-5)
    assert_runs_in_integers(model, data)


def test_a_constant_input_selects_its_branch(tmp_path):
    model = load_text(tmp_path, IF, WEIGHTS | {"one": 1}, constants={"mode": 0})
    assert [spec.name for spec in model.inputs] == ["x"]
    assert list_op_types(model.graph)[:2] == ["Gemm", "Relu"]
    assert "Where" not in list_op_types(model.graph)


@pytest.mark.parametrize(
    ("constants", "message"),
    [({"mod": 0}, "no input 'mod'"), ({"mode": 0.5}, "does not fit"), ({"mode": [1, 2]}, r"shape \[\]")],
)
def test_invalid_constants_are_refused(tmp_path, constants, message):
    with pytest.raises(zooquant.ZooError, match=message):
        load_text(tmp_path, IF, WEIGHTS | {"one": 1}, constants=constants)


@pytest.mark.parametrize(
    ("outputs", "inputs", "body", "product_count"),
    [
        ("y, z", 'five, "", x', BODY.format(", float[1,4] s", "again = Identity(go) s = Neg(g)"), 5),
        ("y", '"", yes, x', BODY.format("", "again = Less(i, five)"), 6),
        ("y", "five, yes, x", BODY.format("", STOPS), 5),
        ("y, z", "five, yes, x", BODY.format(", float[1,4] s", f"{STOPS} s = Neg(g)"), 0),
    ],
    ids=["trip count", "counter", "early exit", "early exit with a scan output"],
)
def test_loops_are_unrolled_unless_a_shape_depends_on_the_data(tmp_path, outputs, inputs, body, product_count):
    text = f"(float[1,4] x) => ({outputs}) {{ {outputs} = Loop({inputs}) <body = {body}> }}"
    model = load_text(tmp_path, text, WEIGHTS | {"five": 5, "yes": True, "bound": 0.3})
    products = [node for node in model.graph if node.op_type == "Gemm"]
    assert len(products) == product_count
    assert len({node.inputs[1] for node in products}) == bool(product_count)
    for seed in range(10):
        feeds = make_random_feeds(model.graph, seed)
        for key, expected in model.imported.run_source(feeds).items():
            np.testing.assert_allclose(FloatRunner(model.graph)(feeds)[key], expected, atol=1e-5)


def test_a_scan_with_a_nested_if_is_unrolled():
    text = """(float[2,3,4] x, float[2,4] h0) => (y, z) {
        y, z = Scan(h0, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = body (float[2,4] h, float[2,4] e) => (float[2,4] g, float[2,4] s) {
                m = MatMul(h, w) g = Add(m, e) total = ReduceSum<keepdims=0>(e) positive = Greater(total, zero)
                s = If(positive) <then_branch = a () => (float[2,4] p) { p = Relu(g) },
                    else_branch = b () => (float[2,4] q) { q = Neg(e) }> }>
    }"""
    op_types = list_op_types(convert_onnx_text(text, zero=0.0, **WEIGHTS))
    assert (op_types.count("Gemm"), op_types.count("Where")) == (3, 3)


def test_an_if_that_guards_an_index_is_kept():
    text = """(float[4] x) => (y) { s = ReduceMax<keepdims=0>(x) i = Cast<to=7>(s) c = Less(i, four)
        y = If(c) <then_branch = a () => (float p) { p = Gather(x, i) }, else_branch = b () => (float q) { q = Neg(s) }> }"""
    graph = convert_onnx_text(text, four=4)
    assert FloatRunner(graph)({"x": np.full(4, 9, np.float32)})["y"] == -9


def make_layer_weights(op_type, direction_count, input_size, size):
    rows = GATE_COUNTS[op_type] * size
    shapes = {"w": (rows, input_size), "r": (rows, size), "b": (2 * rows,), "p": (3 * size,)}
    return {key: make_normal(direction_count, *shape) / np.float32(size**0.5) for key, shape in shapes.items()}


@pytest.mark.parametrize(
    ("op_type", "attributes", "optional_inputs"),
    [
        ("LSTM", "", ""),
        ("LSTM", ', direction="bidirectional", clip=0.7', ', b, "", h, c, p'),
        ("LSTM", ', direction="reverse", activations=["Tanh", "Relu", "Sigmoid"]', ', b, lengths, "", c'),
        ("GRU", ', direction="bidirectional"', ', b, "", h'),
        ("GRU", ", linear_before_reset=1", ", b"),
        ("GRU", ", linear_before_reset=1, clip=0.7", ', b, "", h'),
        ("RNN", ', direction="bidirectional", activations=["Relu", "Tanh"]', ', b, "", h'),
    ],
)
def test_unrolled_layers_equal_onnxruntime(op_type, attributes, optional_inputs):
    count, outputs = 1 + ("bidirectional" in attributes), "y, last" + ", cell" * (op_type == "LSTM")
    text = f"""(float[3,2,5] x, float[{count},2,4] h, float[{count},2,4] c) => ({outputs}) {{
        {outputs} = {op_type}<hidden_size=4{attributes}>(x, w, r{optional_inputs}) }}"""
    graph = convert_onnx_text(text, lengths=np.int32([3, 3]), **make_layer_weights(op_type, count, 5, 4))
    assert op_type not in list_op_types(graph)


@pytest.mark.parametrize(("op_type", "target"), [("LSTM", "tflite-micro"), ("GRU", "tflite"), ("RNN", "onnx")])
def test_a_streaming_layer_has_a_16_bit_state(tmp_path, op_type, target):
    state = {"h": "next_h", "c": "next_c"} if op_type == "LSTM" else {"h": "next_h"}
    inputs, outputs = "".join(f", float[1,1,16] {key}" for key in state), ", ".join(["y", *state.values()])
    text = f"""(float[1,1,8] x{inputs}) => ({outputs}) {{
        {outputs} = {op_type}<hidden_size=16>(x, w, r, b, "", {", ".join(state)}) }}"""
    model = load_text(tmp_path, text, make_layer_weights(op_type, 1, 8, 16), state=state)
    quantized, _ = assert_runs_in_integers(model, {"x": make_normal(3, 20, 1, 1, 8)}, target)
    assert all(quantized.scales[key] == quantized.scales[output] for key, output in state.items())
    assert quantized.scales[list(state)[-1]].bits == 16


def test_the_steps_of_a_layer_store_its_weights_once(tmp_path):
    text = "(float[12,1,8] x) => (y) { y = LSTM<hidden_size=96>(x, w, r, b) }"
    weights = make_layer_weights("LSTM", 1, 8, 96)
    model = load_text(tmp_path, text, weights)
    _, result = assert_runs_in_integers(model, {"x": make_normal(10, 12, 1, 8)}, "tflite-micro")
    assert result.weight_bytes < 2 * weights["r"].size
    assert result.file_bytes < 6 * weights["r"].size
