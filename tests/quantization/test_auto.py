import copy
import tempfile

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
    write_samples,
)
from zooquant.backends.onnx.qdq import build_qdq_model
from zooquant.calibration.observers.channels import ChannelObserver
from zooquant.calibration.observers.sensitivity import SensitivityObserver
from zooquant.calibration.statistics import collect_statistics
from zooquant.config.calibration import Override, QuantizationSettings
from zooquant.config.evaluation import Detection, Scoring
from zooquant.config.limits import Limits
from zooquant.data.samples import Batch
from zooquant.errors import ZooError
from zooquant.evaluation.layers import compare_layers, summarize_layers
from zooquant.ir.runner import FloatRunner
from zooquant.lowering import LoweredGraph
from zooquant.lowering.backend import load_backend
from zooquant.quantization.equalization import proposal
from zooquant.quantization.equalization.scaling import get_channel_factors
from zooquant.quantization.equalization.solver import ActivationCost, RegionSolution, solve_regions
from zooquant.quantization.mixed_precision.constraints import (
    AccuracyConstraints,
    compute_noise_margin,
    estimate_top1_drop,
)
from zooquant.quantization.parameters.tables import build_table, copy_fitted_weights
from zooquant.quantization.pipeline import quantize_graph
from zooquant.quantization.plan import PrecisionPlan
from zooquant.quantization.reconstruction.rounding import compute_gains
from zooquant.simulator.executor import Simulator
from zooquant.targets import load_target


def build_chain(activation="Relu(b)", outlier=1.0):
    """Three convolutions. One channel of the second is `outlier` times too large, and the third undoes that."""
    sizes = np.float32([outlier, *[1] * 7]).reshape(8, 1, 1, 1)
    body = f"a = Conv(x, u) r = Relu(a) b = Conv(r, v) s = {activation} y = Conv(s, w)"
    weights = {
        "u": make_normal(8, 3, 3, 3),
        "v": make_normal(8, 8, 3, 3) * sizes / 40,
        "w": make_normal(4, 8, 1, 1) / sizes[:, 0],
    }
    return convert_onnx_text(f"(float[1,3,12,12] x) => (y) {{ {body} }}", **weights, zero=0.0, six=6.0)


def make_feeds(graph, count=20):
    """Adjacent values are correlated, as in images."""
    noise = [make_random_feeds(graph, seed) for seed in range(count)]
    return [{key: x.cumsum(-1).cumsum(-2) / 8 for key, x in feeds.items()} for feeds in noise]


def build_simulator(graph, target="onnx", constraints=None, **method):
    with tempfile.TemporaryDirectory() as directory:
        samples, graph, target = write_samples(make_feeds(graph), directory), graph.clone(), load_target(target)
        model = quantize_graph(
            graph,
            collect_statistics(graph, samples.iter_batches()),
            samples,
            QuantizationSettings(**method),
            target,
            constraints,
        )
    return Simulator(model)


def compute_unseen_sqnr(graph, simulator):
    return np.median([compute_min_sqnr(graph, simulator, feeds) for feeds in make_feeds(graph, 29)[20:]])


def compare_on_samples(graph, simulator):
    return compare_layers(graph, simulator, [Batch(feeds, [None], 1) for feeds in make_feeds(graph, 4)])


def test_reconstruction_improves_on_nearest_rounding_in_4_bits():
    graph = build_chain()
    fitted, nearest = (build_simulator(graph, "onnx-w4a8", method=method) for method in ("auto", "minmax"))
    assert compute_unseen_sqnr(graph, fitted) > compute_unseen_sqnr(graph, nearest) + 3
    assert all(np.abs(c.values).max() <= 7 for (_, index), c in fitted.table.constants.items() if index == 1)
    assert len(fitted.steps) == len(nearest.steps)


def test_equalization_repairs_an_outlier_channel_and_keeps_the_float_function():
    graph = build_chain(outlier=300)
    simulator, feeds = build_simulator(graph), make_feeds(graph)[0]
    assert (
        compute_unseen_sqnr(graph, simulator) > compute_unseen_sqnr(graph, build_simulator(graph, method="minmax")) + 15
    )
    np.testing.assert_allclose(FloatRunner(simulator.graph)(feeds)["y"], FloatRunner(graph)(feeds)["y"], atol=1e-4)
    assert min(row["sqnr_db"] for row in compare_on_samples(graph, simulator)) > 20


@pytest.mark.parametrize("activation", ["Clip(b, zero, six)", "Tanh(b)"])
def test_equalization_stops_at_a_non_homogeneous_activation(activation):
    assert not {"b", "s"} & get_channel_factors(build_simulator(build_chain(activation, 300)).graph).keys()


def test_equalization_helps_weights_that_share_one_scale():
    graph, one_scale = build_chain(outlier=300), [{"operator": "Conv", "per_channel": False}]
    plain, equalized = (build_simulator(graph, method=method, overrides=one_scale) for method in ("minmax", "auto"))
    assert compute_unseen_sqnr(graph, equalized) > compute_unseen_sqnr(graph, plain) + 15


@pytest.mark.parametrize("target", ["onnx", "onnx-fused"])
def test_an_always_negative_channel_is_negated(target, monkeypatch):
    w = make_normal(4, 4, 1, 1, seed=1) * np.float32([100, 1, 1, 1]).reshape(4, 1, 1)
    weights = {"u": make_normal(4, 3, 1, 1), "b": np.float32([-25, 0, 0, 0]), "w": w, "c": w[:, 0, 0, 0] / 2}
    body = "a = Conv(x, u, b) r = LeakyRelu<alpha=0.02>(a) y = Conv(r, w, c)"
    graph = convert_onnx_text(f"(float[1,3,12,12] x) => (y) {{ {body} }}", **weights)
    simulator, feeds = build_simulator(graph, target), make_feeds(graph, 21)[20]
    assert np.sign(get_channel_factors(simulator.graph)["r"]).ravel().tolist() == [-1, 1, 1, 1]
    np.testing.assert_allclose(FloatRunner(simulator.graph)(feeds)["y"], FloatRunner(graph)(feeds)["y"], atol=1e-4)
    assert next(row for row in compare_on_samples(graph, simulator) if row["tensor"] == "r")["sqnr_db"] > 20
    monkeypatch.setattr(proposal, "MIN_NEGATION_GAIN", 2)
    assert compute_unseen_sqnr(graph, simulator) > compute_unseen_sqnr(graph, build_simulator(graph, target)) + 2


@pytest.mark.parametrize("axis", [1, 2])
def test_the_costs_of_channels_are_as_defined(axis):
    x, gradient = make_normal(2, 5, 5).round(1), make_normal(2, 5, 5, seed=1)
    channels = ChannelObserver(5, (axis,), np.abs(x).max())
    channels.update_range(x)
    channels.add_gradient(x, gradient)
    channels.gains[:] = [1, -1, 2, -4, 1]
    x, gradient = (np.moveaxis(array, axis, 0).reshape(5, -1) for array in (x, gradient))
    x, gradient = x * channels.gains[:, None], gradient / channels.gains[:, None]
    np.testing.assert_allclose(channels.ends, np.maximum([-x.min(1), x.max(1)], 0))
    np.testing.assert_allclose(channels.effects, (gradient**2 * (x != 0)).sum(1), rtol=1e-5)
    np.testing.assert_allclose(channels.variances, x.var(1), rtol=1e-5)
    for side, sign in enumerate((-1, 1)):
        for end in (0.25, 0.75, 64):
            expected = (gradient * (sign * x - end).clip(0)).sum(1) ** 2
            np.testing.assert_allclose(
                channels.compute_clipping_costs(side, np.full((5, 1), end)).ravel(), expected, atol=1e-5
            )


def solve_headroom(batches):
    """The median ratio of a channel's range limit to its observed peak, after equalization."""
    channels = ChannelObserver(batches.shape[2], (1,), batches.max())
    for seed, x in enumerate(batches):
        channels.update_range(x)
        channels.add_gradient(x, make_normal(*x.shape, seed=seed))
    np.testing.assert_allclose(channels.leave_one_out_ends[1], np.sort(batches.max(1), 0)[-2])
    factors = 1 / channels.ends[1]
    solution = RegionSolution({"x": ActivationCost(channels, False, factors)}, [], factors, has_free_factors=True)
    solve_regions([solution], 0, len(batches))
    return np.median(solution.tensors["x"].ends[1] / (solution.factors * channels.ends[1]))


def test_channels_with_heavy_tails_get_more_headroom_than_bounded_ones():
    random, shape = np.random.default_rng(0), (32, 1, 200)
    assert solve_headroom(random.uniform(size=shape).astype(np.float32)) < 1.5
    assert solve_headroom(random.lognormal(size=shape).astype(np.float32)) > 2


@pytest.mark.parametrize(("rows", "expected"), [(5, 1 / 0.9), (50_000, 1 / 0.85)])
def test_gains_are_estimated_from_weights_if_rows_are_few(rows, expected):
    x, exact = make_normal(1, rows, 64), 3 * make_normal(1, 64, 4, seed=1)
    np.testing.assert_allclose(compute_gains(x, x @ exact * (0.9 / 0.85), exact, 0.9 * exact), expected, rtol=0.002)


def test_fitted_scales_carry_over_to_wider_activations():
    fitted = build_simulator(build_chain(), "onnx-w4a8")
    feeds, graph = make_feeds(fitted.graph), fitted.graph
    statistics = collect_statistics(graph, [Batch(feed, [None], 1) for feed in feeds])
    plan = PrecisionPlan(
        LoweredGraph.from_graph(graph, load_backend(fitted.target)),
        statistics,
        [Override(tensor="*", precision="int16")],
    )
    nearest = build_table(
        plan, lambda value, _: (statistics.get_histogram(value).low, statistics.get_histogram(value).high)
    )
    carried, key = copy_fitted_weights(fitted.table, plan, nearest), (plan.layers[0].node.name, 1)
    assert (carried.constants[key].scale != nearest.constants[key].scale).any()
    wide = Simulator(plan.lowered.bind_table(carried))
    assert compute_unseen_sqnr(graph, wide) == pytest.approx(compute_unseen_sqnr(graph, fitted), abs=1)


def test_too_few_samples_fall_back_to_minmax_with_a_note():
    graph = build_chain()
    simulator = create_simulator(graph, "onnx", make_feeds(graph, 1), "auto")
    assert "too few" in simulator.table.notes[0]
    assert simulator.table.activations == create_simulator(graph, "onnx", make_feeds(graph, 1)).table.activations


def test_blame_names_the_layer_with_an_outlier_channel():
    graph = build_chain(outlier=300)
    rows = compare_on_samples(graph, build_simulator(graph, method="minmax"))
    worst = max(rows, key=lambda row: row["blame"])
    assert worst["tensor"] == "s" and worst["blame"] > 0.8
    assert worst["output_sqnr_db"] == pytest.approx(rows[-1]["sqnr_db"], abs=4)
    assert summarize_layers(rows)["advice"].startswith("most of the error comes from 's' (Conv+Relu")


def test_the_clipped_share_is_counted():
    graph = build_chain()
    rows = compare_on_samples(
        graph, build_simulator(graph, method="minmax", overrides=[{"tensor": "x", "range": (0, 100)}])
    )
    x = np.array([feeds["x"] for feeds in make_feeds(graph, 4)])
    assert rows[0]["clipped_share"] == pytest.approx(np.mean(x < -50 / 255))


def test_the_precision_search_widens_what_is_needed_and_can_be_pinned(tmp_path):
    graph, file = build_chain("Mish(b)", 300), tmp_path / "precision.yaml"
    simulator = build_simulator(
        graph, precision="auto", constraints=AccuracyConstraints(Limits(min_sqnr_db=27), file=file)
    )
    assert compute_unseen_sqnr(graph, build_simulator(graph)) < 25.5 < compute_unseen_sqnr(graph, simulator)
    assert [simulator.table.activations[key].bits for key in "xrbs"] == [8, 8, 16, 16]
    feeds = make_feeds(graph)[0]
    np.testing.assert_equal(build_simulator(graph, precision=str(file))(feeds), simulator(feeds))


def test_the_search_widens_only_if_needed_and_reports_unmet_limits():
    assert {q.bits for q in build_simulator(build_chain(), precision="auto").table.activations.values()} == {8}
    simulator = build_simulator(
        build_chain(), precision="auto", max_wide_share=0.1, constraints=AccuracyConstraints(Limits(min_sqnr_db=90))
    )
    assert "still misses min_sqnr_db" in simulator.table.notes[0]
    assert summarize_layers(compare_on_samples(build_chain(), simulator))["wide_mac_share"] <= 0.1


def test_the_estimated_drop_is_the_lost_probability():
    floats = np.log([[0.85, 0.1, 0.05]] * 4)
    quantized = floats + np.outer([3, 0, 0, 0], [0, 1, 0])
    assert estimate_top1_drop(floats, floats + 0.01) == 0
    assert estimate_top1_drop(floats, quantized) == pytest.approx(75 / 4)
    assert estimate_top1_drop(floats, quantized, np.array([True, True, False, False])) == pytest.approx(75 / 2)


def test_the_estimated_drop_does_not_shrink_with_underconfident_logits():
    floats = np.log([[0.8, 0.15, 0.05]] * 4)
    quantized = floats + np.outer([3, 0, 0, 0], [0, 1, 0])
    assert estimate_top1_drop(floats / 3, quantized / 3) == pytest.approx(65 / 4, rel=0.1)


def test_the_margin_covers_overfitting_and_sampling_error():
    is_held_out = np.arange(20) % 5 == 1
    assert compute_noise_margin(np.ones(20), is_held_out) == 1
    assert compute_noise_margin(np.where(is_held_out, 6.0, 1), is_held_out) == pytest.approx(3)
    assert compute_noise_margin(np.tile([1.0, 3], 10), is_held_out) == pytest.approx(1 + 3**-0.5)


def test_overrides_apply_in_order():
    overrides = [
        {"operator": "Conv", "weight_bits": 4, "per_channel": False},
        {"layer": "a", "precision": "float"},
        {"layer": "y*", "precision": "int16", "weight_bits": 8},
    ]
    simulator = build_simulator(build_chain(), method="minmax", overrides=overrides)
    assert [step.bits for step in simulator.steps] == [None, None, 8, 16]
    weights = [c for (_, index), c in simulator.table.constants.items() if index == 1]
    assert [(np.abs(c.values).max(), c.scale.size) for c in weights] == [(7, 1), (127, 1)]
    with pytest.raises(ZooError, match="'yy', which the model lacks; the nearest known one is 'y'"):
        build_simulator(build_chain(), overrides=[{"layer": "yy", "precision": "float"}])


@pytest.mark.parametrize("activation", ["HardSwish(b)", "Sigmoid(b)", "LeakyRelu(b)", "Gelu(b)"])
def test_a_fused_activation_rounds_once(activation):
    graph = build_chain(activation)
    simulator, feeds = build_simulator(graph, "onnx-fused", method="minmax"), make_feeds(graph)[0]
    assert "b" not in simulator.stored_names
    exported = FloatRunner(build_qdq_model(simulator.model).graph, ["s"])(feeds)["s"]
    steps = (exported - simulator.dequantize("s", simulator(feeds, keep_all=True)["s"])) / simulator.table.activations[
        "s"
    ].scale
    assert np.abs(steps).max() < 1.01 and np.abs(steps).mean() < 0.02


@pytest.mark.parametrize("huge", [-1e4, -3.4e38])
def test_a_mask_that_calibration_never_used_still_masks(huge):
    text = "(float[1,4,6] x, float[1,1,6] hidden) => (y) { m = Mul(hidden, huge) s = Add(x, m) y = Softmax(s) }"
    graph, hidden = convert_onnx_text(text, huge=huge), np.float32([[[0, 0, 0, 0, 1, 1]]])
    simulator = create_simulator(graph, "onnx", [{"x": make_normal(1, 4, 6), "hidden": 0 * hidden}])
    feeds = {"x": make_normal(1, 4, 6), "hidden": hidden}
    assert not run_dequantized(simulator, feeds)["y"][..., 4:].any()
    assert compute_min_sqnr(graph, simulator, feeds) > 28


def test_scores_concatenated_with_boxes_keep_their_precision():
    text = "(float[1,4,9] x) => (y) { s = Sigmoid(x) b = Mul(s, size) y = Concat<axis=1>(b, s) }"
    graph, feeds = convert_onnx_text(text, size=640.0), {"x": make_normal(1, 4, 9)}
    scores = run_dequantized(create_simulator(graph, "onnx", [feeds]), feeds)["y"][:, 4:]
    np.testing.assert_allclose(scores, FloatRunner(graph)(feeds)["y"][:, 4:], atol=0.01)


@pytest.mark.parametrize("target", ["tflite", "dpico"])
def test_integer_layer_norm_is_within_a_step_of_float(target):
    graph = convert_onnx_text(
        "(float[1,5,32] x) => (y) { y = LayerNormalization(x, g, b) }", g=make_normal(32), b=make_normal(32, seed=1)
    )
    simulator = create_simulator(graph, target, [feeds := make_random_feeds(graph)])
    stored = simulator(feeds, keep_all=True)
    exact = FloatRunner(graph)({"x": simulator.dequantize("x", stored["x"])})["y"]
    assert simulator.steps[0].bits
    np.testing.assert_allclose(
        simulator.dequantize("y", stored["y"]), exact, atol=simulator.table.activations["y"].scale
    )


def test_layer_norm_outliers_are_migrated_to_the_next_weights():
    gain, text = np.float32([200, *[1] * 15]), "{ n = LayerNormalization(x, g) y = MatMul(n, w) }"
    graph = convert_onnx_text(f"(float[1,6,16] x) => (y) {text}", g=gain, w=make_normal(16, 8) / gain[:, None])
    assert (
        compute_unseen_sqnr(graph, build_simulator(graph))
        > compute_unseen_sqnr(graph, build_simulator(graph, method="minmax")) + 12
    )


def test_a_residual_stream_with_outliers_is_wide_and_its_products_are_not():
    spike = np.zeros((1, 6, 16), np.float32)
    spike[0, 0, 0] = 400
    text = "{ h = MatMul(x, u) s = Add(h, spike) n = LayerNormalization(s, g) y = MatMul(n, w) }"
    constants = {"u": make_normal(16, 16), "spike": spike, "g": np.ones(16), "w": make_normal(16, 8, seed=1)}
    graph = convert_onnx_text(f"(float[1,6,16] x) => (y) {text}", **constants)
    wide = build_simulator(graph, method="minmax")
    narrow = build_simulator(graph, method="minmax", overrides=[{"tensor": "*", "precision": "int8"}])
    assert [wide.table.activations[key].bits for key in "xhsny"] == [8, 16, 16, 8, 8]
    assert wide.table.notes == ("elementwise tensors that need more precision: 2 in int16, first 'h'",)
    assert summarize_layers(compare_on_samples(graph, wide))["wide_mac_share"] == 0
    assert not narrow.table.notes and {parameters.bits for parameters in narrow.table.activations.values()} == {8}
    assert compute_unseen_sqnr(graph, wide) > compute_unseen_sqnr(graph, narrow) + 6


def build_yolo_head():
    """One anchor and three classes, of which the last never scores and lies far below the others."""
    weights = {"w": make_normal(8, 3, 1, 1), "b": np.float32([0, 0, 0, 0, -1, 0, 0, -300])}
    return convert_onnx_text("(float[1,3,12,12] x) => (y) { y = Conv(x, w, b) }", **weights)


def test_a_yolo_head_range_follows_the_relevant_logits():
    graph, constraints = (
        build_yolo_head(),
        AccuracyConstraints(scoring=Scoring(detection=Detection(head="yolov3", anchors=[[4, 4]]))),
    )

    def compute_score_error(simulator):
        pairs = [
            (FloatRunner(graph)(feeds)["y"], run_dequantized(simulator, feeds)["y"])
            for feeds in make_feeds(graph, 29)[20:]
        ]
        return np.mean([np.abs(np.tanh(a[:, 4:] / 2) - np.tanh(b[:, 4:] / 2)) for a, b in pairs])

    assert compute_score_error(build_simulator(graph, constraints=constraints)) < 0.6 * compute_score_error(
        build_simulator(graph)
    )


@pytest.mark.parametrize("head", [{"anchors": [[1, 1] * 3]}, {"anchors": [[]]}, {"anchors": [[4, 4]], "outputs": "z"}])
def test_a_head_that_does_not_fit_changes_nothing(head):
    graph, constraints = (
        build_yolo_head(),
        AccuracyConstraints(scoring=Scoring(detection=Detection(head="yolov3", **head))),
    )
    assert build_simulator(graph, constraints=constraints).table.activations == build_simulator(graph).table.activations


def test_clipping_cost_includes_peaks_outside_the_gradient_batches():
    values = make_normal(100_000)
    observer = SensitivityObserver([ir.val("x")], 1)
    observer.add_gradient("x", {"x": values}, {"x": make_normal(100_000, seed=1)})
    graph = convert_onnx_text("(float[100000] x) => (y) { y = Neg(x) }")
    histogram = collect_statistics(graph, [Batch({"x": 20 * values}, [None], 1)]).histograms["x"]
    assert observer["x"].find_best_range((histogram.low, histogram.high), True, 2)[1] < 6
    observer["x"].extrapolate_clipping(histogram, 0.5)
    assert observer["x"].find_best_range((histogram.low, histogram.high), True, 2)[1] > 50


def test_a_peak_is_not_clipped_for_a_negligible_gain():
    """The peak is in the histogram only, as if a unit were inactive in all gradient batches."""
    observer = SensitivityObserver([ir.val("x")], 1)
    observer.add_gradient("x", {"x": make_normal(1000)}, {"x": make_normal(1000, seed=1)})
    unclipped_cost = observer["x"].compute_cost((-4, 100), False)
    assert observer["x"].find_best_range((-4, 100), False, 2, unclipped_cost / 100)[1] < 15
    assert observer["x"].find_best_range((-4, 100), False, 2, unclipped_cost * 2) == (-4, 100)


@pytest.mark.parametrize(
    "body",
    [
        "a = Conv(x, w) c = Greater(a, big) i = NonZero(c) t = Transpose(i) y = GatherND(a, t)",
        "a = Conv(x, w) b = InstanceNormalization(a, ones, ones) y = ConvTranspose<strides=[2,2]>(b, w)",
        "a = Conv(x, w) y = ArgMax<axis=1>(a) z = Cast<to=1>(y)",
        "a = Conv(x, w) y = Mul(a, nothing)",
        "y = ReduceSum<keepdims=0>(x)",
    ],
)
def test_auto_handles_unusual_graphs(body):
    constants = {"w": make_normal(4, 3, 3, 3), "big": 1e9, "ones": np.ones(4), "nothing": 0.0}
    graph = convert_onnx_text(f"(float[2,3,6,6] x) => ({'z' if ' z ' in body else 'y'}) {{ {body} }}", **constants)
    simulator = build_simulator(graph, precision="auto")
    assert compute_unseen_sqnr(graph, simulator) > min(
        compute_unseen_sqnr(graph, build_simulator(graph, method="minmax")) - 3, 25
    )
    assert compare_on_samples(graph, simulator)[0]["sqnr_db"] > 25


@pytest.mark.parametrize("target_name", ["onnx", "cv18xx"])
def test_quantize_graph_leaves_its_arguments_unchanged(tmp_path, target_name):
    """The graph lacks biases and has an outlier channel, so that every step has something to rewrite."""
    graph, target = build_chain(outlier=300), load_target(target_name)
    samples = write_samples(make_feeds(graph), tmp_path)
    statistics = collect_statistics(graph, samples.iter_batches())
    method, constraints = QuantizationSettings(precision="auto"), AccuracyConstraints(Limits(min_sqnr_db=45))

    def serialize_arguments():
        histograms = {key: vars(histogram) for key, histogram in statistics.histograms.items()}
        feeds = [batch.feeds for batch in samples.iter_batches()]
        settings = [item.model_dump() for item in (method, target, constraints.limits, samples.index)]
        return ir.to_proto(graph).SerializeToString(), copy.deepcopy([histograms, feeds, settings])

    before = serialize_arguments()
    model = quantize_graph(graph, statistics, samples, method, target, constraints)
    assert get_channel_factors(model.graph) and ir.to_proto(model.graph).SerializeToString() != before[0]
    np.testing.assert_equal(serialize_arguments(), before)
