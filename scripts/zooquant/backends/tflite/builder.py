"""Adds the builtin operators that a runtime has to a graph, with the data movement that emitters share."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zooquant.backends.tflite import TfliteTarget
from zooquant.backends.tflite.flatbuffer import Operator, Tensor, TensorType
from zooquant.ir.windows import Window

MAX_PORTABLE_RANK = 4  # every runtime slices and transposes tensors of this rank
COMPARISONS = {"EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"}
TYPED_BY_INPUT = COMPARISONS | {"ARG_MAX", "ARG_MIN", "CAST", "DEQUANTIZE", "NON_MAX_SUPPRESSION_V4"}
"""The target lists these under the type of their input, and all other operators under that of their output."""


class UnsupportedError(Exception):
    """The runtime cannot compute a layer in this form."""


class GraphBuilder:
    def __init__(self, target: TfliteTarget) -> None:
        self.target = target
        self.operators: list[Operator] = []
        self._transposes: dict[tuple[Tensor, tuple[int, ...]], Tensor] = {}

    def supports(self, name: str, dtype: str) -> bool:
        return self.narrow_type(dtype) in self.target.builtins.get(name, "").split()

    def supports_padding(self, name: str, window: Window) -> bool:
        """Whether operator `name` may have SAME padding. Otherwise emitters pad explicitly."""
        return True

    def supports_transposed_window(self, window: Window, input_height: int) -> bool:
        """Whether TRANSPOSE_CONV may have these strides. Otherwise its emitter inserts zeros, and convolves."""
        return True

    def narrow_type(self, tensor_type: TensorType) -> TensorType:
        return self.target.index_dtype if tensor_type == "int64" else tensor_type

    def add(
        self, name: str, inputs: Sequence[Tensor | None], shape: Sequence[int], result_type: TensorType, **options: Any
    ) -> Tensor:
        result = Tensor(tuple(shape), self.narrow_type(result_type))
        return self.add_operator(Operator(name, inputs, [result], options))[0]

    def add_operator(self, operator: Operator) -> Sequence[Tensor]:
        if not operator.is_custom:
            typed = operator.inputs[0] if operator.name in TYPED_BY_INPUT else operator.outputs[0]
            rank = max(len(tensor.shape) for tensor in (*operator.inputs, *operator.outputs) if tensor)
            assert typed
            if not self.supports(operator.name, typed.dtype):
                raise UnsupportedError(f"{operator.name} has no {typed.dtype} kernel")
            if rank > self.target.max_ranks.get(operator.name, rank):
                raise UnsupportedError(f"{operator.name} has no kernel for rank {rank}")
        for tensor in operator.outputs:
            tensor.producer = operator
        self.operators.append(operator)
        return operator.outputs

    def list_live_operators(self, outputs: Sequence[Tensor]) -> list[Operator]:
        """Layout changes and abandoned emissions leave operators that no output needs."""
        needed: set[Tensor | None] = {*outputs}
        live = []
        for operator in reversed(self.operators):
            if needed.intersection(operator.outputs):
                needed.update(operator.inputs)
                live.append(operator)
        return live[::-1]

    def combine(self, name: str, *operands: Tensor | ArrayLike) -> Tensor:
        """An elementwise operator on tensors that are not quantized. Numbers take the last tensor's type."""
        dtype = [operand for operand in operands if isinstance(operand, Tensor)][-1].dtype
        tensors = [x if isinstance(x, Tensor) else make_constant(x, dtype) for x in operands]
        shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
        return self.add(name, tensors, shape, "bool" if name in COMPARISONS else dtype)

    def select_top_k(self, x: Tensor, count: int) -> Sequence[Tensor]:
        """The largest values along the last axis, and their indices. Equal values keep their order."""
        shape = (*x.shape[:-1], count)
        outputs = [Tensor(shape, x.type), Tensor(shape, "int32")]
        return self.add_operator(Operator("TOPK_V2", [x, make_indices(count)], outputs))

    def convert(self, x: Tensor, result_type: TensorType) -> Tensor:
        """Quantizes, dequantizes, requantizes or casts."""
        if x.type == self.narrow_type(result_type):
            return x
        name = "QUANTIZE" if not isinstance(result_type, str) else "DEQUANTIZE" if x.parameters else "CAST"
        return self.add(name, [x], x.shape, result_type)

    def copy(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return self.add("RESHAPE", [x, make_indices(shape)], shape, x.type)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if x.shape == tuple(shape):
            return x
        if x.data is not None:
            return make_constant(x.data.reshape(shape), x.type)
        source = skip_reshapes(x)
        return source if source.shape == tuple(shape) else self.copy(source, shape)

    def transpose(self, x: Tensor, permutation: Sequence[int]) -> Tensor:
        shape, key = [x.shape[axis] for axis in permutation], (x, tuple(permutation))
        moved = [axis for axis in permutation if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        if x.data is not None:
            return make_constant(x.data.transpose(permutation), x.type)
        if key not in self._transposes:
            if len(shape) > MAX_PORTABLE_RANK:
                x, permutation = self._merge_adjacent_axes(x, moved)
            result = self.add("TRANSPOSE", [x, make_indices(permutation)], [x.shape[i] for i in permutation], x.type)
            self._transposes[key] = self.reshape(result, shape)
        return self._transposes[key]

    def slice(self, x: Tensor, axis_ranges: dict[int, range]) -> Tensor:
        ranges = [axis_ranges.get(axis, range(length)) for axis, length in enumerate(x.shape)]
        sliced_axes = [axis for axis, length in enumerate(x.shape) if ranges[axis] != range(length)]
        if not sliced_axes:
            return x
        if not all(ranges):
            raise UnsupportedError("the slice is empty")
        if len(x.shape) > MAX_PORTABLE_RANK:
            for axis in sliced_axes:
                before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
                part = self.slice(self.reshape(x, [math.prod(before), length, math.prod(after)]), {1: ranges[axis]})
                x = self.reshape(part, [*before, len(ranges[axis]), *after])
            return x
        shape, starts = list(map(len, ranges)), make_indices([indices[0] for indices in ranges])
        if all(indices.step == 1 for indices in ranges):
            return self.add("SLICE", [x, starts, make_indices(shape)], shape, x.type)
        stops = [indices[-1] + (1 if indices.step > 0 else -1) for indices in ranges]
        inputs = [x, starts, make_indices(stops), make_indices([indices.step for indices in ranges])]
        # A stop of -1 would count from the end.
        end_mask = sum(1 << axis for axis, stop in enumerate(stops) if stop < 0)
        return self.add("STRIDED_SLICE", inputs, shape, x.type, endMask=end_mask)

    def pad(self, x: Tensor, axis_pads: dict[int, tuple[int, int]], fill: float | None = None) -> Tensor:
        """`fill` is a stored value, by default real zero. Negative pads crop."""
        kept = {axis: range(-min(a, 0), x.shape[axis] + min(b, 0)) for axis, (a, b) in axis_pads.items()}
        x = self.slice(x, kept)
        pads = np.array([axis_pads.get(axis, (0, 0)) for axis in range(len(x.shape))]).clip(0)
        if not pads.any():
            return x
        shape = (x.shape + pads.sum(1)).tolist()
        if fill is None or fill == (x.parameters.zero_point if x.parameters else 0):
            return self.add("PAD", [x, make_indices(pads)], shape, x.type)
        return self.add("PADV2", [x, make_indices(pads), make_constant(fill, x.type)], shape, x.type)

    def gather(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        shape = [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]
        return self.add("GATHER", [x, indices], shape, x.type, axis=axis)

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        limit = self.target.max_concatenation_inputs or len(parts)
        if len(parts) > limit:
            groups = [parts[start : start + limit] for start in range(0, len(parts), limit)]
            return self.concatenate([self.concatenate(group, axis) for group in groups], axis)
        shape = [*parts[0].shape[:axis], sum(part.shape[axis] for part in parts), *parts[0].shape[axis + 1 :]]
        return parts[0] if len(parts) == 1 else self.add("CONCATENATION", parts, shape, parts[0].type, axis=axis)

    def clamp(self, x: Tensor, low: float | None, high: float | None) -> Tensor:
        """The bounds are stored values."""
        for name, bound in (("MAXIMUM", low), ("MINIMUM", high)):
            if bound is not None:
                x = self.add(name, [x, make_constant(np.full([1] * len(x.shape), bound), x.type)], x.shape, x.type)
        return x

    def _merge_adjacent_axes(self, x: Tensor, moved: list[int]) -> tuple[Tensor, list[int]]:
        """An equivalent transposition of the lowest rank. `moved` omits the axes of length 1."""
        runs, ascending = [[moved[0]]], sorted(moved)
        for axis in moved[1:]:
            if ascending.index(axis) == ascending.index(runs[-1][-1]) + 1:
                runs[-1].append(axis)
            else:
                runs.append([axis])
        merged = self.reshape(x, [math.prod(x.shape[axis] for axis in run) for run in sorted(runs)])
        return merged, [sorted(runs).index(run) for run in runs]


def make_constant(values: Any, tensor_type: TensorType) -> Tensor:
    data = np.asarray(values, tensor_type if isinstance(tensor_type, str) else tensor_type.dtype, order="C")
    return Tensor(data.shape, tensor_type, data)


def make_indices(values: Any) -> Tensor:
    return make_constant(values, "int32")


def skip_reshapes(x: Tensor) -> Tensor:
    """The first tensor that has the buffer of `x`."""
    while x.producer and x.producer.name == "RESHAPE" and (source := x.producer.inputs[0]):
        x = source
    return x
