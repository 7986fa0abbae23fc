"""Passes over a list of source nodes, run before conversion."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from zooquant.errors import ZooError, format_suggestion
from zooquant.frontends.conversion import ConverterRegistry, SourceNode


def convert_to_ssa(nodes: Sequence[SourceNode], inputs: Iterable[str]) -> list[SourceNode]:
    """Converts to SSA form. A tensor's last writer keeps the name, unless it is an input; others use `tensor@node`."""
    writers = Counter([*inputs, *(key for node in nodes for key in node.outputs if key)])
    used_names, current, renamed = set(writers), dict[str, str](), []
    for node in nodes:
        input_names = [current.get(key, key) for key in node.inputs]
        for key in filter(None, node.outputs):
            writers[key] -= 1
            current[key] = key
            while writers[key] and current[key] in used_names:
                current[key] += f"@{node.name}"
            used_names.add(current[key])
        renamed.append(replace(node, inputs=input_names, outputs=[current.get(key, key) for key in node.outputs]))
    return renamed


def prune_nodes(nodes: Sequence[SourceNode], outputs: Iterable[str], inputs: Iterable[str]) -> list[SourceNode]:
    """Returns the nodes that `outputs` depend on. Other nodes need not be supported."""
    known, required, kept = {*inputs, *(key for node in nodes for key in node.outputs)}, set(outputs), []
    for key in required - known:
        raise ZooError(f"the model has no tensor '{key}'{format_suggestion(key, known)}")
    for node in reversed(nodes):
        if required.intersection(node.outputs):
            required.update(filter(None, node.inputs))
            kept.append(node)
    return kept[::-1]


def get_converter_parameters(node: SourceNode, operators: ConverterRegistry) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(operators[node.op_type]).parameters if node.op_type in operators else {}


def drop_hint_attributes(node: SourceNode, operators: ConverterRegistry, is_hint: Callable[[str], bool]) -> SourceNode:
    """Drops the attributes that do not affect the result, unless the node's converter has a parameter for them."""
    parameters = get_converter_parameters(node, operators)
    return replace(node, attributes={k: v for k, v in node.attributes.items() if k in parameters or not is_hint(k)})
