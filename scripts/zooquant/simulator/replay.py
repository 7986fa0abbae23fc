"""Runs a model from a tape, since the Python code around a kernel costs more than a small layer's arithmetic."""

from collections import Counter
from collections.abc import Callable, Hashable
from threading import get_ident
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Tensors
from zooquant.errors import ZooError
from zooquant.ir.graph import get_static_shape
from zooquant.ir.session import has_numeric_type
from zooquant.ir.traits import NONDETERMINISTIC
from zooquant.simulator.native_calls import merge_native_calls
from zooquant.simulator.tracing import Tape, TraceError, copy_array, unwrap

WARM_UP_CALLS = 32  # together they take about as long as recording does

type TraceFunction = Callable[[Tape, dict[str, Any], dict[str, Any]], tuple[dict[str, Any], dict[str, Any]]]
"""Takes traced feeds and stored state, and returns the outputs and the next state."""


def is_replayable(graph: ir.Graph) -> bool:
    """Recording repeats a step, which would advance a random operator's generator."""
    values = [*graph.inputs, *(value for node in graph for value in node.outputs if value.name)]
    is_static = all(has_numeric_type(value) and get_static_shape(value) is not None for value in values)
    return is_static and not any(node.op_type in NONDETERMINISTIC for node in graph.all_nodes())


class Recording:
    """One call of a model, on fixed buffers. It ends by copying the next state into `state`."""

    def __init__(self, trace: TraceFunction, feeds: Tensors, state: Tensors) -> None:
        tape = Tape()
        self.feeds, self.state = ({key: np.array(x) for key, x in tensors.items()} for tensors in (feeds, state))
        traced_feeds, traced_state = ({key: tape.wrap(x) for key, x in xs.items()} for xs in (self.feeds, self.state))
        outputs, next_state = trace(tape, traced_feeds, traced_state)

        def detach(x: Any) -> Any:
            """A view of the old state must be copied before that is overwritten."""
            return x.copy() if any(np.may_share_memory(unwrap(x), old) for old in self.state.values()) else x

        outputs, next_state = ({key: detach(y) for key, y in ys.items()} for ys in (outputs, next_state))
        self.outputs: Tensors = {key: unwrap(y) for key, y in outputs.items()}
        for key, y in next_state.items():
            if y.shape != self.state[key].shape:
                raise TraceError(f"state '{key}' changes its shape")
            tape.record_copy(self.state[key], y)
        self.tape, self.calls = tape, list(merge_native_calls(tape.calls))
        # Native calls rest on numba's calling convention, so they must reproduce what the traced calls computed.
        traced_bytes = self._read_result_bytes()
        for block in tape.blocks:
            block.fill(0xA5)
        self.replay(feeds, state)
        if self._read_result_bytes() != traced_bytes:
            raise TraceError("the replay differs from the recorded run")

    def _read_result_bytes(self) -> list[bytes]:
        return [y.tobytes() for y in (*self.outputs.values(), *self.state.values())]

    def replay(self, feeds: Tensors, state: Tensors) -> Tensors:
        for key, buffer in self.feeds.items():
            buffer[...] = feeds[key]
        if state is not self.state:
            for key, buffer in self.state.items():
                copy_array(buffer, state[key])
        for function, arguments in self.calls:
            function(*arguments)
        return {key: y.copy() for key, y in self.outputs.items()}


class ReplayCache:
    """Has a recording for each thread and each set of feed names, shapes and types that recurs."""

    def __init__(self) -> None:
        self._call_counts = Counter[Hashable]()
        self.recordings: dict[Hashable, Recording] = {}

    def replay(self, trace: TraceFunction, feeds: Tensors, state: Tensors) -> tuple[Tensors, Tensors] | None:
        """The outputs, and the next state in buffers that the next call overwrites; None if nothing was run."""
        key = get_ident(), *[(name, x.shape, x.dtype) for name, x in feeds.items()]
        try:
            if (recording := self.recordings.get(key)) is None:
                self._call_counts[key] += 1
                if self._call_counts[key] != WARM_UP_CALLS + 1:
                    return None
                recording = self.recordings[key] = Recording(trace, feeds, state)
            return recording.replay(feeds, state), recording.state
        except TraceError, ValueError, IndexError, ZooError:  # an ordinary run names the layer that fails
            self.recordings.pop(key, None)
            return None
