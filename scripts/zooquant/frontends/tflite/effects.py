"""Finds the variables that each node uses, since assignments have no outputs that would show their consumers."""

from collections.abc import Iterator, Sequence

from zooquant.frontends.conversion import SourceNode
from zooquant.frontends.node_passes import prune_nodes
from zooquant.frontends.tflite.file import Subgraph, get_called_indices


def list_variables(subgraphs: Sequence[Subgraph], graph: Subgraph, node: SourceNode) -> list[str]:
    """The variables that `node` has access to: through its inputs, or in the subgraphs that it calls."""
    own = [graph.variables[key] for key in node.inputs if key in graph.variables]
    nested = (name for called in _iter_called(subgraphs, node) for name in called.variables.values())
    return list(dict.fromkeys([*own, *nested]))


def list_updated_variables(subgraphs: Sequence[Subgraph], graph: Subgraph, node: SourceNode) -> list[str]:
    """The variables that `node` may assign. A handle that is passed to a subgraph may reach any of its assignments."""
    called = list(_iter_called(subgraphs, node))
    if any(inner.op_type == "ASSIGN_VARIABLE" for inner in (node, *(inner for each in called for inner in each.nodes))):
        return list_variables(subgraphs, graph, node)
    tensors = [(graph, key) for key in node.inputs if key] + [(each, key) for each in called for key in each.variables]
    return [each.variables[key] for each, key in tensors if each.tensors[key].is_variable]


def prune_main_graph(subgraphs: Sequence[Subgraph], outputs: Sequence[str]) -> list[SourceNode]:
    """The nodes that `outputs` depend on, in this step or through variables in an earlier one."""
    graph, kept_count = subgraphs[0], -1
    kept = prune_nodes(graph.nodes, outputs, graph.tensors)
    while len(kept) != kept_count:
        kept_count, used = len(kept), {name for node in kept for name in list_variables(subgraphs, graph, node)}
        writers = [node for node in graph.nodes if used.intersection(list_updated_variables(subgraphs, graph, node))]
        roots = [*outputs, *(key for node in writers for key in node.inputs if key)]
        identities = set(map(id, [*writers, *prune_nodes(graph.nodes, roots, graph.tensors)]))
        kept = [node for node in graph.nodes if id(node) in identities]
    return kept


def has_quantized_tensors(subgraphs: Sequence[Subgraph], node: SourceNode) -> bool:
    return any(tensor.quant for graph in _iter_called(subgraphs, node) for tensor in graph.tensors.values())


def _iter_called(subgraphs: Sequence[Subgraph], node: SourceNode) -> Iterator[Subgraph]:
    """Each subgraph that `node` calls, directly or not, once."""
    indices = get_called_indices(node)
    for index in indices:  # the list grows during the iteration
        yield subgraphs[index]
        nested = (called for inner in subgraphs[index].nodes for called in get_called_indices(inner))
        indices += [called for called in dict.fromkeys(nested) if called not in indices]
