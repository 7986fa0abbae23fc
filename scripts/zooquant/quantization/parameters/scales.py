"""Scales, zero points and integer constants for given ranges."""

import numpy as np
import onnx_ir as ir

from zooquant.calibration.ranges import Range
from zooquant.data.signature import Array
from zooquant.errors import ZooError
from zooquant.ir.graph import describe, get_constant, get_input, get_static_shape
from zooquant.ir.table import QuantizationParameters, QuantizedConstant
from zooquant.ir.weights import from_rows, get_group_count, to_rows
from zooquant.simulator.conversions import quantize
from zooquant.targets import Activations, Target, Weights

LOW_BIT_THRESHOLD = 7  # weights with fewer bits get clipping and extra refinement
MIN_SCALE = 2.0**-40  # products of a few scales stay normal in float32


def compute_activation_parameters(value_range: Range, spec: Activations) -> QuantizationParameters:
    qmin, qmax = QuantizationParameters(spec.dtype, 1).limits
    low, high = min(value_range[0], 0), max(value_range[1], 0)
    if low == high:  # an all-zero tensor; a small scale preserves the next layer's bias
        high = 2**-10
    if spec.symmetric:
        middle = (qmin + qmax + 1) // 2
        return QuantizationParameters(spec.dtype, _round_to_float32(max(-low, high) / (qmax - middle)), middle)
    scale = _round_to_float32((high - low) / (qmax - qmin))
    return QuantizationParameters(spec.dtype, scale, min(round(qmin - low / scale), qmax))


def compute_fixed_parameters(value_range: Range, spec: Activations) -> QuantizationParameters:
    """For the half-open `value_range`, so that the scale can be a power of two."""
    qmin, qmax = QuantizationParameters(spec.dtype, 1).limits
    low, high = (
        (-max(-value_range[0], value_range[1]), max(-value_range[0], value_range[1])) if spec.symmetric else value_range
    )
    scale = _round_to_float32((high - low) / (qmax - qmin + 1))
    return QuantizationParameters(spec.dtype, scale, min(round(qmin - low / scale), qmax))


def quantize_operand(
    values: Array, spec: Activations, target: Target, fixed_parameters: QuantizationParameters | None = None
) -> QuantizedConstant:
    """Quantizes a constant operand, as of an Add, like an activation."""
    finite = values[np.isfinite(values)]
    parameters = fixed_parameters or compute_activation_parameters(
        (float(finite.min(initial=0)), float(finite.max(initial=0))), spec
    )
    return QuantizedConstant(
        quantize(values, parameters, target), np.array(parameters.scale, np.float32), parameters.zero_point
    )


def quantize_weight_and_bias(
    node: ir.Node, x: QuantizationParameters, y: QuantizationParameters, spec: Weights
) -> dict[int, QuantizedConstant]:
    """A layer's symmetric weight and its bias, by input index."""
    weight, bias = get_constant(node.inputs[1]), get_constant(get_input(node, 2))
    assert weight is not None
    if not np.isfinite(weight).all() or (bias is not None and not np.isfinite(bias).all()):
        raise ZooError(f"{describe(node)}: its weights hold NaN or infinity")
    rows, qmax = to_rows(node, weight), 2 ** (spec.bits - 1) - 1
    scale = compute_weight_scale(rows, bias, x, y, spec)
    per_row = np.resize(scale, len(rows))
    values = from_rows(node, round_rows(rows, per_row, qmax), weight.shape)
    constants = {1: QuantizedConstant(values, scale)}
    if bias is not None:
        steps = np.rint(bias / (per_row.astype(np.float64) * x.scale)).astype(np.int32 if x.bits == 8 else np.int64)
        constants[2] = QuantizedConstant(steps, per_row * np.float32(x.scale))
    return constants


def round_rows(rows: Array, scales: Array, qmax: int) -> Array:
    """As int8, with one scale or one for each row. In place, since a weight may be large."""
    steps = rows / scales.reshape(-1, 1)
    return np.asarray(np.rint(steps, out=steps).clip(-qmax, qmax, out=steps).astype(np.int8))


def compute_weight_scale(
    rows: Array, bias: Array | None, x: QuantizationParameters, y: QuantizationParameters, spec: Weights
) -> Array:
    """The smallest scale at which the weights fit their type and the largest sum fits half the accumulator."""
    magnitudes = np.abs(rows)
    max_accumulator = magnitudes.sum(1, dtype=np.float64) * 2**x.bits + (
        0 if bias is None else np.abs(bias) / np.float64(x.scale)
    )
    scale = np.maximum(
        _find_clipping_thresholds(magnitudes, spec) / (2 ** (spec.bits - 1) - 1),
        max_accumulator / 2.0 ** (30 if x.bits == 8 else 46),
    )
    scale = scale.clip(max(y.scale / x.scale * 2.0**-30, MIN_SCALE))  # an all-zero channel still yields its bias
    return np.asarray(scale if spec.per_channel else scale.max(), np.float32)


def _find_clipping_thresholds(magnitudes: Array, spec: Weights) -> Array:
    """Per row, the peak; below `LOW_BIT_THRESHOLD` bits, the clipping threshold with the least squared error."""
    peaks, qmax = magnitudes.max(1, initial=0), 2 ** (spec.bits - 1) - 1
    if spec.bits >= LOW_BIT_THRESHOLD:
        return np.asarray(peaks)
    fractions = np.linspace(1, 0.3, 15, dtype=np.float32)
    limits = peaks[:, None] if spec.per_channel else peaks.max(initial=0)
    steps = magnitudes * (qmax / np.maximum(limits, np.float32(MIN_SCALE)))
    errors = np.array(
        [(((steps / fraction).round().clip(0, qmax) * fraction - steps) ** 2).sum(1) for fraction in fractions]
    )
    return np.asarray(peaks * fractions[errors.argmin(0) if spec.per_channel else errors.sum(1).argmin()])


def _round_to_float32(scale: float) -> float:
    return float(np.float32(max(scale, MIN_SCALE)))


def count_output_channels(node: ir.Node) -> int:
    shape = get_static_shape(node.inputs[1]) or ()
    return shape[1] * get_group_count(node) if node.op_type == "ConvTranspose" else shape[0]
