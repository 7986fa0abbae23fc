"""The operators that apply or undo per-channel factors where no weights can absorb them."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from zooquant.calibration.ranges import Range
from zooquant.calibration.statistics import Statistics
from zooquant.data.signature import Array
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_attributes, get_name, get_rank
from zooquant.ir.precision import mark_wide
from zooquant.quantization.equalization.proposal import EqualizationProposal
from zooquant.quantization.equalization.regions import GATE_LIMITS
from zooquant.quantization.equalization.scaling import get_channel_factors


def insert_adapters(graph: ir.Graph, proposal: EqualizationProposal, statistics: Statistics) -> dict[str, Range]:
    """Restores the float function of `graph` after `rescale_channels`. Returns the extremes of the new tensors."""
    writer = _AdapterWriter(graph, proposal.extremes, statistics)
    # Exits come first, since one activation function may end a region and begin the next.
    for region in proposal.regions:
        for node, index in region.exits:
            writer.insert_exit(writer.nodes[get_name(node)], index)
    for region in proposal.regions:
        for node in region.gates:
            writer.insert_gate(writer.nodes[get_name(node)])
        for node in region.entries:
            writer.insert_entry(writer.nodes[get_name(node)], node.outputs[0])
    return writer.extremes


class _AdapterWriter:
    def __init__(self, graph: ir.Graph, scaled_extremes: Mapping[str, Range], statistics: Statistics) -> None:
        self.nodes, self.extremes = {get_name(node): node for node in graph}, dict[str, Range]()
        self._builder, self._factors = Builder(graph), get_channel_factors(graph)
        self._scaled_extremes, self._statistics = scaled_extremes, statistics

    def insert_exit(self, node: ir.Node, index: int) -> None:
        """`node` reads a 16-bit copy of its input `index`, divided by the factors."""
        x = node.inputs[index]
        assert x
        self._builder.before, self._builder.scope = node, (key := get_name(x))
        wide = self._add_wide("Identity", self._scaled_extremes[key], x)
        node.replace_input_with(index, self._add_wide("Mul", self._get_extremes(x), wide, 1 / self._factors[key]))

    def insert_entry(self, node: ir.Node, source_output: ir.Value) -> None:
        """`node` computes in 16 bits, and a Mul by the factors rounds its result to 8."""
        builder, x, key = self._builder, node.inputs[0], get_name(node.outputs[0])
        builder.before, builder.scope = node, key
        if node.op_type != "Identity":
            x = self._add_wide(node.op_type, self._get_extremes(source_output), *node.inputs, **get_attributes(node))
        self._replace_node(node, builder.op("Mul", x, self._factors[key]))

    def insert_gate(self, node: ir.Node) -> None:
        """a * f(x) = (a * x) * gate(x), where a pointwise depthwise convolution recovers x from a * x."""
        builder, x = self._builder, node.inputs[0]
        assert x
        builder.before, builder.scope = node, get_name(node.outputs[0])
        weight = 1 / self._factors[get_name(x)].reshape(-1, *[1] * ((get_rank(x) or 0) - 1))
        limit, zeros = GATE_LIMITS[node.op_type], np.zeros(len(weight), np.float32)
        if node.op_type == "HardSwish":
            affine = builder.op("Conv", x, weight / (2 * limit), zeros + 0.5, group=len(weight))
            gate = builder.op("Clip", affine, np.float32(0), np.float32(1))
        else:
            logits, (low, high) = builder.op("Conv", x, weight, zeros, group=len(weight)), self._get_extremes(x)
            gate, self.extremes[get_name(logits)] = builder.op("Sigmoid", logits), (max(low, -limit), min(high, limit))
        self.extremes[get_name(gate)] = 0, 1
        self._replace_node(node, builder.op("Mul", x, gate))

    def _replace_node(self, node: ir.Node, result: ir.Value) -> None:
        """The node that computes `result` takes the name of `node`, which overrides may refer to."""
        self._builder.replace(node.outputs[0], result)
        producer = result.producer()
        assert producer
        producer.name = node.name

    def _add_wide(
        self, op_type: str, extremes: Range, *inputs: ir.Value | Array | None, **attributes: object
    ) -> ir.Value:
        mark_wide(result := self._builder.op(op_type, *inputs, **attributes))
        self.extremes[get_name(result)] = extremes
        return result

    def _get_extremes(self, value: ir.Value) -> Range:
        histogram = self._statistics.get_histogram(value)
        return histogram.low, histogram.high
