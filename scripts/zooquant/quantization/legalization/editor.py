"""Edits a copy of a quantized model's graph together with its table."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_name, get_subgraphs
from zooquant.ir.table import QuantizationParameters
from zooquant.lowering import LoweredGraph
from zooquant.lowering.backend import Backend
from zooquant.passes import drop_unused
from zooquant.simulator.model import QuantizedModel


class ModelEditor:
    def __init__(self, model: QuantizedModel, backend: Backend) -> None:
        self.graph, self.backend, self._table = model.graph.clone(), backend, model.table
        self.activations, self.constants = dict(model.table.activations), dict(model.table.constants)
        self.float_nodes = set(model.table.float_nodes)
        self.builder = Builder(self.graph)
        self._requantized: dict[tuple[str, QuantizationParameters], ir.Value] = {}

    def build_model(self) -> QuantizedModel:
        drop_unused(self.graph)
        self.graph.sort()  # a decomposition may share a conversion that was inserted for a later consumer
        nodes, values = set(map(get_name, self.graph)), ir.convenience.create_value_mapping(self.graph)
        table = replace(
            self._table,
            activations={key: parameters for key, parameters in self.activations.items() if key in values},
            constants={key: constant for key, constant in self.constants.items() if key[0] in nodes},
            float_nodes=tuple(sorted(self.float_nodes & nodes)),
        )
        return LoweredGraph.from_graph(self.graph, self.backend, table.activations).bind_table(table)

    def move_to_float(self, node: ir.Node) -> None:
        self.float_nodes.add(get_name(node))
        for index in range(len(node.inputs)):
            self.constants.pop((get_name(node), index), None)

    def requantize_input(self, node: ir.Node, index: int, parameters: QuantizationParameters) -> None:
        """Consumers that need the same `parameters` share the conversion."""
        key = get_name(node.inputs[index]), parameters
        if key not in self._requantized:
            self.builder.before, self.builder.scope = node, key[0]
            self._requantized[key] = self.builder.op("Identity", node.inputs[index])
            self.activations[get_name(self._requantized[key])] = parameters
        node.replace_input_with(index, self._requantized[key])

    def requantize_output(self, value: ir.Value, parameters: QuantizationParameters) -> None:
        """The producer writes with `parameters`. A conversion then gives the tensor its name and its old parameters."""
        uses, producer, key = list(value.uses()), value.producer(), get_name(value)
        self.builder.before, self.builder.scope = None, key
        converted = self.builder.op("Identity", value)
        conversion = converted.producer()
        assert producer and conversion
        producer.append(conversion)
        for node, index in uses:
            node.replace_input_with(index, converted)
        self.graph.outputs[:] = [converted if output is value else output for output in self.graph.outputs]
        value.name, converted.name = self.builder.make_unique_name(f"{key}_{parameters.dtype}"), key
        converted.metadata_props.update(value.metadata_props)
        self.activations[get_name(value)] = parameters

    def replace_node(
        self, node: ir.Node, decompose: Callable[[Builder, ir.Node], Sequence[ir.Value] | None]
    ) -> list[ir.Node]:
        """Returns the new nodes in order, or none if `decompose` does not apply."""
        builder, old_nodes = self.builder, set(self.graph)
        builder.before, builder.scope = node, get_name(node.outputs[0])
        try:
            results = decompose(builder, node)
        except ZooError:  # the decomposition does not cover these types or shapes
            results = None
        if not results:
            return []
        for old, new in zip(node.outputs, results, strict=True):
            is_fresh = new.producer() and new.producer() not in old_nodes and not new.uses()
            builder.before = node if node.graph is self.graph else None
            builder.replace(old, new if is_fresh else builder.op("Identity", new))
        for inner in (inner for graph in get_subgraphs(node) for inner in graph.all_nodes()):
            inner.resize_inputs(0)  # releases the values of the outer graph
        return [new for new in self.graph if new not in old_nodes]
