"""Threshold propagation between tensors, as tpu-mlir performs it."""

from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from zooquant.backends.cv18xx import Thresholds
from zooquant.ir.graph import get_name, is_constant, is_float
from zooquant.simulator.model import Layer
from zooquant.simulator.registry import INTEGER_OPERATORS

MAX_ITERATION_COUNT = 10  # the compiler's limit; concatenations can prevent convergence


def list_thresholded_values(graph: ir.Graph, layers: Sequence[Layer]) -> list[ir.Value]:
    """The tensors that have a threshold, whether they are stored as integers or not."""
    return [value for value in (*graph.inputs, *(y for layer in layers for y in layer.outputs)) if is_float(value)]


def propagate_thresholds(initial: Mapping[str, float], layers: Sequence[Layer], rules: Thresholds) -> dict[str, float]:
    thresholds = dict(initial)

    def list_nodes(op_types: tuple[str, ...]) -> list[ir.Node]:
        return [layer.node for layer in layers if layer.node.op_type in op_types and has_thresholds(layer.node)]

    def has_thresholds(node: ir.Node) -> bool:
        return all(get_name(value) in thresholds for value in (node.inputs[0], node.outputs[0]))

    def propagate_forward(nodes: list[ir.Node]) -> None:
        for node in nodes:
            thresholds.update(
                {get_name(y): thresholds[get_name(node.inputs[0])] for y in node.outputs if get_name(y) in thresholds}
            )

    def propagate_backward(x: ir.Value, threshold: float) -> None:
        thresholds[get_name(x)], producer = threshold, x.producer()
        if producer and producer.op_type in rules.reshaping and has_thresholds(producer):
            thresholds[get_name(producer.inputs[0])] = threshold

    def iterate_to_fixed_point(nodes: list[ir.Node]) -> Iterator[ir.Node]:
        for _ in range(MAX_ITERATION_COUNT):
            before = dict(thresholds)
            yield from reversed(nodes)
            if thresholds == before:
                return

    propagate_forward(list_nodes(rules.reshaping))
    for node in iterate_to_fixed_point(list_nodes(rules.shared)):
        inputs, y = [x for x in node.inputs if x is not None], get_name(node.outputs[0])
        if all(not is_constant(x) and _is_sole_consumer(x, node, ignored_op_type="MaxPool") for x in inputs):
            if len({thresholds[get_name(x)] for x in inputs}) == 1:
                thresholds[y] = thresholds[get_name(inputs[0])]
            for x in inputs if len({thresholds[get_name(x)] for x in inputs}) > 1 else ():
                propagate_backward(x, thresholds[y])
    for node in iterate_to_fixed_point(list_nodes(rules.backward)):
        first, threshold = node.inputs[0], thresholds[get_name(node.outputs[0])]
        if first and _is_sole_consumer(first, node) and thresholds[get_name(first)] != threshold:
            propagate_backward(first, threshold)
    propagate_forward(
        list_nodes((*rules.forward, *(key for key, operator in INTEGER_OPERATORS.items() if operator.keeps_scale)))
    )
    return thresholds


def _is_sole_consumer(value: ir.Value, node: ir.Node, ignored_op_type: str | None = None) -> bool:
    return not value.is_graph_output() and all(
        other is node or other.op_type == ignored_op_type for other in value.consumers()
    )
