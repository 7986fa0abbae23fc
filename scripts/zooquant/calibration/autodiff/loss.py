"""The loss that quantization minimizes: the tensors at which error is measured, and their weights."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from statistics import fmean

import numpy as np
import onnx_ir as ir

from zooquant.calibration.autodiff.backward import is_activation
from zooquant.calibration.autodiff.derivatives import get_derivative
from zooquant.data.signature import Array, Tensors
from zooquant.ir.graph import get_name, get_static_shape, is_float, iter_inputs
from zooquant.ir.padding import Padding
from zooquant.ir.postprocessing import find_postprocessing_nodes
from zooquant.ir.runner import FloatRunner
from zooquant.ir.state import get_state_pairs
from zooquant.ir.traits import PERMUTATIONS, RESHAPES
from zooquant.ir.weights import has_weights
from zooquant.metrics.part_noise import compute_part_weights
from zooquant.metrics.tensors import Difference

PART_BATCH_COUNT = 8
SEPARATE_TERMS_KEY = "zooquant.separate_terms"
"""Metadata key of the Add that computes an output, if the loss measures each of its terms on its own."""

Emphasis = Callable[[Tensors], Tensors]
"""Maps float outputs to per-element weights, for the outputs whose elements differ in importance."""


class OutputLoss:
    """Each tensor's error is normalized by its energy in `batches`. Emphasized tensors share one normalizer."""

    def __init__(
        self, graph: ir.Graph, host_nodes: Container[str], batches: Iterable[Tensors], emphasis: Emphasis | None = None
    ) -> None:
        self.tensors, self._emphasis = find_loss_tensors(graph, host_nodes), emphasis or (lambda _: {})
        self._padding = Padding.from_graph(graph)
        self.expected = list(map(FloatRunner(graph, filter(None, [*self.tensors, self._padding.mask_input])), batches))
        self.emphasized = list(self._emphasis(self.expected[0]))
        self._normalizers: dict[str, Array | float] = dict.fromkeys(self.tensors, 1.0)
        for key in _list_decoded_outputs(graph):  # so that boxes in pixels do not hide the scores beside them
            if key in self.tensors and key not in self.emphasized:
                self._normalizers[key] = compute_part_weights([x[key] for x in self.expected[:PART_BATCH_COUNT]])
        batch_differences = list(self._iter_differences(self.expected))
        energies = {key: fmean(batch[key].signal for batch in batch_differences) for key in self.tensors}
        energies |= dict.fromkeys(self.emphasized, sum(energies[key] for key in self.emphasized))
        state_outputs = energies.keys() & {pair.output for pair in get_state_pairs(graph)}
        energies |= {key: energies[key] * len(state_outputs) for key in state_outputs}  # they count as one output
        self._normalizers = {
            key: self._normalizers[key] * energy**-0.5 if energy else 0 for key, energy in energies.items()
        }

    def compute_weights(self, float_tensors: Mapping[str, Array]) -> Tensors:
        """The factors for one batch's errors."""
        emphasis_weights = self._emphasis({key: float_tensors[key] for key in self.tensors})
        for key in self.tensors:
            if (valid := self._padding.find_valid_elements(key, float_tensors[key], float_tensors)) is not None:
                emphasis_weights[key] = valid * emphasis_weights.get(key, np.float32(1))
        return {
            key: np.asarray(emphasis_weights.get(key, 1) * normalizer, np.float32)
            for key, normalizer in self._normalizers.items()
        }

    def compute_noise_ratio(self, results: Iterable[Tensors]) -> float:
        """The noise-to-signal ratio of another model's `results` for the same batches."""
        return float(self.compute_batch_noise_ratios(results).mean())

    def compute_batch_noise_ratios(self, results: Iterable[Tensors]) -> Array:
        """Each batch's noise, relative to the mean signal of all."""
        return np.array([sum(item.noise for item in batch.values()) for batch in self._iter_differences(results)])

    def _iter_differences(self, results: Iterable[Tensors]) -> Iterator[dict[str, Difference]]:
        for expected, actual in zip(self.expected, results, strict=True):
            weights = self.compute_weights(expected)
            with np.errstate(invalid="ignore"):  # infinity in a tensor of weight 0
                differences = {
                    key: Difference.between(w * expected[key], w * actual[key]) for key, w in weights.items()
                }
            yield differences


def find_loss_tensors(graph: ir.Graph, host_nodes: Container[str] = ()) -> list[str]:
    """The tensors at which error is measured: the graph outputs, and the sources of those that would mask an error.

    Those are the inputs of operators without a derivative, the logits of a final Softmax, and each input of a
    mixed-range Concat in `host_nodes`. Tensors after a final selection, such as of boxes, are excluded.
    """
    tail, selection_nodes, loss_values = (
        find_weightless_tail(graph),
        find_postprocessing_nodes(graph),
        [term for output in graph.outputs for term in _list_terms(output)],
    )
    for node in graph:
        sources = [value for value in iter_inputs(node) if is_activation(value)]
        has_no_derivative = bool(sources) and node.op_type not in ("Shape", "Size") and get_derivative(node) is None
        if node in tail and (
            (has_no_derivative and not all(map(is_float, node.outputs)))
            or selection_nodes.intersection(node.predecessors())
        ):
            selection_nodes.add(node)
        measures_inputs = node in tail and node.op_type == ("Concat" if get_name(node) in host_nodes else "Softmax")
        loss_values += sources if has_no_derivative or measures_inputs or node in selection_nodes else []
    return list(
        dict.fromkeys(get_name(v) for v in loss_values if is_activation(v) and v.producer() not in selection_nodes)
    )


def find_source_node(value: ir.Value) -> ir.Node | None:
    """The producer of `value`, before any reshapes."""
    node = value.producer()
    return find_source_node(node.inputs[0]) if node and node.op_type in RESHAPES and node.inputs[0] else node


def _list_terms(output: ir.Value) -> list[ir.Value]:
    node = find_source_node(output)
    return list(iter_inputs(node)) if node and SEPARATE_TERMS_KEY in node.metadata_props else [output]


def _list_decoded_outputs(graph: ir.Graph) -> list[str]:
    """The outputs of static shape, if more than data movement follows the last weights."""
    is_decoded = any(node.op_type not in PERMUTATIONS for node in find_weightless_tail(graph))
    return [get_name(value) for value in graph.outputs if is_decoded and get_static_shape(value)]


def find_weightless_tail(graph: ir.Graph) -> set[ir.Node]:
    """The nodes after the last layers that have weights."""
    tail: set[ir.Node] = set()
    for node in reversed(graph):
        if not has_weights(node) and all(
            successor in tail or successor.graph is not graph for successor in node.successors()
        ):
            tail.add(node)
    return tail
