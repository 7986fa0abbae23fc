"""Gathers and scatters. Computed indices wrap around, so that no input makes the runtime fail."""

import math

import numpy as np

from zooquant.backends.tflite.builder import GraphBuilder, UnsupportedError, make_indices
from zooquant.backends.tflite.emitters.context import EmitContext, register_emitter
from zooquant.backends.tflite.flatbuffer import Tensor
from zooquant.backends.tflite.layout import View


@register_emitter("Gather")
def emit_gather(context: EmitContext) -> View:
    builder, view = context.builder, context.get_view(0)
    axis = context.attributes.get("axis", 0) % len(view.order)
    indices, position = _wrap_indices(builder, context.read(1), view.shape[axis]), view.order.index(axis)
    if indices.data is not None and indices.data.size == 1:  # NPUs slice, but do not gather
        first = int(indices.data.item())
        sliced = View(builder.slice(view.tensor, {position: range(first, first + 1)}), view.order)
        return sliced.reshape(builder, context.output_shape)
    index_axes, shift = range(axis, axis + len(indices.shape)), len(indices.shape) - 1
    order = [new for old in view.order for new in (index_axes if old == axis else [old + shift * (old > axis)])]
    return View(builder.gather(view.tensor, indices, position), tuple(order))


@register_emitter("GatherElements")
def emit_gather_elements(context: EmitContext) -> View:
    builder, x = context.builder, context.read(0)
    axis = context.attributes.get("axis", 0) % len(x.shape)
    indices, coordinates = _wrap_indices(builder, context.read(1), x.shape[axis]), np.indices(context.output_shape)
    coordinates[axis] = 0
    offsets = builder.combine("MUL", indices, math.prod(x.shape[axis + 1 :]))
    flat_indices = builder.combine("ADD", offsets, np.ravel_multi_index(tuple(coordinates), x.shape))
    return View.from_tensor(builder.gather(builder.reshape(x, [x.size]), flat_indices, 0))


@register_emitter("GatherND")
def emit_gather_nd(context: EmitContext) -> View:
    if context.attributes.get("batch_dims"):
        raise UnsupportedError("GATHER_ND has no batch axes")
    x, indices = context.read(0), context.read(1)
    wrapped = _wrap_indices(context.builder, indices, x.shape[: indices.shape[-1]])
    return context.add("GATHER_ND", [x, wrapped], tuple(range(len(context.output_shape))))


@register_emitter("ScatterND")
def emit_scatter_nd(context: EmitContext) -> View:
    """With constant indices, a gather from the data followed by the updates."""
    if context.attributes.get("reduction", "none") != "none":
        raise UnsupportedError("no builtin operator scatters with a reduction")
    builder, indices, x, updates = context.builder, context.require_parameter(1), context.read(0), context.read(2)
    sources = np.arange(size := x.size).reshape(x.shape)
    sources[*np.moveaxis(indices, -1, 0)] = size + np.arange(updates.size).reshape(updates.shape)
    joined = builder.concatenate([builder.reshape(part, [part.size]) for part in (x, updates)], 0)
    return View.from_tensor(builder.gather(joined, make_indices(sources), 0))


def _wrap_indices(builder: GraphBuilder, indices: Tensor, lengths: int | tuple[int, ...]) -> Tensor:
    """As non-negative int32."""
    if indices.data is not None:
        return make_indices(indices.data % lengths)
    indices = builder.convert(indices, "int32")
    moduli = make_indices(np.array(lengths, ndmin=1))
    rows = builder.reshape(indices, [indices.size // moduli.shape[0], *moduli.shape])
    return builder.reshape(builder.combine("FLOOR_MOD", rows, moduli), indices.shape)
