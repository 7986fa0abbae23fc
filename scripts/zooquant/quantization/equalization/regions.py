"""Finds the tensors whose channels can be scaled without changing the float function."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, permutations

import numpy as np
import onnx_ir as ir

from zooquant.calibration.autodiff.loss import SEPARATE_TERMS_KEY
from zooquant.data.signature import Array
from zooquant.ir.graph import get_attributes, get_constant, get_input, get_rank, get_static_shape, is_constant
from zooquant.ir.traits import PERMUTATIONS, RESHAPES
from zooquant.ir.weights import get_channel_axis, get_group_count, has_tied_weights, has_weights, to_rows
from zooquant.quantization.parameters.scales import count_output_channels
from zooquant.quantization.plan import PrecisionPlan

ELEMENTWISE = ("Relu", "LeakyRelu", "PRelu", "Identity")
SPATIAL = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Resize", "ReduceMean", "ReduceMax")
GATE_LIMITS = {"HardSwish": 3.0, "Swish": 6.25}
"""The functions x * gate(x), each with the magnitude of x beyond which an 8-bit gate is constant."""
WIDENING = PERMUTATIONS | {"Add", "Concat", "LayerNormalization"}

type Axes = tuple[int, ...]
"""The channel axis of a tensor; or within attention, the axis of the heads and that of each head's channels."""


@dataclass(eq=False)
class Region:
    """Tensors whose channels must all take the same factors."""

    values: list[ir.Value]
    axes: dict[ir.Value, Axes]
    producers: list[ir.Node] = field(default_factory=list)
    consumers: list[ir.Node] = field(default_factory=list)
    gates: list[ir.Node] = field(default_factory=list)
    """Activation functions that the factors pass through once they are written as x * gate(x)."""
    entries: list[ir.Node] = field(default_factory=list)
    """Nodes whose output needs a Mul by the factors."""
    exits: list[tuple[ir.Node, int]] = field(default_factory=list)
    """Nodes and input indices that need a Mul by the inverse factors."""

    @property
    def adapter_count(self) -> int:
        return len(self.gates) + len(self.entries) + len(self.exits)

    @property
    def channel_count(self) -> int:
        """0 if it depends on the data."""
        if self.producers and has_weights(self.producers[0]):
            return count_output_channels(self.producers[0])
        shape = get_static_shape(self.values[0])
        return shape[self.axes[self.values[0]][0]] if shape else 0

    def get_grouped_weights(self, consumer: ir.Node) -> Array:
        """[group, row, channel, tap]"""
        rows, group_count = get_weight_rows(consumer), get_group_count(consumer)
        return rows.reshape(group_count, len(rows) // group_count, self.channel_count // group_count, -1)


def get_weight_rows(node: ir.Node) -> Array:
    weight = get_constant(node.inputs[1])
    assert weight is not None
    return to_rows(node, weight)


def find_regions(plan: PrecisionPlan) -> Iterator[Region]:
    """First those that need no further operators, then those with adapters if the target allows them."""
    visited: set[ir.Value] = set()
    for adapts in (False, True) if plan.target.adds_operators else (False,):
        for node in plan.graph:
            starts = [(node.outputs[0], _get_scalable_axis(node))]
            if adapts and has_weights(node) and (x := node.inputs[0]):
                starts.append((x, _get_channel_axis(node, x)))
            for start, axis in starts:
                if axis is None or start in visited or not get_rank(start):
                    continue
                region = Region([start], {start: (axis,)})
                # The loop appends to the list.
                is_closed = all(_extend_region(region, value, plan if adapts else None) for value in region.values)
                is_tied = any(map(has_tied_weights, (*region.producers, *region.consumers)))
                if is_closed and region.channel_count and not is_tied and plan.ranges.keys().isdisjoint(region.values):
                    visited.update(region.values)
                    yield region


def _extend_region(region: Region, value: ir.Value, plan: PrecisionPlan | None) -> bool:
    """Adds the producer and consumers of `value`. Returns False if one of them cannot be rescaled.

    With `plan`, an adapter may take the place of weights.
    """
    producer, axes = value.producer(), region.axes[value]
    if producer is None or value.is_graph_output():
        return False
    if (_get_scalable_axis(producer),) == axes:
        region.producers.append(producer)
    elif plan and _can_enter(plan, producer):
        region.entries.append(producer)
    elif not _join_node(region, producer, value, plan):
        return False
    for node, index in value.uses():
        if node.graph is not value.graph:
            return False
        if has_weights(node) and (_get_channel_axis(node, value),) == axes:
            region.consumers.append(node)
        elif plan and _can_exit(plan, node, value):
            region.exits.append((node, index))
        elif not _join_node(region, node, value, plan, index):
            return False
    return True


def _join_node(
    region: Region, node: ir.Node, value: ir.Value, plan: PrecisionPlan | None, index: int | None = None
) -> bool:
    """Adds the other tensors of `node` if factors pass through it. `value` is its input `index`, or its output."""
    axes, joined = region.axes[value], dict[ir.Value, Axes]()
    if node.op_type in (*RESHAPES, "Transpose", "MatMul"):
        operand = int(node.op_type == "MatMul")
        other = node.inputs[operand] if index is None else node.outputs[0]
        if other and index in (None, operand) and (other_axes := _map_axes(node, value, axes, other)):
            joined = {other: other_axes}
    elif len(axes) > 1:
        return False
    elif plan and _can_gate(plan, node, *axes):
        region.gates += [] if node in region.gates else [node]
        joined = dict.fromkeys(filter(None, (node.inputs[0], node.outputs[0])), axes)
    elif (indices := _get_scaled_inputs(node, *axes)) and index in (None, *indices):
        joined = dict.fromkeys(filter(None, (node.outputs[0], *(node.inputs[other] for other in indices))), axes)
    region.values += [other for other in joined if other not in region.axes]
    return bool(joined) and all(region.axes.setdefault(other, joined[other]) == joined[other] for other in joined)


def _map_axes(node: ir.Node, value: ir.Value, axes: Axes, other: ir.Value) -> Axes | None:
    """The axes of `other` that index the same channels as `axes` of `value`, on the other side of `node`."""
    shape, new_shape = get_static_shape(value), get_static_shape(other)
    if not shape or not new_shape:
        return None
    if node.op_type == "Transpose":
        order = list(get_attributes(node).get("perm", range(len(shape))[::-1]))
        return tuple(order.index(axis) if other is node.outputs[0] else order[axis] for axis in axes)
    if node.op_type == "MatMul":  # the columns of each matrix, as of the values of an attention head
        is_aligned = len(shape) == len(new_shape) > 1 and all(shape[axis] == new_shape[axis] for axis in axes)
        return axes if is_aligned and len(shape) - 2 not in axes else None
    # A reshape keeps the channels if the same count of elements precedes each axis, once adjacent axes are merged.
    candidates = chain.from_iterable(permutations(range(len(new_shape)), count) for count in (1, 2))
    return next((new for new in candidates if _list_spans(new_shape, new) == _list_spans(shape, axes)), None)


def _list_spans(shape: tuple[int, ...], axes: Axes) -> list[int]:
    """The element counts of the axes before and up to each of `axes`. Two consecutive axes form one span."""
    ends = [math.prod(shape[:end]) for axis in axes for end in (axis, axis + 1)]
    return ends[::3] if len(axes) == 2 and ends[1] == ends[2] else ends


def _get_bits(plan: PrecisionPlan, value: ir.Value | None) -> int | None:
    return plan.get_spec(value).bits if value and value in plan.groups else None


def _is_adaptable(plan: PrecisionPlan, node: ir.Node, value: ir.Value | None) -> bool:
    return node not in plan.host_nodes and _get_bits(plan, value) == 8 and not (value and plan.is_pinned(value))


def _can_gate(plan: PrecisionPlan, node: ir.Node, axis: int) -> bool:
    if node.op_type not in GATE_LIMITS or node.op_type in plan.target.wide_activations:
        return False
    if plan.target.max_gate_adapters.get(node.op_type) == 0:
        return False
    is_convolvable = axis == 1 and (get_rank(node.outputs[0]) or 0) in (3, 4)
    return is_convolvable and all(_is_adaptable(plan, node, value) for value in (node.inputs[0], node.outputs[0]))


def _can_enter(plan: PrecisionPlan, node: ir.Node) -> bool:
    is_narrowing = node.op_type == "Identity" and _get_bits(plan, node.inputs[0]) == 16
    return (is_narrowing or node.op_type in plan.target.wide_activations) and _is_adaptable(plan, node, node.outputs[0])


def _can_exit(plan: PrecisionPlan, node: ir.Node, value: ir.Value) -> bool:
    if SEPARATE_TERMS_KEY in node.metadata_props:  # the loss compares its inputs with the unscaled ones
        return False
    is_widening = node.op_type in WIDENING and _get_bits(plan, node.outputs[0]) == 16
    return (is_widening or node.op_type in plan.target.wide_activations) and _is_adaptable(plan, node, value)


def _get_channel_axis(node: ir.Node, value: ir.Value) -> int | None:
    dims = get_rank(value)
    return get_channel_axis(node) % dims if dims else None


def _get_scalable_axis(node: ir.Node) -> int | None:
    """The axis of the output along which a node's own constants scale it."""
    if node.op_type == "LayerNormalization" and len(node.outputs) == 1:
        channel_count = (get_static_shape(node.outputs[0]) or ())[-1:]
        is_supported = all(
            value is None or (is_constant(value) and get_static_shape(value) == channel_count)
            for value in node.inputs[1:]
        )
        return _get_channel_axis(node, node.outputs[0]) if is_supported and channel_count else None
    return _get_channel_axis(node, node.outputs[0]) if has_weights(node) else None


def _get_scaled_inputs(node: ir.Node, axis: int) -> tuple[int, ...]:
    """The indices of the inputs whose per-channel factors pass to the output unchanged."""
    op_type, input_shape, output_shape = (
        node.op_type,
        get_static_shape(get_input(node, 0)),
        get_static_shape(node.outputs[0]),
    )
    if (
        node.domain
        or len(node.outputs) > 1
        or not input_shape
        or not output_shape
        or input_shape[: axis + 1] != output_shape[: axis + 1]
    ):
        return ()
    if len(input_shape) <= axis:
        return ()
    if op_type in ("Add", "Sub"):
        return (0, 1) if input_shape == output_shape == get_static_shape(node.inputs[1]) else ()
    if op_type in SPATIAL:
        axes = get_constant(get_input(node, 1)) if op_type.startswith("Reduce") else np.array([2])
        is_supported = axes is not None and axes.size and (axes % len(input_shape) > 1).all()
        return (0,) if axis == 1 and is_supported and "extrapolation_value" not in get_attributes(node) else ()
    return (0,) if (op_type in ELEMENTWISE or op_type == "Mul") and len(input_shape) == len(output_shape) else ()
