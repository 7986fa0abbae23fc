"""Nearest and linear resizing.

Source coordinates come from running the float operator on a ramp of indices, so every coordinate
transformation and rounding mode is supported by construction.
"""

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.graph import get_attributes, get_static_shape, is_constant
from zooquant.ir.runner import apply_chain
from zooquant.simulator.conversions import create_requantizer, saturate
from zooquant.simulator.fixedpoint import shift_half_away
from zooquant.simulator.registry import Kernel, KernelContext, register_integer_operator

WEIGHT_BITS = 10


def has_fixed_coordinates(node: ir.Node) -> bool:
    attrs = get_attributes(node)
    crops = attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    is_static = all(get_static_shape(node.inputs[0]) or [0]) and all(
        v is None or is_constant(v) for v in node.inputs[1:]
    )
    return is_static and attrs.get("mode", "nearest") != "cubic" and not attrs.get("antialias") and not crops


@register_integer_operator("Resize", keeps_scale=True, accepts=has_fixed_coordinates)
def resize(context: KernelContext) -> Kernel:
    x, sources = context.inputs[0], compute_source_coordinates(context.node)
    convert = create_requantizer(x, context.output, context.target)

    def resize_nearest(values: Array, *_: Array) -> Array:
        for axis, source in sources.items():
            values = _gather(values, source.astype(np.intp), axis)
        return convert(values)

    def resize_linear(values: Array, *_: Array) -> Array:
        sums = values.astype(np.int64) - x.zero_point
        for axis, source in sources.items():
            lower, weight = np.divmod(np.round(source * 2.0**WEIGHT_BITS).astype(np.int64), 2**WEIGHT_BITS)
            weight = weight.reshape(-1, *[1] * (sums.ndim - axis - 1))
            upper = np.minimum(lower + 1, sums.shape[axis] - 1)
            sums = _gather(sums, lower, axis) * (2**WEIGHT_BITS - weight) + _gather(sums, upper, axis) * weight
        return convert(saturate(shift_half_away(sums, WEIGHT_BITS * len(sources)), x))

    return resize_nearest if context.attributes.get("mode", "nearest") == "nearest" else resize_linear


def compute_source_coordinates(node: ir.Node) -> dict[int, Array]:
    """For each axis that changes, the input coordinate of every output position."""
    shape, sources = get_static_shape(node.inputs[0]) or (), {}
    for axis, length in enumerate(shape):
        ramp = np.arange(length, dtype=np.float32)
        resized = apply_chain([node], np.broadcast_to(ramp.reshape(-1, *[1] * (len(shape) - axis - 1)), shape).copy())
        source = resized[tuple(slice(None) if other == axis else 0 for other in range(len(shape)))]
        if source.shape != ramp.shape or np.abs(source - ramp).max() > 2.0 ** -(WEIGHT_BITS + 1):
            sources[axis] = source.clip(0, length - 1)
    return sources


def _gather(x: Array, indices: Array, axis: int) -> Array:
    """Like `take`, but the axes keep their order in memory."""
    order = np.argsort([-stride for stride in x.strides], kind="stable")
    return x.transpose(order).take(indices, order.tolist().index(axis)).transpose(np.argsort(order))
