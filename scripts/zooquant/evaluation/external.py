"""Columns of accuracy.parquet on other tools: differences from their outputs, and unsupported operators."""

from typing import Any

from zooquant.data.signature import Tensors
from zooquant.evaluation.dumps import find_first_difference
from zooquant.evaluation.expected import compute_mean_bias
from zooquant.simulator.executor import Simulator


def compare_with_external_tools(
    simulator: Simulator, feeds: Tensors, expected: str | None, dump: str | None
) -> dict[str, Any]:
    columns: dict[str, Any] = {"notes": []}
    if expected:
        outputs = {key: simulator.dequantize(key, stored) for key, stored in simulator(feeds).items()}
        columns["mean_bias"] = compute_mean_bias(expected, outputs)
    if dump:
        columns["first_difference"], note = find_first_difference(dump, simulator, feeds)
        columns["notes"].append(note)
    return columns
