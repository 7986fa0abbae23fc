"""Copies the nodes of a function body or a subgraph into a graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import onnx_ir as ir

from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_subgraphs

type ValueMap = Mapping[ir.Value, ir.Value | None]
type Inliner = Callable[[ir.Node, ValueMap], Sequence[ir.Value]]
"""Takes a node with subgraphs and the copies so far, and returns the copies of its outputs."""


def copy_nodes(
    builder: Builder,
    nodes: Iterable[ir.Node],
    inputs: ValueMap,
    outputs: Iterable[ir.Value],
    call_attributes: Mapping[str, ir.Attr],
    inline: Inliner | None = None,
) -> list[ir.Value]:
    """Returns the copies of `outputs`. A value that is not in `inputs` and that no node computes is used as it is."""
    copies = dict(inputs)
    for node in nodes:
        if inline and get_subgraphs(node):
            copies |= zip(node.outputs, inline(node, copies), strict=True)
            continue
        attributes = {}
        for key, attribute in node.attributes.items():
            if source := call_attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
                attributes[key] = ir.Attr(key, source.type, source.value)
        operands = [value and copies.get(value, value) for value in node.inputs]
        copies |= zip(node.outputs, builder.ops(node.op_type, len(node.outputs), *operands, **attributes), strict=True)
    return [copies.get(value) or value for value in outputs]
