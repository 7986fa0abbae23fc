"""Partitions a graph into layers: which nodes have an integer kernel on the target, and which activations fuse."""

from collections.abc import Container

import onnx_ir as ir

from zooquant.ir.graph import DOMAIN, get_clamp_range, get_sole_consumer, is_constant, is_float
from zooquant.ir.postprocessing import find_postprocessing_nodes
from zooquant.lowering.backend import Backend
from zooquant.simulator.fusion import can_fuse
from zooquant.simulator.model import Layer
from zooquant.simulator.registry import INTEGER_OPERATORS, IntegerOperator


def partition_graph(graph: ir.Graph, backend: Backend, quantized_names: Container[str | None]) -> tuple[Layer, ...]:
    """An activation is fused into its producer, unless the tensor between them is in `quantized_names`."""
    layers, fused = [], set()
    host_nodes = {node for node in find_postprocessing_nodes(graph) if node.outputs[0].name not in quantized_names}
    for node in graph:
        if node in fused:
            continue
        operator = None if node in host_nodes else _find_integer_operator(node, backend)
        may_fuse = operator and operator.fuses_clamp and node.outputs[0].name not in quantized_names
        activation = get_sole_consumer(node.outputs[0]) if may_fuse else None
        if activation and can_fuse(activation) and backend.supports_fusion(node, activation):
            bounds = get_clamp_range(activation)
            layers.append(Layer(node, operator, activation, bounds and backend.get_fused_bounds(bounds)))
            fused.add(activation)
        else:
            layers.append(Layer(node, operator))
    return tuple(layers)


def _find_integer_operator(node: ir.Node, backend: Backend) -> IntegerOperator | None:
    operator, target = INTEGER_OPERATORS.get(node.op_type) if node.domain in ("", DOMAIN) else None, backend.target
    if operator is None or node.op_type in target.float_operators:
        return None
    layer = Layer(node, operator)
    if not set(layer.formats.values()) <= set(target.formats):
        return None
    if node.op_type in target.float_with_constant and any(map(is_constant, layer.operands)):
        return None
    on_floats = all(map(is_float, [*layer.operands, node.outputs[0]])) and not all(map(is_constant, layer.operands))
    return operator if on_floats and operator.accepts(node) and backend.supports_integer(node) else None
