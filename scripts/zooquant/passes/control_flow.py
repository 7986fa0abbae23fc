"""Inlines If, Loop and Scan, so that the layers in their subgraphs are quantized and exported like any other."""

import logging
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.ir import traits
from zooquant.ir.builder import Builder
from zooquant.ir.copying import ValueMap, copy_nodes
from zooquant.ir.graph import (
    DOMAIN,
    describe,
    get_attributes,
    get_constant,
    get_input,
    get_name,
    get_static_shape,
    get_subgraphs,
    is_constant,
    is_float,
)
from zooquant.ir.precision import mark_wide
from zooquant.ir.weights import count_static_macs, mark_unrolled
from zooquant.passes.unrolling import MAX_UNROLLED_NODE_COUNT, replace_outputs, slice_step, stack_steps

logger = logging.getLogger(__name__)


class InlineControlFlowPass(ir.passes.InPlacePass):
    """A node that cannot be inlined stays as it is, and runs in float."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph, modified = model.graph, False
        if not any(map(get_subgraphs, graph)):
            return ir.passes.PassResult(model, modified)
        builder = Builder(graph)
        for node in list(graph):
            builder.before, builder.scope = node, get_name(node.outputs[0])
            if get_subgraphs(node):
                modified |= _replace_node(builder, node)
            elif modified and node.graph is graph:  # the shapes of its inputs may be known now
                builder.infer_and_fold(node)
        return ir.passes.PassResult(model, modified)


def _replace_node(builder: Builder, node: ir.Node) -> bool:
    inliner = _Inliner(builder)
    try:
        results = inliner.inline(node, {})
    except ZooError as error:
        logger.info("%s runs in float: %s", describe(node), error)
        results = None
        builder.graph.remove(inliner.list_new_nodes(), safe=True)
    if results is None:
        return False
    new_nodes = inliner.list_new_nodes()
    if not any(map(count_static_macs, new_nodes)):  # integers would gain nothing, and a branch may compute NaN
        for value in (value for new in new_nodes for value in new.outputs if is_float(value)):
            mark_wide(value, "float")
    elif node.op_type != "If":
        mark_unrolled(builder.graph)
    replace_outputs(builder, node, results)
    return True


class _Inliner:
    """Each method raises `ZooError` for a subgraph that cannot be inlined."""

    def __init__(self, builder: Builder) -> None:
        self._builder, self._old_nodes = builder, set(builder.graph)
        self._constants: dict[ir.Value, ir.Value] = {}
        self._copied_node_count = 0

    def list_new_nodes(self) -> list[ir.Node]:
        return [node for node in self._builder.graph if node not in self._old_nodes]

    def inline(self, node: ir.Node, scope: ValueMap) -> Sequence[ir.Value]:
        inputs = [value and scope.get(value, value) for value in node.inputs]
        match node.op_type:
            case "If" if inputs[0]:
                return self._inline_if(node, scope, inputs[0])
            case "Loop":
                return self._unroll_loop(node, scope, inputs)
            case "Scan":
                return self._unroll_scan(node, scope, [value for value in inputs if value])
        raise ZooError(f"{node.op_type} cannot be inlined")

    def _inline_if(self, node: ir.Node, scope: ValueMap, condition: ir.Value) -> list[ir.Value]:
        branches = [node.attributes[key].as_graph() for key in ("then_branch", "else_branch")]
        if (constant := get_constant(condition)) is not None:
            return self._copy_graph(branches[not constant.item()], scope, [])
        return self._select(condition, *(self._copy_graph(branch, scope, []) for branch in branches))

    def _unroll_loop(self, node: ir.Node, scope: ValueMap, inputs: Sequence[ir.Value | None]) -> list[ir.Value]:
        """Once the condition depends on the data, each further iteration is computed and then kept or discarded."""
        builder, body = self._builder, node.attributes["body"].as_graph()
        trip_count, first_condition = [*inputs, None][:2]
        if trip_count and not is_constant(trip_count):
            raise ZooError("its trip count depends on the data")
        limit = np.inf if (count := get_constant(trip_count)) is None else count.item()
        carried, steps = [value for value in inputs[2:] if value], list[list[ir.Value]]()
        condition = first_condition or builder.constant(np.True_)
        while len(steps) < limit and ((is_active := get_constant(condition)) is None or is_active.item()):
            arguments = [builder.constant(np.int64(len(steps))), condition, *carried]
            next_condition, *results = self._copy_graph(body, scope, arguments)
            results, scanned = results[: len(carried)], results[len(carried) :]
            steps.append(scanned)
            if is_active is not None:
                carried, condition = results, next_condition
            elif scanned or limit > MAX_UNROLLED_NODE_COUNT:
                raise ZooError("its iteration count depends on the data")
            else:
                carried = self._select(condition, results, carried)
                condition = builder.op("And", condition, next_condition)
        if not steps and len(node.outputs) > len(carried):
            raise ZooError("it has no iteration")
        return [*carried, *(stack_steps(builder, values) for values in zip(*steps, strict=True))]

    def _unroll_scan(self, node: ir.Node, scope: ValueMap, inputs: list[ir.Value]) -> list[ir.Value]:
        builder, attributes = self._builder, get_attributes(node)
        carried, sequences = inputs[: -attributes["num_scan_inputs"]], inputs[-attributes["num_scan_inputs"] :]
        input_axes, input_directions = (
            attributes.get(f"scan_input_{key}", [0] * len(sequences)) for key in ("axes", "directions")
        )
        output_axes, output_directions = (
            attributes.get(f"scan_output_{key}", [0] * (len(node.outputs) - len(carried)))
            for key in ("axes", "directions")
        )
        if not (shape := get_static_shape(sequences[0])) or not (step_count := shape[input_axes[0]]):
            raise ZooError("its sequence is empty, or its length depends on the data")
        steps = []
        for step in range(step_count):
            elements = [
                slice_step(builder, sequence, step_count - 1 - step if is_reversed else step, axis)
                for sequence, axis, is_reversed in zip(sequences, input_axes, input_directions, strict=True)
            ]
            results = self._copy_graph(attributes["body"], scope, [*carried, *elements])
            carried = results[: len(carried)]
            steps.append(results[len(carried) :])
        outputs = zip(zip(*steps, strict=True), output_axes, output_directions, strict=True)
        return [*carried, *(stack_steps(builder, xs[::-1] if flips else xs, axis) for xs, axis, flips in outputs)]

    def _copy_graph(self, graph: ir.Graph, scope: ValueMap, arguments: Sequence[ir.Value]) -> list[ir.Value]:
        self._copied_node_count += len(graph) + 1
        if self._copied_node_count > MAX_UNROLLED_NODE_COUNT:
            raise ZooError(f"it unrolls to over {MAX_UNROLLED_NODE_COUNT} nodes")
        for node in graph:
            if node.domain not in ("", DOMAIN) or node.op_type in traits.NONDETERMINISTIC:
                raise ZooError(f"it contains {describe(node)}")
        for value in graph.initializers.values():
            if value not in self._constants and (array := get_constant(value)) is not None:
                self._constants[value] = self._builder.constant(array)
        values = {**scope, **self._constants, **dict(zip(graph.inputs, arguments, strict=False))}
        return copy_nodes(self._builder, graph, values, graph.outputs, {}, self.inline)

    def _select(self, condition: ir.Value, first: Sequence[ir.Value], second: Sequence[ir.Value]) -> list[ir.Value]:
        for node in filter(_may_fail, self.list_new_nodes()):
            raise ZooError(f"its condition may guard the operands of a {node.op_type}")
        pairs = list(zip(first, second, strict=True))
        if any(get_static_shape(a) is None or get_static_shape(a) != get_static_shape(b) for a, b in pairs):
            raise ZooError("the shape of an output depends on the data")
        scalar = self._builder.op("Squeeze", condition) if get_static_shape(condition) != () else condition
        return [self._builder.op("Where", scalar, *pair) for pair in pairs]


def _may_fail(node: ir.Node) -> bool:
    """Whether some data makes it raise an error: an index out of range, or an integer division by zero."""
    is_partial = node.op_type.startswith(("Gather", "Scatter", "Sequence")) or node.op_type in ("Div", "Mod")
    operand = get_input(node, 1)
    return is_partial and operand is not None and not is_constant(operand) and not is_float(operand)
