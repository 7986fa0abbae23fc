"""The tensors that may be widened by default: those of the elementwise regions between multiply-accumulates."""

from collections.abc import Iterator

import onnx_ir as ir

from zooquant.ir import traits
from zooquant.ir.graph import get_name, is_constant, iter_inputs
from zooquant.ir.postprocessing import list_compared_tensors
from zooquant.ir.state import get_state_pairs
from zooquant.ir.weights import is_product
from zooquant.quantization.plan import PrecisionPlan

WELL_CONDITIONED = (
    traits.PERMUTATIONS | traits.SPATIAL_RESAMPLING | traits.POSITIVELY_HOMOGENEOUS | traits.SHAPE_QUERIES
    | {"Add", "BatchNormalization", "Clip", "Concat", "DepthToSpace", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LRN"}
    | {"Mish", "Mul", "Pad", "Sigmoid", "Slice", "SpaceToDepth", "Split", "Sub", "Swish", "Tanh"}
)  # fmt: skip
"""Between two 8-bit products, a chain of these loses little more than those products' own rounding."""


def list_candidates(plan: PrecisionPlan) -> list[str]:
    """In execution order. A plain CNN has none, unless elementwise layers compute its outputs."""
    graph, compared = plan.graph, set(list_compared_tensors(plan.graph))
    fixed = {value for value, precision in plan.find_max_precisions().items() if precision == "int8"}
    if not any(map(is_product, graph)):  # then the first layers take their role, so that some stay in integers
        first_layers = (layer for layer in plan.layers if any(value.is_graph_input() for value in layer.operands))
        fixed = {value for layer in first_layers for value in layer.tensors}
    state_names = {key for pair in get_state_pairs(graph) for key in (pair.input, pair.output)}
    fixed |= {value for value in (*graph.inputs, *graph.outputs) if value.name in state_names}
    candidates: set[ir.Value] = set()
    for nodes, values in _iter_regions(graph, fixed):
        if any(node.op_type not in WELL_CONDITIONED for node in nodes) or compared & set(map(get_name, values)):
            candidates |= values
    return [
        get_name(value)
        for value in plan.groups
        if value in candidates and value not in plan.formats and not plan.is_pinned(value)
    ]


def _iter_regions(graph: ir.Graph, boundary: set[ir.Value]) -> Iterator[tuple[list[ir.Node], set[ir.Value]]]:
    """The connected components of the graph without its products and `boundary`."""
    remaining = {node for node in graph if not is_product(node)}
    while remaining:
        nodes, values = [remaining.pop()], set[ir.Value]()
        for node in nodes:
            for value in (*iter_inputs(node), *node.outputs):
                if value not in boundary and not is_constant(value):
                    values.add(value)
                    nodes += (neighbors := remaining.intersection([value.producer(), *value.consumers()]))
                    remaining -= neighbors
        yield nodes, values
