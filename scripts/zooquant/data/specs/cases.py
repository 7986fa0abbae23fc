"""The test cases of a spec: each is a model with its input data and expected outputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from zooquant.data.signature import Array
from zooquant.errors import ZooError, format_suggestion

DTYPES = {
    "FLOAT32": "float32", "FLOAT16": "float16", "INT32": "int32", "UINT32": "uint32", "BOOL": "bool",
    "TENSOR_FLOAT32": "float32", "TENSOR_FLOAT16": "float16", "TENSOR_INT32": "int32", "TENSOR_BOOL8": "bool",
    "TENSOR_QUANT8_ASYMM": "uint8", "TENSOR_QUANT8_ASYMM_SIGNED": "int8", "TENSOR_QUANT8_SYMM": "int8",
    "TENSOR_QUANT8_SYMM_PER_CHANNEL": "int8", "TENSOR_QUANT16_ASYMM": "uint16", "TENSOR_QUANT16_SYMM": "int16",
    "SUBGRAPH": "uint32",
}  # fmt: skip

Role = Literal["input", "output", "ignored", "constant", "internal"]


@dataclass(frozen=True)
class SymmPerChannelQuantParams:
    channelDim: int
    scales: Sequence[float]
    hide: bool = False


@dataclass(frozen=True, eq=False)
class Tensor:
    """An operand in one case."""

    role: Role
    type: str
    dims: tuple[int, ...]
    """The declared shape, where 0 means an empty axis or an unknown dimension."""
    scale: float = 0
    zero_point: int = 0
    channels: SymmPerChannelQuantParams | None = None
    values: Array | None = None
    """The spec's values without dequantization, flattened, in float64. None for an omitted operand."""
    subgraph: Case | None = None
    """The model that an operand of type SUBGRAPH refers to."""

    def __post_init__(self) -> None:
        if self.type not in DTYPES:
            raise ZooError(f"unknown operand type '{self.type}'{format_suggestion(str(self.type), DTYPES)}")

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return np.dtype(DTYPES[self.type])

    @property
    def is_quantized(self) -> bool:
        return "QUANT" in self.type

    @property
    def scales(self) -> Array:
        """Per-tensor or per-channel scales, shaped for broadcasting; 1 if the operand has none."""
        if self.channels is None:
            return np.array(self.scale or 1, np.float64)
        shape = [-1 if axis == self.channels.channelDim else 1 for axis in range(len(self.dims))]
        return np.array(self.channels.scales, np.float64).reshape(shape)

    def reshape_values(self) -> Array:
        """Reshapes `values` to `dims`. A single dimension of 0 is inferred from the number of values."""
        if self.values is None:
            raise ZooError("it has no values")
        count, known = self.values.size, math.prod(filter(None, self.dims))
        if count and self.dims.count(0) == 1 and count % known == 0:
            return self.values.reshape([length or -1 for length in self.dims])
        if count != math.prod(self.dims):
            raise ZooError(f"{count} values do not fit the shape {list(self.dims)}")
        return self.values.reshape(self.dims)

    def get_stored_values(self) -> Array:
        values = self.reshape_values()
        if self.dtype.kind in "iu":
            limits = np.iinfo(self.dtype.name)
            if (out_of_range := values[~((values >= limits.min) & (values <= limits.max))]).size:
                raise ZooError(f"{out_of_range[0]:g} is not a value of {self.type}")
        with np.errstate(over="ignore"):
            return values.astype(self.dtype)

    def get_real_values(self) -> Array:
        """The values as graph inputs: dequantized float32, except for indices and booleans."""
        if self.is_quantized:
            return np.asarray(
                np.subtract(self.get_stored_values(), self.zero_point, dtype="f4") * self.scales.astype("f4")
            )
        return self.get_stored_values().astype(np.float32) if self.dtype.kind == "f" else self.get_stored_values()

    def with_values(self, values: Array | float) -> Self:
        return replace(self, values=np.asarray(values, np.float64).ravel())


@dataclass(frozen=True)
class Operation:
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Case:
    name: str
    operations: tuple[Operation, ...]
    tensors: Mapping[str, Tensor]
    """By name, in the order of first use."""
    relaxed: bool = False
    """Whether float32 may be computed with the precision of float16."""
    must_fail: bool = False
    distribution_tolerance: float | None = None
    """For RANDOM_MULTINOMIAL: the largest difference between a class's frequency and its probability."""

    @property
    def is_quantized(self) -> bool:
        return any(
            each.is_quantized or (each.subgraph and each.subgraph.is_quantized) for each in self.tensors.values()
        )

    @property
    def op_types(self) -> set[str]:
        """Including those of its subgraphs."""
        nested = (tensor.subgraph.op_types for tensor in self.tensors.values() if tensor.subgraph)
        return {operation.op_type for operation in self.operations}.union(*nested)

    def with_prefix(self, prefix: str) -> Self:
        """Renames every operand."""
        operations = tuple(
            Operation(each.op_type, *(tuple(prefix + key for key in keys) for keys in (each.inputs, each.outputs)))
            for each in self.operations
        )
        return replace(self, operations=operations, tensors={prefix + key: each for key, each in self.tensors.items()})

    def select_tensors(self, *roles: Role) -> dict[str, Tensor]:
        return {key: tensor for key, tensor in self.tensors.items() if tensor.role in roles}

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Self:
        return replace(self, tensors={**self.tensors, **tensors})
