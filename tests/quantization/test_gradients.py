import numpy as np
import pytest

from support import convert_onnx_text, make_normal, make_random_feeds
from zooquant.calibration.autodiff.backward import BackwardPass
from zooquant.calibration.autodiff.loss import find_loss_tensors

CONSTANTS = {
    "w": make_normal(6, 4, 3, 3), "grouped": make_normal(4, 2, 3, 2), "depthwise": make_normal(4, 1, 3, 3), "matrix": make_normal(8, 5),
    "gain": make_normal(8), "slopes": make_normal(4, 1, 1), "pads": [0, 0, 1, 2, 0, 0, 2, 1], "picks": [3, 0, 0], "last": [2, 3],
    "twice": [1.0, 1.0, 2.0, 2.0], "flat": [1, -1], "three": 3.0,
}  # fmt: skip


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv<pads=[1,0,2,1]>(x, w)",
        "y = Conv<strides=[2,3], pads=[1,1,0,0]>(x, w)",
        "y = Conv<group=2, dilations=[2,1], strides=[2,2]>(x, grouped)",
        "y = Conv<group=4, strides=[2,2], pads=[1,1,1,1]>(x, depthwise)",
        "y = ConvTranspose<group=2, strides=[2,2], pads=[1,0,0,1], output_padding=[1,1]>(x, grouped)",
        "y = MatMul(x, matrix)",
        "t = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, t) y = LogSoftmax(s)",
        "s = Softmax<axis=1>(x) y = Conv(s, w)",
        "y = LayerNormalization(x, gain)",
        "m = GlobalAveragePool(x) g = Sigmoid(m) y = Mul(x, g)",
        "e = Exp(x) s = ReduceSum<keepdims=1>(e, last) y = Div(e, s)",
        "y = ReduceMax<keepdims=0>(x, last)",
        "a = HardSwish(x) b = Relu(x) c = Sub(a, b) y = PRelu(c, slopes)",
        "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)",
        "y = AveragePool<kernel_shape=[2,3], strides=[2,2]>(x)",
        "p = Pad(x, pads, three) y = Gather<axis=1>(p, picks)",
        "a, b = Split<axis=1, num_outputs=2>(x) c = Concat<axis=1>(b, x) y = Reshape(c, flat)",
        'y = Resize<mode="nearest">(x, , twice)',
    ],
)
def test_a_gradient_predicts_the_effect_of_a_small_change(body):
    graph = convert_onnx_text(f"(float[1,4,7,8] x) => (y) {{ {body} }}", **CONSTANTS)
    backward, feeds = BackwardPass(graph, ["y"]), make_random_feeds(graph)
    gradients = dict(backward(backward.forward(feeds), {"y": 1}, 0))
    change = 1e-3 * make_normal(1, 4, 7, 8, seed=5)
    after, before = (backward.forward({"x": feeds["x"] + sign * change})["y"] for sign in (1, -1))
    expected = np.vdot(gradients["y"], after - before) / 2
    assert np.vdot(gradients["x"], change) == pytest.approx(expected, rel=0.02)


def test_the_loss_of_a_selection_is_measured_at_its_input():
    text = "(float[1,4,7,8] x) => (y) { a = Conv(x, w) best = ArgMax<axis=1>(a) y = GatherElements<axis=1>(a, best) }"
    assert find_loss_tensors(convert_onnx_text(text, **CONSTANTS)) == ["a"]
