"""Front ends convert model files to the IR. Each format is a package that exports `read(source) -> Imported`."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from zooquant.config.source import ModelSource
from zooquant.data.signature import Input, InputQuantization, Signature, StateInput, Tensors
from zooquant.errors import ZooError, wrap_parse_errors
from zooquant.frontends.decoder_cache import bound_caches
from zooquant.frontends.inputs import fold_constant_inputs
from zooquant.ir.annotations import get_source_parameters
from zooquant.ir.graph import get_name, get_static_shape
from zooquant.ir.plugin_files import use_plugins
from zooquant.ir.postprocessing import find_postprocessing_nodes, list_compared_tensors
from zooquant.ir.runner import FloatRunner
from zooquant.ir.state import declare_state, get_state_pairs, list_result_outputs
from zooquant.passes import simplify

TOLERANCE = 1e-4  # relative to an output's range


@dataclass(frozen=True)
class ImportedModel:
    graph: ir.Graph
    """Inputs and outputs keep the source model's names and layout."""
    channels_last: bool = False
    run_source: Callable[[Tensors], Tensors] | None = None
    """Runs the source file in its own runtime; None if that requires a framework."""


def read_model(source: ModelSource) -> ImportedModel:
    front_end = importlib.import_module(f"{__name__}.{source.require_format()}")
    for file in source.list_files():
        if not Path(file).exists():
            raise ZooError(f"{file}: no such file")
    with use_plugins(source.plugins), wrap_parse_errors(source.model):
        imported: ImportedModel = front_end.read(source)
        fold_constant_inputs(imported.graph, source)
        windows = bound_caches(imported.graph, source.state)
        for input_name, output_name in source.state.items():
            declare_state(imported.graph, input_name, output_name)
    if windows and (run := imported.run_source):  # the source's outputs of those names are longer
        return replace(imported, run_source=lambda x: {key: y for key, y in run(x).items() if key not in windows})
    return imported


def get_signature(imported: ImportedModel, source: ModelSource) -> Signature:
    inputs = [
        Input(
            name=get_name(value),
            dtype=value.dtype.numpy().name,
            shape=get_static_shape(value) or (),
            channels_last=imported.channels_last,
            stored=InputQuantization(**vars(quant)) if (quant := get_source_parameters(value)) else None,
        )
        for value in imported.graph.inputs
        if value.dtype is not None
    ]
    if source.listed_names:
        inputs.sort(key=lambda entry: source.listed_names.index(entry.name))
    pairs = {pair.input: pair for pair in get_state_pairs(imported.graph)}
    state = [
        StateInput(**dict(spec), initial_values=pairs[spec.name].initial_values, origin=pairs[spec.name].origin)
        for spec in inputs
        if spec.name in pairs
    ]
    if (state or source.constants) and len(state) == len(inputs):
        raise ZooError(f"{source.model}: every input is state or a constant, so no data can feed the model")
    return Signature(
        inputs=tuple(spec for spec in inputs if spec.name not in pairs),
        outputs=tuple(map(get_name, list_result_outputs(imported.graph))),
        state=tuple(state),
    )


def convert_model(source: ModelSource, sample: Tensors | None = None) -> ImportedModel:
    """Returns the simplified IR. If `sample` is provided, verifies its outputs against the source model's."""
    imported = read_model(source)
    with wrap_parse_errors(source.model):
        expected = run_source_model(imported, sample) if sample else None
        simplify(imported.graph)
        if sample and expected:
            check_conversion(imported.graph, sample, expected)
    return imported


def run_source_model(imported: ImportedModel, sample: Tensors) -> Tensors:
    """`imported` must not be simplified yet."""
    # Rounding error can reorder a detector's rows, so compare the inputs of its box selection instead.
    run_source = None if find_postprocessing_nodes(imported.graph) else imported.run_source
    return (run_source or FloatRunner(imported.graph, _list_checked_tensors(imported.graph)))(sample)


def check_conversion(graph: ir.Graph, sample: Tensors, expected_outputs: Tensors) -> None:
    compared_names = [key for key in _list_checked_tensors(graph) if key in expected_outputs]
    _check_outputs(expected_outputs, FloatRunner(graph, compared_names)(sample))


def _list_checked_tensors(graph: ir.Graph) -> list[str]:
    return [*list_compared_tensors(graph), *(pair.output for pair in get_state_pairs(graph))]


def _check_outputs(expected_outputs: Tensors, actual_outputs: Tensors) -> None:
    for key, output in actual_outputs.items():
        # Rounding error can flip the last bit of a float16 value, or a near tie in a class map.
        rtol, max_mismatches = (np.finfo(output.dtype).eps, 0) if output.dtype.kind == "f" else (0, output.size // 100)
        expected, actual = np.asarray(expected_outputs[key], np.float64), np.asarray(output, np.float64)
        subject = f"after conversion, output '{key}'"
        if expected.shape != actual.shape:
            raise ZooError(f"{subject} has shape {list(actual.shape)} instead of {list(expected.shape)}")
        # The rounding error of a bounded output scales with its inputs, so the tolerance has a lower bound.
        atol = max(TOLERANCE * np.ptp(np.append(expected[np.isfinite(expected)], 0)), 1e-6)
        if np.count_nonzero(~np.isclose(actual, expected, float(rtol), atol, equal_nan=True)) > max_mismatches:
            raise ZooError(f"{subject} differs from the source's by {np.nanmax(np.abs(actual - expected)):.3g}")
