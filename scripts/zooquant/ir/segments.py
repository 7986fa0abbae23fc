"""Float execution of a graph whose activations are too large to hold at once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array, Tensors
from zooquant.ir.graph import get_name, iter_inputs
from zooquant.ir.runner import FloatRunner, count_activation_bytes, count_float_bytes, is_repeatable
from zooquant.ir.state import get_state_pairs

SEGMENT_BYTES = 2**28


class SegmentedRunner:
    """Like `FloatRunner`, but a tensor is computed when it is read, so read them in or against the graph's order.

    Only the current segment's tensors are held, and those that cross segments. Within `max_bytes` it is one segment.
    """

    def __init__(self, graph: ir.Graph, output_names: Iterable[str], max_bytes: int = SEGMENT_BYTES) -> None:
        self.output_names = list(output_names)
        is_split = count_activation_bytes(graph) > max_bytes and is_repeatable(graph) and not get_state_pairs(graph)
        segments = _split_nodes(list(graph)) if is_split else [list(graph)]
        produced = ((index, value) for index, nodes in enumerate(segments) for node in nodes for value in node.outputs)
        self.segment_indices = dict.fromkeys(self.output_names, 0) | {get_name(value): i for i, value in produced}
        read = (
            (index, get_name(x)) for index, nodes in enumerate(segments) for node in nodes for x in iter_inputs(node)
        )
        self.crossing_names = {key for index, key in read if self.segment_indices.get(key, index) != index}
        names = dict.fromkeys([*self.output_names, *sorted(self.crossing_names)])
        self.runners = [
            FloatRunner(graph, (key for key in names if self.segment_indices[key] == index), nodes)
            for index, nodes in enumerate(segments)
        ]

    @property
    def state(self) -> Tensors:
        return self.runners[0].state

    def __call__(self, feeds: Tensors) -> Mapping[str, Array]:
        return self.runners[0](feeds) if len(self.runners) == 1 else _LazyTensors(self, feeds)


class _LazyTensors(Mapping[str, Array]):
    def __init__(self, runner: SegmentedRunner, feeds: Tensors) -> None:
        self._runner, self._crossing, self._finished_count = runner, dict(feeds), 0
        self._current: Tensors = {}

    def __getitem__(self, key: str) -> Array:
        if key not in self._crossing and key not in self._current:
            last = self._runner.segment_indices[key]
            for index in range(min(self._finished_count, last), last + 1):
                self._current = {}  # frees it before the next is computed
                self._current = self._runner.runners[index](self._crossing)
                self._crossing |= {
                    name: self._current[name] for name in self._runner.crossing_names & self._current.keys()
                }
            self._finished_count = max(self._finished_count, last + 1)
        return self._crossing[key] if key in self._crossing else self._current[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._runner.output_names)

    def __len__(self) -> int:
        return len(self._runner.output_names)


def _split_nodes(nodes: Sequence[ir.Node]) -> list[Sequence[ir.Node]]:
    """Ends each segment where the fewest bytes cross, between half and twice `SEGMENT_BYTES`."""
    last_reads = {value: index for index, node in enumerate(nodes) for value in iter_inputs(node)}
    changes = np.zeros(len(nodes) + 1)
    for index, node in enumerate(nodes):
        for value in node.outputs:
            changes[index] += count_float_bytes(value)
            changes[last_reads.get(value, index)] -= count_float_bytes(value)
    totals = np.array([0, *accumulate(sum(map(count_float_bytes, node.outputs)) for node in nodes)])
    crossing_bytes, segments, start = changes.cumsum(), list[Sequence[ir.Node]](), 0
    while totals[-1] - totals[start] > SEGMENT_BYTES:
        first, last = np.searchsorted(totals, totals[start] + np.array([0.5, 2]) * SEGMENT_BYTES)
        stop = int(first + crossing_bytes[first - 1 : max(last - 1, first)].argmin())
        segments.append(nodes[start:stop])
        start = stop
    return [*segments, nodes[start:]]
