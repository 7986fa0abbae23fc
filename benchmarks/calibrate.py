"""Measures calibration overhead over a float forward pass, and compares histogram calibration plus
quantization with onnxruntime's Percentile, on one core."""

from pathlib import Path

import common
from tabulate import tabulate

from zooquant import frontends
from zooquant.backends.onnx.qdq import export_qdq
from zooquant.calibration.statistics import collect_statistics
from zooquant.config.calibration import QuantizationSettings
from zooquant.config.source import ModelSource
from zooquant.data.samples import Samples
from zooquant.ir.files import load_graph, save_graph
from zooquant.ir.session import open_session
from zooquant.quantization.pipeline import quantize_graph
from zooquant.targets import load_target


def run_calibration(_: str, samples: Samples) -> None:
    collect_statistics(load_graph(samples.directory / "model.onnx"), samples.iter_batches())


def quantize_with_zooquant(model: str, samples: Samples) -> None:
    graph = frontends.convert_model(ModelSource(model=model)).graph
    quantized = quantize_graph(
        graph,
        collect_statistics(graph, samples.iter_batches()),
        samples,
        QuantizationSettings(method="percentile"),
        load_target("onnx"),
    )
    export_qdq(quantized, samples.directory / "ours.onnx")


def quantize_with_onnxruntime(model: str, samples: Samples) -> None:
    feeds = [batch.feeds for batch in samples.iter_batches()]
    common.quantize_with_onnxruntime(model, feeds, str(samples.directory / "theirs.onnx"), "Percentile")


def measure_model(model: str, images: str) -> dict[str, object]:
    graph, row = frontends.convert_model(ModelSource(model=model)).graph, dict[str, object](model=Path(model).stem)
    for count in (1000, 100):
        with common.load_image_samples(model, images, count) as samples:
            save_graph(graph, samples.directory / "model.onnx")
            row[f"MB at {count}"] = common.measure_in_subprocess(run_calibration, model, samples)[1]
            if count == 100:
                batches = list(samples.iter_batches())
                row["percentile s"], row["percentile MB"] = common.measure_in_subprocess(
                    quantize_with_zooquant, model, samples
                )
                row["onnxruntime s"], row["onnxruntime MB"] = common.measure_in_subprocess(
                    quantize_with_onnxruntime, model, samples
                )

    def run_forward() -> None:
        session = open_session(model)
        for batch in batches:
            session.run(None, batch.feeds)

    forward_seconds, calibration_seconds = common.measure_median_seconds(
        run_forward, lambda: collect_statistics(graph, batches), rounds=5
    )
    return row | {"forward s": forward_seconds, "added": calibration_seconds / forward_seconds - 1}


if __name__ == "__main__":
    arguments = common.create_parser(__doc__).parse_args()
    common.pin_to_one_core()
    print(
        tabulate(
            [measure_model(model, arguments.images) for model in arguments.models], "keys", "github", floatfmt=".2f"
        )
    )
