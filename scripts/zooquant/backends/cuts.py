"""Where to cut a model so that it has no custom operator."""

import json
from collections.abc import Collection, Iterator

import onnx_ir as ir

from zooquant.ir.graph import get_name, is_constant, iter_inputs


def describe_cut(graph: ir.Graph, custom_nodes: Collection[ir.Node]) -> Iterator[str]:
    """A note with the `outputs` that avoid `custom_nodes`, if there are any."""
    if cut := _find_cut(graph, custom_nodes):
        yield f"'outputs: {json.dumps(cut, ensure_ascii=False)}' avoids them"


def _find_cut(graph: ir.Graph, custom_nodes: Collection[ir.Node]) -> list[str]:
    """The last tensors that no custom operator precedes."""
    dependent: set[ir.Node | None] = set()
    for node in graph:
        if node in custom_nodes or any(value.producer() in dependent for value in iter_inputs(node)):
            dependent.add(node)
    needed = [*(value for node in graph if node in dependent for value in iter_inputs(node)), *graph.outputs]
    computed = (value for value in needed if value.producer() and not is_constant(value))
    return list(dict.fromkeys(get_name(value) for value in computed if value.producer() not in dependent))
