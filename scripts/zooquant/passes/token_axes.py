"""Finds the axes along which an attention mask excludes padding.

Shapes cannot tell, since a sequence may be as long as a tensor is wide. The model runs twice with its last token
masked, and with two values for that token: the elements that change are padding.
"""

import re

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array, Tensors
from zooquant.errors import ZooError
from zooquant.ir.graph import get_name, get_static_shape, is_float
from zooquant.ir.padding import Padding
from zooquant.ir.runner import FloatRunner
from zooquant.ir.state import get_state_pairs

MASK_NAME, SEGMENT_NAME = (re.compile(pattern, re.IGNORECASE) for pattern in ("mask", "type|segment"))
MIN_VOCABULARY_SIZE = 8


class FindTokenAxesPass(ir.passes.InPlacePass):
    """Records nothing if a masked token changes the outputs for other tokens: it then counts like any other."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        masks = [value for value in graph.inputs if MASK_NAME.search(get_name(value))]
        shape = get_static_shape(masks[0]) if masks else None
        if not shape or len(shape) != 2 or shape[1] < 2 or get_state_pairs(graph):
            return ir.passes.PassResult(model, modified=False)
        mask_name = get_name(masks[0])
        values = [*graph.inputs, *(y for node in graph for y in node.outputs if is_float(y)), *graph.outputs]
        run = FloatRunner(graph, dict.fromkeys(get_name(value) for value in values if get_static_shape(value)))
        try:
            first, second = (run(_create_feeds(graph, mask_name, shape, factor)) for factor in (0, 1))
        except ZooError:  # the model needs meaningful inputs
            return ir.passes.PassResult(model, modified=False)
        axes = {key: _find_axes(~np.isclose(first[key], second[key], 1e-5, 1e-6, True), *shape) for key in first}
        if any(axes.get(get_name(value)) is None for value in graph.outputs):
            return ir.passes.PassResult(model, modified=False)
        Padding(mask_name, {key: found for key, found in axes.items() if found}).save(graph)
        return ir.passes.PassResult(model, modified=True)


def _create_feeds(graph: ir.Graph, mask_name: str, mask_shape: tuple[int, ...], last_factor: int) -> Tensors:
    feeds, random = {}, np.random.default_rng(0)
    for value in graph.inputs:
        assert value.dtype
        key, shape = get_name(value), get_static_shape(value) or ()
        count = 2 if SEGMENT_NAME.search(key) else MIN_VOCABULARY_SIZE
        feeds[key] = random.normal(size=shape) if is_float(value) else random.integers(1, count, shape)
        if key == mask_name:
            feeds[key] = np.broadcast_to(np.arange(shape[1]) < shape[1] - 1, shape)
        elif shape[:2] == mask_shape:
            feeds[key][:, -1] *= last_factor
        feeds[key] = np.asarray(feeds[key]).astype(value.dtype.numpy(), order="C")
    return feeds


def _find_axes(changed: Array, batch_size: int, token_count: int) -> list[int] | None:
    """None if elements changed outside the last index of those axes."""
    has_batch_axis = batch_size == 1 or len(changed) == batch_size
    candidates = [a for a in range(batch_size > 1, changed.ndim) if changed.shape[a] == token_count and has_batch_axis]

    def select(last_axis: int | None, other_axes: list[int]) -> Array:
        slices = dict.fromkeys(other_axes, slice(-1)) | {last_axis: slice(-1, None)}
        return changed[tuple(slices.get(axis, slice(None)) for axis in range(changed.ndim))]

    axes = [axis for axis in candidates if select(axis, candidates).any()]
    return None if select(None, axes).any() else axes
