"""The variations of the spec language. Each transforms a test case, with its data and expected outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from zooquant.data.signature import Array
from zooquant.data.specs.cases import Case, Operation, Tensor
from zooquant.data.specs.operands import Operand, with_type
from zooquant.errors import ARGUMENT_ERRORS, ZooError, wrap_parse_errors

Names = Mapping[Operand, str]
ACTIVATIONS = {"none": (-np.inf, np.inf), "relu": (0.0, np.inf), "relu1": (-1.0, 1.0), "relu6": (0.0, 6.0)}
"""In the order of their codes."""
LAYOUTS = {"nchw": (0, 3, 1, 2), "nhwc": (0, 2, 3, 1)}
QUANTIZED_TYPES = {"quant8": "TENSOR_QUANT8_ASYMM", "quant8_signed": "TENSOR_QUANT8_ASYMM_SIGNED"}
TYPE_LABELS = {
    "TENSOR_QUANT8_SYMM_PER_CHANNEL": "channelQuant8",
    **{kind: label for label, kind in QUANTIZED_TYPES.items()},
    "TENSOR_INT32": "int32",
    "TENSOR_FLOAT16": "float16",
}


class Variation:
    """The base class, and the identity variation."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name
        self.operands: dict[Operand, Any] = {}

    def Identify(self, operands: Mapping[Operand, Any] | Sequence[Operand]) -> Self:
        self.operands = dict(operands) if isinstance(operands, Mapping) else dict.fromkeys(operands)
        return self

    def get_label(self) -> str:
        """The suffix of the case name if `name` is None."""
        return ""

    def apply(self, case: Case, names: Names) -> Case | None:
        """Returns None if the variation does not apply to `case`."""
        changed = {}
        for operand, setting in self.operands.items():
            if operand not in names:
                raise ZooError(f"a variation names '{operand.name}', which the example's model does not use")
            key, tensor = names[operand], case.tensors[names[operand]]
            with wrap_parse_errors(f"operand '{key}'", *ARGUMENT_ERRORS):
                if tensor.subgraph:  # its setting is a variation of its own operands
                    changed[key] = replace(
                        tensor, subgraph=setting.apply(tensor.subgraph, operand.model.assign_names())
                    )
                else:
                    changed[key] = self.transform_tensor(tensor, setting)
        return case.with_tensors(changed)

    def transform_tensor(self, tensor: Tensor, setting: Any) -> Tensor:
        return tensor


class DataTypeConverter(Variation):
    def __init__(
        self, targetType: str | None = None, name: str | None = None, scale: float = 0, zeroPoint: int = 0
    ) -> None:
        super().__init__(name)
        self.target, self.scale, self.zero_point = targetType and targetType.lower(), scale, zeroPoint

    def get_label(self) -> str:
        kinds = {setting[0] for setting in self.operands.values() if isinstance(setting, Sequence)}
        return self.target or next((label for kind, label in TYPE_LABELS.items() if kind in kinds), "float32")

    def apply(self, case: Case, names: Names) -> Case | None:
        if self.operands or not self.target:
            return super().apply(case, names)
        settings: dict[str, tuple[Any, ...]]
        if self.target in QUANTIZED_TYPES:
            settings = {"TENSOR_FLOAT32": (QUANTIZED_TYPES[self.target], self.scale, self.zero_point)}
        else:
            settings = {f"{prefix}FLOAT32": (prefix + self.target.upper(),) for prefix in ("TENSOR_", "")}
        subgraphs = {k: replace(t, subgraph=self.apply(t.subgraph, {})) for k, t in case.tensors.items() if t.subgraph}
        return case.with_tensors(subgraphs).with_tensors(
            {k: self.transform_tensor(t, settings[t.type]) for k, t in case.tensors.items() if t.type in settings}
        )

    def transform_tensor(self, tensor: Tensor, setting: Any) -> Tensor:
        converted = with_type(tensor, *setting)
        if tensor.values is None:
            return converted
        steps = tensor.reshape_values().astype(np.float32) - tensor.zero_point
        return converted.with_values(_to_stored(steps * _get_scales(tensor), converted))


class RelaxedModeConverter(Variation):
    def __init__(self, isRelaxed: bool | str = True, name: str | None = None) -> None:
        super().__init__(name)
        self.relaxed = bool(isRelaxed)

    def get_label(self) -> str:
        return "relaxed" if self.relaxed else "float"

    def apply(self, case: Case, names: Names) -> Case:
        return replace(case, relaxed=self.relaxed)


class DataLayoutConverter(Variation):
    def __init__(self, targetLayout: str = "nchw", name: str | None = None) -> None:
        super().__init__(name)
        self.layout = targetLayout.lower()

    def get_label(self) -> str:
        return self.layout

    def transform_tensor(self, tensor: Tensor, setting: None) -> Tensor:
        order = LAYOUTS[self.layout]
        if tensor.type == "BOOL":
            return tensor.with_values(self.layout == "nchw")
        return (
            tensor.with_values(tensor.reshape_values()[list(order)])
            if tensor.dims == (4,)
            else _transpose_tensor(tensor, order)
        )


class AxisConverter(Variation):
    """Moves the axis `origin` of `rank` to `target`, then keeps only the first slice of the `dropped` axes."""

    def __init__(self, origin: int, target: int, rank: int, dropped: Sequence[int] = ()) -> None:
        super().__init__()
        self.order = [axis for axis in range(rank) if axis != origin]
        self.order.insert(target % rank, origin)
        self.kept = [axis for axis in range(rank) if axis not in dropped]
        self.axis, self.from_end = self.kept.index(target % rank), target < 0

    def get_label(self) -> str:
        return f"dim{len(self.kept)}_axis{self.axis}{'_neg' * self.from_end}"

    def transform_tensor(self, tensor: Tensor, setting: None) -> Tensor:
        if tensor.type == "INT32":
            return tensor.with_values(self.axis - len(self.kept) * self.from_end)
        tensor = _transpose_tensor(tensor, self.order)
        lower = replace(tensor, dims=tuple(tensor.dims[axis] for axis in self.kept))
        first = tuple(slice(None) if axis in self.kept else 0 for axis in range(len(self.order)))
        return lower if tensor.values is None else lower.with_values(tensor.reshape_values()[first])


class ActivationConverter(Variation):
    def __init__(self, act: str = "relu", name: str | None = None) -> None:
        super().__init__(name)
        self.activation = act.lower()

    def get_label(self) -> str:
        return self.activation

    def transform_tensor(self, tensor: Tensor, setting: None) -> Tensor:
        if tensor.type == "INT32":
            return tensor.with_values(list(ACTIVATIONS).index(self.activation))
        return tensor.with_values(
            tensor.reshape_values().clip(*_to_stored(np.array(ACTIVATIONS[self.activation]), tensor))
        )


class AllTensorsAsInputsConverter(Variation):
    def get_label(self) -> str:
        return "all_tensors_as_inputs"

    def apply(self, case: Case, names: Names) -> Case | None:
        inputs = {
            key: replace(tensor, role="input")
            for key, tensor in case.select_tensors("constant").items()
            if tensor.type.startswith("TENSOR") and tensor.values is not None
        }
        return case.with_tensors(inputs) if inputs and len(case.operations) == 1 else None


class AllInputsAsInternalCoverter(Variation):
    """Passes each input through an ADD of zero. The spelling is Android's."""

    role = "input"

    def get_label(self) -> str:
        return f"all_{self.role}s_as_internal"

    def apply(self, case: Case, names: Names) -> Case | None:
        tensors, added = dict[str, Tensor](), list[Operation]()
        for key in (key for operand, key in names.items() if operand.may_be_internal):
            tensor = case.tensors[key]
            addable = tensor.type.startswith(("TENSOR_FLOAT", "TENSOR_QUANT8_ASYMM")) and len(tensor.dims) <= 4
            if tensor.role == self.role and addable and tensor.reshape_values().size:
                outer, zero, code = f"{key}_new", f"{key}_zero", f"{key}_activation"
                tensors |= {
                    key: replace(tensor, role="internal", values=None),
                    outer: tensor,
                    zero: replace(tensor, role="constant", dims=(1,)).with_values(tensor.zero_point),
                    code: Tensor("constant", "INT32", ()).with_values(0),
                }
                source, result = (outer, key) if self.role == "input" else (key, outer)
                added.append(Operation("ADD", (source, zero, code), (result,)))
        if not added or len(case.operations) != 1:
            return None
        return replace(case.with_tensors(tensors), operations=(*case.operations, *added))


class AllOutputsAsInternalCoverter(AllInputsAsInternalCoverter):
    role = "output"


def as_variation(value: Any) -> Variation:
    """Accepts a `Variation`, a keyword, or a pair of a keyword and its operands."""
    if isinstance(value, Variation):
        return value
    keyword, operands = (value, ()) if isinstance(value, str) else value
    for kind, keywords in (
        (DataTypeConverter, ("float16", "int32", *QUANTIZED_TYPES)),
        (RelaxedModeConverter, ("relaxed",)),
        (DataLayoutConverter, LAYOUTS),
        (ActivationConverter, ACTIVATIONS),
    ):
        if keyword.lower() in keywords:
            return kind(keyword).Identify(operands)
    raise ZooError(f"unknown variation '{keyword}'")


def _transpose_tensor(tensor: Tensor, order: Sequence[int]) -> Tensor:
    if len(tensor.dims) != len(order):
        raise ZooError(f"the variation needs rank {len(order)}, not {len(tensor.dims)}")
    moved = replace(tensor, dims=tuple(tensor.dims[axis] for axis in order))
    return moved if tensor.values is None else moved.with_values(tensor.reshape_values().transpose(order))


def _get_scales(tensor: Tensor) -> Array | float:
    """A single scale is a Python float, so that float32 values stay float32. Ties depend on it."""
    return tensor.scales if tensor.channels else float(tensor.scales)


def _to_stored(real: Array, tensor: Tensor) -> Array:
    """Unlike a kernel, a variation adds the zero point before it rounds, half to even."""
    values = np.asarray(real / _get_scales(tensor) + tensor.zero_point)
    if tensor.dtype.kind == "f":
        return values
    limits = np.iinfo(tensor.dtype.name)
    return np.asarray(values.astype(np.float64).round().clip(limits.min + bool(tensor.channels), limits.max))
