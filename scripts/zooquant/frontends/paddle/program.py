"""The parsed form of protobuf and JSON programs."""

from dataclasses import dataclass, field

from zooquant.frontends.conversion import SourceNode

DTYPES = {
    0: "bool",
    1: "int16",
    2: "int32",
    3: "int64",
    4: "float16",
    5: "float32",
    6: "float64",
    20: "uint8",
    21: "int8",
}
"""NumPy dtype names by their enum value in protobuf programs and parameter files."""


@dataclass(frozen=True)
class Variable:
    dtype: str
    shape: list[int | None]

    @classmethod
    def from_dims(cls, dtype: str, dims: list[int]) -> Variable:
        return cls(dtype, [None if length < 0 else length for length in dims])


@dataclass
class Program:
    inputs: dict[str, Variable] = field(default_factory=dict)
    parameters: dict[str, Variable] = field(default_factory=dict)
    nodes: list[SourceNode] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
