"""The sensitivity of the outputs to an error in any tensor, from one backward pass.

The pass starts from random signs at the outputs. For a small error `e` in a tensor whose gradient is `g`,
the mean of `sum(g * e) ** 2` is then the noise-to-signal ratio that `e` causes at the outputs.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from zooquant.calibration.autodiff.derivatives import get_derivative
from zooquant.data.signature import Array, Tensors
from zooquant.ir.graph import get_constant, get_name, is_constant, is_float
from zooquant.ir.segments import SEGMENT_BYTES, SegmentedRunner


class BackwardPass:
    def __init__(self, graph: ir.Graph, loss_tensors: list[str], max_bytes: int = SEGMENT_BYTES) -> None:
        """A graph with more than `max_bytes` of activations recomputes them segment by segment."""
        self.graph, self.loss_tensors = graph, loss_tensors
        self.derivatives = {
            n: output_gradients
            for n in graph
            if any(map(is_activation, n.inputs)) and (output_gradients := get_derivative(n))
        }
        values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
        self.forward = SegmentedRunner(graph, [get_name(value) for value in values if value.name], max_bytes)

    def __call__(
        self, tensors: Mapping[str, Array], weights: Mapping[str, Array], seed: int
    ) -> Iterator[tuple[str, Array]]:
        """Yields each tensor's gradient in reverse order. `tensors` come from `forward`, `weights` from the loss."""
        pending: Tensors = {}
        random = np.random.default_rng(seed)
        for key in self.loss_tensors:
            signs = random.integers(0, 2, np.shape(tensors[key]), np.int8) * 2 - 1
            pending[key] = np.asarray(signs * weights[key])
        for node in reversed(self.graph):
            output_gradients = {
                key: _replace_non_finite(pending.pop(key)) for key in map(get_name, node.outputs) if key in pending
            }
            yield from output_gradients.items()
            if node not in self.derivatives or not any(g.size for g in output_gradients.values()):
                continue
            xs = [get_constant(value) if is_constant(value) else tensors.get(get_name(value)) for value in node.inputs]
            ys = [tensors[get_name(value)] for value in node.outputs]
            gs = [
                output_gradients[key] if (key := get_name(value)) in output_gradients else np.zeros_like(tensors[key])
                for value in node.outputs
            ]
            with np.errstate(all="ignore"):
                for value, g in zip(node.inputs, self.derivatives[node](xs, ys, gs), strict=False):
                    if g is not None and is_activation(value):
                        g = _reduce_to_shape(g, tensors[key := get_name(value)].shape)
                        pending[key] = pending[key] + g if key in pending else g
        yield from ((key, _replace_non_finite(g)) for key, g in pending.items())


def is_activation(value: ir.Value | None) -> bool:
    return is_float(value) and not is_constant(value) and isinstance(value and value.type, ir.TensorType)


def _reduce_to_shape(g: Array, shape: tuple[int, ...]) -> Array:
    """Undoes broadcasting."""
    if g.shape == shape:
        return g
    lengths = (1,) * (g.ndim - len(shape)) + shape
    return np.asarray(g.sum(tuple(axis for axis, n in enumerate(lengths) if n == 1))).reshape(shape)


def _replace_non_finite(g: Array) -> Array:
    g = np.asarray(g, np.float32, order="C")
    return g if np.isfinite(np.vdot(g, g)) else np.asarray(np.nan_to_num(g, posinf=0, neginf=0))
