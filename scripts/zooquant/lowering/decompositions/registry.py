"""How a decomposition is registered."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from zooquant.ir.builder import Builder

type Decomposition = Callable[[Builder, ir.Node], ir.Value | Sequence[ir.Value] | None]
"""Returns None if it does not cover the node's attributes."""

DECOMPOSITIONS: dict[str, Decomposition] = {}


def register_decomposition[Function: Decomposition](*op_types: str) -> Callable[[Function], Function]:
    def register(decomposition: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(op_types, decomposition))
        return decomposition

    return register
