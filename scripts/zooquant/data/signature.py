"""A model's inputs and outputs, for the steps that do not load the graph."""

from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from zooquant.settings import Settings

Array = NDArray[Any]
Tensors = dict[str, Array]


class InputQuantization(Settings):
    """The quantization parameters of a quantized source model's input."""

    dtype: str
    scale: float
    zero_point: int


class Input(Settings):
    name: str
    dtype: str
    shape: tuple[int, ...]
    channels_last: bool = False
    """Whether the source format's own layout is NHWC."""
    stored: InputQuantization | None = None

    def __str__(self) -> str:
        return f"input '{self.name}' ({self.dtype} {list(self.shape)})"

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))


StateOrigin = Literal["interface", "resource_variable", "variable_tensor"]
"""Whether the source has a state as an input and an output, or keeps it in one of TFLite's kinds of variables."""


class StateInput(Input):
    origin: StateOrigin = "interface"
    initial_values: list[float] | None = None
    """Real values in row-major order; None for zeros."""

    def create_initial_value(self) -> Array:
        if self.initial_values is None:
            return np.zeros(self.shape, self.dtype)
        return np.array(self.initial_values, self.dtype).reshape(self.shape)


class Signature(Settings):
    inputs: tuple[Input, ...]
    """The inputs that the data feeds."""
    outputs: tuple[str, ...]
    state: tuple[StateInput, ...] = ()
    """The inputs that the model's own outputs feed. With any, each sample is a sequence of steps."""

    def save(self, path: str | Path) -> None:
        Path(path).write_text(self.model_dump_json(indent=1), encoding="utf-8")

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return cls.model_validate_json(Path(path).read_bytes())
