"""A cheap substitute for reconstruction, for comparing precisions: nearest weights, and corrected channel means.

Reconstructed weights cancel the errors of the tensors before them. If such a tensor is widened and the weights are
kept, the outputs get worse, although they improve once the weights are fitted again.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array, Tensors
from zooquant.ir.graph import get_constant, get_input, get_name
from zooquant.ir.runner import FloatRunner
from zooquant.ir.weights import from_rows, get_channel_axis, get_group_count, has_weights, to_rows
from zooquant.quantization.parameters.scales import round_rows
from zooquant.simulator.model import QuantizedModel
from zooquant.simulator.registry import KernelContext


def round_weights_to_nearest(model: QuantizedModel) -> QuantizedModel:
    """Keeps the scales and the bit widths."""
    constants = dict(model.table.constants)
    for node in filter(has_weights, model.graph):
        for index in (1, 2):
            fitted, exact = constants.get((get_name(node), index)), get_constant(get_input(node, index))
            if fitted is None or exact is None:
                continue
            if index == 1:
                peak = max(int(fitted.values.max(initial=0)), -int(fitted.values.min(initial=0)))
                steps = from_rows(node, round_rows(to_rows(node, exact), fitted.scale, min(peak, 127)), exact.shape)
            else:
                steps = np.rint(exact / fitted.scale.astype(np.float64))
            constants[get_name(node), index] = replace(fitted, values=steps.astype(fitted.values.dtype))
    return replace(model, table=replace(model.table, constants=constants))


class BiasCorrector:
    """Shifts a layer's bias by the effect of its input's mean error on `batches`."""

    def __init__(self, graph: ir.Graph, batches: Sequence[Tensors]) -> None:
        nodes = [node for node in graph if has_weights(node) and node.op_type != "ConvTranspose"]
        run, self._means = FloatRunner(graph, {get_name(node.inputs[0]) for node in nodes}), dict[str, Array]()
        for tensors in map(run, batches):
            for node in nodes:
                mean = _compute_channel_means(node, tensors[get_name(node.inputs[0])]) / len(batches)
                self._means[get_name(node)] = self._means.get(get_name(node), 0) + mean

    def __call__(self, context: KernelContext, inputs: Sequence[Array]) -> KernelContext:
        node, x, bias = context.node, context.inputs[0], context.constants.get(2)
        if bias is None or get_name(node) not in self._means or (weight := get_constant(node.inputs[1])) is None:
            return context
        actual = x.dequantize(np.mean([_compute_channel_means(node, stored) for stored in inputs], 0))
        errors = np.nan_to_num(self._means[get_name(node)] - actual, posinf=0, neginf=0)
        errors = errors.reshape(group_count := get_group_count(node), -1, 1)
        sums = weight.reshape(group_count, len(weight) // group_count, errors.shape[1], -1).sum(3)
        steps = np.rint(bias.values + (sums @ errors).ravel() / bias.scale.astype(np.float64))
        limit = 2.0 ** (30 if x.bits == 8 else 46)
        corrected = replace(bias, values=steps.clip(-limit, limit).astype(bias.values.dtype))
        return replace(context, constants=context.constants | {2: corrected})


def _compute_channel_means(node: ir.Node, x: Array) -> Array:
    others = tuple(axis for axis in range(x.ndim) if axis != get_channel_axis(node) % x.ndim)
    return np.asarray(x.sum(others, np.float32) * (x.shape[get_channel_axis(node)] / max(x.size, 1)))
