"""NNAPI operators that ONNX lacks: locality-sensitive hashing, sampling, and the limit on a loop."""

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.farmhash import compute_fingerprint64
from zooquant.ir.graph import get_attributes, get_static_shape
from zooquant.ir.operators import INT32, TensorType, define


def _infer_sign_bit_types(node: ir.Node) -> list[TensorType]:
    return [(INT32, get_static_shape(node.inputs[1]))]


def _compute_sign_bits(x: Array, seeds: Array, weights: Array, *, dtype: str) -> Array:
    """For each seed, whether the weighted sum of the signed hashes of the rows of `x`, as `dtype`, is positive."""
    rows = [row.tobytes() for row in x.astype(dtype).reshape(len(x), -1)]
    hashes = np.array([[compute_fingerprint64(seed.tobytes() + row) for row in rows] for seed in seeds.flat], np.uint64)
    return np.asarray(hashes.view(np.int64) @ weights.astype(np.float64) > 0, np.int32).reshape(seeds.shape)


def _infer_sample_types(node: ir.Node) -> list[TensorType]:
    assert node.inputs[0] is not None and node.inputs[0].shape is not None
    return [(INT32, [node.inputs[0].shape[0], get_attributes(node)["count"]])]


def _sample_classes(logits: Array, seeds: Array, *, count: int) -> Array:
    """Unlike ONNX's Multinomial, each call starts from the seeds, so the float and integer runs draw alike."""
    finite = np.where(np.isfinite(logits), logits, -np.inf).astype(np.float64)
    cumulative = np.exp(finite - finite.max(1, keepdims=True)).cumsum(1)
    draws = np.random.default_rng(seeds.view(np.uint32)).random((len(logits), count)) * cumulative[:, -1:]
    return np.array([row.searchsorted(each, "right") for row, each in zip(cumulative, draws, strict=True)], np.int32)


define("HashSignBits", _infer_sign_bit_types, kernel=_compute_sign_bits)
define("SampleClasses", _infer_sample_types, kernel=_sample_classes)
# ONNX has no assertion, so an index out of range stops the run.
define(
    "RequireLoopExit",
    body="""(x, is_running) => (y) {
        first = Constant<value_ints = [0]>() stack = Unsqueeze(x, first)
        index = Cast<to = 7>(is_running) y = Gather(stack, index)
    }""",
)
