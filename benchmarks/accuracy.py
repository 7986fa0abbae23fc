"""Compares the accuracy of zooquant, onnxruntime and NNCF on identically preprocessed images.

Every tenth image is used for calibration and the rest for evaluation. The peers' files run in onnxruntime's
exact mode. zooquant's figures are the simulator's, which must equal the exported file in its runtime on every tensor.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import common
import numpy as np
from beyond_classifiers import verify_export
from tabulate import tabulate

from zooquant import frontends
from zooquant.calibration.statistics import collect_statistics
from zooquant.config.calibration import QuantizationSettings
from zooquant.config.limits import Limits
from zooquant.config.source import ModelSource
from zooquant.data.samples import Samples
from zooquant.data.signature import Array, Tensors
from zooquant.evaluation.layers import compare_layers, summarize_layers
from zooquant.ir.session import open_session
from zooquant.metrics.tensors import Difference
from zooquant.quantization.mixed_precision.constraints import AccuracyConstraints
from zooquant.quantization.pipeline import quantize_graph
from zooquant.simulator.executor import Simulator
from zooquant.targets import load_target

PEERS = ("onnxruntime-MinMax", "onnxruntime-Percentile", "nncf-mixed")
HEADERS = ["model", "quantizer", "top-1", "agreement", "SQNR dB", "wide share", "CPU s", "verification"]


class StridedSplit(Samples):
    def get_inlier_indices(self) -> list[int]:
        return list(range(0, len(self), 10))

    def get_evaluation_indices(self) -> list[int]:
        return [index for index in range(len(self)) if index % 10]


def compute_logits(run: Callable[[Tensors], Array], samples: StridedSplit) -> Array:
    return np.concatenate([run(batch.feeds) for batch in samples.iter_batches(samples.get_evaluation_indices())])


def run_onnxruntime(path: str | Path, samples: StridedSplit) -> Array:
    session = open_session(str(path))
    return compute_logits(lambda feeds: session.run(None, feeds)[0], samples)


def run_peer(setting: str, model: str, samples: StridedSplit, cache: Path, nncf: str) -> Array:
    """Returns the cached logits of a peer quantizer. The `setting` "float" runs the unquantized model."""
    cache_file = cache / f"{Path(model).stem}.{setting}.npy"
    if not cache_file.exists():
        if setting != "float":
            pixels, result = samples.directory / "pixels.npy", samples.directory / "peer.onnx"
            np.save(
                pixels,
                [next(iter(batch.feeds.values())) for batch in samples.iter_batches(samples.get_inlier_indices())],
            )
            python = nncf if setting.startswith("nncf") else sys.executable
            script = Path(__file__).with_name("peers.py")
            subprocess.run([python, script, setting, model, pixels, result], check=True, stdout=sys.stderr)
            model = str(result)
        np.save(cache_file, run_onnxruntime(model, samples))
    return np.asarray(np.load(cache_file))


def run_zooquant(setting: str, model: str, samples: StridedSplit) -> tuple[Array, float, float, str]:
    """Returns the logits, `wide_mac_share`, the quantization CPU time, and the runtime that verified the file."""
    graph, target = frontends.convert_model(ModelSource(model=model)).graph, load_target(setting.removesuffix("+mixed"))
    method = QuantizationSettings(precision="auto" if setting.endswith("+mixed") else None, max_wide_share=0.25)
    start = time.process_time()
    statistics = collect_statistics(graph, samples.iter_batches(samples.get_inlier_indices()))
    quantized = quantize_graph(
        graph, statistics, samples, method, target, AccuracyConstraints(Limits(max_metric_drop=1))
    )
    seconds, simulator = time.process_time() - start, Simulator(quantized)
    (key,) = simulator.outputs
    simulated = compute_logits(lambda feeds: simulator.dequantize(key, simulator(feeds)[key]), samples)
    wide = summarize_layers(compare_layers(graph, simulator, samples.iter_batches([0])))["wide_mac_share"]
    return simulated, wide, seconds, str(verify_export(quantized, samples, samples.directory)["verified"])


def measure_model(
    model: str, samples: StridedSplit, settings: list[str], cache: Path, nncf: str
) -> Iterator[list[object]]:
    float_logits = run_peer("float", model, samples, cache, nncf)
    labels = np.array(samples.get_evaluation_indices())  # one image per class, in class order

    def make_row(setting: str, logits: Array) -> list[object]:
        accuracies = (100 * np.mean(logits.argmax(1) == expected) for expected in (labels, float_logits.argmax(1)))
        return [Path(model).stem, setting, *accuracies, Difference.between(float_logits, logits).sqnr_db]

    yield make_row("float", float_logits)[:3]
    for setting in settings:
        if setting in PEERS:
            yield make_row(setting, run_peer(setting, model, samples, cache, nncf))
        else:
            logits, *rest = run_zooquant(setting, model, samples)
            yield [*make_row(f"zooquant {setting}", logits), *rest]


if __name__ == "__main__":
    parser = common.create_parser(__doc__)
    parser.add_argument("--nncf", default=sys.executable, help="a Python that has envs/nncf.txt")
    parser.add_argument("--cache", help="a directory that caches the peers' results between runs")
    parser.add_argument(
        "--settings",
        default=",".join([*PEERS, "tflite", "onnx"]),
        help="peers and targets; +mixed adds precision: auto, with max_metric_drop 1 and max_wide_share 0.25",
    )
    arguments = parser.parse_args()
    common.pin_to_one_core()
    for path in arguments.models:
        with (
            common.load_image_samples(path, arguments.images, None) as samples,
            tempfile.TemporaryDirectory() as scratch,
        ):
            cache_directory = Path(arguments.cache or scratch)
            cache_directory.mkdir(parents=True, exist_ok=True)
            rows = measure_model(
                path, StridedSplit(samples.directory), arguments.settings.split(","), cache_directory, arguments.nncf
            )
            print(tabulate(list(rows), HEADERS, "github", floatfmt=".2f"), end="\n\n", flush=True)
