"""Writes an operator that Vela would leave to the CPU as others that the NPU runs, with the same integer results."""

import math
from collections.abc import Sequence

import numpy as np
from ai_edge_litert.schema_py_generated import Padding

from zooquant.backends.ethos_u import EthosTarget
from zooquant.backends.tflite.builder import UnsupportedError, make_constant, make_indices, skip_reshapes
from zooquant.backends.tflite.emitters.data_movement import compute_nearest_indices
from zooquant.backends.tflite.flatbuffer import Operator, Tensor
from zooquant.backends.tflite_micro.builder import MicroBuilder, gather_by_slicing
from zooquant.ir.table import QuantizationParameters
from zooquant.ir.windows import Window

MAX_U55_STRIDE = 3
MAX_PADDED_AVERAGE_KERNEL = 8
MAX_MEAN_LENGTH = 4095
MAX_SOFTMAX_ROW_COUNT = 2**16 - 1


class EthosBuilder(MicroBuilder):
    target: EthosTarget

    def supports_padding(self, name: str, window: Window) -> bool:
        if name == "AVERAGE_POOL_2D" and max(window.kernel) > MAX_PADDED_AVERAGE_KERNEL:
            return False
        return self.target.is_u85 or max(window.strides) <= MAX_U55_STRIDE

    def supports_transposed_window(self, window: Window, input_height: int) -> bool:
        is_row = window.strides == (1, 2) and window.kernel[0] == input_height == 1
        has_gaps = any(length < stride for length, stride in zip(window.kernel, window.strides, strict=True))
        return (is_row or window.strides in ((1, 1), (2, 2))) and not has_gaps

    def add_operator(self, operator: Operator) -> Sequence[Tensor]:
        inputs, rewrite = list(filter(None, operator.inputs)), REWRITES.get(operator.name)
        applies = not operator.is_custom and (inputs[0].parameters or operator.name == "ARG_MAX")
        if rewrite and applies and (y := rewrite(self, operator, *inputs)):
            return [y]
        return super().add_operator(operator)


def _rewrite_mean(builder: EthosBuilder, operator: Operator, *inputs: Tensor) -> Tensor | None:
    """The NPU averages over the height and width of one image."""
    (x, listed), y = inputs, operator.outputs[0]
    assert listed.data is not None
    axes, rank, count = listed.data.tolist(), len(x.shape), x.size // y.size
    if rank <= 4 and max(x.shape[axis] for axis in axes) <= MAX_MEAN_LENGTH:
        batch, *image = (1,) * (4 - rank) + x.shape
        if batch == 1 and (rank - 1 not in axes or 1 in image):
            return None
    outer = math.prod(x.shape[: axes[0]])
    if axes != [*range(axes[0], axes[-1] + 1)] or count > MAX_MEAN_LENGTH:
        x, outer = builder.transpose(x, [*axes, *(axis for axis in range(rank) if axis not in axes)]), 1
    width = max(divisor for divisor in range(1, min(count, MAX_MEAN_LENGTH) + 1) if count % divisor == 0)
    if count // width > MAX_MEAN_LENGTH:
        return None
    image_tensor = builder.reshape(x, [1, outer * count // width, width, y.size // outer])
    reduced = make_indices([2] if count == width else [1, 2])
    result = builder.add("MEAN", [image_tensor, reduced], [1, outer, 1, y.size // outer], y.type, keepDims=True)
    return builder.reshape(result, y.shape)


def _rewrite_padded_input(builder: EthosBuilder, operator: Operator, *inputs: Tensor) -> Tensor | None:
    """Vela merges a PAD into a window whose stride U55 then cannot take, and fails. So borders are concatenated."""
    x, y, options = inputs[0], operator.outputs[0], operator.options
    pad = skip_reshapes(x).producer
    if builder.target.is_u85 or max(options["strideH"], options["strideW"]) <= MAX_U55_STRIDE:
        return None
    if not pad or pad.name not in ("PAD", "PADV2") or not x.parameters:
        return None
    padded, widths, *fill = filter(None, pad.inputs)
    value = fill[0].data if fill else x.parameters.zero_point
    for axis, lengths in enumerate(np.asarray(widths.data).tolist()):
        shapes = [[*padded.shape[:axis], length, *padded.shape[axis + 1 :]] for length in lengths]
        before, after = (make_constant(np.full(shape, value), x.type) for shape in shapes)
        padded = builder.concatenate([part for part in (before, padded, after) if part.size], axis)
    return builder.add(operator.name, [builder.reshape(padded, x.shape), *inputs[1:]], y.shape, y.type, **options)


def _rewrite_convolution(builder: EthosBuilder, operator: Operator, *inputs: Tensor) -> Tensor | None:
    """U55 computes a depthwise or dilated convolution at every position, and then selects from the results."""
    options, x, weights, y = operator.options, inputs[0], inputs[1], operator.outputs[0]
    strides, dilations = (
        (options["strideH"], options["strideW"]),
        (options["dilationHFactor"], options["dilationWFactor"]),
    )
    if builder.target.is_u85 or max(strides) <= MAX_U55_STRIDE or (operator.name, dilations) == ("CONV_2D", (1, 1)):
        return _rewrite_padded_input(builder, operator, *inputs)
    assert options["padding"] == Padding.VALID
    lengths = [x.shape[axis] - (weights.shape[axis] - 1) * dilations[axis - 1] for axis in (1, 2)]
    dense_options = {**options, "strideH": 1, "strideW": 1}
    dense = builder.add(operator.name, operator.inputs, [y.shape[0], *lengths, y.shape[3]], y.type, **dense_options)
    return builder.slice(dense, {axis + 1: range(0, lengths[axis], strides[axis]) for axis in (0, 1)})


def _rewrite_strided_slice(builder: EthosBuilder, operator: Operator, *inputs: Tensor) -> Tensor | None:
    """The NPU steps forward, along the height and width."""
    x, y = inputs[0], operator.outputs[0]
    starts, _, steps = (np.asarray(tensor.data).tolist() for tensor in inputs[1:])
    if min(steps) > 0 and all(step == 1 for step in (*steps[:-3], steps[-1])):
        return None
    for axis, (start, step, length) in enumerate(zip(starts, steps, y.shape, strict=True)):
        indices, before, after = range(start, start + step * length, step), x.shape[:axis], x.shape[axis + 1 :]
        if step < 0:
            x = builder.gather(x, make_indices(indices), axis)
        elif length < x.shape[axis]:
            image = builder.reshape(x, [1, math.prod(before), x.shape[axis], math.prod(after)])
            x = builder.reshape(builder.slice(image, {2: indices}), [*before, length, *after])
    return x


def _has_resize_factor(builder: EthosBuilder, operator: Operator, x: Tensor) -> bool:
    inset, y = int(operator.options["alignCorners"]), operator.outputs[0]
    if x.shape[1:3] in ((1, 1), y.shape[1:3]):
        return True
    factors = {(b - inset) / max(a - inset, 1) for a, b in zip(x.shape[1:3], y.shape[1:3], strict=True) if a * b > 1}
    if builder.target.is_u85:
        return operator.name != "RESIZE_BILINEAR" or all(f >= 1 and math.log2(f) % 1 == 0 for f in factors)
    is_half_pixel = operator.name == "RESIZE_BILINEAR" and operator.options["halfPixelCenters"]
    return factors in ([{2}] if is_half_pixel else [{2}, {4}, {8}])


def _rewrite_nearest_resize(builder: EthosBuilder, operator: Operator, *inputs: Tensor) -> Tensor | None:
    """An integer factor repeats elements, and any other selects rows and columns."""
    x, y = inputs[0], operator.outputs[0]
    modes = operator.options["alignCorners"], operator.options["halfPixelCenters"]
    if _has_resize_factor(builder, operator, x):
        return None
    for axis in (2, 1):
        before, factor, after = x.shape[: axis + 1], y.shape[axis] // x.shape[axis], x.shape[axis + 1 :]
        sources = compute_nearest_indices(x.shape[axis], y.shape[axis], *modes)
        if not np.array_equal(sources, np.arange(x.shape[axis]).repeat(factor)):
            x = builder.gather(x, make_indices(sources), axis)
        elif factor > 1:
            rows = builder.reshape(x, [1, math.prod(before), 1, math.prod(after)])
            shape = [1, math.prod(before), factor, math.prod(after)]
            repeated = builder.add("TILE", [rows, make_indices([1, 1, factor, 1])], shape, x.type)
            x = builder.reshape(repeated, [*before[:-1], y.shape[axis], *after])
    return x


def _check_bilinear_resize(builder: EthosBuilder, operator: Operator, *inputs: Tensor) -> None:
    if inputs[0].dtype == "int16" and not _has_resize_factor(builder, operator, inputs[0]):
        raise UnsupportedError("the NPU lacks the scale factor, and TensorFlow Lite Micro the type int16")


def _rewrite_prelu(builder: EthosBuilder, operator: Operator, *inputs: Tensor) -> Tensor | None:
    """Vela fails on int16. One term of relu(x) + slope * min(x, 0) is always 0, so the sum adds no rounding."""
    (x, slope), y = inputs, operator.outputs[0]
    if x.dtype != "int16" or not slope.parameters:
        return None
    wide = QuantizationParameters("int16", slope.parameters.scale)
    steps = None if slope.data is None else slope.data.astype(np.int16) - slope.parameters.zero_point
    slope = builder.convert(slope, wide) if steps is None else make_constant(steps, wide)
    negative = builder.add("MUL", [builder.clamp(x, None, 0), slope], y.shape, y.type, fusedActivationFunction=0)
    positive = builder.add("RELU", [x], x.shape, y.type)
    return builder.add("ADD", [positive, negative], y.shape, y.type, potScaleInt16=False)


def _rewrite_arg_max(builder: EthosBuilder, operator: Operator, *inputs: Tensor) -> Tensor | None:
    """The NPU searches the last axis. Vela fails on a float ARG_MAX, but leaves ARG_MIN to the CPU."""
    (x, listed), y = inputs, operator.outputs[0]
    axis, rank = np.asarray(listed.data).item(), len(x.shape)
    if x.type == "float32":
        return builder.add("ARG_MIN", [builder.combine("NEG", x), listed], y.shape, y.type, **operator.options)
    if axis == rank - 1:
        return None
    moved = builder.transpose(x, [*range(axis), *range(axis + 1, rank), axis])
    return builder.add("ARG_MAX", [moved, make_indices([rank - 1])], y.shape, y.type, **operator.options)


def _rewrite_softmax(builder: EthosBuilder, operator: Operator, *inputs: Tensor) -> Tensor | None:
    x, y = inputs[0], operator.outputs[0]
    if math.prod(x.shape[-3:-1]) <= MAX_SOFTMAX_ROW_COUNT:
        return None
    rows, parts = builder.reshape(x, [1, 1, x.size // x.shape[-1], x.shape[-1]]), []
    for start in range(0, rows.shape[2], MAX_SOFTMAX_ROW_COUNT):
        part = builder.slice(rows, {2: range(rows.shape[2])[start : start + MAX_SOFTMAX_ROW_COUNT]})
        parts.append(builder.add("SOFTMAX", [part], part.shape, y.type, **operator.options))
    return builder.reshape(builder.concatenate(parts, 2), y.shape)


REWRITES = {
    "ARG_MAX": _rewrite_arg_max,
    "AVERAGE_POOL_2D": _rewrite_padded_input,
    "CONV_2D": _rewrite_convolution,
    "DEPTHWISE_CONV_2D": _rewrite_convolution,
    "GATHER": gather_by_slicing,
    "MAX_POOL_2D": _rewrite_padded_input,
    "MEAN": _rewrite_mean,
    "PRELU": _rewrite_prelu,
    "RESIZE_BILINEAR": _check_bilinear_resize,
    "RESIZE_NEAREST_NEIGHBOR": _rewrite_nearest_resize,
    "SOFTMAX": _rewrite_softmax,
    "STRIDED_SLICE": _rewrite_strided_slice,
}
