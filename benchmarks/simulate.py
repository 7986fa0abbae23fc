"""CPU time per image of the simulator and of onnxruntime, in one process on one core."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import common
import numpy as np
import onnx
import onnxruntime
from tabulate import tabulate

from zooquant import frontends
from zooquant.calibration.statistics import collect_statistics
from zooquant.config.calibration import Override, QuantizationSettings
from zooquant.config.source import ModelSource
from zooquant.data.signature import Array, Tensors
from zooquant.ir.graph import get_name
from zooquant.ir.session import open_session
from zooquant.ir.weights import count_static_macs, has_weights
from zooquant.ir.windows import Window
from zooquant.quantization.pipeline import quantize_graph
from zooquant.simulator.executor import Simulator
from zooquant.simulator.fixedpoint import rescale_float32
from zooquant.simulator.kernels.chunks import ChunkedConvolution, can_use_chunks
from zooquant.simulator.kernels.convolution import Convolution
from zooquant.simulator.kernels.rescaling import OutputStage
from zooquant.simulator.model import QuantizedModel
from zooquant.simulator.replay import WARM_UP_CALLS
from zooquant.simulator.schedule import Step
from zooquant.targets import load_target

PEERS = ("float", "int8 exact", "int8 default")
PEAK_ROWS, PEAK_DEPTH, PEAK_CHANNELS = 240, 768, 768  # a layer that stays in cache, and whose rescaling is negligible
PROFILE_GROUPS = {
    "Conv": "Weights", "Gemm": "Weights", "Linear": "Weights", "MatMul": "MatMul", "Softmax": "Softmax",
    "LayerNormalization": "Layer norm",
}  # fmt: skip
PROFILE_COLUMNS = ("Weights", "Depthwise", "MatMul", "Softmax", "Layer norm", "Other")
PROFILE_ROUNDS = 5


def create_peak_product() -> Callable[[], object]:
    """A fully connected layer in the fastest exact 8-bit kernel, on an input that needs none of its slower paths."""
    rng, window = np.random.default_rng(0), Window((), (), (), (), ())
    x = rng.integers(-15, 16, (PEAK_ROWS, PEAK_DEPTH), np.int8)
    weight, bias = rng.integers(-127, 128, (PEAK_CHANNELS, PEAK_DEPTH), np.int16), np.zeros(PEAK_CHANNELS, np.int32)
    output = OutputStage(rescale_float32, np.array(2**-8, np.float32), np.zeros((), np.int32), 0, -128, 127, "int8")
    if can_use_chunks(weight, 1, window, PEAK_ROWS):
        return partial(ChunkedConvolution(weight, bias, window, 0, output, x), x)
    return partial(Convolution(weight, bias, 1, window, "int8", 0, output), x)


def profile_operators(model: QuantizedModel, feeds: Tensors) -> list[float]:
    """Milliseconds for each of PROFILE_COLUMNS, without replay. A fused chain counts as its last operator."""
    simulator, rounds = Simulator(model), list[Counter[str]]()

    def add_timer(step: Step) -> Step:
        node = step.layer.node
        is_depthwise = node.op_type == "Conv" and node.attributes.get_int("group", 1) == node.inputs[0].shape[1]
        column = "Depthwise" if is_depthwise else PROFILE_GROUPS.get(node.op_type, "Other")

        def run(*inputs: Array) -> Array | Sequence[Array]:
            start = time.thread_time()
            result = step.kernel(*inputs)
            rounds[-1][column] += 1000 * (time.thread_time() - start)
            return result

        return replace(step, kernel=run)

    simulator.fused_schedule = [(add_timer(step), dead_keys) for step, dead_keys in simulator.fused_schedule]
    for _ in range(PROFILE_ROUNDS):
        rounds.append(Counter())
        simulator(feeds)
    return [min(milliseconds[column] for milliseconds in rounds) for column in PROFILE_COLUMNS]


def measure_model(
    model: str, images: str, count: int, targets: list[str], profiles: list[list[object]] | None
) -> list[float]:
    """Milliseconds per image of PEERS, of the products alone, and of `targets`. It also extends `profiles`."""
    graph, options = frontends.convert_model(ModelSource(model=model)).graph, onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with common.load_image_samples(model, images, count) as samples:
        feeds = [batch.feeds for batch in samples.iter_batches()]
        statistics = collect_statistics(graph, samples.iter_batches())
        source, peer = onnx.load(model), str(samples.directory / "peer.onnx")
        if source.opset_import[0].version < 13:  # required for per-channel weights
            source = onnx.version_converter.convert_version(source, 13)
        onnx.save(source, samples.directory / "source.onnx")
        common.quantize_with_onnxruntime(str(samples.directory / "source.onnx"), feeds, peer)
        sessions = open_session(model), open_session(peer), onnxruntime.InferenceSession(peer, options)
        peak_product = create_peak_product()
        runs = [*(partial(session.run, None) for session in sessions), lambda _: peak_product()]
        wide = Override(layer=[get_name(node) for node in graph if has_weights(node)][::4], precision="int16")
        for setting in targets:
            clone, target = graph.clone(), load_target(setting.removesuffix("+mixed"))
            method = QuantizationSettings(method="minmax", overrides=[wide] if setting.endswith("+mixed") else [])
            quantized = quantize_graph(clone, statistics, samples, method, target)
            runs.append(simulator := Simulator(quantized))
            list(map(simulator, islice(cycle(feeds), WARM_UP_CALLS + 1)))  # later calls are replayed
            if profiles is not None:
                profiles.append([Path(model).stem, setting, *profile_operators(quantized, feeds[0])])
    passes = (lambda run=run: list(map(run, feeds)) for run in runs)
    seconds = common.measure_median_seconds(*passes, rounds=5, clock=time.thread_time)
    seconds[len(PEERS)] *= sum(map(count_static_macs, graph)) / (PEAK_ROWS * PEAK_DEPTH * PEAK_CHANNELS)
    return [1000 * duration / len(feeds) for duration in seconds]


if __name__ == "__main__":
    parser = common.create_parser(__doc__)
    parser.add_argument(
        "--targets",
        default="onnx,tflite,cv18xx",
        type=lambda text: text.split(","),
        help="the suffix +mixed widens every fourth layer with weights",
    )
    parser.add_argument("--count", type=int, default=5, help="the number of images")
    parser.add_argument("--baseline", choices=PEERS, default="int8 exact", help="the onnxruntime mode for speed-ups")
    parser.add_argument("--profile", action="store_true", help="also print the milliseconds by operator type")
    arguments = parser.parse_args()
    common.pin_to_one_core()
    rows, profiles = [], [] if arguments.profile else None
    for model in arguments.models:
        times = measure_model(model, arguments.images, arguments.count, arguments.targets, profiles)
        speedups = (times[PEERS.index(arguments.baseline)] / duration for duration in times[len(PEERS) + 1 :])
        rows.append([Path(model).stem, *times, ", ".join(f"{speedup:.2f}" for speedup in speedups)])
    headers = ["ms", *PEERS, "Products alone", *arguments.targets, f"Speed-ups over {arguments.baseline}"]
    print(tabulate(rows, headers, "github", floatfmt=".1f", disable_numparse=[len(headers) - 1]))
    if profiles:
        print(f"\n{tabulate(profiles, ['ms', 'Target', *PROFILE_COLUMNS], 'github', floatfmt='.1f')}")
