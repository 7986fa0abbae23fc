"""State: graph outputs that feed graph inputs at the next step of a sequence.

The first step's feeds hold the initial state, and later feeds hold none. A runner takes each state input that its feeds
lack from its own previous call, so code that passes a data set's feeds to a runner in order runs the closed loop.
"""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array, StateOrigin, Tensors
from zooquant.errors import ZooError, format_suggestion
from zooquant.ir.graph import get_name, get_static_shape

STATE_KEY = "zooquant.state"
"""Metadata key of a graph: its `StatePair`s as JSON."""


class StatePair(NamedTuple):
    input: str
    output: str
    initial_values: list[float] | None = None
    """Real values in row-major order; None for zeros."""
    origin: StateOrigin = "interface"


class Runner(Protocol):
    @property
    def state(self) -> Tensors:
        """By state input, the real values that the last call computed for the next step."""

    def __call__(self, feeds: Tensors, /) -> Tensors: ...


def get_state_pairs(graph: ir.Graph) -> list[StatePair]:
    return [StatePair(*fields) for fields in json.loads(graph.metadata_props.get(STATE_KEY, "[]"))]


def declare_state(
    graph: ir.Graph,
    input_name: str,
    output_name: str,
    initial_value: Array | None = None,
    origin: StateOrigin = "interface",
) -> None:
    """Both tensors must be in the graph's interface. `initial_value` is real-valued, and defaults to zeros."""
    inputs, outputs = ({get_name(value): value for value in values} for values in (graph.inputs, graph.outputs))
    for role, name, values in (("input", input_name, inputs), ("output", output_name, outputs)):
        if name not in values:
            hint = format_suggestion(name, values) or f"; its {role}s are {', '.join(values)}"
            raise ZooError(f"state: the model has no {role} '{name}'{hint}")
    x, y = inputs[input_name], outputs[output_name]
    shape = get_static_shape(x) or ()
    if y.dtype not in (None, x.dtype) or get_static_shape(y) not in (None, shape):
        cause = f"state: output '{y.name}' ({y.dtype} {y.shape}) cannot feed '{x.name}' ({x.dtype} {x.shape})"
        hint = "; a cache that grows needs the inputs attention_mask and position_ids, and neither may be a constant"
        raise ZooError(cause + hint * ("past" in input_name))
    is_zero = initial_value is None or not np.any(initial_value)
    initial = None if is_zero else np.broadcast_to(np.asarray(initial_value), shape).ravel().tolist()
    others = [pair for pair in get_state_pairs(graph) if pair.input != input_name]
    graph.metadata_props[STATE_KEY] = json.dumps([*others, StatePair(input_name, output_name, initial, origin)])


def list_result_outputs(graph: ir.Graph) -> list[ir.Value]:
    """The outputs that feed no state input; all outputs if there is no other."""
    state_outputs = {pair.output for pair in get_state_pairs(graph)}
    return [value for value in graph.outputs if value.name not in state_outputs] or list(graph.outputs)


def iter_complete_feeds(runner: Runner, steps: Iterable[Tensors]) -> Iterator[Tensors]:
    """Each of `steps` with the state that `runner` has reached, so that it can be run in any order."""
    for feeds in steps:
        runner(complete := runner.state | feeds)
        yield complete
