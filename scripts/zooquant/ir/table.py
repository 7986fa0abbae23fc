"""The quantization table: which tensors are integers, and what their values mean."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.weights import from_rows, to_rows


@cache
def _get_limits(dtype: str) -> tuple[int, int]:
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


@dataclass(frozen=True)
class QuantizationParameters:
    """real = (integer - zero_point) * scale"""

    dtype: str
    scale: float
    """A float32 value, unless the target derives it from a threshold."""
    zero_point: int = 0

    @property
    def limits(self) -> tuple[int, int]:
        return _get_limits(self.dtype)

    @property
    def bits(self) -> int:
        return np.dtype(self.dtype).itemsize * 8

    def dequantize(self, values: Array) -> Array:
        real = np.subtract(values, self.zero_point, dtype=np.float32)
        real *= np.float32(self.scale)
        return np.asarray(real)


@dataclass(frozen=True, eq=False)
class QuantizedConstant:
    """A weight, bias or other constant operand as integers."""

    values: Array
    scale: Array
    """A float32 scalar, or for a weight or bias one value per output channel."""
    zero_point: int = 0

    @property
    def parameters(self) -> QuantizationParameters:
        return QuantizationParameters(self.values.dtype.name, float(self.scale.ravel()[0]), self.zero_point)

    def dequantize(self, node: ir.Node) -> Array:
        steps = self.values.astype(np.float64) - self.zero_point
        if self.scale.size == 1 or steps.ndim == 1:
            return np.asarray(steps * self.scale.squeeze(), np.float32)
        return from_rows(node, to_rows(node, steps) * self.scale[:, None], steps.shape).astype(np.float32)


@dataclass(frozen=True)
class QuantizationTable:
    activations: Mapping[str, QuantizationParameters]
    """By tensor name. An absent tensor is float, or is internal to a fused layer."""
    constants: Mapping[tuple[str, int], QuantizedConstant] = field(default_factory=dict)
    """By node name and input index, because nodes share constants but not scales."""
    notes: tuple[str, ...] = ()
    """Notes for the report on how the table was made."""
    float_nodes: tuple[str, ...] = ()
    """Nodes that run in float even if all their inputs and outputs are quantized."""
    thresholds: Mapping[str, float] = field(default_factory=dict)
    """For a compiler that takes thresholds instead of scales; includes float tensors."""

    def save(self, path: str | Path) -> None:
        header = {
            "activations": {key: vars(parameters) for key, parameters in self.activations.items()},
            "constants": [[*key, constant.zero_point] for key, constant in self.constants.items()],
            "notes": self.notes,
            "in_float": self.float_nodes,
            "thresholds": self.thresholds,
        }
        arrays: dict[str, Any] = {"header": np.array(json.dumps(header).encode())}
        for position, constant in enumerate(self.constants.values()):
            arrays |= {f"values{position}": constant.values, f"scale{position}": constant.scale}
        np.savez(path, **arrays)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        with np.load(path) as arrays:
            header = json.loads(arrays["header"].item())
            constants = {
                (node, index): QuantizedConstant(arrays[f"values{position}"], arrays[f"scale{position}"], zero_point)
                for position, (node, index, zero_point) in enumerate(header["constants"])
            }
        activations = {key: QuantizationParameters(**fields) for key, fields in header["activations"].items()}
        return cls(activations, constants, tuple(header["notes"]), tuple(header["in_float"]), header["thresholds"])
