"""Runs the cases of an NNAPI spec in the simulator, and compares their outputs with the expected values."""

from collections import Counter
from typing import Any

import numpy as np

from zooquant.config.source import ModelSource
from zooquant.data.signature import Array, Tensors
from zooquant.data.specs.cases import Case
from zooquant.data.specs.language import load_cases
from zooquant.errors import ZooError, wrap_parse_errors
from zooquant.frontends import nnapi
from zooquant.ir.annotations import extract_table
from zooquant.ir.plugin_files import use_plugins
from zooquant.lowering import assemble_model
from zooquant.metrics.tolerances import measure_deviation, measure_distribution_deviation
from zooquant.passes import simplify
from zooquant.passes.layout_propagation import LayoutPropagationPass
from zooquant.simulator.executor import Simulator
from zooquant.targets import Target

Record = dict[str, Any]


def run_spec(source: ModelSource, target: Target) -> Record:
    """Returns the spec's row of accuracy.parquet and its rows of specs.parquet."""
    try:
        with use_plugins(source.plugins):
            cases = [{"case": case.name} | run_case(case, target) for case in load_cases(source.model)]
    except ZooError as error:
        cases = [{"status": "error", "message": str(error)}]
    return {"accuracy": _summarize_cases(cases), "layers": [], "cases": cases}


def run_case(case: Case, target: Target) -> Record:
    record: Record = {"operators": sorted(case.op_types)}
    if unsupported := nnapi.find_unsupported_operators(case):
        return record | {"status": "unsupported", "message": f"unsupported operator {', '.join(unsupported)}"}
    try:
        expected = _read_expected_outputs(case)
    except ZooError as error:
        return record | {"status": "error", "message": str(error)}
    try:
        simulator, feeds = lower_case(case, target)
        with wrap_parse_errors("while it runs", IndexError, ValueError):
            actual = simulator(feeds)
    except ZooError as error:
        return record | {"status": "pass" if case.must_fail else "error", "message": str(error)}
    if case.must_fail:  # on Android, a result that does not fit its declared shape fails the run
        if mismatched := [key for key, reference in expected.items() if actual[key].shape != reference.shape]:
            return record | {"status": "pass", "message": f"output '{mismatched[0]}' does not have its declared shape"}
        return record | {"status": "fail", "message": "it is expected to fail, but it runs"}
    deviations = [
        measure_deviation(case, key, reference, _round_to_expected_dtype(actual[key], reference))
        for key, reference in expected.items()
    ]
    if case.distribution_tolerance is not None:
        deviations.append(measure_distribution_deviation(case, actual))
    messages = [each.message for each in deviations if each.message]
    return record | {
        "status": "fail" if messages else "pass",
        "message": "; ".join(messages) or None,
        "elements": sum(reference.size for reference in expected.values()),
        "tolerance_share": max((each.share for each in deviations if each.share is not None), default=None),
        "float_operators": sorted({step.layer.node.op_type for step in simulator.steps if step.bits is None}),
    }


def lower_case(case: Case, target: Target) -> tuple[Simulator, Tensors]:
    """Constant data becomes an input: constant folding would bypass the integer kernels."""
    with wrap_parse_errors("in conversion", IndexError, ValueError):
        graph, feeds = nnapi.convert_case(case, ("input", "constant"))
        simplify(graph, [LayoutPropagationPass()])
        return Simulator(assemble_model(graph, extract_table(graph), target)), feeds


def _read_expected_outputs(case: Case) -> Tensors:
    """Validates all operands' values first, so that invalid data does not count as an expected failure."""
    if not case.select_tensors("output", "ignored"):
        raise ZooError("its model has no Output")
    stored = {}
    for key, tensor in case.select_tensors("input", "constant", "output").items():
        with wrap_parse_errors(f"{'output' if tensor.role == 'output' else 'operand'} '{key}'"):
            stored[key] = np.zeros(0) if tensor.values is None else tensor.get_stored_values()
    return {key: stored[key] for key in case.select_tensors("output")}


def _round_to_expected_dtype(actual: Array, expected: Array) -> Array:
    """A float16 model is computed in float32, and rounded at its outputs."""
    with np.errstate(over="ignore"):
        return actual.astype(np.float16) if expected.dtype == np.float16 else actual


def _summarize_cases(cases: list[Record]) -> Record:
    """A spec passes if every case does. Status `fail` takes precedence over `error`."""
    counts = Counter(case["status"] for case in cases)
    summary: Record = {"samples": sum("case" in case for case in cases), "status": "pass"}
    if failed := [case for case in cases if case["status"] != "pass"]:
        first = min(failed, key=lambda case: case["status"] != "fail")
        message = f"case '{first['case']}': {first['message']}" if "case" in first else first["message"]
        others = f"; {len(failed)} of {len(cases)} cases did not pass" if len(cases) > 1 else ""
        summary |= {"status": "fail" if counts["fail"] else "error", "stage": "run_specs", "message": message + others}
    return summary
