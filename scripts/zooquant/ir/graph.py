"""Accessors for onnx_ir nodes and values."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array

OPSET = 21  # the newest opset in which onnxruntime has a kernel for each of its operators
IR_VERSION = 10
DOMAIN = "zooquant"
SOURCE_ORDER = "zooquant.source_order"
"""Metadata key of a value: the permutation, such as `0,2,3,1`, that restores its layout in the source."""


def create_graph() -> ir.Graph:
    return ir.Graph([], [], nodes=[], opset_imports={"": OPSET, DOMAIN: 1}, name="main")


def get_name(entity: ir.Value | ir.Node | None) -> str:
    return (entity.name or "") if entity is not None else ""


def describe(node: ir.Node) -> str:
    return f"node '{node.name or get_name(node.outputs[0])}' ({node.op_type})"


def get_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def get_constant(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None


def is_float(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == ir.DataType.FLOAT


def get_static_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    return value.shape.numpy() if value is not None and value.shape is not None and value.shape.is_static() else None


def get_rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def get_attributes(node: ir.Node) -> dict[str, Any]:
    return {key: attribute.value for key, attribute in node.attributes.items()}


def get_producer(value: ir.Value) -> ir.Node:
    """For a value that is known to be neither an input nor a constant."""
    producer = value.producer()
    assert producer
    return producer


def get_sole_consumer(value: ir.Value) -> ir.Node | None:
    """The only consumer of `value`; None if it has several, is a graph output, or is used in a subgraph."""
    consumers = value.consumers()
    is_exclusive = len(consumers) == 1 and not value.is_graph_output() and consumers[0].graph is value.graph
    return consumers[0] if is_exclusive else None


def is_only_copied(value: ir.Value) -> bool:
    """Whether only Identity nodes read `value`, so that no other operator depends on how it is stored."""
    return not value.is_graph_output() and all(node.op_type == "Identity" for node in value.consumers())


def get_subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [attribute.value for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]


def iter_inputs(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, and the outer-scope values that its subgraphs capture."""
    yield from (value for value in node.inputs if value is not None)
    for graph in get_subgraphs(node):
        yield from (value for inner in graph for value in iter_inputs(inner) if value.graph is not graph)


def get_clamp_range(node: ir.Node) -> tuple[float, float] | None:
    """The bounds of a Relu, or of a Clip with constant bounds; None for other nodes."""
    if node.op_type == "Relu":
        return 0.0, np.inf
    if node.op_type != "Clip" or not all(bound is None or is_constant(bound) for bound in node.inputs[1:]):
        return None
    low, high = get_constant(get_input(node, 1)), get_constant(get_input(node, 2))
    return -np.inf if low is None else float(low.item()), np.inf if high is None else float(high.item())


def to_source_layout(value: ir.Value, tensor: Array) -> Array:
    order = value.metadata_props.get(SOURCE_ORDER)
    return tensor.transpose([int(axis) for axis in order.split(",")]) if order else tensor


def get_axis_length(node: ir.Node) -> int:
    """The length of the first input along the attribute `axis`, by default the last; 0 if the shape is unknown."""
    shape = get_static_shape(node.inputs[0])
    return shape[get_attributes(node).get("axis", -1)] if shape else 0
