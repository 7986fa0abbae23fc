"""Each integer operator against float on every target, and against onnxruntime bit for bit."""

import numpy as np
import onnx_ir as ir
import pytest

from support import (
    compute_min_sqnr,
    convert_onnx_text,
    create_simulator,
    make_normal,
    make_random_feeds,
    run_dequantized,
)
from zooquant.backends.onnx.qdq import build_qdq_model
from zooquant.ir.session import open_session
from zooquant.targets import load_target

X, XZ = "(float[1,6,9,11] x) => (y) ", "(float[1,6,9,11] x, float[1,6,9,11] z) => (y) "
# Operators that onnxruntime also computes in integers, or by the same table.
EXACT = {
    "conv": (
        X + "{ a = Conv<pads=[3,3,3,1], strides=[2,1]>(x, w, b) y = Relu(a) }",
        {"w": make_normal(5, 6, 4, 4), "b": make_normal(5)},
    ),
    "grouped": (X + "{ y = Conv<group=2, dilations=[2,2]>(x, w) }", {"w": make_normal(4, 3, 3, 3)}),
    "depthwise": (
        X + '{ y = Conv<group=6, auto_pad="SAME_UPPER", strides=[2,2]>(x, w) }',
        {"w": make_normal(12, 1, 2, 3)},
    ),
    "conv1d": ("(float[2,4,30] x) => (y) { y = Conv<pads=[2,0]>(x, w) }", {"w": make_normal(3, 4, 3)}),
    "gemm": (
        "(float[3,20] x) => (y) { y = Gemm<alpha=0.5, beta=2.0>(x, w, b) }",
        {"w": make_normal(20, 7), "b": make_normal(1, 7)},
    ),
    "matmul": (XZ + "{ t = Transpose<perm=[0,1,3,2]>(z) y = MatMul(x, t) }", {}),
    "add": (XZ + "{ y = Add(x, z) }", {}),
    "add_channels": (X + "{ y = Add(c, x) }", {"c": make_normal(6, 1, 1)}),
    "mul": (XZ + "{ y = Mul(x, z) }", {}),
    "excite": (X + "{ m = GlobalAveragePool(x) s = Sigmoid(m) y = Mul(x, s) }", {}),
    "max_pool": (X + "{ y = MaxPool<kernel_shape=[3,3], strides=[3,3], pads=[1,1,1,1], ceil_mode=1>(x) }", {}),
    "average": (X + "{ y = AveragePool<kernel_shape=[3,2], strides=[2,2], pads=[1,1,1,1]>(x) }", {}),
    "average_padded": (X + "{ y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x) }", {}),
    "concat": (XZ + "{ s = Sigmoid(z) y = Concat<axis=1>(x, s) }", {}),
    "softmax": (X + "{ y = Softmax<axis=1>(x) }", {}),
    "leaky": (X + "{ y = LeakyRelu<alpha=0.1>(x) }", {}),
    "nearest": (X + '{ y = Resize<nearest_mode="ceil">(x, , s) }', {"s": [1.0, 1.0, 1.7, 0.6]}),
    "moves": (
        X
        + '{ a = Slice(x, s, e, axes, steps) b = Pad<mode="reflect">(a, p) c, d = Split<axis=1, num_outputs=2>(b) y = Flatten(d) }',
        {"s": [-1], "e": [-99], "axes": [3], "steps": [-2], "p": [0, 0, 1, 2, 0, 0, 0, 1]},
    ),
    "blocks": (
        '(float[1,8,4,6] x) => (y) { a = DepthToSpace<blocksize=2, mode="CRD">(x) b = SpaceToDepth<blocksize=2>(a) y = DepthToSpace<blocksize=2>(b) }',
        {},
    ),
}
OTHERS = {
    "transposed": (
        X + "{ y = ConvTranspose<strides=[2,3], pads=[1,0,0,2], output_padding=[1,0]>(x, w, b) }",
        {"w": make_normal(6, 4, 3, 3), "b": make_normal(4)},
    ),
    "transposed_grouped": (
        X + '{ y = ConvTranspose<group=2, strides=[2,2], auto_pad="SAME_UPPER">(x, w) }',
        {"w": make_normal(6, 2, 3, 3) * np.array([1, 1, 1, 0.01, 0.01, 0.01], "f").reshape(6, 1, 1, 1)},
    ),
    "linear": (X + "{ a = MatMul(x, w) y = Add(a, b) }", {"w": make_normal(11, 5), "b": make_normal(5)}),
    "sub": (X + "{ m = ReduceMean(x, a) y = Sub(m, x) }", {"a": [1, -1]}),
    "overhang": (
        X
        + "{ y = AveragePool<kernel_shape=[3,3], strides=[3,3], pads=[1,1,0,0], ceil_mode=1, count_include_pad=1>(x) }",
        {},
    ),
    "prelu": (X + "{ y = PRelu(x, s) }", {"s": make_normal(6, 1, 1)}),
    "max": (XZ + "{ m = Max(x, z) y = ReduceMin<keepdims=0>(m, a) }", {"a": [2]}),
    "batch_norm": (X + "{ y = BatchNormalization(x, g, g, g, v) }", {"g": make_normal(6), "v": np.arange(1.0, 7)}),
    "silu": (X + "{ s = Sigmoid(x) y = Mul(x, s) }", {}),
    **{
        f"linear_{mode}": (
            X + f'{{ y = Resize<mode="linear", coordinate_transformation_mode="{mode}">(x, , , s) }}',
            {"s": [1, 6, 20, 7]},
        )
        for mode in ("half_pixel", "align_corners", "asymmetric")
    },
}


def run_qdq(simulator, feeds):
    session = open_session(ir.to_proto(build_qdq_model(simulator.model)).SerializeToString())
    return dict(zip(simulator.outputs, session.run(None, feeds), strict=True))


@pytest.mark.parametrize(("target", "min_sqnr"), [("onnx", 28), ("tflite", 28), ("cv18xx", 25), ("dpico", 38)])
@pytest.mark.parametrize("case", EXACT | OTHERS)
def test_integer_kernel_approximates_float(case, target, min_sqnr):
    text, constants = (EXACT | OTHERS)[case]
    graph = convert_onnx_text(text, **constants)
    feeds = make_random_feeds(graph)
    simulator = create_simulator(graph, target, [feeds])
    assert target == "cv18xx" or all(step.layer.operator for step in simulator.steps)
    assert compute_min_sqnr(graph, simulator, feeds) > min_sqnr
    if target != "cv18xx":
        error = run_dequantized(simulator, feeds)["y"] - run_qdq(simulator, feeds)["y"]
        assert np.abs(error).max() <= simulator.table.activations["y"].scale * (256 if target == "dpico" else 2.01)


@pytest.mark.parametrize("case", EXACT)
def test_target_onnx_equals_onnxruntime(case):
    graph = convert_onnx_text(EXACT[case][0], **EXACT[case][1])
    for seed in range(10):
        simulator = create_simulator(graph, "onnx", [make_random_feeds(graph, seed)])
        feeds = make_random_feeds(graph, seed + 1)
        np.testing.assert_equal(run_dequantized(simulator, feeds), run_qdq(simulator, feeds))


def test_other_operators_run_in_float_between_conversions():
    graph = convert_onnx_text(
        X + "{ a = Conv(x, w) b = LpNormalization<axis=1>(a) y = Conv(b, w) }", w=make_normal(6, 6, 1, 1)
    )
    feeds = make_random_feeds(graph)
    simulator = create_simulator(graph, "onnx", [feeds])
    assert [step.bits for step in simulator.steps] == [8, None, 8]
    assert {tensor.dtype.name for tensor in simulator(feeds, keep_all=True).values()} == {"uint8"}
    assert compute_min_sqnr(graph, simulator, feeds) > 28


def test_float_operators_fall_back_to_float():
    graph = convert_onnx_text(X + "{ a = Relu(x) y = Softmax(a) }")
    target = load_target("onnx").model_copy(update={"float_operators": ("Softmax",)})
    assert (
        create_simulator(graph, target, [make_random_feeds(graph)])(make_random_feeds(graph))["y"].dtype == np.float32
    )


def test_empty_tensors_pass_through():
    text = "(float[5,4] x) => (y) { m = ReduceMax<keepdims=0>(x, a) k = Greater(m, t) r = Compress<axis=0>(x, k) g = MatMul(r, w) s = Add(g, g) y = Softmax(s) }"
    graph = convert_onnx_text(text, a=[1], t=0.0, w=make_normal(4, 3))
    simulator = create_simulator(graph, "tflite", [make_random_feeds(graph)])
    assert simulator({"x": -np.ones((5, 4), "f")})["y"].shape == (0, 3)
