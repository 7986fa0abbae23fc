"""A pass that applies local rewrite rules until the graph stops changing."""

from collections.abc import Callable

import onnx_ir as ir

from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_name

RewriteRule = Callable[[Builder, ir.Node], ir.Value | None]
"""Returns the replacement for the node's first output, or None if the node does not match."""


class RewritePass(ir.passes.InPlacePass):
    """Visits the nodes in order and applies the first matching rule to each."""

    def __init__(self, *rules: RewriteRule) -> None:
        self.rules = rules

    def __repr__(self) -> str:
        return f"RewritePass({', '.join(rule.__name__ for rule in self.rules)})"

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        # One builder for all iterations, so that the name of a removed tensor is never reused.
        graph, builder, modified = model.graph, Builder(model.graph), False
        while sum(self._rewrite_node(builder, node) for node in list(graph) if node.graph is graph):
            modified = True
        return ir.passes.PassResult(model, modified)

    def _rewrite_node(self, builder: Builder, node: ir.Node) -> bool:
        if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
            return False
        builder.before, builder.scope = node, get_name(node.outputs[0])
        for rule in self.rules:
            if (replacement := rule(builder, node)) is not None:
                builder.replace(node.outputs[0], replacement)
                return True
        return False
