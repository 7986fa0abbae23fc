"""What the passes that unroll loops and recurrent layers have in common."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import DeduplicateHashedInitializersPass

from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_subgraphs
from zooquant.ir.weights import is_unrolled

MAX_UNROLLED_NODE_COUNT = 4096  # per source node; beyond it, quantization takes many minutes


class ShareUnrolledWeightsPass(ir.passes.InPlacePass):
    """Folding gives each iteration its own copy of the weights."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        if not is_unrolled(model.graph):
            return ir.passes.PassResult(model, modified=False)
        return DeduplicateHashedInitializersPass()(model)


def slice_step(builder: Builder, sequence: ir.Value, step: int, axis: int = 0) -> ir.Value:
    """Slice and Squeeze, since NPUs support them more widely than Gather."""
    axes = np.array([axis])
    if not sequence.shape or sequence.shape[axis] != 1:
        sequence = builder.op("Slice", sequence, np.array([step]), np.array([step + 1]), axes)
    return builder.op("Squeeze", sequence, axes)


def stack_steps(builder: Builder, steps: Sequence[ir.Value], axis: int = 0) -> ir.Value:
    slices = [builder.op("Unsqueeze", value, np.array([axis])) for value in steps]
    return builder.op("Concat", *slices, axis=axis) if len(slices) > 1 else slices[0]


def replace_outputs(builder: Builder, node: ir.Node, results: Sequence[ir.Value]) -> None:
    """Removes `node`. Its results are `results`, under the names of its outputs."""
    pairs = [(old, new) for old, new in zip(node.outputs, results, strict=False) if old.uses() or old.is_graph_output()]
    copies = [builder.op("Identity", new) for _, new in pairs]
    for (old, _), copy in zip(pairs, copies, strict=True):
        key, old.name = old.name, builder.make_unique_name(builder.scope)
        copy.name = key
        copy.metadata_props.update(old.metadata_props)
        old.replace_all_uses_with(copy, replace_graph_outputs=True)
    for inner in (inner for graph in get_subgraphs(node) for inner in graph.all_nodes()):
        inner.resize_inputs(0)  # releases the values of the outer graph
    builder.graph.remove(node, safe=True)
