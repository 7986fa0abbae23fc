"""The golden file of a quantized model. `golden` itself imports no kernels, since the float run uses it too."""

from itertools import count
from pathlib import Path

from zooquant.data.samples import Samples
from zooquant.evaluation.golden import MAX_INTERMEDIATE_STEP_COUNT, write_golden
from zooquant.ir.graph import get_name
from zooquant.simulator.executor import Simulator


def write_quantized_golden(simulator: Simulator, samples: Samples, path: str | Path) -> None:
    """The later steps of a sequence keep only the inputs and outputs, so that the simulator can replay them."""
    graph, steps = simulator.graph, count()
    if samples.has_sequences:
        simulator = Simulator(simulator.model, list(map(get_name, (*graph.inputs, *graph.outputs))))
    write_golden(graph, lambda x: simulator(x, keep_all=next(steps) < MAX_INTERMEDIATE_STEP_COUNT), samples, path)
