"""From the IR to the graph that a target executes: rewritten by its back end, then partitioned into layers."""

from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from zooquant.ir.files import load_graph
from zooquant.ir.table import QuantizationTable
from zooquant.lowering.backend import Backend, load_backend
from zooquant.lowering.indices import bound_computed_indices
from zooquant.lowering.partition import partition_graph
from zooquant.simulator.model import Layer, QuantizedModel
from zooquant.targets import Target


@dataclass(frozen=True, eq=False)
class LoweredGraph:
    graph: ir.Graph
    backend: Backend
    layers: tuple[Layer, ...]

    @classmethod
    def from_graph(cls, graph: ir.Graph, backend: Backend, quantized_names: Container[str | None] = ()) -> LoweredGraph:
        """Partitions a graph that needs no further rewriting."""
        return cls(graph, backend, partition_graph(graph, backend, quantized_names))

    def bind_table(self, table: QuantizationTable) -> QuantizedModel:
        return QuantizedModel(self.graph, table, self.backend.target, self.layers, self.backend.float_unit)


def lower_graph(graph: ir.Graph, backend: Backend, preserved_names: Container[str] = ()) -> LoweredGraph:
    """Lowers a clone of `graph`. The tensors and nodes in `preserved_names` are not merged away."""
    graph = graph.clone()
    bound_computed_indices(graph)
    backend.rewrite_graph(graph, preserved_names)
    return LoweredGraph.from_graph(graph, backend)


def assemble_model(graph: ir.Graph, table: QuantizationTable, target: Target) -> QuantizedModel:
    """For a graph that has its table already: one that was saved, or a quantized source."""
    return LoweredGraph.from_graph(graph, load_backend(target), table.activations).bind_table(table)


def load_quantized_model(graph_path: str | Path, table_path: str | Path, target: Target) -> QuantizedModel:
    return assemble_model(load_graph(graph_path), QuantizationTable.load(table_path), target)
