"""Turns the growing key-value cache of an exported decoder into state of a fixed shape: a sliding window.

The window starts empty. So the attention mask, which excludes its unfilled entries, and the positions become state too.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_name, get_static_shape
from zooquant.ir.state import declare_state

MASK_INPUT, POSITION_INPUT = "attention_mask", "position_ids"


def find_growth_axis(graph: ir.Graph, past: ir.Value, present: ir.Value) -> int | None:
    """The axis along which `present` is `past` and the new tokens; None if the two are not a decoder's cache."""
    shapes = {value.name: get_static_shape(value) or () for value in graph.inputs}
    mask_shape, position_shape = shapes.get(MASK_INPUT, ()), shapes.get(POSITION_INPUT, ())
    old, new = get_static_shape(past) or (), get_static_shape(present) or ()
    if not len(mask_shape) == len(position_shape) == 2 or len(old) != len(new) or past.dtype != present.dtype:
        return None
    changes = [(axis, *lengths) for axis, lengths in enumerate(zip(old, new, strict=True)) if lengths[0] != lengths[1]]
    expected_lengths = mask_shape[1] - position_shape[1], mask_shape[1]
    return changes[0][0] if len(changes) == 1 and changes[0][1:] == expected_lengths else None


def bound_caches(graph: ir.Graph, state: Mapping[str, str]) -> set[str]:
    """Drops the oldest tokens from each output in `state` that grows. Returns the names of those outputs."""
    inputs, outputs = ({get_name(value): value for value in values} for values in (graph.inputs, graph.outputs))
    pairs = ((inputs[x], outputs[y]) for x, y in state.items() if x in inputs and y in outputs)
    axes = {y: axis for x, y in pairs if (axis := find_growth_axis(graph, x, y)) is not None}
    if not axes:
        return set()
    builder, mask, positions = Builder(graph), inputs[MASK_INPUT], inputs[POSITION_INPUT]
    (batch_size, token_count), (_, length) = (get_static_shape(value) or () for value in (positions, mask))

    def drop_oldest(x: ir.Value, axis: int) -> ir.Value:
        return builder.op("Slice", x, *np.array([[token_count], [length], [axis]]))

    for present, axis in axes.items():
        builder.scope = name = get_name(present)
        present.name = builder.make_unique_name(name)
        graph.outputs[graph.outputs.index(present)] = builder.assign_name(drop_oldest(present, axis), name)

    def add_state(x: ir.Value, next_value: ir.Value, initial_value: Array) -> None:
        next_value.name = builder.make_unique_name(f"next_{x.name}")
        graph.outputs.append(next_value)
        declare_state(graph, get_name(x), next_value.name, initial_value)

    assert mask.dtype and positions.dtype
    builder.scope, new_entries = MASK_INPUT, np.ones((batch_size, token_count), mask.dtype.numpy())
    is_filled = np.arange(length) >= length - token_count
    add_state(mask, builder.op("Concat", drop_oldest(mask, 1), new_entries, axis=1), is_filled.astype(int))
    builder.scope, increment = POSITION_INPUT, np.array(token_count, positions.dtype.numpy())
    add_state(positions, builder.op("Add", positions, increment), np.arange(token_count))
    return {name for name, value in outputs.items() if value in axes}
