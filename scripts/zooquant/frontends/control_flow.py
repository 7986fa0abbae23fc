"""Builds `If` and `Loop` nodes for the front ends whose branches and bodies are separate graphs or functions."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.ir import operators
from zooquant.ir.builder import Builder
from zooquant.ir.graph import describe, get_constant, get_name, get_rank, get_static_shape
from zooquant.ir.weights import mark_unrolled

Function = Callable[[Sequence[ir.Value]], Sequence[ir.Value]]
"""Adds the nodes of a branch, body or condition to the builder's current graph, and returns its results."""
MAX_UNROLLED_ITERATIONS = 2000


class ControlFlowBuilder:
    """Inlines a branch and unrolls a loop as far as the conditions are constant."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self.iteration_count = builder, 0

    def count_iteration(self) -> None:
        mark_unrolled(self.builder.graph)
        self.iteration_count += 1
        if self.iteration_count > MAX_UNROLLED_ITERATIONS:
            raise ZooError(f"its loops exceed the limit of {MAX_UNROLLED_ITERATIONS} iterations in total")

    def build_if(
        self, condition: ir.Value, then_branch: Function, else_branch: Function, inputs: Sequence[ir.Value],
        is_quantized: bool = False,
    ) -> Sequence[ir.Value]:  # fmt: skip
        """Quantized branches are both inlined, so that they run in their integer kernels."""
        if (constant := get_constant(condition)) is not None:
            return (then_branch if constant.item() else else_branch)(inputs)
        if is_quantized:
            pairs = zip(then_branch(inputs), else_branch(inputs), strict=True)
            return [self.select_value(condition, *pair) for pair in pairs]
        branches = {
            "then_branch": self._build_subgraph([], lambda _: then_branch(inputs)),
            "else_branch": self._build_subgraph([], lambda _: else_branch(inputs)),
        }
        pairs = zip(*(branch.outputs for branch in branches.values()), strict=True)
        outputs = [self._create_value(first, _merge_shapes(first, second)) for first, second in pairs]
        return self._add_node("If", [self._to_scalar(condition)], outputs, **branches)

    def select_value(self, condition: ir.Value, if_true: ir.Value, if_false: ir.Value) -> ir.Value:
        """Selects between the results of two branches that both run."""
        if get_static_shape(if_true) != get_static_shape(if_false):
            raise ZooError(f"its branches return the shapes {if_true.shape} and {if_false.shape}")
        return self.builder.op("Where", self._to_scalar(condition), if_true, if_false)

    def unroll_loop(
        self, condition: Function, body: Function, variables: Sequence[ir.Value]
    ) -> tuple[Sequence[ir.Value], bool]:
        """Returns the variables after the iterations with a constant condition, and whether the loop has ended."""
        while (constant := get_constant(condition(variables)[0])) is not None and constant.item():
            self.count_iteration()
            variables = body(variables)
        return variables, constant is not None

    def build_loop(
        self, condition: Function, body: Function, variables: Sequence[ir.Value], invariants: Collection[int],
        max_iterations: int | None = None,
    ) -> list[ir.Value]:  # fmt: skip
        """`invariants` index the variables that `body` returns unchanged: it captures them, so weights stay constant.

        A loop that has not ended after `max_iterations` is an error when it runs.
        """
        carried = [index for index in range(len(variables)) if index not in invariants]

        def replace_carried(values: Sequence[ir.Value]) -> list[ir.Value]:
            replacements = dict(zip(carried, values, strict=True))
            return [replacements.get(index, value) for index, value in enumerate(variables)]

        def run_iteration(inputs: Sequence[ir.Value]) -> list[ir.Value]:
            results = body(replace_carried(inputs[2:]))
            for old, new in zip(variables, results, strict=True):
                if (old.dtype, get_static_shape(old)) != (new.dtype, get_static_shape(new)):
                    raise ZooError(f"loop variable '{get_name(old)}' changes its type or shape, to {new.shape}")
            return [self._to_scalar(condition(results)[0]), *(results[index] for index in carried)]

        builder, initial = self.builder, [variables[index] for index in carried]
        first_condition = self._to_scalar(condition(variables)[0])
        counter = ir.val(builder.make_unique_name(f"{builder.scope}_iteration"), ir.DataType.INT64, [])
        inputs = [counter, *(self._create_value(value, value.shape) for value in (first_condition, *initial))]
        graph = self._build_subgraph(inputs, run_iteration)
        limit = None if max_iterations is None else builder.constant(np.int64(max_iterations))
        outputs = [self._create_value(value, value.shape) for value in initial]
        self._add_node("Loop", [limit, first_condition, *initial], outputs, body=graph)
        if limit:
            is_running = self._to_scalar(condition(replace_carried(outputs))[0])
            outputs = [builder.op("RequireLoopExit", value, is_running) for value in outputs]
        return replace_carried(outputs)

    def _build_subgraph(self, inputs: list[ir.Value], function: Function) -> ir.Graph:
        builder, outer, scope = self.builder, self.builder.graph, self.builder.scope
        builder.graph = graph = ir.Graph(inputs, [], nodes=[], name=builder.make_unique_name(f"{scope}_graph"))
        try:
            for value in function(inputs):  # an output must be produced in its own graph, and listed only once
                graph.outputs.extend(self._add_node("Identity", [value], [self._create_value(value, value.shape)]))
        finally:
            builder.graph, builder.scope = outer, scope
        for node in graph:
            if (operator := operators.find(node)) and operator.kernel:
                raise ZooError(f"{describe(node)} cannot run under a condition that depends on the data")
        return graph

    def _create_value(self, template: ir.Value, shape: ir.Shape | None) -> ir.Value:
        name = self.builder.make_unique_name(f"{self.builder.scope}_value")
        return ir.Value(name=name, type=template.type, shape=None if shape is None else shape.copy())

    def _add_node(
        self, op_type: str, inputs: list[ir.Value | None], outputs: list[ir.Value], **graphs: ir.Graph
    ) -> list[ir.Value]:
        """Unlike `Builder.op`, keeps the types of `outputs` and never folds the node."""
        name = self.builder.make_unique_name(f"{self.builder.scope}_{op_type}")
        self.builder.graph.append(ir.node(op_type, inputs, graphs, outputs=outputs, name=name))
        return outputs

    def _to_scalar(self, condition: ir.Value) -> ir.Value:
        if get_rank(condition) != 0:
            condition = self.builder.op("Reshape", condition, np.zeros(0, np.int64))
        is_boolean = condition.dtype == ir.DataType.BOOL
        return condition if is_boolean else self.builder.op("Cast", condition, to=int(ir.DataType.BOOL))


def _merge_shapes(first: ir.Value, second: ir.Value) -> ir.Shape | None:
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return None
    return ir.Shape([a if a == b else None for a, b in zip(first.shape, second.shape, strict=True)])
