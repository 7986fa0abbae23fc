"""Marks accumulated state, such as the cell of an LSTM that was exported as separate operators, as 16 bits wide."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from zooquant.ir import traits
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_name, is_float
from zooquant.ir.precision import get_marked_precision, mark_wide
from zooquant.ir.state import get_state_pairs
from zooquant.ir.weights import is_product

ACCUMULATING = {"Add", "Sub"}
ON_CYCLE = ACCUMULATING | traits.PERMUTATIONS | {"Mul", "Clip", "Concat", "Gather", "Slice", "Split"}


class MarkAccumulatedStatePass(ir.passes.InPlacePass):
    """In a sum that feeds itself, rounding errors add up over the steps, and small increments are lost."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph, modified = model.graph, False
        values = {get_name(value): value for value in (*graph.inputs, *graph.outputs)}
        for pair in get_state_pairs(graph):
            downstream = _find_reachable(values[pair.input], ir.Value.consumers, lambda node: node.outputs)
            upstream = _find_reachable(values[pair.output], lambda value: [value.producer()], lambda node: node.inputs)
            cycle = downstream & upstream
            if any((producer := value.producer()) and producer.op_type in ACCUMULATING for value in cycle):
                builder = Builder(graph)
                for value in sorted(cycle, key=get_name):
                    if not get_marked_precision(value):
                        mark_wide(value)
                    _copy_for_products(builder, value)
                modified = True
        return ir.passes.PassResult(model, modified)


def _copy_for_products(builder: Builder, value: ir.Value) -> None:
    """Their operand is then 8 bits wide."""
    for node, index in [use for use in value.uses() if is_product(use.node) and use.node.graph is builder.graph]:
        builder.before, builder.scope = node, get_name(value)
        node.replace_input_with(index, builder.op("Identity", value))


def _find_reachable(
    start: ir.Value,
    get_nodes: Callable[[ir.Value], Iterable[ir.Node | None]],
    get_values: Callable[[ir.Node], Iterable[ir.Value | None]],
) -> set[ir.Value]:
    reached, pending = {start}, [start]
    while pending:
        nodes = (node for node in get_nodes(pending.pop()) if node and node.op_type in ON_CYCLE)
        found = {value for node in nodes for value in get_values(node) if value and is_float(value)} - reached
        reached |= found
        pending += found
    return reached
