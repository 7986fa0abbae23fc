"""Converts a subgraph each time that it is called, and the operators that call subgraphs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.frontends.control_flow import ControlFlowBuilder, Function
from zooquant.frontends.conversion import SourceNode, convert_nodes
from zooquant.frontends.tflite import effects
from zooquant.frontends.tflite.annotation import annotate_outputs, reinterpret_value
from zooquant.frontends.tflite.common import OPERATORS
from zooquant.frontends.tflite.file import Subgraph, get_called_indices
from zooquant.frontends.tflite.nodes import annotate_hybrid_layer, split_complex_tensors
from zooquant.frontends.tflite.variables import Variables
from zooquant.ir.builder import Builder


class SubgraphConverter:
    def __init__(self, builder: Builder, subgraphs: Sequence[Subgraph], main_nodes: Iterable[SourceNode]) -> None:
        self.builder, self.subgraphs, self.control_flow = builder, subgraphs, ControlFlowBuilder(builder)
        steps = (node for node in main_nodes if node.op_type != "CALL_ONCE")
        updated = {name for node in steps for name in effects.list_updated_variables(subgraphs, subgraphs[0], node)}
        self.variables = Variables(builder, updated)
        self._main_graph, self._constants = builder.graph, dict[tuple[int, str], ir.Value]()
        for index, graph in enumerate(subgraphs):
            for key, name in graph.variables.items():
                if name in updated and graph.tensors[key].is_variable:
                    self.variables.initial_values[name] = self._get_constant(index, key, builder.make_unique_name(key))

    def convert(
        self, index: int, nodes: Sequence[SourceNode], inputs: dict[str, ir.Value], outputs: Sequence[str],
        prefix: str = "",
    ) -> list[ir.Value]:  # fmt: skip
        """Converts `nodes` of subgraph `index`, with `prefix` before the names of the tensors that they compute."""
        source, values = self.subgraphs[index], {prefix + key: value for key, value in inputs.items()}
        for key in dict.fromkeys([*(key for node in nodes for key in node.inputs if key), *outputs]):
            if source.tensors[key].data is not None:
                values[prefix + key] = self._get_constant(index, key, prefix + key)
        graph = replace(source, nodes=list(nodes)).with_prefix(prefix)
        rewritten = split_complex_tensors((annotate_hybrid_layer(node, graph) for node in graph.nodes), graph)
        bound = self._bind_variables(rewritten, graph, values)
        convert_nodes(self.builder, annotate_outputs(self.builder, bound, graph, values), OPERATORS, values)
        if missing := [key for key in outputs if prefix + key not in values]:
            raise ZooError(f"no node produces output '{missing[0]}' as a real-valued tensor")
        return [values[prefix + key] for key in outputs]

    def call(self, index: int, inputs: Sequence[ir.Value]) -> list[ir.Value]:
        graph, scope = self.subgraphs[index], self.builder.scope
        if len(inputs) != len(graph.inputs):
            raise ZooError(f"it passes {len(inputs)} tensors to subgraph {index}, which has {len(graph.inputs)} inputs")
        arguments = {
            key: reinterpret_value(self.builder, value, graph.tensors[key].quant)
            for key, value in zip(graph.inputs, inputs, strict=True)
        }
        prefix = self.builder.make_unique_name(f"{scope}/subgraph{index}") + "/"
        results = self.convert(index, graph.nodes, arguments, graph.outputs, prefix)
        self.builder.scope = scope
        return results

    def create_function(self, index: int, names: Sequence[str]) -> Function:
        """Subgraph `index` with the variables `names` as further inputs and results."""

        def call_with_variables(inputs: Sequence[ir.Value]) -> list[ir.Value]:
            results = self.call(index, self.store_variables(names, inputs))
            return [*results, *map(self.variables.read, names)]

        return call_with_variables

    def store_variables(self, names: Sequence[str], values: Sequence[ir.Value]) -> Sequence[ir.Value]:
        """Assigns the last of `values` to the variables `names`, and returns the others."""
        count = len(values) - len(names)
        self.variables.values.update(zip(names, values[count:], strict=True))
        return values[:count]

    def _get_constant(self, index: int, key: str, name: str) -> ir.Value:
        """Constants belong to the main graph, so that all calls of a subgraph share them."""
        if (index, key) not in self._constants:
            data, graph = self.subgraphs[index].tensors[key].data, self.builder.graph
            assert data is not None
            self.builder.graph = self._main_graph
            self._constants[index, key] = self.builder.assign_name(self.builder.constant(data), name)
            self.builder.graph = graph
        return self._constants[index, key]

    def _bind_variables(
        self, nodes: Iterable[SourceNode], graph: Subgraph, values: dict[str, ir.Value]
    ) -> Iterator[SourceNode]:
        """Gives a node the current values of its variable tensors, and stores the new ones that it returns."""
        for node in nodes:
            keys = [key for key in node.inputs if key in graph.variables and graph.tensors[key].is_variable]
            for key in keys:
                values[key] = self.variables.read(graph.variables[key], key)
            next_keys = [self.builder.make_unique_name(f"{key}#next") for key in keys]
            attributes = {**node.attributes, **self._get_context(graph, node)}
            yield replace(node, outputs=[*node.outputs, *next_keys], attributes=attributes)
            for key, next_key in zip(keys, next_keys, strict=True):
                self.variables.values[graph.variables[key]] = values.get(next_key, values[key])

    def _get_context(self, graph: Subgraph, node: SourceNode) -> dict[str, object]:
        """The keywords that a converter needs besides the node's options."""
        if node.op_type in ("VAR_HANDLE", "ASSIGN_VARIABLE"):
            return {"variables": self.variables}
        if node.op_type == "READ_VARIABLE":
            return {"variables": self.variables, "result": graph.tensors[node.outputs[0]]}
        if node.op_type == "CALL_ONCE":
            return {"converter": self}
        if not get_called_indices(node):
            return {}
        return {
            "converter": self,
            "names": effects.list_updated_variables(self.subgraphs, graph, node),
            "is_quantized": effects.has_quantized_tensors(self.subgraphs, node),
        }


@OPERATORS.register("CALL_ONCE")
def convert_call_once(builder: Builder, *, init_subgraph_index: int, converter: SubgraphConverter) -> list[ir.Value]:
    if converter.variables.values:
        raise ZooError("it follows the first use of a variable")
    converter.call(init_subgraph_index, [])
    converter.variables.finish_initialization()
    return []


@OPERATORS.register("IF")
def convert_if(
    builder: Builder, condition: ir.Value, *inputs: ir.Value, then_subgraph_index: int, else_subgraph_index: int,
    converter: SubgraphConverter, names: Sequence[str], is_quantized: bool,
) -> Sequence[ir.Value]:  # fmt: skip
    """`names` are the variables that a branch may assign."""
    branches = (converter.create_function(index, names) for index in (then_subgraph_index, else_subgraph_index))
    arguments = [*inputs, *map(converter.variables.read, names)]
    results = converter.control_flow.build_if(condition, next(branches), next(branches), arguments, is_quantized)
    return converter.store_variables(names, results)


@OPERATORS.register("WHILE")
def convert_while(
    builder: Builder, *inputs: ir.Value, cond_subgraph_index: int, body_subgraph_index: int,
    converter: SubgraphConverter, names: Sequence[str], is_quantized: bool,
) -> Sequence[ir.Value]:  # fmt: skip
    """`names` are the variables that the body may assign."""
    condition, body = map(partial(converter.create_function, names=names), (cond_subgraph_index, body_subgraph_index))
    arguments = [*inputs, *map(converter.variables.read, names)]
    results, has_ended = converter.control_flow.unroll_loop(condition, body, arguments)
    if not has_ended:
        if is_quantized:
            raise ZooError("a quantized loop needs a constant trip count; fix its inputs under 'constants'")
        graph = converter.subgraphs[body_subgraph_index]
        pairs = enumerate(zip(graph.inputs, graph.outputs, strict=True))
        results = converter.control_flow.build_loop(condition, body, results, {i for i, (x, y) in pairs if x == y})
    return converter.store_variables(names, results)
