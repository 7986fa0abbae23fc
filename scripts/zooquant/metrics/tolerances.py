"""The tolerances of Android's compatibility test suite, on stored values."""

from typing import NamedTuple

import numpy as np

from zooquant.data.signature import Array, Tensors
from zooquant.data.specs.cases import Case


class Deviation(NamedTuple):
    share: float | None
    """The largest ratio of error to tolerance. None if the tolerance is 0, or the shapes differ."""
    message: str | None = None


def get_tolerance(case: Case, key: str) -> tuple[float, float]:
    """Returns the absolute and the relative tolerance. Android allows an index an error of 1; here it must be equal."""
    tensor = case.tensors[key]
    if tensor.is_quantized:
        return 3 if tensor.dtype.itemsize == 1 and "mobilenet" in case.name else 1, 0
    if tensor.dtype.kind != "f":
        return 0, 0
    uses_float16 = case.relaxed or any(other.type == "TENSOR_FLOAT16" for other in case.tensors.values())
    return (5 * 2.0**-10, 5 * 2.0**-10) if uses_float16 else (1e-5, 5 * 2.0**-23)


def measure_deviation(case: Case, key: str, expected: Array, actual: Array) -> Deviation:
    """Compares the output `key` with the value that `case` expects."""
    if actual.shape != expected.shape:
        return Deviation(None, f"output '{key}' has shape {list(actual.shape)} instead of {list(expected.shape)}")
    reference, result, (absolute, relative) = (
        expected.astype(np.float64),
        actual.astype(np.float64),
        get_tolerance(case, key),
    )
    with np.errstate(invalid="ignore"):
        errors = np.where(result == reference, 0, np.nan_to_num(np.abs(result - reference), nan=np.inf, posinf=np.inf))
    allowed = absolute + relative * np.abs(np.where(np.isfinite(reference), reference, 0))
    share = float((errors / allowed).max()) if absolute and errors.size else None
    if not (exceeds := errors > allowed).any():
        return Deviation(share)
    flat_index = int(exceeds.argmax())
    index = np.unravel_index(flat_index, exceeds.shape)
    return Deviation(
        share,
        f"output '{key}', element {flat_index} at {list(map(int, index))}: "
        f"{actual[index]!s} instead of {expected[index]!s}, "
        f"with a tolerance of {allowed[index]:.3g} ({exceeds.sum()} of {exceeds.size} elements are beyond it)",
    )


def measure_distribution_deviation(case: Case, outputs: Tensors) -> Deviation:
    """Compares the class frequencies in the output of a RANDOM_MULTINOMIAL with the softmax of its input."""
    operation, tolerance = case.operations[0], case.distribution_tolerance
    if operation.op_type != "RANDOM_MULTINOMIAL" or operation.outputs[0] not in outputs:
        return Deviation(None, "a distribution tolerance needs a model of one RANDOM_MULTINOMIAL")
    logits, key = case.tensors[operation.inputs[0]].get_real_values(), operation.outputs[0]
    weights = np.exp(logits - logits.max(1, keepdims=True))
    frequencies = [np.bincount(row, minlength=logits.shape[1]) / len(row) for row in outputs[key]]
    error = float(np.abs(frequencies - weights / weights.sum(1, keepdims=True)).max())
    message = f"output '{key}': a frequency is {error:.3g} from its probability, with a tolerance of {tolerance}"
    return Deviation(error / tolerance if tolerance else None, message if error > (tolerance or 0) else None)
