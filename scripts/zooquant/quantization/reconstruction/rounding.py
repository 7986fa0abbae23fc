"""Integer weights that reproduce a layer's float outputs from its quantized inputs.

Arrays are stacked by convolution group. Inputs are [group, row, column], weights [group, column, channel],
and everything is in steps of the input's and the weight's scale.
"""

import math

import numpy as np

from zooquant.data.signature import Array
from zooquant.quantization.parameters.scales import LOW_BIT_THRESHOLD

BLOCK_COLUMN_COUNT = 576  # fitted jointly; larger blocks are slower and overfit
GAIN_PRIOR_ROW_COUNT = 500  # at this row count, data and weights contribute equally to a gain
MAX_GAIN = 1.25
REFINEMENT_PASS_COUNT = 3  # for low-bit weights, after rounding
PANEL_COLUMN_COUNT = 48  # columns between two matrix products


def fit_weights(x: Array, y: Array, residual: Array, training_row_count: int, weights: Array, bits: int) -> Array:
    """Integers of width `bits` for which x @ result approximates y. Both `x` and `y` have zero mean.

    `residual` is y - x @ weights, and is overwritten.
    Each block of columns is fitted by ridge regression to the residual of the training rows, scaled back by a
    line search on the validation rows, and then rounded.
    """
    columns, qmax = x.shape[2], 2 ** (bits - 1) - 1
    result = weights.copy()
    # Least squares attenuates a noisy signal. That bias does not average out in later layers, so compensate for it.
    noise, signal = (np.einsum("grc,grc->gc", array, array)[:, None] for array in (residual, y))
    residual += y * (noise / signal.clip(1e-9)).clip(0, 0.5)
    energy = np.einsum("grc,grc->gc", x[:, :training_row_count], x[:, :training_row_count])
    # The fewer rows per column, the stronger the regularization toward the float weights.
    ridge = (1e-4 + 0.1 * columns / training_row_count) * (energy + 0.1 * energy.mean(1, keepdims=True)) + 1
    for block in _split_range(columns, math.ceil(columns / math.ceil(columns / BLOCK_COLUMN_COUNT))):
        training, validation = x[:, :training_row_count, block], x[:, training_row_count:, block]
        hessian = training.mT @ training
        np.einsum("gcc->gc", hessian)[...] += ridge[:, block]
        group, order = np.arange(len(x))[:, None], np.argsort(energy[:, block], 1)  # highest energy is rounded first
        factor = np.linalg.cholesky(hessian[group, order].mT[group, order])
        change = np.empty_like(weights[:, block])
        change[group, order] = _solve_cholesky(factor, (training.mT @ residual[:, :training_row_count])[group, order])
        gain = multiply_inputs(validation, change)
        share = (gain * residual[:, training_row_count:]).sum((1, 2), keepdims=True) / (gain**2).sum(
            (1, 2), keepdims=True
        ).clip(1e-9)
        ideal = weights[:, block] + share.clip(0, 1) * change
        result[:, block][group, order] = _round_with_error_feedback(factor, ideal[group, order], qmax)
        for _ in range(REFINEMENT_PASS_COUNT if bits < LOW_BIT_THRESHOLD else 0):
            _refine_rounding(hessian, ideal, result[:, block], qmax)
        if block.stop < columns:
            residual -= multiply_inputs(x[:, :, block], result[:, block] - weights[:, block])
    return result


def compute_gains(x: Array, y: Array, float_weights: Array, integer_weights: Array) -> Array:
    """The per-channel scale correction that restores the magnitude of the float outputs.

    Clipping and low-bit rounding attenuate outputs by a few percent. With few rows, it is estimated from the weights.
    """
    share = x.shape[1] / (x.shape[1] + GAIN_PRIOR_ROW_COUNT)
    by_rows, by_weights = (
        ((expected * actual).sum(1, keepdims=True) + 1) / (np.square(expected).sum(1, keepdims=True) + 1)
        for expected, actual in ((y, multiply_inputs(x, integer_weights)), (float_weights, integer_weights))
    )
    return np.asarray(1 / (share * by_rows + (1 - share) * by_weights).clip(1 / MAX_GAIN, MAX_GAIN), np.float32)


def multiply_inputs(x: Array, weights: Array) -> Array:
    """x @ weights, in the memory layout of `y` (channel-major), since adding mixed layouts is slow."""
    return np.asarray((weights.mT @ x.mT).mT)


def _round_with_error_feedback(factor: Array, ideal: Array, qmax: int) -> Array:
    """Minimizes |L'(w - ideal)| greedily over integer w, for the Cholesky factor L of the Hessian.

    L' is triangular, so the last column is rounded first, and each further one compensates the earlier errors (GPTQ).
    """
    upper, error = factor.mT / np.einsum("gcc->gc", factor)[:, :, None], np.zeros_like(ideal)
    for block in reversed(_split_range(factor.shape[1], PANEL_COLUMN_COUNT)):
        expected = ideal[:, block] - upper[:, block, block.stop :] @ error[:, block.stop :]
        for column in reversed(range(block.start, block.stop)):
            current, rounded = slice(column, column + 1), slice(column + 1, block.stop)
            best = expected[:, column - block.start, None] - upper[:, current, rounded] @ error[:, rounded]
            error[:, current] = np.minimum(np.maximum(np.rint(best), -qmax), qmax) - ideal[:, current]
    return np.asarray(np.rint(ideal + error))


def _refine_rounding(hessian: Array, ideal: Array, integer_weights: Array, qmax: int) -> None:
    """One in-place pass of coordinate descent over the rounded columns."""
    couplings = hessian / np.einsum("gcc->gc", hessian)[:, :, None]
    for block in _split_range(hessian.shape[1], PANEL_COLUMN_COUNT):
        before = integer_weights[:, block].copy()
        expected = before - couplings[:, block] @ (integer_weights - ideal)
        for column in range(block.start, block.stop):
            best = expected[:, column - block.start, None] - couplings[:, column, None, block] @ (
                integer_weights[:, block] - before
            )
            integer_weights[:, column, None] = np.rint(best).clip(-qmax, qmax)


def _solve_cholesky(factor: Array, right: Array) -> Array:
    """inverse(L L') @ right, in place. NumPy has no triangular solver, and its general one is far slower."""
    panels = [
        (block, np.linalg.inv(factor[:, block, block])) for block in _split_range(factor.shape[1], PANEL_COLUMN_COUNT)
    ]
    for block, inverse in panels:
        right[:, block] = inverse @ (right[:, block] - factor[:, block, : block.start] @ right[:, : block.start])
    for block, inverse in reversed(panels):
        right[:, block] = inverse.mT @ (right[:, block] - factor[:, block.stop :, block].mT @ right[:, block.stop :])
    return right


def _split_range(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]
