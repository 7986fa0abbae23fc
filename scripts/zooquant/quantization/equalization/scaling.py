"""Applies per-channel factors to the producers' weights, and their inverses to the consumers' weights.

This is cross-layer equalization for convolutional networks, and SmoothQuant's scaling after a layer norm.
"""

import json
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_constant, get_input, get_name, get_rank, get_static_shape
from zooquant.ir.weights import from_rows, to_rows
from zooquant.passes import drop_unused
from zooquant.quantization.equalization.regions import Axes, Region

CHANNEL_FACTORS_KEY = "zooquant.channel_factors"
"""Metadata of an equalized value."""


def rescale_channels(graph: ir.Graph, regions: Sequence[Region], factors: Mapping[str, Array]) -> None:
    """`graph` is the one that the regions were found in, or a clone of it. `factors` are by tensor."""
    builder, nodes = Builder(graph), {get_name(node): node for node in graph}
    values = {get_name(value): value for node in graph for value in node.outputs}

    def scale_constant(node: ir.Node, index: int, factor: Array) -> None:
        if (old := get_constant(get_input(node, index))) is not None:
            new = from_rows(node, to_rows(node, old) * factor, old.shape) if old.ndim > 1 else old * factor.ravel()
            builder.scope = get_name(node)
            node.replace_input_with(
                index, builder.constant(new.astype(np.float32))
            )  # other nodes may share the old constant

    for region in regions:
        for value in region.values:
            shaped = _align_factors(factors[get_name(value)], value, region.axes[value])
            values[get_name(value)].metadata_props[CHANNEL_FACTORS_KEY] = json.dumps(shaped.tolist())
        for producer in region.producers:
            for index in (1, 2):
                scale_constant(nodes[get_name(producer)], index, factors[get_name(producer.outputs[0])][:, None])
        for consumer in region.consumers:
            group_count, rows, _, taps = region.get_grouped_weights(consumer).shape
            by_group = (1 / factors[get_name(consumer.inputs[0])]).reshape(group_count, -1)
            scale_constant(nodes[get_name(consumer)], 1, by_group.repeat(rows, 0).repeat(taps, 1))
    drop_unused(graph)


def _align_factors(factors: Array, value: ir.Value, axes: Axes) -> Array:
    """Reshapes `factors` to broadcast along `axes` of `value`."""
    lengths = [(get_static_shape(value) or ())[axis] for axis in axes[:-1]]
    first = min(axes)
    padded = factors.reshape(*lengths, -1, *[1] * ((get_rank(value) or 0) - first - len(axes)))
    return np.moveaxis(padded, range(len(axes)), [axis - first for axis in axes])


def get_channel_factors(graph: ir.Graph) -> dict[str, Array]:
    """The per-channel ratio of each equalized tensor to the source model's tensor."""
    equalized = (value for node in graph for value in node.outputs if CHANNEL_FACTORS_KEY in value.metadata_props)
    return {
        get_name(value): np.array(json.loads(value.metadata_props[CHANNEL_FACTORS_KEY]), np.float32)
        for value in equalized
    }
