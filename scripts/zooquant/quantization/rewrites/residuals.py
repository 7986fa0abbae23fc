"""Keeps the residual stream of a transformer in 16 bits, while every multiply-accumulate reads 8."""

import onnx_ir as ir

from zooquant.ir import traits
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_name
from zooquant.ir.precision import mark_wide
from zooquant.ir.weights import is_product
from zooquant.quantization.candidates import Candidate, StepContext
from zooquant.quantization.plan import PrecisionPlan
from zooquant.quantization.range_selection import HistogramRanges

STREAM_OPERATORS = traits.PERMUTATIONS | {"Add", "Concat", "Gather", "Slice"}


def widen_residual_streams(context: StepContext) -> PrecisionPlan:
    """Runs before the steps, since they profile the tensors of one plan."""
    plan = context.split.plan
    names = set(map(get_name, _find_stream_tensors(plan)))
    if not (names and plan.target.adds_operators and context.is_tuning):
        return plan
    candidate = Candidate(plan, HistogramRanges(plan.statistics, context.method))
    builder = Builder(graph := plan.graph.clone())
    for value in [value for node in graph for value in node.outputs if value.name in names]:
        mark_wide(value)
        _copy_for_products(builder, value)
    widened = candidate.with_plan(plan.with_graph(graph))
    return context.select_better(candidate, widened, f"{len(names)} tensors of residual streams in 16 bits").plan


def _find_stream_tensors(plan: PrecisionPlan) -> list[ir.Value]:
    """The 8-bit inputs of layer norms, and the terms that they are sums of."""
    pending = [node.inputs[0] for node in plan.graph if node.op_type == "LayerNormalization"]
    matches: dict[ir.Value, None] = {}
    while pending:
        value = pending.pop()
        if not value or value in matches or value not in plan.groups or not (producer := value.producer()):
            continue
        if producer.op_type in STREAM_OPERATORS:
            pending += producer.inputs
        elif producer.op_type != "LayerNormalization" and not is_product(producer):
            continue
        matches[value] = None
    return [value for value in matches if plan.get_spec(value).bits == 8 and not value.is_graph_output()]


def _copy_for_products(builder: Builder, value: ir.Value) -> None:
    """The multiply-accumulates that read `value` share one 8-bit copy of it."""
    if uses := [(node, index) for node, index in value.uses() if is_product(node) and node.graph is builder.graph]:
        builder.before, builder.scope = min((node for node, _ in uses), key=builder.graph.index), get_name(value)
        copy = builder.op("Identity", value)
        for node, index in uses:
            node.replace_input_with(index, copy)
