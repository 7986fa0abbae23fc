"""The QDQ file of each `onnx` target equals the simulator in onnxruntime, on every tensor."""

import os
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zooquant
from random_graphs import graphs
from support import (
    compute_min_sqnr,
    convert_onnx_text,
    make_normal,
    make_random_feeds,
    parse_onnx_model,
    run_dequantized,
)
from tflite_files import quantize
from zooquant.backends.onnx.coverage import PRODUCTS
from zooquant.backends.onnx.qdq import export_qdq
from zooquant.backends.onnx.verify import verify_file
from zooquant.ir.session import onnxruntime, open_session
from zooquant.simulator.executor import Simulator

EXAMPLES = 2000 if os.environ.get("ZOOQUANT_THOROUGH") else 60
TARGETS = ["onnx", "onnx-int16", "onnx-fused", "onnx-w4a8"]
VERIFIED = {"verified": f"onnxruntime {onnxruntime.__version__}"}
CONSTANTS = {
    "w": make_normal(16, 16, 3, 3),
    "b": make_normal(16),
    "c": make_normal(16, 1, 1),
    "row": make_normal(20),
    "m": make_normal(20, 20),
    "grouped": make_normal(16, 3, 2, 3),
    "scales": [1.0, 1.0, 1.7, 2.0],
    "channel_axis": [1],
    "spatial_axes": [2, 3],
    "low": 0.5,
    "high": 6.0,
}
# Each follows a convolution, whose output onnxruntime keeps with the channels last.
INTEGER_LAYERS = [
    "y = ConvTranspose<strides=[2,3], pads=[1,0,0,3], output_padding=[1,0]>(a, w, b)",
    "t = ConvTranspose<strides=[2,2], group=4, dilations=[1,2]>(a, grouped) y = Sigmoid(t)",
    "t = Conv(a, w, b) y = Clip(t, low, high)",
    "t = MatMul(a, m) u = Add(t, row) v = Relu(u) y = MatMul(v, m)",
    "t = MatMul(a, m) u = Add(t, row) y = LeakyRelu(u)",
    "t = Transpose<perm=[0,1,3,2]>(a) u = MatMul(a, t) s = Softmax(u) y = MatMul(s, a)",
    "g = GlobalAveragePool(x) t = Add(g, a) u = Conv(t, w) y = Add(u, g)",
    "t = Sigmoid(a) u = Add(row, t) y = Conv(u, w)",
    "t = AveragePool<kernel_shape=[2,3], dilations=[1,1], strides=[2,2], ceil_mode=1>(a) y = Conv(t, w)",
    "y = AveragePool<kernel_shape=[3,3], strides=[3,3], ceil_mode=1, count_include_pad=1>(a)",
    "t = Concat<axis=2>(a, x) y = Conv(t, w)",
]
FLOAT_LAYERS = [
    "y = AveragePool<kernel_shape=[2,2], dilations=[2,3]>(a)",
    't = Resize<mode="linear">(a, , scales) y = Conv(t, w)',
    "t = ReduceMean(a, channel_axis) u = Softmax<axis=1>(t) y = Mul(u, a)",
    "t = ReduceMean(a, channel_axis) u = Sub(a, t) y = Conv(u, w)",
    "t = ReduceMean(a, spatial_axes) u = HardSigmoid(t) y = Mul(a, u)",
    "t = LayerNormalization(a, row, row) u = MatMul(t, m) y = Gelu(u)",
    "t = HardSwish(a) u = Conv(t, w) s = Sigmoid(u) v = Mul(u, s) y = Conv(v, w)",
    "t = Mish(a) u = PRelu(t, c) v = Elu(u) y = Conv(v, w)",
]
PLUGIN = """
from zooquant.plugins import add_custom_op, converter, operator

operator("Flip")(lambda x: x[..., ::-1])
converter("onnx", "Flip")(lambda builder, x: add_custom_op(builder, x, operation_name="Flip"))
"""


def build_graph(body):
    text = f"(float[1,16,19,20] x) => (y) {{ a = Conv<pads=[1,1,1,1]>(x, w, b) {body} }}"
    return convert_onnx_text(text, **CONSTANTS)


@pytest.fixture(autouse=True)
def verify_in_process(monkeypatch):
    monkeypatch.setattr("zooquant.backends.onnx.verify.run_isolated", lambda function, *arguments: function(*arguments))


def verify_model(model, exported=None):
    with tempfile.TemporaryDirectory() as directory:
        export_qdq(exported or model, path := Path(directory, "model.onnx"))
        nodes = onnx.load(path).graph.node
        assert {node.domain for node in nodes} == {""}
        assert {"x", *(key for node in nodes for key in node.output)} >= set(Simulator(model).stored_names)
        return verify_file(path, model, [make_random_feeds(model.graph, seed) for seed in (0, 9)])


def count_optimized_operators(model, directory):
    export_qdq(model, directory / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(directory / "optimized.onnx"), 4
    onnxruntime.InferenceSession(directory / "model.onnx", options)
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


@settings(max_examples=EXAMPLES)
@given(graphs(), st.sampled_from(TARGETS), st.data())
def test_random_graphs_with_random_precisions(example, target, data):
    graph = convert_onnx_text(example[0], **example[1])
    names = ["x", *(node.outputs[0].name for node in graph)]
    precisions = data.draw(st.dictionaries(st.sampled_from(names), st.sampled_from(["int8", "int16", "float"])))
    overrides = [{"tensor": key, "precision": precision} for key, precision in precisions.items()]
    assert verify_model(quantize(graph, target, overrides=overrides)) == VERIFIED


@pytest.mark.parametrize("target", TARGETS[:3])
@pytest.mark.parametrize("body", [*INTEGER_LAYERS, *FLOAT_LAYERS])
def test_each_layer_is_equal_and_keeps_its_function(body, target):
    graph = build_graph(body)
    model = quantize(graph, target)
    assert verify_model(model) == VERIFIED
    assert compute_min_sqnr(graph, Simulator(model), make_random_feeds(graph)) > 10


@pytest.mark.parametrize("body", [*INTEGER_LAYERS, *FLOAT_LAYERS])
def test_reported_integer_layers_have_integer_kernels(body, tmp_path):
    model = quantize(build_graph(body), "onnx", overrides=[{"tensor": "*", "precision": "int8"}])
    assert all(step.bits for step in Simulator(model).steps) == (body in INTEGER_LAYERS)
    operators = count_optimized_operators(model, tmp_path)
    assert not operators.keys() & {"Conv", "ConvTranspose", "FusedConv", "Gemm", "MatMul", "FusedMatMul"}
    assert body in FLOAT_LAYERS or not operators.keys() & {"Add", "AveragePool", "Concat", "Sigmoid", "Softmax"}


@pytest.mark.parametrize("operators", [["Conv"], ["Linear"], ["Conv", "Add", "Mul", "Linear", "Swish"]])
def test_float_layers_stay_in_float(operators):
    graph = build_graph(
        "t = Conv<pads=[1,1,1,1]>(a, w) u = Add(t, a) s = Sigmoid(u) v = Mul(u, s) p = MatMul(v, m) y = Abs(p)"
    )
    overrides = [{"operator": operators, "precision": "float"}, {"tensor": "y", "precision": "int16"}]
    assert verify_model(quantize(graph, "onnx", overrides=overrides)) == VERIFIED


@pytest.mark.parametrize("target", ["onnx", "onnx-fused"])
@pytest.mark.parametrize("body", [INTEGER_LAYERS[index] for index in (1, 4, 5)])
def test_mixed_precision_keeps_products_in_integers(body, target):
    model = quantize(build_graph(body), target, overrides=[{"tensor": "*", "precision": "int16"}])
    assert {step.bits for step in Simulator(model).steps if step.layer.node.op_type in PRODUCTS} == {16}
    assert verify_model(model) == VERIFIED


def test_segments_between_custom_operators_are_verified(tmp_path):
    (plugin := tmp_path / "plugin.py").write_text(PLUGIN)
    text = "(float[1,16,7,7] x) => (y) { a = Conv(x, w) t = acme.Flip(a) y = Conv(t, w) }"
    source = parse_onnx_model(text, w=CONSTANTS["w"])
    source.opset_import.add(domain="acme", version=1)
    onnx.save(source, tmp_path / "m.onnx")
    model, data = zooquant.load_model(tmp_path / "m.onnx", plugins=[str(plugin)]), {"x": make_normal(2, 1, 16, 7, 7)}
    columns = zooquant.export_model(zooquant.quantize_model(model, data, "onnx", method="minmax"), tmp_path).columns
    assert (columns["verified"], columns["custom_operators"]) == (VERIFIED["verified"], ["Flip"])
    assert """'outputs: ["a"]' avoids them""" in columns["notes"]


def test_one_changed_bias_is_reported_at_its_tensor():
    model = quantize(build_graph("t = Conv(a, w, b) y = Sigmoid(t)"), "onnx")
    key = (model.layers[1].node.name, 2)
    bias = model.table.constants[key]
    constants = {**model.table.constants, key: replace(bias, values=bias.values + np.int32(20))}
    columns = verify_model(model, replace(model, table=replace(model.table, constants=constants)))
    assert "tensor 't' differs" in columns.pop("verification_error") and not columns


def test_other_targets_write_a_dilated_pool_that_loads(tmp_path):
    export_qdq(quantize(build_graph(FLOAT_LAYERS[0]), "nnapi"), tmp_path / "model.onnx")
    assert open_session(str(tmp_path / "model.onnx")).get_outputs()[0].name == "y"


def test_a_16_bit_source_is_verified_and_reported_as_float(tmp_path):
    graph, data = build_graph("y = Conv(a, w)"), {"x": make_normal(4, 1, 16, 19, 20)}
    (target := tmp_path / "plain.yaml").write_text("extends: onnx\nactivations: {dtype: uint16, symmetric: false}")
    export_qdq(quantize(graph, str(target)), tmp_path / "source.onnx")
    source = zooquant.load_model(tmp_path / "source.onnx")
    result = zooquant.compare_models(source, source, data)
    assert (result.status, result.integer_mac_share, result.verified) == ("pass", 0, VERIFIED["verified"])
    export = zooquant.export_model(source, tmp_path, data)
    assert export.columns["file_bytes"] == export.files["model.qdq.onnx"].stat().st_size


def test_16_bit_products_do_not_depend_on_the_thread_count(tmp_path):
    graph = convert_onnx_text("(float[1,64,512] x) => (y) { y = MatMul(x, w) }", w=make_normal(512, 128))
    model, feeds = quantize(graph, "onnx-int16"), make_random_feeds(graph)
    export_qdq(model, tmp_path / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 4
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx", options).run(None, feeds)
    np.testing.assert_array_equal(actual, run_dequantized(Simulator(model), feeds)["y"])
