"""Convolutions and matrix products."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.graph import get_static_shape
from zooquant.ir.weights import get_group_count, has_weights, to_rows
from zooquant.ir.windows import Window, has_explicit_padding
from zooquant.simulator.kernels.chunks import ChunkedConvolution, can_use_chunks
from zooquant.simulator.kernels.convolution import Convolution
from zooquant.simulator.kernels.jit import BYTE_DOT
from zooquant.simulator.kernels.matmul import MatrixProduct
from zooquant.simulator.kernels.winograd import Winograd, can_use_winograd
from zooquant.simulator.registry import Kernel, KernelContext, register_integer_operator


def _is_supported(node: ir.Node) -> bool:
    return has_weights(node) and has_explicit_padding(node) and min(node.attributes.get_ints("pads") or [0]) >= 0


@register_integer_operator("Conv", fuses_clamp=True, accepts=_is_supported)
def conv(context: KernelContext) -> Kernel:
    return _build_convolution(context, Window.from_node(context.node))


@register_integer_operator("ConvTranspose", fuses_clamp=True, accepts=_is_supported)
def conv_transpose(context: KernelContext) -> Kernel:
    """A convolution with the flipped kernel, over the input dilated with real zeros."""
    window, zero_point = Window.from_node(context.node), context.inputs[0].zero_point
    output_padding = context.attributes.get("output_padding") or [0] * len(window.kernel)
    full_pads = tuple(span - 1 for span in window.spans)
    ends = tuple(map(sum, zip(full_pads, output_padding, strict=True)))
    unit_stride_window = replace(window, strides=(1,) * len(full_pads), begins=full_pads, ends=ends)
    convolve = _build_convolution(context, unit_stride_window, flipped=True)
    input_positions = (slice(None), slice(None), *(slice(None, None, stride) for stride in window.strides))
    crop = (..., *(slice(begin, -end or None) for begin, end in zip(window.begins, window.ends, strict=True)))

    def run(x: Array, *_: Array) -> Array:
        lengths = [(length - 1) * stride + 1 for length, stride in zip(x.shape[2:], window.strides, strict=True)]
        dilated = np.full_like(x, zero_point, shape=(*x.shape[:2], *lengths))
        dilated[input_positions] = x
        return convolve(dilated)[crop]

    return run


@register_integer_operator("Gemm", "Linear", fuses_clamp=True, accepts=has_weights)
def linear(context: KernelContext) -> Kernel:
    convolve = _build_convolution(context, Window((), (), (), (), ()))

    def run(x: Array, *_: Array) -> Array:
        y = convolve(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]))
        return y.reshape(*x.shape[:-1], y.shape[1])

    return run


@register_integer_operator("MatMul", operand_count=2, fuses_clamp=True)
def mat_mul(context: KernelContext) -> Kernel:
    left, right = context.inputs
    method = context.get_rescaling(wide=max(left.bits, right.bits) > 8)
    factor = method.encode((left.scale, right.scale), context.output.scale)
    return MatrixProduct(left.zero_point, right.zero_point, context.create_output_stage(method.function, *factor))


def _build_convolution(context: KernelContext, window: Window, flipped: bool = False) -> Callable[..., Array]:
    x, y, weight = context.inputs[0], context.output, context.constants[1]
    rows = to_rows(context.node, weight.values).astype(np.int16) - np.int16(weight.zero_point)
    taps = rows.reshape(len(rows), -1, math.prod(window.kernel))[..., ::-1] if flipped else rows
    kernels = taps.reshape(len(rows), -1, *window.kernel)
    bias = context.constants[2].values if 2 in context.constants else np.zeros(len(rows), np.int32)
    method = context.get_rescaling(wide=x.bits > 8)
    factor = method.encode((x.scale, weight.scale), y.scale)
    output = context.create_output_stage(method.function, *factor)
    lengths, groups = (get_static_shape(context.node.inputs[0]) or ())[2:], get_group_count(context.node)
    # Winograd's operands are 16 bits wide, so it is no faster than 8-bit dot product instructions.
    if x.bits == 8 and not BYTE_DOT and can_use_winograd(kernels, groups, window, lengths):
        return Winograd(kernels, bias, window, x.dtype, x.zero_point, output)
    row_count = math.prod(get_static_shape(context.node.outputs[0]) or [len(rows)]) // len(rows)
    create_default = partial(Convolution, kernels, bias, groups, window, x.dtype, x.zero_point, output)
    if x.bits > 8 or not can_use_chunks(kernels, groups, window, row_count):
        return create_default()

    def create_faster(sample: Array) -> Callable[..., Array]:
        chunked = ChunkedConvolution(kernels, bias, window, x.zero_point, output, sample)
        return chunked if chunked.is_faster_on(sample) else create_default()

    return _DeferredKernel(create_faster)


class _DeferredKernel:
    """Creates a kernel from its first input, which may affect only the kernel's speed."""

    def __init__(self, create: Callable[[Array], Callable[..., Array]]) -> None:
        self._get_kernel = create

    def __call__(self, x: Array, *_: Array | None) -> Array:
        kernel = self._get_kernel(x)
        self._get_kernel = lambda _: kernel  # this also frees the unpacked weights
        return kernel(x)
