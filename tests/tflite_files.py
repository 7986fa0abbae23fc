"""Quantizes a graph for a TFLite target, and checks the written file in this process."""

import tempfile
from unittest.mock import patch

import numpy as np

from support import make_random_feeds, write_samples
from zooquant.backends.tflite.writer import write_model
from zooquant.backends.tflite_micro import runtime as micro_runtime
from zooquant.backends.verification import describe_first_difference
from zooquant.calibration.statistics import collect_statistics
from zooquant.config.calibration import QuantizationSettings
from zooquant.lowering.backend import load_backend
from zooquant.quantization.pipeline import quantize_graph
from zooquant.simulator.executor import Simulator
from zooquant.targets import load_target


def quantize(graph, target, feeds=None, method="minmax", target_updates=None, **keys):
    with tempfile.TemporaryDirectory() as directory:
        samples = write_samples(feeds or [make_random_feeds(graph, seed) for seed in range(2)], directory)
        statistics, settings = (
            collect_statistics(graph, samples.iter_batches()),
            QuantizationSettings(method=method, **keys),
        )
        return quantize_graph(
            graph, statistics, samples, settings, load_target(target).model_copy(update=target_updates)
        )


def assert_equal_in_runtime(model, feeds):
    file, expected = write_model(model), Simulator(model)(feeds, keep_all=True)
    locations = {key: location for key, location in file.tensor_locations.items() if key in expected}
    assert {value.name for value in model.graph.outputs} <= locations.keys()
    inputs = {locations[key][0]: np.asarray(expected[key].transpose(locations[key][1]), order="C") for key in feeds}
    runtime_class = load_backend(model.target).runtime_class
    with patch.object(micro_runtime, "measure_arena", micro_runtime.bound_arena):  # measuring forks this process
        _, (results,) = runtime_class.verify(file.content, [inputs], [index for index, _ in locations.values()])
    actual = {key: np.transpose(results[index], np.argsort(order)) for key, (index, order) in locations.items()}
    assert describe_first_difference([(expected, actual)]) is None, describe_first_difference([(expected, actual)])
    return file
