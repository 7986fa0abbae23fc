"""The step that runs model.qdq.onnx in onnxruntime, and compares every tensor with the simulator's."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.backends.cuts import describe_cut
from zooquant.backends.isolation import RuntimeFailure, run_isolated
from zooquant.backends.onnx import QDQ_FILE
from zooquant.backends.onnx.runtime import RUNTIME_NAME, run_models
from zooquant.backends.request import StepRequest
from zooquant.backends.verification import describe_first_difference, select_feeds, verify_in_groups
from zooquant.data.signature import Array, Tensors
from zooquant.data.spool import spool_tensors
from zooquant.ir.graph import DOMAIN, get_name
from zooquant.ir.operators.custom import get_operation_name
from zooquant.ir.runner import has_python_kernel
from zooquant.ir.session import has_numeric_type
from zooquant.ir.traits import NONDETERMINISTIC
from zooquant.simulator.conversions import quantize
from zooquant.simulator.executor import Simulator
from zooquant.simulator.model import QuantizedModel


def run_step(request: StepRequest) -> dict[str, Any]:
    model, directory = request.model, request.directory
    columns = verify_in_groups(
        partial(verify_file, directory / QDQ_FILE, model), model, select_feeds(model, request.samples)
    )
    notes = columns.pop("notes", [])
    custom_nodes = set(filter(has_python_kernel, model.graph))
    custom_operators = sorted(set(map(get_operation_name, custom_nodes)))
    if custom_nodes:
        notes.append(f"onnxruntime needs the custom operators {', '.join(custom_operators)} to load {QDQ_FILE}")
        notes += describe_cut(model.graph, custom_nodes)
    file_bytes = sum(path.stat().st_size for path in directory.glob(f"{QDQ_FILE}*"))  # with any external data
    return columns | {"file_bytes": file_bytes, "custom_operators": custom_operators, "notes": notes}


def verify_file(path: Path, model: QuantizedModel, feeds: Sequence[Tensors], first_index: int = 0) -> dict[str, Any]:
    """Returns `verified` or `verification_error`.

    The file runs twice: with every tensor as an output, and as it is, since outputs restrict the optimizer.
    """
    simulator, exported = Simulator(model), ir.load(path)
    expected, graph = [spool_tensors(simulator(batch, keep_all=True)) for batch in feeds], exported.graph
    sources = _remove_unverifiable_nodes(graph, expected[0])
    samples = [
        {name: np.asarray(simulator.dequantize(key, run[key]), order="C") for name, key in sources.items()} | batch
        for batch, run in zip(feeds, expected, strict=True)
    ]
    computed = [value for node in graph for value in node.outputs if value.name in expected[0]]
    if not graph.outputs:
        return {"notes": ["nothing is verified, since the file has no standard operator"]}
    unchanged = ir.to_proto(exported).SerializeToString()
    graph.outputs.extend([value for value in computed if has_numeric_type(value) and not value.is_graph_output()])
    try:
        results = run_isolated(
            run_models, [ir.to_proto(exported).SerializeToString(), unchanged], str(path.parent), samples
        )
    except RuntimeFailure as error:
        return {"verification_error": f"{RUNTIME_NAME} cannot run {QDQ_FILE}: {error}"}
    inputs = set(map(get_name, graph.inputs))
    for runs in results:
        actual = (
            {key: _to_stored(model, key, tensor) for key, tensor in run.items() if key not in inputs} for run in runs
        )
        if difference := describe_first_difference(zip(expected, actual, strict=True), first_index):
            return {"verification_error": f"in {RUNTIME_NAME}, {difference}"}
    return {"verified": RUNTIME_NAME}


def _to_stored(model: QuantizedModel, key: str, tensor: Array) -> Array:
    """Inverts DequantizeLinear."""
    parameters = model.table.activations.get(key)
    return quantize(tensor, parameters, model.target) if parameters else tensor


def _remove_unverifiable_nodes(graph: ir.Graph, stored_names: Collection[str]) -> dict[str, str]:
    """Turns the results of custom and random operators into inputs. Returns the simulator's name for each."""
    sources = {}
    for node in [node for node in graph if node.domain == DOMAIN or node.op_type in NONDETERMINISTIC]:
        for value in node.outputs:
            if value.is_graph_output():
                graph.outputs.remove(value)
            if value.uses():
                stored = value
                while stored.name not in stored_names:  # its QuantizeLinear and DequantizeLinear
                    stored = stored.consumers()[0].outputs[0]
                graph.inputs.append(ir.Value(name=value.name, type=value.type, shape=value.shape))
                ir.convenience.replace_all_uses_with(value, graph.inputs[-1])
                sources[get_name(value)] = get_name(stored)
        operands = dict.fromkeys(value for value in node.inputs if value and value.producer())
        graph.outputs.extend([value for value in operands if not value.is_graph_output()])
        graph.remove(node, safe=True)
    return sources
