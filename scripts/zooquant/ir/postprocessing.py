"""A detector's post-processing subgraph, which decodes and selects boxes.

Its output rows vary in count and order, so they cannot be compared elementwise. It runs in float, as on an NPU's
host, and adds no quantization error: its inputs are compared instead.
"""

import onnx_ir as ir

from zooquant.ir import traits
from zooquant.ir.graph import get_name, is_constant, is_float, iter_inputs
from zooquant.ir.state import list_result_outputs
from zooquant.ir.weights import has_weights


def find_postprocessing_nodes(graph: ir.Graph) -> set[ir.Node]:
    """The box selection nodes after the last weighted layer, their descendants, and their auxiliary nodes."""
    before_weights: set[ir.Node] = set()
    for node in reversed(list(graph)):
        if has_weights(node) or not before_weights.isdisjoint(node.successors()):
            before_weights.add(node)
    nodes: set[ir.Node] = set()
    for node in graph:
        if node not in before_weights and (
            node.op_type in traits.BOX_SELECTION or not nodes.isdisjoint(node.predecessors())
        ):
            nodes.add(node)
    return nodes | _find_auxiliary_nodes(graph, nodes) if before_weights else nodes


def _find_auxiliary_nodes(graph: ir.Graph, postprocessing: set[ir.Node]) -> set[ir.Node]:
    """The nodes that only compute auxiliary inputs of `selecting`, such as the image size, which need float."""
    after_weights, auxiliary = set[ir.Node](), set[ir.Node]()
    for node in graph:
        if has_weights(node) or not after_weights.isdisjoint(node.predecessors()):
            after_weights.add(node)
    for node in reversed(list(graph)):
        consumers = node.successors()
        if (
            node not in after_weights
            and consumers
            and all(consumer in postprocessing or consumer in auxiliary for consumer in consumers)
        ):
            auxiliary.add(node)
    return auxiliary


def list_compared_tensors(graph: ir.Graph) -> list[str]:
    """The graph's outputs, with post-processing outputs replaced by the float inputs of post-processing."""
    nodes = find_postprocessing_nodes(graph)
    boundary = [
        value
        for node in graph
        if node in nodes
        for value in iter_inputs(node)
        if is_float(value) and not is_constant(value) and value.producer() and value.producer() not in nodes
    ]
    if not boundary:
        return list(map(get_name, list_result_outputs(graph)))
    other_outputs = [value for value in list_result_outputs(graph) if value.producer() not in nodes]
    return list(dict.fromkeys(map(get_name, [*other_outputs, *boundary, *filter(None, map(_find_logits, boundary))])))


def list_recorded_tensors(graph: ir.Graph) -> list[str]:
    return list(dict.fromkeys([*map(get_name, list_result_outputs(graph)), *list_compared_tensors(graph)]))


def _find_logits(scores: ir.Value | None) -> ir.Value | None:
    """The input of the Softmax that produces `scores`, whose background probabilities near 1 would mask errors."""
    while scores is not None and (node := scores.producer()) and node.op_type in (*traits.SCORE_RESHAPES, "Softmax"):
        if node.op_type == "Softmax":
            return node.inputs[0]
        scores = node.inputs[0]
    return None
