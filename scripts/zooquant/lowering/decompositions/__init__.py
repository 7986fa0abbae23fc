"""Each operator that a runtime may lack, in terms of simpler ones that compute the same float function."""

from collections.abc import Sequence

import onnx_ir as ir

from zooquant.ir.builder import Builder
from zooquant.lowering.decompositions import elementwise, functions, layers, sampling
from zooquant.lowering.decompositions.registry import DECOMPOSITIONS

__all__ = ["elementwise", "layers", "sampling"]  # imported for their registrations


def decompose_node(builder: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
    """Adds the nodes that compute the outputs of `node`. None if it has no decomposition."""
    results = DECOMPOSITIONS.get(node.op_type, functions.inline_function)(builder, node)
    return [results] if isinstance(results, ir.Value) else results
