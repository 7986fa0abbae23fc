"""Parses a frozen GraphDef or a SavedModel into nodes, functions, variables, inputs and outputs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from zooquant import sizes
from zooquant.config.saved_model import get_variables_index
from zooquant.data.signature import Array
from zooquant.errors import ZooError
from zooquant.frontends.tensorflow.checkpoint import Checkpoint
from zooquant.frontends.tensorflow.messages import MESSAGES, parse_attributes

Tensor = tuple[str, int]
"""A node name and an output index."""
CALLS = ("PartitionedCall", "StatefulPartitionedCall")
OUTPUT_INDICES = {
    "batch_mean": 1, "batch_variance": 2, "reserve_space_1": 3, "reserve_space_2": 4, "reserve_space_3": 5,
    "indices": 1, "selected_scores": 1, "valid_outputs": 1, "nmsed_scores": 1, "nmsed_classes": 2,
    "valid_detections": 3, "output_true": 1, "value_index": 1, "flow": 1, "sample_rate": 1, "idx": 1,
    "NonMaxSuppressionV5:valid_outputs": 2,
}  # fmt: skip
"""Inside a function, outputs are referenced by name. These are the names whose index is not 0."""


def parse_tensor_name(text: str) -> Tensor:
    """Parses `node` or `node:1`."""
    node, _, index = text.rpartition(":")
    return (node, int(index)) if node and index.isdecimal() else (text, 0)


def format_tensor_name(tensor: Tensor) -> str:
    return f"{tensor[0]}:{tensor[1]}" if tensor[1] else tensor[0]


@dataclass(eq=False)
class Node:
    name: str
    op: str
    inputs: list[Tensor]
    control_inputs: list[str]
    """Nodes that must run first."""
    message: Any
    output_count: int = 1
    """One more than the highest output index that is referenced."""

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return parse_attributes(self.message)


class Body(dict[str, Node]):
    """The nodes of a graph or a function, by name."""

    def __init__(self, messages: Iterable[Any], arguments: Iterable[str] = (), results: Iterable[str] = ()) -> None:
        self.update({m.name: Node(m.name, m.op, [], [], m) for m in messages})
        for node in self.values():
            node.inputs += [self.resolve_tensor(text) for text in node.message.input if not text.startswith("^")]
            node.control_inputs += [text[1:] for text in node.message.input if text.startswith("^")]
        self.arguments: list[Tensor] = [(key, 0) for key in arguments]
        self.results = list(map(self.resolve_tensor, results))

    def resolve_tensor(self, text: str) -> Tensor:
        """Like `parse_tensor_name`, but also accepts `node:output:1`. Updates the node's `output_count`."""
        key, index = parse_tensor_name(text)
        if key not in self and ":" in key:
            key, _, output = key.rpartition(":")
            op = self[key].op if key in self else ""
            index += OUTPUT_INDICES.get(f"{op}:{output}", OUTPUT_INDICES.get(output, 0))
        if key in self:
            self[key].output_count = max(self[key].output_count, index + 1)
        return key, index

    def skip_identities(self, current: Tensor) -> Tensor:
        """Follows Identity nodes back to the source tensor."""
        for _ in self:
            if current[0] not in self or self[current[0]].op != "Identity":
                break
            current = self[current[0]].inputs[0]
        return current

    def find_branch_switch(self, current: Tensor) -> Tensor:
        """TensorFlow 1: the Switch output through which the branch that computes `current` is entered."""
        depth = 0  # of nested conditionals
        for _ in self:
            node = self[current[0]]
            depth += {"Merge": 1, "Switch": -1}.get(node.op, 0)
            if depth < 0:
                return current
            node = self.get_loop_nodes(node)["Enter"][0] if node.op == "Exit" else node
            if not (predecessors := node.inputs or [(key, 0) for key in node.control_inputs]):
                break
            current = predecessors[0]
        raise ZooError(f"node '{current[0]}' reaches a Merge without a Switch")

    def get_loop_nodes(self, node: Node) -> dict[str, list[Node]]:
        """Returns the control-flow nodes of the TensorFlow 1 loop that contains `node`, by operator type."""
        return self._loops[self._get_frame_name(node)]

    @cached_property
    def _loops(self) -> dict[str, dict[str, list[Node]]]:
        loops: dict[str, dict[str, list[Node]]] = defaultdict(lambda: defaultdict(list))
        for node in self.values():
            last = self[node.inputs[-1][0]].op if node.op in ("Merge", "Switch") else ""
            if node.op in ("Enter", "Exit") or (node.op, last) in (("Merge", "NextIteration"), ("Switch", "LoopCond")):
                loops[self._get_frame_name(node)][node.op].append(node)
        return loops

    def _get_frame_name(self, node: Node) -> str:
        for op in ("Exit", "Switch", "Merge"):
            node = self[node.inputs[0][0]] if node.op == op else node
        return str(node.attributes["frame_name"])


@dataclass
class ModelFile:
    graph: Body
    functions: dict[str, Any]
    version: int
    inputs: dict[str, Any] = field(default_factory=dict)
    """The signature's inputs by key, as TensorInfo messages. Empty for a frozen graph."""
    outputs: dict[str, Tensor] = field(default_factory=dict)
    read_variable: Callable[[str], Array | None] = lambda node: None
    _bodies: dict[str, Body] = field(default_factory=dict)

    def get_function_body(self, key: str) -> Body:
        if key not in self.functions:
            raise ZooError(f"the model calls the undefined function '{key}'")
        if key not in self._bodies:
            definition = self.functions[key]
            results = {result.key: result.value for result in definition.results}
            arguments = [argument.name for argument in definition.signature.inputs]
            self._bodies[key] = Body(
                definition.node, arguments, [results[r.name] for r in definition.signature.outputs]
            )
        return self._bodies[key]


def read_file(path: str) -> ModelFile:
    """Detects the format from the first field, since frozen graphs are often named saved_model.pb too."""
    sizes.check_file_size(path, sizes.MAX_ONNX_FILE_BYTES)
    data = Path(path).read_bytes()
    try:
        if data.startswith(b"\x08"):
            return _parse_saved_model(MESSAGES["SavedModel"].FromString(data), get_variables_index(path))
        return _parse_graph(MESSAGES["Graph"].FromString(data))
    except DecodeError as error:
        raise ZooError("is truncated, or neither a binary GraphDef nor a SavedModel") from error


def _parse_graph(graph: Any) -> ModelFile:
    if not graph.node:
        raise ZooError("holds no TensorFlow graph")
    functions = {function.signature.name: function for function in graph.library.function}
    return ModelFile(Body(graph.node), functions, graph.versions.producer)


def _parse_saved_model(model: Any, index: Path) -> ModelFile:
    if not model.meta_graphs:
        raise ZooError("holds no TensorFlow graph")
    meta = next((meta for meta in model.meta_graphs if list(meta.info.tags) == ["serve"]), model.meta_graphs[0])
    file = _parse_graph(meta.graph)
    signatures = {entry.key: entry.value for entry in meta.signatures if not entry.key.startswith("__saved_model")}
    if len(signatures) > 1 and "serving_default" not in signatures:
        raise ZooError(f"has no serving_default among its signatures: {', '.join(sorted(signatures))}")
    if not signatures and file.functions:
        raise ZooError("has no signature: save it with one, as in tf.saved_model.save(..., signatures=...)")
    if signatures:
        signature = signatures.get("serving_default") or next(iter(signatures.values()))
        file.inputs = dict(sorted((entry.key, entry.value) for entry in signature.inputs))
        file.outputs = dict(
            sorted((entry.key, file.graph.resolve_tensor(entry.value.name)) for entry in signature.outputs)
        )
    if keys := dict(_iter_checkpoint_keys(file)):
        checkpoint = Checkpoint(index)
        file.read_variable = lambda node: checkpoint.read_variable(keys[node]) if node in keys else None
    return file


def _iter_checkpoint_keys(file: ModelFile) -> Iterator[tuple[str, bytes]]:
    """Yields each variable's checkpoint key, from the RestoreV2 nodes. TensorFlow 2 keeps those in a function."""
    yield from _iter_restored_variables(file.graph)
    for call in file.graph.values():
        function = file.functions.get(call.attributes.get("f", "")) if call.op in CALLS else None
        if function and any(node.op == "RestoreV2" for node in function.node):
            body = file.get_function_body(function.signature.name)
            variables = {key: operand[0] for (key, _), operand in zip(body.arguments, call.inputs, strict=True)}
            yield from (
                (variables[argument], key) for argument, key in _iter_restored_variables(body) if argument in variables
            )


def _iter_restored_variables(body: Body) -> Iterator[tuple[str, bytes]]:
    for node in body.values():
        if node.op in ("Assign", "AssignVariableOp"):
            source, output_index = body.skip_identities(node.inputs[1])
            if source in body and body[source].op == "RestoreV2":
                keys, slices = (body[key].attributes["value"].strings for key, _ in body[source].inputs[1:])
                if not any(slices[output_index : output_index + 1]):  # else it is one part of a partitioned variable
                    yield node.inputs[0][0], keys[output_index]
