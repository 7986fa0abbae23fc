"""The operators that ONNX lacks. Each module in this package registers some with `define`."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from zooquant.ir.graph import DOMAIN, OPSET, get_subgraphs

FLOAT, INT32 = ir.DataType.FLOAT, ir.DataType.INT32
TensorType = tuple[ir.DataType | None, ir.Shape | Sequence[Any] | None]
"""An element type and a shape, in which None is a data-dependent dimension."""


@dataclass(frozen=True)
class Operator:
    types: Callable[[ir.Node], list[TensorType]]
    function: onnx.FunctionProto | None
    kernel: Callable[..., Any] | None


OPERATORS: dict[str, Operator] = {}


def infer_from_input(node: ir.Node) -> list[TensorType]:
    assert node.inputs[0] is not None
    return [(node.inputs[0].dtype, node.inputs[0].shape)]


def define(
    name: str,
    types: Callable[[ir.Node], list[TensorType]] = infer_from_input,
    *,
    body: str | None = None,
    kernel: Callable[..., Any] | None = None,
) -> None:
    """Give a `body` in ONNX text where there is one, so that any runtime can run the operator.

    Otherwise give a `kernel`: a function of arrays (None for an absent input), with the
    attributes as keywords, that returns an array or a tuple of them.
    """
    header = f'<domain: "{DOMAIN}", opset_import: ["": {OPSET}]>'
    OPERATORS[name] = Operator(types, onnx.parser.parse_function(f"{header} {name} {body}") if body else None, kernel)


def find(node: ir.Node) -> Operator | None:
    return OPERATORS.get(node.op_type) if node.domain == DOMAIN else None


def collect_functions(nodes: Iterable[ir.Node]) -> list[onnx.FunctionProto]:
    """The function bodies that a model with `nodes` must include."""
    used = {node.op_type: operator.function for node in _iter_nested_nodes(nodes) if (operator := find(node))}
    return [function for function in used.values() if function]


def _iter_nested_nodes(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    for node in nodes:
        yield node
        for graph in get_subgraphs(node):
            yield from _iter_nested_nodes(graph)


for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
