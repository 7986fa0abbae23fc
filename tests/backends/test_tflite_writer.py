"""Written .tflite files equal the simulator in LiteRT's reference kernels and in TensorFlow Lite Micro, on every tensor."""

import os
from collections import Counter

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from hypothesis import given, settings
from hypothesis import strategies as st

from random_graphs import graphs
from support import compute_min_sqnr, convert_onnx_text, make_normal, make_random_feeds
from tflite_files import assert_equal_in_runtime, quantize
from zooquant.backends.tflite.writer import write_model
from zooquant.ir.builder import Builder
from zooquant.ir.graph import create_graph
from zooquant.ir.runner import FloatRunner
from zooquant.simulator.executor import Simulator

EXAMPLES = 3000 if os.environ.get("ZOOQUANT_THOROUGH") else 120
TARGETS = ["tflite", "tflite-int16"]
CONSTANTS = {
    "w": make_normal(4, 4, 1, 1), "w3": make_normal(4, 4, 3, 3), "grouped": make_normal(4, 3, 3, 2),
    "w1d": make_normal(6, 2, 3), "w3d": make_normal(4, 2, 2, 3, 2), "dense": make_normal(120, 3), "gain": make_normal(6),
    "slope": make_normal(4, 1, 1), "tail": make_normal(1, 2, 5, 6) * 9, "low": -0.5, "high": 0.75, "three": 3.0,
    "twice": [1.0, 1.0, 2.0, 2.0], "odd_size": [1, 4, 8, 7], "sequence": [1, 4, 30], "volume": [1, 4, 2, 3, 5],
    "shuffle": [1, 2, 2, 5, 6], "image": [1, 4, 5, 6], "pads": [0, 0, 1, 2, 0, 0, 2, 1], "starts": [4, -1],
    "ends": [-9, 0], "axes": [2, 3], "steps": [-2, -1], "picks": [[0, -1], [2, 2]],
}  # fmt: skip
INTEGER_LAYERS = [
    *(
        f"y = {name}(a)"
        for name in [
            "Erf",
            "Sin",
            "Cos",
            "Softplus",
            "Mish",
            "HardSigmoid",
            "HardSwish",
            "Neg",
            "Elu",
            "Gelu",
            "Tanh",
            "Selu",
        ]
    ),
    "s = Sigmoid(a) y = Mul(a, s)",
    "y = Clip(a, low, high)",
    "b = Conv(a, w) y = Clip(b, low, high)",
    "b = Conv(a, w) y = HardSigmoid(b)",
    "y = PRelu(a, slope)",
    "y = LayerNormalization(a, gain, gain)",
    "y = ConvTranspose<group=2, strides=[2,3], dilations=[1,2], pads=[1,0,0,2], output_padding=[1,0]>(a, grouped)",
    "y = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(a, w3)",
    "b = Reshape(a, sequence) y = Conv<group=2, dilations=[2], pads=[3,0]>(b, w1d)",
    "b = Reshape(a, volume) y = Conv<group=2, strides=[1,2,1], pads=[1,1,0,0,1,1]>(b, w3d)",
    "y = MaxPool<kernel_shape=[2,3], dilations=[2,1], pads=[1,1,0,1]>(a)",
    "b = Reshape(a, volume) y = MaxPool<kernel_shape=[2,2,3], strides=[1,1,2]>(b)",
    "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,2,1,0]>(a)",
    "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(a)",
    "y = Concat<axis=1>(a, tail)",
    "s = Sigmoid(a) y = Concat<axis=2>(s, a)",
    "s = Softmax<axis=1>(a) y = Concat<axis=3>(a, s)",
    "s = Tanh(x) y = Min(a, s)",
    "t = Transpose<perm=[0,1,3,2]>(a) p = MatMul(a, t) y = Relu(p)",
    'y = Resize<mode="linear">(a, , twice)',
    "y = Resize(a, , twice)",
    "y = Resize(a, , , odd_size)",
    'y = DepthToSpace<blocksize=2, mode="CRD">(a)',
    "b = Reshape(a, shuffle) t = Transpose<perm=[0,2,1,3,4]>(b) s = Reshape(t, image) y = Conv(s, w)",
    'y = Pad<mode="reflect">(a, pads)',
    "y = Slice(a, starts, ends, axes, steps)",
    "y = Gather<axis=1>(a, picks)",
    "y = ReduceSum<keepdims=0>(a, axes)",
]
FLOAT_LAYERS = [
    "y = Pow(a, three)",
    "s = Abs(a) t = Add(s, three) y = Div(a, t)",
    "y = LRN<size=3>(a)",
    "y = AveragePool<kernel_shape=[2,2], dilations=[2,2], pads=[1,1,0,0]>(a)",
    'y = Resize<mode="cubic">(a, , , odd_size)',
    "y = LpNormalization<axis=1>(a)",
    "y = LogSoftmax<axis=1>(a)",
    "g = Tanh(a) t = Transpose<perm=[0,2,3,1]>(g) u, v = Split<axis=3, num_outputs=2>(t) y = GridSample(a, u)",
    "c = Greater(a, low) y = Where(c, a, x)",
]


def build_graph(body):
    return convert_onnx_text(f"(float[1,4,5,6] x) => (y) {{ a = Conv(x, w) {body} }}", **CONSTANTS)


def count_operators(file):
    return Counter(operator.name for operator in file.operators)


@pytest.mark.parametrize(
    "targets", [["tflite", "tflite-int16", "ethos-u55"], ["tflite-micro"]], ids=["litert", "micro"]
)
@settings(max_examples=EXAMPLES)
@given(graphs(), st.data())
def test_random_graphs_with_random_precisions(targets, example, data):
    target = data.draw(st.sampled_from(targets))
    graph = convert_onnx_text(example[0], **example[1])
    names = ["x", *(node.outputs[0].name for node in graph)]
    precisions = data.draw(st.dictionaries(st.sampled_from(names), st.sampled_from(["int8", "int16", "float"])))
    overrides = [{"tensor": key, "precision": precision} for key, precision in precisions.items()]
    gain = np.float32(data.draw(st.sampled_from([1, 1e-3, 0.03, 30, 1e3])))
    feeds = [{key: gain * array for key, array in make_random_feeds(graph, seed).items()} for seed in range(3)]
    file = assert_equal_in_runtime(quantize(graph, target, feeds[1:], overrides=overrides), feeds[0])
    assert not file.custom_nodes


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("body", [*INTEGER_LAYERS, *FLOAT_LAYERS])
def test_each_layer_is_written_with_builtin_operators_and_keeps_its_function(body, target):
    graph = build_graph(body)
    model, feeds = quantize(graph, target), make_random_feeds(graph)
    file = assert_equal_in_runtime(model, feeds)
    assert not file.custom_nodes
    assert compute_min_sqnr(graph, Simulator(model), feeds) > 20
    if body in INTEGER_LAYERS and target == "tflite":
        narrow = quantize(graph, target, overrides=[{"tensor": "*", "precision": "int8"}])  # defaults may widen some
        assert "DEQUANTIZE" not in count_operators(assert_equal_in_runtime(narrow, feeds))


def test_a_plain_cnn_has_no_transpose_and_nhwc_integer_inputs():
    graph = build_graph("r = Relu(a) c = Conv<pads=[1,1,1,1]>(r, w3) f = Flatten(c) y = MatMul(f, dense)")
    file = assert_equal_in_runtime(quantize(graph, "tflite"), make_random_feeds(graph))
    assert count_operators(file) == {"CONV_2D": 2, "FULLY_CONNECTED": 1}
    model = schema.Model.GetRootAs(file.content)
    subgraph = model.Subgraphs(0)
    x, y = subgraph.Tensors(subgraph.Inputs(0)), subgraph.Tensors(subgraph.Outputs(0))
    assert (x.Name(), x.ShapeAsNumpy().tolist(), x.Type()) == (b"x", [1, 5, 6, 4], schema.TensorType.INT8)
    assert (y.Name(), y.ShapeAsNumpy().tolist(), y.Type()) == (b"y", [1, 3], schema.TensorType.INT8)
    start = np.frombuffer(file.content, np.uint8).ctypes.data
    offsets = [model.Buffers(index).DataAsNumpy().ctypes.data - start for index in range(1, model.BuffersLength())]
    assert len(offsets) == 5 and not any(offset % 16 for offset in offsets)  # two equal biases share a buffer


@pytest.mark.parametrize("target", ["tflite", "tflite-micro"])
@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_block_rearrangements_need_no_transpose(mode, target):
    graph = build_graph(f'b = DepthToSpace<blocksize=2, mode="{mode}">(a) y = SpaceToDepth<blocksize=2>(b)')
    file = assert_equal_in_runtime(quantize(graph, target), make_random_feeds(graph))
    assert count_operators(file) == {"CONV_2D": 1, "DEPTH_TO_SPACE": 1, "SPACE_TO_DEPTH": 1}


@pytest.mark.parametrize("length", [511, 512, 4095, 4096])
def test_a_softmax_over_equal_logits_does_not_abort(length):
    graph = convert_onnx_text(f"(float[1,{length}] x) => (y) {{ y = Softmax(x) }}")
    assert_equal_in_runtime(quantize(graph, "tflite"), {"x": np.zeros((1, length), np.float32)})


@pytest.mark.parametrize("body", ["y = Sqrt(x)", "y = Log(x)", "r = Sqrt(x) y = Reciprocal(r)", "y = Div(three, x)"])
@pytest.mark.parametrize("target", TARGETS)
def test_inputs_outside_a_functions_domain_do_not_fail(body, target):
    graph = convert_onnx_text(f"(float[1,6] x) => (y) {{ {body} }}", three=3.0)
    model = quantize(graph, target, [{"x": np.float32([[-1, 0.5, 1, 2, 3, 4]])}])
    assert_equal_in_runtime(model, {"x": np.float32([[-4, -1, 0, 0, 1, 9]])})


@pytest.mark.parametrize("spread", [1, 30, 3000])
def test_layer_norm_stays_accurate_however_much_the_rows_differ_in_magnitude(spread):
    graph = convert_onnx_text("(float[1,12,96] x) => (y) { y = LayerNormalization(x, g) }", g=np.ones(96))
    feeds = {"x": make_normal(1, 12, 96) * np.geomspace(1, spread, 12, dtype=np.float32)[:, None]}
    simulator = Simulator(model := quantize(graph, "tflite-int16", [feeds]))
    assert "DEQUANTIZE" not in count_operators(assert_equal_in_runtime(model, feeds))
    tensors = simulator(feeds, keep_all=True)
    expected = FloatRunner(graph)({"x": simulator.dequantize("x", tensors["x"])})["y"]
    half_input_step = model.table.activations["x"].scale / 2 / feeds["x"].std(-1)  # the mean is rounded to it
    assert (np.abs(simulator.dequantize("y", tensors["y"]) - expected).mean(-1) < 0.01 + half_input_step).all()


def build_detector(op_type, shapes, constants=(), output_count=1, **attributes):
    builder = Builder(create_graph())
    inputs = [builder.add_input(f"x{index}", "float32", shape) for index, shape in enumerate(shapes)]
    builder.graph.outputs.extend(builder.ops(op_type, output_count, *inputs, *constants, **attributes))
    return builder.graph


@pytest.mark.parametrize("threshold", [0.3, 2.0])
@pytest.mark.parametrize("op_type", ["DetectionOutput", "MulticlassNms"])
def test_box_selection_in_builtin_operators_equals_the_reference_kernel(op_type, threshold):
    random = np.random.default_rng(0)
    corners = random.uniform(0, 0.6, (40, 2))
    boxes = np.hstack([corners, corners + random.uniform(0.2, 0.4, (40, 2))]).astype(np.float32)
    scores = random.integers(0, 9, (1, 160)).astype(np.float32) / 8  # with many ties
    selection = {"background": 0, "score_threshold": threshold, "top_k": 25, "keep_top_k": 20, "nms_threshold": 0.4}
    if op_type == "DetectionOutput":
        priors = np.stack([boxes, np.full_like(boxes, 0.1)]).reshape(1, 2, -1)
        decoding = {"classes": 4, "code_type": "CENTER_SIZE", "scaled": 0, "clip": 1}
        graph = build_detector(op_type, [(1, 160)] * 2, [priors], **selection, **decoding)
        feeds = {"x0": make_normal(1, 160), "x1": scores}
    else:
        graph = build_detector(op_type, [(1, 40, 4), (1, 4, 40)], output_count=3, lone_marker=1, **selection)
        feeds = {"x0": boxes[None], "x1": scores.reshape(1, 4, 40)}
    model = quantize(graph, "tflite", [feeds])
    assert not assert_equal_in_runtime(model, feeds).custom_nodes
    actual = Simulator(model)(feeds)
    for key, expected in FloatRunner(graph)(feeds).items():
        np.testing.assert_allclose(actual[key], expected, atol=1e-6, strict=True)


def test_an_operator_without_builtins_becomes_a_custom_operator():
    file = write_model(quantize(build_graph("b = Atan(a) y = Conv(b, w)"), "tflite-int16"))
    assert [operator.name for operator in file.operators if operator.is_custom] == ["Atan"]
