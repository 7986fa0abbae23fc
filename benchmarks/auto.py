"""Measures the time and memory of `method: auto`, and the extra cost of `precision: auto`, on one core."""

import time
from functools import partial
from pathlib import Path

import common
from tabulate import tabulate

from zooquant import frontends
from zooquant.calibration.statistics import collect_statistics
from zooquant.config.calibration import QuantizationSettings
from zooquant.config.limits import Limits
from zooquant.config.source import ModelSource
from zooquant.data.samples import Samples
from zooquant.ir.session import open_session
from zooquant.quantization.mixed_precision.constraints import AccuracyConstraints
from zooquant.quantization.pipeline import quantize_graph
from zooquant.targets import load_target


def run_auto_quantization(min_sqnr_db: float | None, model: str, samples: Samples) -> None:
    graph, method = (
        frontends.convert_model(ModelSource(model=model)).graph,
        QuantizationSettings(precision="auto" if min_sqnr_db else None),
    )
    constraints = AccuracyConstraints(Limits(min_sqnr_db=min_sqnr_db))
    model = quantize_graph(
        graph, collect_statistics(graph, samples.iter_batches()), samples, method, load_target("onnx"), constraints
    )
    print(*model.table.notes, sep="\n")


def time_float_pass(model: str, samples: Samples) -> float:
    session, start = open_session(model), time.process_time()
    for batch in samples.iter_batches():
        session.run(None, batch.feeds)
    return time.process_time() - start


def measure_model(model: str, images: str, count: int, min_sqnr_db: float | None) -> dict[str, object]:
    with common.load_image_samples(model, images, count) as samples:
        seconds, peak = common.measure_in_subprocess(partial(run_auto_quantization, None), model, samples)
        row = {"model": Path(model).stem, "CPU s with start-up": seconds, "peak MB": peak}
        if min_sqnr_db:
            search_seconds = (
                common.measure_in_subprocess(partial(run_auto_quantization, min_sqnr_db), model, samples)[0] - seconds
            )
            row |= {"search s": search_seconds, "float passes": search_seconds / time_float_pass(model, samples)}
    return row


if __name__ == "__main__":
    parser = common.create_parser(__doc__)
    parser.add_argument("--count", type=int, default=100, help="number of calibration images")
    parser.add_argument("--min-sqnr-db", type=float, help="the SQNR limit for the mixed-precision search")
    arguments = parser.parse_args()
    common.pin_to_one_core()
    rows = [
        measure_model(model, arguments.images, arguments.count, arguments.min_sqnr_db) for model in arguments.models
    ]
    print(tabulate(rows, "keys", "github", floatfmt=".1f"))
