"""ONNX's own node tests, through conversion, the float runner and the integer kernels.

`make test` takes a few cases of each operator. With ZOOQUANT_THOROUGH=1 it takes all of them, on every target.
"""

import os
import re
import warnings
from collections import defaultdict
from functools import cache

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from support import create_simulator, run_dequantized
from zooquant import frontends
from zooquant.config.source import ModelSource
from zooquant.errors import ZooError
from zooquant.ir.annotations import extract_table, is_quantized
from zooquant.ir.runner import FloatRunner
from zooquant.ir.session import open_session
from zooquant.lowering import assemble_model
from zooquant.lowering.partition import INTEGER_OPERATORS
from zooquant.simulator.executor import Simulator
from zooquant.targets import BUILT_IN, load_target

THOROUGH = bool(os.environ.get("ZOOQUANT_THOROUGH"))
TARGETS = sorted(path.stem for path in BUILT_IN.glob("*/*.yaml") if path.stem != "source")
# The cases that onnxruntime passes and that are refused here.
REFUSED = re.compile(
    "string|strnormalizer|regex|label_encoder|sequence|optional|_seq|_opt$"  # no tensors of numbers
    "|FLOAT8|FLOAT4|INT4|INT2|e4m3|e5m2|float4|int4|int2"  # types that NumPy lacks
    "|bitcast|cumprod|tensorscatter|tree_ensemble|bitshift_.*_int|mod_.*fmod_0"  # newer than opset 21, with no body
    "|scan_sum"
)
# A small change in these operators' input makes a large one in their output.
ILL_CONDITIONED = {"Acos", "Acosh", "Asin", "Atanh", "Ceil", "Floor", "Log", "Reciprocal", "Round", "Shrink", "Sign", "Sqrt", "Tan", "ThresholdedRelu", "Div"}  # fmt: skip


@cache
def load_cases():
    """The cases whose inputs and outputs are tensors, as (case, feeds, expected)."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        loaded = load_model_tests(kind="node")
    by_operator = defaultdict(list)
    for case in loaded:
        inputs, outputs = (
            [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in side]
            for side in case.data_sets[0]
        )
        if all(isinstance(x, np.ndarray | np.generic) for x in (*inputs, *outputs)):
            feeds = {value.name: np.asarray(x) for value, x in zip(case.model.graph.input, inputs, strict=True)}
            kind = "expanded" if len(case.model.graph.node) > 1 else case.model.graph.node[0].op_type
            by_operator[kind].append((case, feeds, outputs))
    return [found for same in by_operator.values() for found in same[:: 1 if THOROUGH else -(-len(same) // 3)]]


def convert_case(case, feeds, directory, constant=()):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    model.graph.initializer.extend(onnx.numpy_helper.from_array(feeds[key], key) for key in constant)
    onnx.save(model, directory / "model.onnx")
    feeds = {key: feeds[key] for key in feeds if key not in constant}
    sample = None if case.name.startswith("test_qlinear") else feeds  # a sample holds real values
    return frontends.convert_model(ModelSource(model=str(directory / "model.onnx")), sample).graph, feeds


def compute_outputs(graph, feeds):
    """A quantized graph runs with its own parameters."""
    if not is_quantized(graph):
        return FloatRunner(graph)(feeds)
    simulator = Simulator(assemble_model(graph, extract_table(graph), load_target("onnx")))
    return simulator({key: simulator.dequantize(key, x) for key, x in feeds.items()})


def is_close(case, actual, expected):
    return all(
        result.shape == reference.shape
        and result.dtype == reference.dtype
        and np.allclose(result.astype("d"), reference.astype("d"), case.rtol, case.atol, equal_nan=True)
        for result, reference in zip(actual, expected, strict=True)
    )


def is_passed_by_onnxruntime(case, feeds, expected):
    try:
        return is_close(case, open_session(case.model.SerializeToString()).run(None, feeds), expected)
    except Exception:
        return False


@pytest.mark.parametrize("operands", ["inputs", "constants"] if THOROUGH else ["constants"])
def test_each_case_passes_or_is_refused_by_name(operands, tmp_path):
    failures, passed, refused = {}, 0, 0
    for case, feeds, expected in load_cases():
        try:
            graph, inputs = convert_case(case, feeds, tmp_path, list(feeds)[1:] if operands == "constants" else ())
            failure = None if is_close(case, compute_outputs(graph, inputs).values(), expected) else "wrong"
        except ZooError as error:
            named = re.search("(node|input|output) '|node. Name:'", str(error))
            failure = "" if named and REFUSED.search(case.name) else str(error)
        passed += failure is None
        if failure is not None and is_passed_by_onnxruntime(case, feeds, expected):
            refused += 1
            failures |= {case.name: failure} if failure else {}
    print(f"{passed} of {len(load_cases())} cases pass; onnxruntime passes {refused} of the others")
    assert not failures, "\n".join(map(str, failures.items()))
    assert passed > len(load_cases()) * 0.7


@pytest.mark.parametrize("target", TARGETS if THOROUGH else ["tflite"])
def test_integer_kernels_stay_near_float(target, tmp_path):
    """Inputs are quantized first, so that only the operator's own error remains."""
    failures, simulated = {}, set()
    for case, feeds, _ in load_cases():
        op_type, floats = case.model.graph.node[0].op_type, [key for key in feeds if feeds[key].dtype == "f"]
        if (
            len(case.model.graph.node) > 1
            or op_type not in INTEGER_OPERATORS
            or list(feeds)[:1] != floats[:1]
            or not floats
        ):
            continue
        if target.startswith("cv18xx") and re.search("softmax_large_number|test_tan$", case.name):
            continue  # they run in bfloat16, whose 8 bits cannot tell these inputs apart
        try:
            graph, inputs = convert_case(
                case, feeds, tmp_path, list(feeds)[INTEGER_OPERATORS[op_type].operand_count or len(feeds) :]
            )
        except ZooError:
            continue
        if not all(np.isfinite(x).all() and x.size for x in inputs.values()):
            continue
        simulator = create_simulator(graph, load_target(target), [inputs])
        stored = simulator(inputs, keep_all=True)
        expected = FloatRunner(graph)({key: simulator.dequantize(key, stored[key]) for key in inputs})
        original = FloatRunner(graph)(inputs)
        simulated |= {op_type for step in simulator.steps if step.layer.operator}
        for key, result in run_dequantized(simulator, inputs).items():
            reference, usable = expected[key].astype("d"), np.isfinite(expected[key]) & np.isfinite(original[key])
            span = np.abs(original[key][usable].astype("d")).max(initial=0)
            if op_type in ILL_CONDITIONED and key in simulator.table.activations:
                quant = simulator.table.activations[key]
                reference = reference.clip(*quant.dequantize(np.array(quant.limits)))
            step = simulator.table.activations[key].scale if key in simulator.table.activations else 0
            tolerance = max(span * (0.2 if load_target(target).weights.bits < 8 else 0.03), step, 1e-6)
            if result.shape != reference.shape or np.abs(result - reference)[usable].max(initial=0) > tolerance:
                failures[case.name] = np.abs(result - reference)[usable].max() / span
    print(f"{len(simulated)} operators were quantized")
    assert not failures, "\n".join(map(str, failures.items()))
    assert len(simulated) > 30 or "bf16" in target
