"""Shared test helpers: small models from text, in-memory quantization, and real Snakemake runs."""

import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pandas as pd
import yaml

from zooquant import frontends
from zooquant.calibration.statistics import collect_statistics
from zooquant.config.calibration import QuantizationSettings
from zooquant.config.dataset import Dataset
from zooquant.config.source import ModelSource
from zooquant.data.reader import DatasetReader
from zooquant.data.signature import Input, Signature
from zooquant.data.transpose import transpose_dataset
from zooquant.ir.runner import FloatRunner
from zooquant.metrics.tensors import Difference
from zooquant.quantization.pipeline import quantize_graph
from zooquant.simulator.executor import Simulator
from zooquant.targets import load_target

ROOT = Path(__file__).parents[1]
DEMO = ROOT / "examples/demo"


def make_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def parse_onnx_model(text, opset=21, **constants):
    """`text` is `(float[1,3] x) => (y) { ... }`. Constants are arrays, or lists of float32 or int64."""
    text = re.sub(
        r"=> \((.*?)\)", lambda m: "=> (" + ", ".join(f"float[] {n}" for n in m[1].split(",")) + ")", text, count=1
    )
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> main {text}')
    for name, values in constants.items():
        array = np.asarray(values)
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(array.astype("f") if array.dtype == float else array, name)
        )
    return model


def make_random_feeds(graph, seed=0):
    return {value.name: make_normal(*value.shape, seed=seed * 8 + index) for index, value in enumerate(graph.inputs)}


def convert_onnx_text(text, opset=21, **constants):
    """Converts an ONNX model in text form to the IR, and verifies it against onnxruntime."""
    with tempfile.TemporaryDirectory() as directory:
        source = ModelSource(model=f"{directory}/model.onnx")
        onnx.save(parse_onnx_model(text, opset, **constants), source.model)
        return frontends.convert_model(source, make_random_feeds(frontends.read_model(source).graph)).graph


def list_op_types(graph):
    return [node.op_type for node in graph]


def write_samples(feeds, directory):
    """Writes a list of feeds as a sample store in `directory`."""
    np.savez(f"{directory}/samples.npz", **{key: np.stack([feed[key] for feed in feeds]) for key in feeds[0]})
    inputs = [Input(name=key, dtype=array.dtype.name, shape=array.shape) for key, array in feeds[0].items()]
    reader = DatasetReader(Dataset(data=f"{directory}/samples.npz"), None, Signature(inputs=inputs, outputs=()))
    return transpose_dataset(reader, f"{directory}/samples")


def create_simulator(graph, target, feeds, method="minmax"):
    """Returns a simulator of the quantized graph, calibrated on a list of feeds."""
    target = load_target(target) if isinstance(target, str) else target
    with tempfile.TemporaryDirectory() as directory:
        samples, graph = write_samples(feeds, directory), graph.clone()
        model = quantize_graph(
            graph,
            collect_statistics(graph, samples.iter_batches(samples.get_inlier_indices())),
            samples,
            QuantizationSettings(method=method),
            target,
        )
    return Simulator(model)


def assert_replay_is_exact(simulator, steps):
    """The second call with the same feed names is recorded. Returns the recordings."""
    replaying, ordinary = Simulator(simulator.model), Simulator(simulator.model)
    with mock.patch("zooquant.simulator.replay.WARM_UP_CALLS", 1):
        actual = [(replaying(feeds), replaying.state) for feeds in steps]  # compared last, to detect reused buffers
    for feeds, (outputs, state) in zip(steps, actual, strict=True):
        expected = ordinary(feeds, keep_all=True)
        np.testing.assert_equal(
            (outputs, state), ({key: expected[key] for key in outputs}, ordinary.state), strict=True
        )
    assert replaying.replays.recordings
    return list(replaying.replays.recordings.values())


def run_dequantized(simulator, feeds):
    return {key: simulator.dequantize(key, stored) for key, stored in simulator(feeds).items()}


def compute_min_sqnr(graph, simulator, feeds):
    expected, actual = FloatRunner(graph)(feeds), run_dequantized(simulator, feeds)
    return min(Difference.between(expected[key], actual[key]).sqnr_db for key in expected)


def load_reference(path):
    """Returns the inputs and outputs stored in a published model's `.ref.npz`."""
    with np.load(path) as arrays:
        named = {key.replace("|", "/"): arrays[key] for key in arrays}
    return [
        {key.removeprefix(prefix): named[key] for key in named if key.startswith(prefix)} for prefix in ("in:", "out:")
    ]


def assert_matches(actual, expected, tolerance=1e-4):
    """`tolerance` is relative to each output's range."""
    for key, expected_array in expected.items():
        assert actual[key].shape == expected_array.shape, key
        np.testing.assert_allclose(
            actual[key], expected_array, rtol=0, atol=tolerance * np.ptp(np.append(expected_array, 0)), err_msg=key
        )


@dataclass
class WorkflowRun:
    returncode: int
    output: str
    jobs: set
    """The jobs that wrote a log, as `model/target/step`, `model/step` or `step`."""


class Zoo:
    def __init__(self, directory):
        self.directory = Path(directory)

    def run(self, config=None, *options, cores=2):
        if config is not None:
            (self.directory / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        before = self._get_log_mtimes()
        command = [
            sys.executable,
            "-m",
            "snakemake",
            "-s",
            ROOT / "Snakefile",
            "--directory",
            self.directory,
            "--cores",
            str(cores),
        ]
        process = subprocess.run(
            [*command, *options], text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=self.directory
        )
        return WorkflowRun(
            process.returncode,
            process.stdout,
            {job for job, time in self._get_log_mtimes().items() if before.get(job) != time},
        )

    def read_accuracy(self):
        return pd.read_parquet(self.directory / "results/accuracy.parquet").set_index(["model", "target"])

    def read_layers(self):
        return pd.read_parquet(self.directory / "results/layers.parquet")

    def _get_log_mtimes(self):
        logs = self.directory / "results/logs"
        return {str(path.relative_to(logs))[:-4]: path.stat().st_mtime_ns for path in logs.rglob("*.log")}
