"""Format-independent conversion of source nodes to IR nodes.

A converter takes the builder, the node's inputs as positional arguments and its attributes as
keyword arguments, and returns one output or a sequence of outputs. Its signature is the schema:
an attribute without a matching parameter is reported as unsupported.
"""

import inspect
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from zooquant.errors import ARGUMENT_ERRORS, UnsupportedModelError, ZooError, log_cause
from zooquant.ir.builder import Builder
from zooquant.ir.plugin_files import get_converters

Converter = Callable[..., ir.Value | Sequence[ir.Value]]


@dataclass(frozen=True)
class SourceNode:
    name: str
    op_type: str
    inputs: Sequence[str]
    """Tensor names; empty for an absent input."""
    outputs: Sequence[str]
    attributes: Mapping[str, Any] = field(default_factory=dict)


class ConverterRegistry(UserDict[str, Converter]):
    """One format's converters by operator type. A converter with a `node` parameter receives the SourceNode.

    Lookups try the plugins of the model being read first; `data` holds only the built-in converters.
    """

    def __init__(self, format: str) -> None:
        super().__init__()
        self.format = format.lower()

    def __getitem__(self, op_type: str) -> Converter:
        return get_converters(self.format).get(op_type) or self.data[op_type]

    def __contains__(self, op_type: object) -> bool:
        return op_type in self.data or op_type in get_converters(self.format)

    def __iter__(self) -> Iterator[str]:
        return iter(self.data | get_converters(self.format))

    def register[Function: Converter](self, *op_types: str) -> Callable[[Function], Function]:
        def add_converter(converter: Function) -> Function:
            self.update(dict.fromkeys(op_types, converter))
            return converter

        return add_converter


def convert_nodes(
    builder: Builder, nodes: Iterable[SourceNode], operators: ConverterRegistry, values: dict[str, ir.Value]
) -> None:
    """Adds each node's outputs to `values` under their source names. Raises one error that lists all failed nodes."""
    errors, failed_tensors, unconsumed = [], set[str](), dict[str, None]()
    for node in nodes:
        for key in node.inputs:
            unconsumed.pop(key, None)
        unconsumed.update(dict.fromkeys(filter(None, node.outputs)))
        try:
            converter, keywords = _resolve_converter(node, operators)
            if failed_tensors.isdisjoint(node.inputs):
                _convert_node(builder, node, converter, keywords, values)
                continue
        except (ZooError, AttributeError, *ARGUMENT_ERRORS) as error:  # an absent input is None
            log_cause(f"node '{node.name}'", error)
            errors.append(f"node '{node.name}' ({node.op_type}): {error}")
        failed_tensors.update(key for key in node.outputs if key)
    if errors:
        raise UnsupportedModelError(errors, list(unconsumed))


def _resolve_converter(node: SourceNode, operators: ConverterRegistry) -> tuple[Converter, dict[str, Any]]:
    if node.op_type not in operators:
        raise ZooError("unsupported operator")
    parameters = inspect.signature(operators[node.op_type]).parameters
    has_var_keyword = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    if unknown := [f"'{key}'" for key in node.attributes if key not in parameters and not has_var_keyword]:
        raise ZooError(f"unsupported attribute {', '.join(unknown)}")
    return operators[node.op_type], {**node.attributes, **({"node": node} if "node" in parameters else {})}


def _convert_node(
    builder: Builder, node: SourceNode, converter: Converter, keywords: dict[str, Any], values: dict[str, ir.Value]
) -> None:
    if missing := [key for key in node.inputs if key and key not in values]:
        raise ZooError(f"no node produces its input '{missing[0]}'")
    builder.scope = node.name
    results = converter(builder, *(values[key] if key else None for key in node.inputs), **keywords)
    for key, value in zip(node.outputs, [results] if isinstance(results, ir.Value) else results, strict=False):
        if key:
            values[key] = builder.assign_name(value, key)
