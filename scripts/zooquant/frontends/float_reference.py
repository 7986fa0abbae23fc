"""Loads the float reference model that a quantized model is compared with."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from zooquant import frontends
from zooquant.config.source import ModelSource
from zooquant.data.signature import Tensors
from zooquant.errors import ZooError
from zooquant.ir.annotations import is_quantized
from zooquant.ir.builder import Builder
from zooquant.ir.graph import SOURCE_ORDER, get_name, get_static_shape
from zooquant.ir.postprocessing import list_compared_tensors
from zooquant.ir.state import STATE_KEY

LAYOUT_PERMUTATIONS = ([0, 3, 1, 2], [0, 2, 3, 1])


def load_float_graph(source: ModelSource, sample: Tensors | None = None) -> ir.Graph:
    """Returns the model, dequantized if necessary, or its `reference` with the model's tensor names and layout.

    A tensor of the reference shares a name with one of the model only if the two correspond.
    """
    model = frontends.convert_model(source, sample).graph
    if source.reference is None:
        return model
    if not is_quantized(model):
        raise ZooError(f"{source.model} is not quantized, so it takes no 'reference'")
    reference = frontends.convert_model(source.reference).graph
    if is_quantized(reference):
        raise ZooError(f"the reference {source.reference.model} is quantized too; name a float model")
    inputs = _pair_values(model.inputs, reference.inputs, "input")
    outputs = _pair_values(model.outputs, reference.outputs, "output")
    model_values = ir.convenience.create_value_mapping(model)
    builder = Builder(reference, model_values)
    shared = _match_tensor_names(model, reference)
    for key, value in ir.convenience.create_value_mapping(reference).items():
        if key in model_values and value not in shared:
            value.name = builder.make_unique_name(key)
    for value, key in shared.items():
        value.name = key
    for model_value, value in outputs.items():
        if order := _find_permutation(value, model_value, value):
            value = builder.op("Transpose", value, perm=order)
        outputs[model_value] = builder.assign_name(value, get_name(model_value))
    reference.outputs[:] = list(outputs.values())
    reference.inputs.clear()
    builder.before = reference[0]
    for model_value, value in inputs.items():
        assert model_value.dtype
        graph_input = builder.add_input(
            get_name(model_value), model_value.dtype.numpy(), get_static_shape(model_value) or ()
        )
        order = _find_permutation(model_value, value, value)
        value.replace_all_uses_with(builder.op("Transpose", graph_input, perm=order) if order else graph_input)
    if STATE_KEY in model.metadata_props:
        reference.metadata_props[STATE_KEY] = model.metadata_props[STATE_KEY]
    return reference


def _match_tensor_names(model: ir.Graph, reference: ir.Graph) -> dict[ir.Value, str]:
    """Matches tensors by name prefix: TFLite names a fused layer `last;earlier;...`, and only `last` is stable."""

    def group_by_prefix(graph: ir.Graph) -> dict[object, list[ir.Value]]:
        groups: dict[object, list[ir.Value]] = {}
        for value in (value for node in graph for value in node.outputs if not value.is_graph_output()):
            shape = get_static_shape(value) or ()
            # Equal shapes imply equal layouts, unless all dimensions are equal.
            order = value.metadata_props.get(SOURCE_ORDER) if len(set(shape[1:])) == 1 else None
            groups.setdefault((get_name(value).partition(";")[0], shape, order), []).append(value)
        return groups

    model_groups, shared = group_by_prefix(model), dict[ir.Value, str]()
    for prefix, values in group_by_prefix(reference).items():
        names = [get_name(value) for value in model_groups.get(prefix, ())]
        shared |= {value: get_name(value) for value in values if value.name in names}
        if names and names[-1] not in map(get_name, values):  # earlier names are intermediates of the layer
            shared.setdefault(values[-1], names[-1])
    # A detector is evaluated on the inputs of its box selection, so they must be paired regardless of name.
    selection_inputs = _pair_values(_get_selection_inputs(model), _get_selection_inputs(reference), "selection input")
    kept = {value: key for value, key in shared.items() if key not in map(get_name, selection_inputs)}
    return kept | {value: get_name(model_value) for model_value, value in selection_inputs.items()}


def _get_selection_inputs(graph: ir.Graph) -> list[ir.Value]:
    values = ir.convenience.create_value_mapping(graph)
    return [values[key] for key in list_compared_tensors(graph) if not values[key].is_graph_output()]


def _pair_values(
    model_values: Sequence[ir.Value], reference_values: Sequence[ir.Value], role: str
) -> dict[ir.Value, ir.Value]:
    """Pairs values by name, then by shape (converters reorder outputs), then by position."""
    if len(model_values) != len(reference_values):
        raise ZooError(f"the model has {len(model_values)} {role}s, but its reference has {len(reference_values)}")
    pairs: dict[ir.Value, ir.Value] = {}
    for get_key in (
        get_name,
        get_static_shape,
        lambda value: sorted(get_static_shape(value) or ()),
        lambda value: None,
    ):
        for value in model_values:
            unpaired = (
                candidate
                for candidate in reference_values
                if candidate not in pairs.values() and get_key(candidate) == get_key(value)
            )
            if value not in pairs and (match := next(unpaired, None)):
                pairs[value] = match
    for value, candidate in pairs.items():
        if value.dtype != candidate.dtype:
            raise ZooError(
                f"{role} '{get_name(value)}' holds {value.dtype} values, but the reference's holds {candidate.dtype}"
            )
    return {value: pairs[value] for value in model_values}


def _find_permutation(source: ir.Value, target: ir.Value, reference: ir.Value) -> list[int] | None:
    """Returns the permutation from the shape of `source` to that of `target`, or None if the shapes are equal."""
    source_shape, target_shape = get_static_shape(source), get_static_shape(target)
    if source_shape == target_shape or source_shape is None or target_shape is None:
        return None
    for order in LAYOUT_PERMUTATIONS if len(source_shape) == 4 else ():
        if tuple(np.take(source_shape, order)) == target_shape:
            return order
    model_shape, reference_shape = (target_shape, source_shape) if reference is source else (source_shape, target_shape)
    raise ZooError(f"the reference has shape {list(reference_shape)} where the model has {list(model_shape)}")
