"""Regression data for a layer with weights: sampled output positions, and the input patch of each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array, Tensors
from zooquant.ir.graph import get_name, get_static_shape
from zooquant.ir.padding import Padding
from zooquant.ir.traits import CONVOLUTIONS
from zooquant.ir.weights import get_channel_axis
from zooquant.ir.windows import Window
from zooquant.quantization.parameters.scales import LOW_BIT_THRESHOLD, count_output_channels

ROWS_PER_COLUMN, MIN_ROW_COUNT, MAX_ROW_COUNT = 32, 2500, 4000
MAX_ROW_COUNT_LOW_BIT = 12000  # low-bit weights have more error to compensate, so more rows help
MAX_BYTES = 400e6
UNIFORM_WEIGHT_FRACTION = 0.01  # spread over all positions, since one gradient sample misses some important ones


@dataclass(frozen=True)
class Patches:
    """Float outputs of one layer for one batch, at sampled positions."""

    input_shape: tuple[int, ...]
    positions: tuple[Array, ...]
    """Indices along every axis of the output but the channels'."""
    outputs: Array
    """[position, channel]"""
    weights: Array
    """The regression weight of each position."""


class PatchSampler:
    """Samples each layer's outputs over `batch_count` batches, within `MAX_BYTES` in total."""

    def __init__(self, nodes: Mapping[ir.Node, int], batch_count: int, padding: Padding | None = None) -> None:
        """`nodes` maps each layer to the bit width of its weights."""
        channels, row_counts = {}, {}
        for node in nodes:
            shape, channels[node] = get_static_shape(node.inputs[1]) or (), count_output_channels(node)
            columns = math.prod(shape) // max(channels[node], 1)
            max_row_count = MAX_ROW_COUNT if nodes[node] >= LOW_BIT_THRESHOLD else MAX_ROW_COUNT_LOW_BIT
            row_counts[node] = int(np.clip(ROWS_PER_COLUMN * columns, MIN_ROW_COUNT, max_row_count))
            if output := get_static_shape(node.outputs[0]):
                row_counts[node] = min(row_counts[node], batch_count * math.prod(output) // max(channels[node], 1))
        fraction = min(1, MAX_BYTES / max(sum(4 * channels[node] * row_counts[node] for node in nodes), 1))
        self._counts = {node: math.ceil(row_counts[node] * fraction / batch_count) for node in nodes}
        self._random, self._padding = np.random.default_rng(0), padding or Padding()
        self.patches = {get_name(node): list[Patches]() for node in nodes}
        """By node name, one entry per batch."""

    def update(self, tensors: Tensors, gradients: Tensors | None) -> None:
        """With `gradients`, positions are weighted by their effect on the outputs; otherwise uniformly."""
        for node, count in self._counts.items():
            y = _get_channels_last_output(node, tensors)
            total = math.prod(y.shape[:-1])
            if gradients is None:
                selected = np.sort(self._random.choice(total, min(count, total), replace=False))
                weights = np.ones(len(selected))
            else:
                g = (
                    _get_channels_last_output(node, gradients)
                    if get_name(node.outputs[0]) in gradients
                    else np.zeros_like(y)
                )
                selected, weights = self._sample_by_priority(np.einsum("...c,...c->...", g, g).ravel(), count)
            key = get_name(node.outputs[0])
            if (valid := self._padding.find_valid_elements(key, tensors[key], tensors)) is not None:
                is_token = _get_channels_last_output(node, {key: valid})[..., 0].ravel()[selected]
                selected, weights = selected[is_token], weights[is_token]
            positions = np.unravel_index(selected, y.shape[:-1])
            self.patches[get_name(node)].append(
                Patches(tensors[get_name(node.inputs[0])].shape, positions, y[positions], weights)
            )

    def _sample_by_priority(self, effects: Array, count: int) -> tuple[Array, Array]:
        """Priority sampling: the weights of the selected positions are unbiased estimates for all."""
        effects = effects.astype(np.float64) + UNIFORM_WEIGHT_FRACTION * effects.sum() / max(len(effects), 1) + 1e-30
        if len(effects) <= count:
            return np.arange(len(effects)), effects
        priorities = effects / (1 - self._random.random(len(effects)))
        order = np.argpartition(-priorities, count)
        selected = np.sort(order[:count])
        return selected, np.maximum(effects[selected], priorities[order[count]])


def extract_patches(node: ir.Node, x: Array, positions: tuple[Array, ...], zero_point: int) -> Array:
    """[position, tap, channel]"""
    if node.op_type not in CONVOLUTIONS:
        return np.asarray(np.atleast_2d(x)[positions][:, None])
    window, sample = Window.from_node(node), positions[0]
    taps = np.indices(window.kernel).reshape(len(window.kernel), -1)
    sources, inside = [], np.ones((len(sample), taps.shape[1]), bool)
    for axis, length in enumerate(x.shape[2:]):
        position, offset = positions[1 + axis][:, None], taps[axis] * window.dilations[axis] - window.begins[axis]
        if node.op_type == "Conv":
            source = position * window.strides[axis] + offset
        else:
            source, remainder = np.divmod(position - offset, window.strides[axis])
            inside &= remainder == 0
        inside &= (source >= 0) & (source < length)
        sources.append(np.where(inside, source, 0))
    patches = np.moveaxis(x, 1, -1)[sample[:, None], *sources]
    patches[~inside] = zero_point
    return np.asarray(patches)


def _get_channels_last_output(node: ir.Node, tensors: Tensors) -> Array:
    return np.moveaxis(np.atleast_2d(tensors[get_name(node.outputs[0])]), get_channel_axis(node), -1)
