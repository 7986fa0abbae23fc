import onnx_ir as ir
import pytest
import yaml

from support import convert_onnx_text, make_normal, make_random_feeds, run_dequantized
from tflite_files import quantize
from zooquant.data.samples import Batch
from zooquant.evaluation.layers import compare_layers, summarize_layers
from zooquant.evaluation.suggestions import OverrideTester, check_blame
from zooquant.ir.runner import FloatRunner
from zooquant.metrics.tensors import Difference
from zooquant.quantization.reconstruction.emulation import round_weights_to_nearest
from zooquant.simulator.executor import Simulator
from zooquant.simulator.variants import VariantRunner


def build_graph():
    """One channel of `a` is far larger than the others, and the next layer ignores it."""
    first, second = make_normal(8, 4, 3, 3), make_normal(8, 8, 3, 3) / 9
    first[0] *= 30
    second[:, 0] = 0
    text = "(float[1,4,8,8] x) => (y) { a = Conv(x, u) b = Conv(a, v) r = Relu(b) y = Conv(r, w) }"
    return convert_onnx_text(text, u=first, v=second, w=make_normal(4, 8, 1, 1))


def measure_model(target, **settings):
    graph = build_graph()
    feeds = [make_random_feeds(graph, seed) for seed in range(4)]
    model = quantize(graph, target, feeds, **settings)
    rows = compare_layers(graph, Simulator(model), [Batch(sample, [None], 1) for sample in feeds])
    suggestions = check_blame(OverrideTester(model, rows, feeds), rows, ir.convenience.create_value_mapping(graph))
    differences = (
        Difference.between(FloatRunner(graph)(x)["y"], run_dequantized(Simulator(model), x)["y"]) for x in feeds
    )
    return sum(differences, Difference()).sqnr_db, rows, suggestions


@pytest.mark.parametrize("target", ["tflite", "onnx", "cv18xx"])
def test_each_suggestion_gains_what_it_states_and_is_not_repeated(target):
    sqnr_db, rows, suggestions = measure_model(target)
    worst = max(rows, key=lambda row: row.get("blame", 0))
    assert worst["tensor"] == "a" and worst["widening_gain_db"] == suggestions[0]["gain_db"] > 6
    assert suggestions[0]["tensors"] == ["a"] and "of the multiply-accumulates" in suggestions[0]["cost"]
    assert "in 'calibration.overrides' gains" in summarize_layers(rows, suggestions)["advice"]
    for suggestion in suggestions:
        improved_db, _, further = measure_model(target, **yaml.safe_load(suggestion["config"]))
        assert improved_db - sqnr_db == pytest.approx(suggestion["gain_db"], abs=1.5)
        assert suggestion["config"] not in [item["config"] for item in further]


def test_blame_follows_the_trial_only_where_it_contradicts_the_estimate():
    _, rows, _ = measure_model("tflite")
    graph = build_graph()
    feeds = [make_random_feeds(graph, seed) for seed in range(4)]
    tester = OverrideTester(quantize(graph, "tflite", feeds), rows, feeds)
    trial = tester.try_tensors(["a"])
    assert 0 < trial.standard_error < 0.1
    consistent = trial.removed_share - trial.standard_error
    assert trial.correct_share(consistent) == consistent
    for row in rows:
        row["rounding_noise"] = tester.noise * {"a": 0.001, "r": 0.999}.get(row["tensor"], 0)
    check_blame(tester, rows, ["a", "r"])
    assert max(rows, key=lambda row: row.get("blame", 0))["tensor"] == "a"


def test_coarse_weights_are_blamed_on_their_layer():
    _, rows, suggestions = measure_model("onnx", overrides=[{"layer": "y", "weight_bits": 2}])
    assert max(rows, key=lambda row: row.get("blame", 0))["tensor"] == "y"
    assert yaml.safe_load(suggestions[-1]["config"])["overrides"][0]["precision"] == "float"


@pytest.mark.parametrize("target", ["tflite", "cv18xx"])
@pytest.mark.parametrize("precision", ["int16", "float"])
def test_an_incremental_run_equals_a_full_one(target, precision):
    graph = build_graph()
    feeds = make_random_feeds(graph)
    runner = VariantRunner(quantize(graph, target), ["y"], [feeds])
    for key in "xry":
        variant = quantize(graph, target, overrides=[{"tensor": key, "precision": precision}])
        assert (next(runner.run_variant(variant))["y"] == run_dequantized(Simulator(variant), feeds)["y"]).all()


def test_trials_replace_reconstruction_by_bias_correction():
    graph = build_graph()
    feeds = [make_random_feeds(graph, seed) for seed in range(16)]
    model = quantize(graph, "onnx", feeds[:10], "auto", overrides=[{"tensor": "a", "range": (0, 600)}])
    rows = compare_layers(graph, Simulator(model), [Batch(feeds[10], [None], 1)])
    tester = OverrideTester(model, rows, feeds[10:], is_fitted=True)
    nearest, fitted = (candidate.table.constants for candidate in (round_weights_to_nearest(model), model))
    assert any((nearest[key].values != fitted[key].values).any() for key in fitted)
    assert tester.noise < OverrideTester(round_weights_to_nearest(model), rows, feeds[10:]).noise / 1.1
    assert tester.try_tensors(["a"]).gain_db > 10
