import math

import numpy as np

from support import compute_min_sqnr, convert_onnx_text, make_normal, make_random_feeds
from tflite_files import assert_equal_in_runtime, quantize
from zooquant.quantization.compression import allocate_bits
from zooquant.simulator.executor import Simulator


def quantize_branches(target, overrides=()):
    """Returns the model, its SQNR and its weights' peaks. The layer `minor` barely affects the output."""
    text = "(float[1,16,96] x) => (y) { major = MatMul(x, u) minor = MatMul(x, v) y = Add(major, minor) }"
    graph = convert_onnx_text(text, u=make_normal(96, 64), v=make_normal(96, 64, seed=1) / 100)
    model = quantize(graph, target, [make_random_feeds(graph, seed) for seed in range(20)], "auto", overrides=overrides)
    weights = {node.outputs[0].name: model.table.constants.get((node.name, 1)) for node in model.graph}
    peaks = [np.abs(weights[key].values).max() for key in ("major", "minor")]
    return model, compute_min_sqnr(graph, Simulator(model), make_random_feeds(graph, 50)), peaks


def test_only_insensitive_layers_get_fewer_bits_on_ethos_u():
    (model, sqnr, peaks), (_, full_sqnr, full_peaks) = map(quantize_branches, ("ethos-u55", "tflite"))
    assert (peaks, full_peaks) == ([127, 15], [127, 127])
    assert sqnr > full_sqnr - 0.5
    assert "fewer than 8 bits" in model.table.notes[0]
    assert_equal_in_runtime(model, make_random_feeds(model.graph))


def test_an_override_keeps_8_bit_weights():
    model, _, peaks = quantize_branches("ethos-u55", [{"layer": "*", "weight_bits": 8}])
    assert peaks == [127, 127]
    assert not model.table.notes


def test_bits_are_removed_where_they_add_the_least_noise_per_weight():
    layers = {"large": (1000, 1.0), "small": (10, 1.0), "unknown": (1000, math.inf)}
    assert allocate_bits(layers, 2.9, 5, 8) == {}
    assert allocate_bits(layers, 15, 5, 8) == {"large": 6}
    assert allocate_bits(layers, 1e9, 5, 8) == {"large": 5, "small": 5}
