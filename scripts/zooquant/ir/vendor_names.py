"""Tensor names in CVITEK's files. For an ONNX model, they end in the producer's operator type."""

import re
from collections.abc import Iterable

import onnx_ir as ir

from zooquant.ir.graph import get_name


def make_vendor_names(graph: ir.Graph, with_types: bool = True) -> dict[str, str]:
    """A unique name for each activation, with the characters that are special in those files replaced."""
    names: dict[str, str] = {}
    used_names: set[str] = set()
    for value in _list_activations(graph):
        producer = value.producer()
        stem = candidate = _sanitize_name(get_name(value)) + (f"_{producer.op_type}" if producer and with_types else "")
        while candidate in used_names:
            candidate = f"{stem}.{len(used_names)}" if candidate == stem else f"{candidate}_"
        used_names.add(candidate)
        names[get_name(value)] = candidate
    return names


def match_names(graph: ir.Graph, file_names: Iterable[str]) -> dict[str, str]:
    """Map tensor names to their names in `file_names`. Naming schemes are tried from the least ambiguous."""
    values, unused = _list_activations(graph), dict.fromkeys(file_names)
    unchanged = {get_name(value): get_name(value) for value in values}
    # For fused layers, the suffix is the operator type of the last source node.
    by_stem = {match[1]: key for key in unused if (match := re.fullmatch(r"(.+)_[A-Z][A-Za-z0-9]*", key))}
    by_layer = {get_name(node.outputs[0]): get_name(node) for node in graph}
    matched: dict[str, str] = {}
    for scheme in (make_vendor_names(graph), unchanged, make_vendor_names(graph, False), by_stem, by_layer):
        for tensor in unchanged:
            if tensor not in matched and scheme.get(tensor) in unused:
                matched[tensor] = scheme[tensor]
                del unused[scheme[tensor]]
    return {tensor: matched[tensor] for tensor in unchanged if tensor in matched}


def _list_activations(graph: ir.Graph) -> list[ir.Value]:
    return [value for value in (*graph.inputs, *(y for node in graph for y in node.outputs)) if value.name]


def _sanitize_name(text: str) -> str:
    return re.sub(r"[^\w./:;+=@\[\]-]", "_", text, flags=re.ASCII)
