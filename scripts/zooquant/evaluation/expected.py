"""Compares outputs with a MindSpore Lite `.ms.out` file, by that benchmark's mean bias."""

import math
from pathlib import Path

import numpy as np

from zooquant import sizes
from zooquant.data.signature import Array, Tensors
from zooquant.errors import ZooError, wrap_parse_errors


def read_expected(path: str) -> Tensors:
    """Each tensor is `name rank lengths...`, then its values. Of two with one name, the first counts."""
    sizes.check_file_size(path, sizes.MAX_TEXT_BYTES)
    tokens, start, tensors = Path(path).read_text(encoding="utf-8-sig").split(), 0, dict[str, Array]()
    while start < len(tokens):
        key, header = tokens[start], tokens[start + 1 : start + 2]
        try:
            first = start + 2 + int(header[0])
            shape = [int(token) for token in tokens[start + 2 : first]]
            start = max(first + math.prod(shape), start + 1)
            tensors.setdefault(key, np.array(tokens[first:start], np.float32).reshape(shape))
        except IndexError, ValueError:
            raise ZooError(f"expected '{key}' to be followed by its rank, its shape and as many values") from None
    return tensors


def compute_mean_bias(path: str, outputs: Tensors) -> float:
    """Returns in percent the mean over outputs of the mean relative error of the values beyond the tolerance."""
    with wrap_parse_errors(path):
        expected = read_expected(path)
        if set(expected) != set(outputs):
            raise ZooError(f"it holds {sorted(expected)}, but the model's outputs are {sorted(outputs)}")
        biases = [_compute_bias(expected[key], _align_layout(key, outputs[key], expected[key])) for key in outputs]
        return 100 * float(np.mean(biases))


def _align_layout(key: str, actual: Array, expected: Array) -> Array:
    """Trailing dimensions of 1 are ignored. MindSpore Lite's own models are NHWC."""
    if not np.isfinite(expected).all() or not np.isfinite(actual).all():
        raise ZooError(f"'{key}' holds NaN or infinity, {'as simulated' if np.isfinite(expected).all() else 'here'}")
    for layout in (actual, actual.transpose(0, 2, 3, 1)) if actual.ndim == 4 else (actual,):
        rank = max(layout.ndim, expected.ndim)
        if layout.shape + (1,) * (rank - layout.ndim) == expected.shape + (1,) * (rank - expected.ndim):
            return layout.reshape(expected.shape)
    raise ZooError(f"'{key}' has shape {list(expected.shape)}, but the model gives {list(actual.shape)}")


def _compute_bias(expected: Array, actual: Array) -> float:
    magnitudes, errors = np.abs(expected).ravel(), np.abs(actual.astype(np.float64) - expected).ravel()
    is_zero = magnitudes < np.finfo(np.float32).eps
    exceeds_tolerance = errors > np.where(is_zero, 1e-5, 1e-8 + 1e-5 * magnitudes)
    relative_errors = (errors / np.where(is_zero, 1, magnitudes))[exceeds_tolerance]
    return float(relative_errors.mean()) if relative_errors.size else 0.0
