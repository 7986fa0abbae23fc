"""Padding: the positions of a token sequence that an attention mask excludes. No range or metric counts them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array, Tensors

PADDING_KEY = "zooquant.padding"
"""Metadata key of a graph: the fields of its `Padding` as JSON."""


@dataclass(frozen=True)
class Padding:
    """The default is that of a model without an attention mask, and changes nothing."""

    mask_input: str = ""
    token_axes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """By tensor name, the axes that run along the token sequence."""

    @classmethod
    def from_graph(cls, graph: ir.Graph) -> Padding:
        return cls(**json.loads(graph.metadata_props.get(PADDING_KEY, "{}")))

    def save(self, graph: ir.Graph) -> None:
        graph.metadata_props[PADDING_KEY] = json.dumps(vars(self))

    def find_valid_elements(self, key: str, tensor: Array, feeds: Mapping[str, Array]) -> Array | None:
        """A Boolean array of the shape of `tensor`, which may be a trimmed batch; None if it has no padding."""
        if key not in self.token_axes or (mask := feeds[self.mask_input] != 0).all():
            return None
        mask, valid = mask[: len(tensor)], np.True_
        for axis in self.token_axes[key]:
            shape = [len(mask), *[1] * (tensor.ndim - 1)]
            shape[axis] = mask.shape[1]
            valid = valid & mask.reshape(shape)
        return np.broadcast_to(valid, tensor.shape)

    def select_valid_values(self, key: str, tensor: Array, feeds: Tensors) -> Array:
        """As a vector."""
        valid = self.find_valid_elements(key, tensor, feeds)
        return tensor.ravel() if valid is None else tensor[valid]

    def fill(self, key: str, tensor: Array, feeds: Tensors, value: float) -> Array:
        """A float `tensor` with `value` in its padding."""
        valid = self.find_valid_elements(key, tensor, feeds)
        return tensor if valid is None or tensor.dtype.kind != "f" else np.where(valid, tensor, value)

    def strip(self, tensors: Tensors, feeds: Tensors) -> Tensors:
        """One sample's tensors, shortened to its tokens."""
        stripped = dict(tensors)
        for key in tensors.keys() & self.token_axes.keys():
            for axis in self.token_axes[key]:
                stripped[key] = stripped[key].compress(feeds[self.mask_input][0] != 0, axis)
        return stripped
