"""Operators that reduce, normalize or order a tensor along some axes."""

import math

from ai_edge_litert.schema_py_generated import TensorType

from zooquant.backends.tflite.builder import UnsupportedError, make_indices
from zooquant.backends.tflite.emitters.context import EmitContext, register_emitter
from zooquant.backends.tflite.layout import NHWC, View, move_axis_last

REDUCTIONS = {
    "GlobalAveragePool": "MEAN", "GlobalMaxPool": "REDUCE_MAX", "ReduceMax": "REDUCE_MAX", "ReduceMean": "MEAN",
    "ReduceMin": "REDUCE_MIN", "ReduceProd": "REDUCE_PROD", "ReduceSum": "SUM",
}  # fmt: skip


@register_emitter(*REDUCTIONS)
def emit_reduction(context: EmitContext) -> View:
    view, op_type, listed = context.get_view(0), context.node.op_type, context.get_parameter(1)
    rank, name = len(view.order), REDUCTIONS[op_type]
    axes = [*range(2 if op_type.startswith("Global") else 0, rank)]
    if listed is not None and listed.size:
        axes = (listed % rank).ravel().tolist()
    elif context.attributes.get("noop_with_empty_axes") or not rank:
        return View(context.builder.convert(view.tensor, context.output_type), view.order)
    count = math.prod(view.shape[axis] for axis in axes)
    if context.kernel and name in ("MEAN", "SUM") and count << context.kernel.inputs[0].bits > 2**31:
        raise UnsupportedError("the sum may overflow int32")
    keeps_rank = len(context.output_shape) == rank
    kept = [axis for axis in range(rank) if keeps_rank or axis not in axes]
    order = tuple(kept.index(axis) for axis in view.order if axis in kept)
    positions = make_indices(sorted(map(view.order.index, axes)))
    return context.add(name, [view.tensor, positions], order, keepDims=keeps_rank)


@register_emitter("Softmax", "LogSoftmax")
def emit_softmax(context: EmitContext) -> View:
    order = move_axis_last(context.get_view(0).order, context.attributes.get("axis", -1))
    if context.node.op_type == "LogSoftmax":
        return context.add("LOG_SOFTMAX", [context.read(0, order)], order)
    return context.add("SOFTMAX", [context.read(0, order)], order, beta=1.0)


@register_emitter("LRN")
def emit_local_response_normalization(context: EmitContext) -> View:
    attributes = {"alpha": 1e-4, "beta": 0.75, "bias": 1.0} | context.attributes
    size = int(attributes.pop("size"))
    if size % 2 == 0 or len(context.output_shape) != len(NHWC):
        raise UnsupportedError("the builtin operator takes rank 4 and an odd size")
    options = attributes | {"alpha": attributes["alpha"] / size, "radius": size // 2}
    return context.add("LOCAL_RESPONSE_NORMALIZATION", [context.read(0, NHWC)], NHWC, **options)


@register_emitter("ArgMax", "ArgMin")
def emit_arg_extremum(context: EmitContext) -> View:
    builder, name = context.builder, "ARG_MAX" if context.node.op_type == "ArgMax" else "ARG_MIN"
    assert context.node.inputs[0]
    view = context.get_stored_view(context.node.inputs[0])  # integers have the order of their real values
    view = view if builder.supports(name, view.tensor.dtype) else context.get_view(0)
    x, axis = view.tensor, context.attributes.get("axis", 0) % len(view.order)
    position = view.order.index(axis)
    if context.attributes.get("select_last_index"):
        raise UnsupportedError("the builtin operator selects the first index")
    shape = [*x.shape[:position], *x.shape[position + 1 :]]
    dtype = builder.target.index_dtype
    indices = builder.add(
        name, [x, make_indices([position])], shape, dtype, outputType=getattr(TensorType, dtype.upper())
    )
    result = View(builder.convert(indices, "int64"), tuple(a - (a > axis) for a in view.order if a != axis))
    return result.reshape(builder, context.output_shape)


@register_emitter("TopK")
def emit_top_k(context: EmitContext) -> list[View]:
    if not context.attributes.get("largest", 1):
        raise UnsupportedError("TOPK_V2 selects the largest values")
    order = move_axis_last(context.get_view(0).order, context.attributes.get("axis", -1))
    values, indices = context.builder.select_top_k(context.read(0, order), context.output_shape[order[-1]])
    return [View(values, order), View(context.builder.convert(indices, "int64"), order)]


@register_emitter("CumSum")
def emit_cumulative_sum(context: EmitContext) -> View:
    view, axis = context.get_view(0), context.require_parameter(1).item()
    position = make_indices(view.order.index(axis % len(view.order)))
    options = {key: bool(context.attributes.get(key)) for key in ("exclusive", "reverse")}
    return context.add("CUMSUM", [view.tensor, position], view.order, **options)
