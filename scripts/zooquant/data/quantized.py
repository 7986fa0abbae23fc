"""Converts data for quantized model inputs. Samples always contain dequantized values."""

import numpy as np

from zooquant.data.samples import Normalization
from zooquant.data.signature import Array, Input
from zooquant.errors import ZooError


def with_storage_dtype(input_spec: Input) -> Input:
    """`input_spec` with the dtype of its raw files."""
    return input_spec.model_copy(update={"dtype": input_spec.stored.dtype}) if input_spec.stored else input_spec


def dequantize_sample(sample: Array, input_spec: Input) -> Array:
    """Dequantizes an integer array, and returns a float array unchanged."""
    if input_spec.stored is None or sample.dtype.kind not in "iu":
        return sample
    if not np.array_equal(sample.astype(input_spec.stored.dtype), sample):
        raise ZooError(
            f"holds {sample.dtype} values that do not fit {with_storage_dtype(input_spec)}; give real values as floats"
        )
    return np.asarray(
        np.subtract(sample, input_spec.stored.zero_point, dtype=np.float32) * np.float32(input_spec.stored.scale)
    )


def adjust_normalization(normalization: Normalization, input_spec: Input) -> Normalization:
    """Returns a normalization that gives dequantized values.

    One that maps 0..255 exactly onto an 8-bit input's range is taken to give quantized values, and is adjusted.
    """
    if (stored := input_spec.stored) is None:
        return normalization
    limits, count = np.iinfo(stored.dtype), len(normalization.scale)
    low, high = ((limit - stored.zero_point) * stored.scale for limit in (limits.min, limits.max))
    if limits.bits == 8 and np.allclose(normalization.scale, 1) and np.allclose(normalization.offset, -limits.min):
        return normalization.model_copy(update={"scale": (stored.scale,) * count, "offset": (-low,) * count})
    output_range = np.outer([0, 255], normalization.scale) - normalization.offset
    if np.ptp(output_range.clip(low, high)) < np.ptp(output_range) * 0.6:
        raise ZooError(
            f"preprocess gives values from {output_range.min():.4g} to {output_range.max():.4g},"
            f" but {with_storage_dtype(input_spec)} represents {low:.4g} to {high:.4g};"
            " preprocess as for the float model"
        )
    return normalization
