"""Pools and reductions."""

import math
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.windows import Window, has_explicit_padding
from zooquant.simulator.conversions import create_requantizer, saturate
from zooquant.simulator.kernels.pooling import compute_window_max, compute_window_sum, sum_over
from zooquant.simulator.kernels.rescaling import OutputStage, create_rescaler
from zooquant.simulator.registry import Kernel, KernelContext, register_integer_operator

MAX_WINDOW_SIZE = 2**15  # so that a sum of 16-bit values fits 32 bits


def _is_supported(node: ir.Node) -> bool:
    is_plain = has_explicit_padding(node) and len(node.outputs) == 1
    return is_plain and math.prod(Window.from_node(node).kernel) <= MAX_WINDOW_SIZE


@register_integer_operator("MaxPool", keeps_scale=True, accepts=_is_supported)
def max_pool(context: KernelContext) -> Kernel:
    window, convert = (
        Window.from_node(context.node),
        create_requantizer(context.inputs[0], context.output, context.target),
    )
    return lambda x: convert(compute_window_max(x, window))


@register_integer_operator("AveragePool", fuses_clamp=True, accepts=_is_supported)
def average_pool(context: KernelContext) -> Kernel:
    window, x, limits = Window.from_node(context.node), context.inputs[0], context.limits
    method, size = context.get_rescaling(), math.prod(window.kernel)

    @lru_cache(8)
    def factor(lengths: tuple[int, ...]) -> tuple[Array, Array]:
        return method.encode((x.scale,), context.output.scale * compute_divisors(context, lengths))

    def run(values: Array) -> Array:
        sums = compute_window_sum(values, window, x.zero_point) - size * x.zero_point
        return saturate(method.function(sums, *factor(values.shape[2:])), context.output, limits)

    return run


def compute_divisors(context: KernelContext, lengths: tuple[int, ...]) -> Array:
    """The divisor of each window of an AveragePool."""
    ones = np.ones((1, 1, *lengths), np.uint8)
    return compute_window_sum(
        ones, Window.from_node(context.node), context.attributes.get("count_include_pad", 0)
    ).clip(1)


@register_integer_operator("GlobalAveragePool", "ReduceMean", "ReduceSum")
def mean(context: KernelContext) -> Kernel:
    return build_sum_kernel(context, partial(create_mean_stage, context))


def create_mean_stage(context: KernelContext, count: int) -> OutputStage:
    """The output stage for a sum of `count` elements."""
    x, divisor = context.inputs[0], 1 if context.node.op_type == "ReduceSum" else max(count, 1)
    method = context.get_rescaling(wide=count * 2**x.bits > 2**31)
    return context.create_output_stage(method.function, *method.encode((x.scale,), context.output.scale * divisor))


def build_sum_kernel(context: KernelContext, create_stage: Callable[[int], OutputStage]) -> Kernel:
    """Sums over the reduced axes, and applies the output stage that `create_stage` returns for the element count."""
    get_rescaler = lru_cache(8)(
        lambda count: create_rescaler(create_stage(count), -count * context.inputs[0].zero_point)
    )

    def run(values: Array, axes: Array | None = None) -> Array:
        reduced, keepdims = get_reduced_axes(context, values, axes)
        result = get_rescaler(math.prod(values.shape[axis] for axis in reduced))(sum_over(values, reduced))
        return result if keepdims else result.squeeze(reduced)

    return run


@register_integer_operator("GlobalMaxPool", "ReduceMax", "ReduceMin", keeps_scale=True)
def max_or_min(context: KernelContext) -> Kernel:
    convert = create_requantizer(context.inputs[0], context.output, context.target)
    low, high = context.inputs[0].limits
    reduction, initial = (np.min, high) if context.node.op_type == "ReduceMin" else (np.max, low)

    def run(values: Array, axes: Array | None = None) -> Array:
        reduced, keepdims = get_reduced_axes(context, values, axes)
        extremes = np.asarray(reduction(values, reduced, keepdims=True, initial=initial))
        return convert(extremes if keepdims else extremes.squeeze(reduced))

    return run


def get_reduced_axes(context: KernelContext, values: Array, axes: Array | None) -> tuple[tuple[int, ...], bool]:
    """The reduced axes, and `keepdims`."""
    if context.node.op_type.startswith("Global"):
        return tuple(range(2, values.ndim)), True
    default_axes = () if context.attributes.get("noop_with_empty_axes") else range(values.ndim)
    reduced = axes.tolist() if axes is not None and axes.size else default_axes
    return tuple(reduced), bool(context.attributes.get("keepdims", 1))
