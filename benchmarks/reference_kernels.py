"""CPU time per sample or step of the simulator and of LiteRT's reference kernels, on one core.

Each side takes the inputs and returns the outputs as arrays. Where a file has its state as inputs and outputs, LiteRT's
side copies that too. The simulator's side also quantizes its inputs.
"""

import argparse
import sys
import time
import timeit
from pathlib import Path

import common
import numpy as np
from tabulate import tabulate

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from litert import Reference, build_simulator, convert_model
from zooquant.config.quantized import is_quantized
from zooquant.ir.graph import get_name, get_static_shape
from zooquant.ir.postprocessing import list_recorded_tensors
from zooquant.ir.state import get_state_pairs
from zooquant.lowering import load_quantized_model
from zooquant.simulator.executor import Simulator
from zooquant.simulator.model import QuantizedModel
from zooquant.simulator.replay import WARM_UP_CALLS
from zooquant.targets import load_target

ROUND_SECONDS, ROUND_COUNT, MIN_CALL_COUNT = 0.01, 15, 10


def load_model(path: Path) -> tuple[QuantizedModel, bytes]:
    if not path.is_dir():
        return build_simulator(convert_model(path.read_bytes())).model, path.read_bytes()
    model = load_quantized_model(path / "graph.onnx", path / "table.npz", load_target(path.name))
    return model, (path / "model.tflite").read_bytes()


def measure_model(path: Path) -> list[object]:
    model, content = load_model(path)
    simulator = Simulator(model, list_recorded_tensors(model.graph))  # as in the `simulate` rule
    reference, pairs = Reference(content, keep_all=False), get_state_pairs(model.graph)
    interpreter, generator = reference.interpreter, np.random.default_rng(0)  # speed does not depend on the values
    feeds = {get_name(x): generator.random(get_static_shape(x)).astype(x.dtype.numpy()) for x in model.graph.inputs}
    simulator(feeds)
    feeds = {key: x for key, x in feeds.items() if key not in simulator.state}

    stored = {x["index"]: generator.integers(0, 127, x["shape"]).astype(x["dtype"]) for x in reference.inputs.values()}
    state_inputs = {pair.output: reference.inputs[pair.input]["index"] for pair in pairs if pair.origin == "interface"}
    outputs = [(y["index"], state_inputs.get(y["name"])) for y in interpreter.get_output_details()]

    def run_litert() -> None:
        for index, x in stored.items():
            interpreter.set_tensor(index, x)
        interpreter.invoke()
        for index, state_input in outputs:
            y = interpreter.get_tensor(index)
            if state_input is not None:
                stored[state_input] = y

    timeit.timeit(lambda: simulator(feeds), number=WARM_UP_CALLS + 1)
    count = max(round(ROUND_SECONDS / timeit.timeit(run_litert, number=3) * 3), MIN_CALL_COUNT)
    litert_seconds, simulator_seconds = common.measure_median_seconds(
        lambda: timeit.timeit(run_litert, number=count),
        lambda: timeit.timeit(lambda: simulator(feeds), number=count),
        rounds=ROUND_COUNT,
        clock=time.thread_time,
    )
    name = f"{path.parent.name} on {path.name}" if path.is_dir() else path.stem
    return [name, 1e6 * litert_seconds / count, 1e6 * simulator_seconds / count, litert_seconds / simulator_seconds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="quantized TFLite files, or results/models/MODEL/TARGET")
    paths = [path for path in parser.parse_args().models if path.is_dir() or is_quantized(str(path), "tflite")]
    common.pin_to_one_core()
    headers = ["model", "LiteRT reference µs", "simulator µs", "speed-up"]
    print(tabulate(map(measure_model, paths), headers, "github", floatfmt=("", ".1f", ".1f", ".2f")))
