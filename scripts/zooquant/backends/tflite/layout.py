"""Tracks the axis order in which the file stores each IR tensor, so that only the necessary transposes are written.

The IR has channels first, and TFLite's convolutions have them last. An IR Transpose only changes a `View`. An
operator that needs a particular order asks for it, and all others keep the order that they receive.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from zooquant.backends.tflite.builder import GraphBuilder
from zooquant.backends.tflite.flatbuffer import Tensor
from zooquant.ir import traits
from zooquant.ir.graph import get_rank, is_constant

type Order = tuple[int, ...]
"""The IR axis at each position of the stored tensor."""

NHWC = (0, 2, 3, 1)
IMAGE_OPERATORS = traits.CHANNELS_FIRST | {"Resize", "MaxPoolMask", "Unpool"}
ORDER_PRESERVING = traits.LAYOUT_AGNOSTIC | {"Concat", "Pad", "Slice", "Softmax", "Split"}
MATRIX_OPERATORS = {"Transpose", "MatMul", "Linear", "LayerNormalization"}


@dataclass(frozen=True)
class View:
    tensor: Tensor
    order: Order

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> View:
        return cls(tensor, tuple(range(len(tensor.shape))))

    @property
    def shape(self) -> tuple[int, ...]:
        """In the IR's order."""
        return tuple(self.tensor.shape[self.order.index(axis)] for axis in range(len(self.order)))

    def transpose(self, permutation: Sequence[int]) -> View:
        return View(self.tensor, tuple(list(permutation).index(axis) for axis in self.order))

    def materialize(self, builder: GraphBuilder, order: Sequence[int]) -> Tensor:
        """The tensor in `order`. A longer `order` prepends axes of length 1, as broadcasting does."""
        extra = len(order) - len(self.order)
        current = [*range(extra), *(axis + extra for axis in self.order)]
        expanded = builder.reshape(self.tensor, (1,) * extra + self.tensor.shape)
        return builder.transpose(expanded, [current.index(axis) for axis in order])

    def reshape(self, builder: GraphBuilder, shape: Sequence[int]) -> View:
        """Transposes only if the reshape merges axes that are not adjacent in the stored order."""
        old_shape = self.shape
        groups = sorted(_match_axes(old_shape, shape), key=lambda group: min(map(self.order.index, group[0])))
        old_order, new_order = ([axis for group in groups for axis in group[side]] for side in (0, 1))
        tensor = self.materialize(builder, _add_unit_axes(old_order, len(old_shape)))
        order = _add_unit_axes(new_order, len(shape))
        return View(builder.reshape(tensor, [shape[axis] for axis in order]), order)


def get_channels_last_order(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def move_axis_last(order: Order, axis: int) -> Order:
    axis %= len(order)
    return (*(other for other in order if other != axis), axis)


def choose_interface_order(value: ir.Value, is_source_channels_last: bool) -> Order:
    """NHWC for a rank-4 input or output of a channels-first source, unless only matrix operators adjoin it."""
    rank = get_rank(value) or 0
    if rank != len(NHWC) or is_source_channels_last:
        return tuple(range(rank))
    op_types = _find_adjacent_op_types(value)
    return NHWC if op_types & IMAGE_OPERATORS or not op_types & MATRIX_OPERATORS else tuple(range(rank))


def _find_adjacent_op_types(start: ir.Value) -> set[str]:
    """The operators that bound the region in which `start` keeps its axis order."""
    values, op_types = {start: None}, set[str]()
    worklist = [start]
    while worklist:
        value = worklist.pop()
        for node in filter(None, (value.producer(), *value.consumers())):
            if node.op_type not in ORDER_PRESERVING:
                op_types.add(node.op_type)
                continue
            for other in (*node.inputs, *node.outputs):
                if other and other not in values and not is_constant(other) and get_rank(other) == len(NHWC):
                    values[other] = None
                    worklist.append(other)
    return op_types


def _match_axes(old_shape: Sequence[int], new_shape: Sequence[int]) -> Iterable[tuple[list[int], list[int]]]:
    """The smallest groups of old and of new axes that hold the same elements, without the axes of length 1."""
    shapes = old_shape, new_shape
    remaining = [[axis for axis, length in enumerate(shape) if length != 1] for shape in shapes]
    while remaining[0]:
        group, sizes = (list[int](), list[int]()), [1, 1]
        while not group[0] or sizes[0] != sizes[1]:
            side = int(sizes[0] > sizes[1])
            group[side].append(remaining[side].pop(0))
            sizes[side] *= shapes[side][group[side][-1]]
        yield group


def _add_unit_axes(order: list[int], rank: int) -> Order:
    """Completes `order` with the axes of length 1, preferably to the identity or to channels last."""
    for candidate in (tuple(range(rank)), get_channels_last_order(rank)):
        if [axis for axis in candidate if axis in order] == order:
            return candidate
    return (*(axis for axis in range(rank) if axis not in order), *order)
