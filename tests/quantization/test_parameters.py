import numpy as np
import pytest

from support import (
    compute_min_sqnr,
    convert_onnx_text,
    create_simulator,
    make_normal,
    make_random_feeds,
    run_dequantized,
)

CONV = "(float[1,3,8,8] x) => (y) { y = Conv(x, w, b) }"
TARGETS = pytest.mark.parametrize("target", ["onnx", "tflite", "cv18xx", "dpico"])


@TARGETS
@pytest.mark.parametrize("size", [0, 1e-7])
def test_a_channel_of_vanishing_weights_gives_its_bias(target, size):
    graph = convert_onnx_text(CONV, w=make_normal(2, 3, 3, 3) * np.float32([size, 1]).reshape(2, 1, 1, 1), b=[5.0, 0.0])
    simulator = create_simulator(graph, target, [make_random_feeds(graph)])
    np.testing.assert_allclose(run_dequantized(simulator, make_random_feeds(graph))["y"][0, 0], 5, atol=0.08)


@TARGETS
def test_all_zero_activations_keep_a_usable_scale(target):
    graph, zeros = convert_onnx_text(CONV, w=make_normal(2, 3, 3, 3), b=[0.0, 0.0]), {"x": np.zeros((1, 3, 8, 8), "f")}
    simulator = create_simulator(graph, target, [zeros])
    assert all(0 < parameters.scale < np.inf for parameters in simulator.table.activations.values())
    assert not run_dequantized(simulator, zeros)["y"].any()


@TARGETS
def test_shared_constants_get_their_own_integers(target):
    text = "(float[1,3,8,8] x) => (y, z) { y = Conv(x, w, b) big = Mul(x, ten) z = Conv(big, w, b) }"
    graph = convert_onnx_text(text, w=make_normal(2, 3, 3, 3), b=[9.0, -9.0], ten=10.0)
    assert (
        compute_min_sqnr(graph, create_simulator(graph, target, [make_random_feeds(graph)]), make_random_feeds(graph))
        > 30
    )


@TARGETS
def test_a_fused_relu_still_clamps(target):
    graph = convert_onnx_text("(float[1,3,8,8] x) => (y) { a = Conv(x, w) y = Relu(a) }", w=make_normal(2, 3, 3, 3))
    simulator = create_simulator(graph, target, [make_random_feeds(graph)])
    assert len(simulator.steps) == 1
    assert run_dequantized(simulator, make_random_feeds(graph))["y"].min() == 0


def test_softmax_near_one_saturates():
    feeds = {"x": np.float32([[30, 0, 0]])}
    assert create_simulator(convert_onnx_text("(float[1,3] x) => (y) { y = Softmax(x) }"), "tflite", [feeds])(feeds)[
        "y"
    ].tolist() == [[127, -128, -128]]


def test_an_outlier_sample_is_named_and_sets_no_range():
    graph = convert_onnx_text(CONV, w=make_normal(2, 3, 3, 3), b=[0.0, 0.0])
    feeds = [make_random_feeds(graph, seed) for seed in range(6)]
    simulator = create_simulator(graph, "onnx", [*feeds, {"x": feeds[0]["x"] * 100}])
    assert "samples.npz[6]" in simulator.table.notes[0]
    assert compute_min_sqnr(graph, simulator, feeds[1]) > 30
