"""Compares the five tensors with the most `blame` with the five that an exhaustive search finds.

The search widens every 8-bit tensor in turn, on other images than those from which blame is computed. Both sets of
five are then given as overrides, and the model is quantized again; `predicted` is the gain without doing that.
"""

import sys
import time

import common
import onnx_ir as ir
from tabulate import tabulate

from zooquant import frontends
from zooquant.calibration.statistics import collect_statistics
from zooquant.config.calibration import QuantizationSettings
from zooquant.config.source import ModelSource
from zooquant.data.samples import Samples
from zooquant.evaluation.layers import compare_layers
from zooquant.evaluation.suggestions import OverrideTester, check_blame, select_trial_feeds
from zooquant.ir.graph import get_name
from zooquant.metrics.tensors import compute_ratio_db
from zooquant.quantization.pipeline import quantize_graph
from zooquant.simulator.executor import Simulator
from zooquant.targets import load_target

SAMPLE_COUNT, TOP_COUNT = 32, 5  # for each of blame, calibration and scoring
SEARCH_STRIDE = 2
HEADERS = ["model", "best five dB", "predicted", "blamed five dB", "predicted", "layers s", "check s"]


class InterleavedSplit(Samples):
    def get_inlier_indices(self) -> list[int]:
        return list(range(SAMPLE_COUNT, len(self), 2))


def measure_model(path: str, samples: InterleavedSplit, target_name: str) -> list[object]:
    graph, target = frontends.convert_model(ModelSource(model=path)).graph, load_target(target_name)
    statistics = collect_statistics(graph, samples.iter_batches(samples.get_inlier_indices()))
    model = quantize_graph(graph, statistics, samples, QuantizationSettings(), target)
    names, start = ir.convenience.create_value_mapping(graph), time.process_time()
    rows = compare_layers(graph, Simulator(model), samples.iter_batches(range(SAMPLE_COUNT)))
    middle = time.process_time()
    tester = OverrideTester(model, rows, select_trial_feeds(graph, samples, SAMPLE_COUNT), is_fitted=True)
    check_blame(tester, rows, names)
    seconds = middle - start, time.process_time() - middle

    unseen = [batch.feeds for batch in samples.iter_batches(range(SAMPLE_COUNT + 1, len(samples), 2))]
    tester = OverrideTester(model, rows, unseen[::SEARCH_STRIDE], is_fitted=True)
    representatives = (
        next(filter(names.__contains__, map(get_name, group)), "")
        for group in dict.fromkeys(tester.editor.groups.values())
    )
    gains = {key: tester.try_tensors([key]).gain_db for key in representatives if key}
    noise = OverrideTester(model, rows, unseen).noise

    def measure_gain(override: dict[str, object]) -> float:
        widened = quantize_graph(graph, statistics, samples, QuantizationSettings(overrides=[override]), target)
        return compute_ratio_db(noise, OverrideTester(widened, rows, unseen).noise)

    results = []
    for scores in (gains, {row["tensor"]: row.get("blame", 0) for row in rows}):
        ranking = sorted(scores.keys() & names.keys(), key=scores.__getitem__, reverse=True)[:TOP_COUNT]
        results += [measure_gain({"tensor": ranking, "precision": "int16"}), tester.try_tensors(ranking).gain_db]
    return [path, *results, *seconds]


def main() -> None:
    parser = common.create_parser(__doc__)
    parser.add_argument("--target", default="tflite")
    arguments, table = parser.parse_args(), []
    for path in arguments.models:
        with common.load_image_samples(path, arguments.images, 3 * SAMPLE_COUNT) as samples:
            table.append(measure_model(path, InterleavedSplit(samples.directory), arguments.target))
        print(table[-1], file=sys.stderr)
    print(tabulate(table, HEADERS, floatfmt=".2f"))


if __name__ == "__main__":
    main()
