"""Adds nodes to a graph, with shape inference and constant folding on insertion."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir import annotations, inference
from zooquant.ir.graph import DOMAIN, get_name, iter_inputs
from zooquant.ir.operators import OPERATORS
from zooquant.ir.windows import make_padding_explicit

Operand = ir.Value | Array | np.generic | None


class Builder:
    def __init__(self, graph: ir.Graph, reserved: Iterable[str] = ()) -> None:
        """`reserved` are the source's tensor names, which generated names must avoid."""
        self.graph = graph
        self.before: ir.Node | None = None
        """The insertion point: new nodes precede this node. None appends them."""
        self.scope = ""
        """The prefix of generated names: the name of the source node being converted."""
        nodes = list(ir.traversal.RecursiveGraphIterator(graph))
        values = [*graph.inputs, *graph.initializers.values(), *(value for node in nodes for value in node.outputs)]
        self._used_names = {*reserved, *map(get_name, values), *map(get_name, nodes)}
        self._generated_names: set[str] = set()
        self._suffix_counts: Counter[str] = Counter()

    def make_unique_name(self, hint: str) -> str:
        """A name that no tensor or node has."""
        candidate = hint
        while candidate in self._used_names:
            self._suffix_counts[hint] += 1
            candidate = f"{hint}_{self._suffix_counts[hint]}"
        self._used_names.add(candidate)
        self._generated_names.add(candidate)
        return candidate

    def add_input(self, key: str, dtype: Any, shape: Sequence[int]) -> ir.Value:
        self._used_names.add(key)
        self.graph.inputs.append(ir.val(key, ir.DataType.from_numpy(np.dtype(dtype)), list(shape)))
        return self.graph.inputs[-1]

    def constant(self, array: Array | np.generic | annotations.SourceConstant) -> ir.Value:
        if isinstance(array, annotations.SourceConstant):
            return annotations.annotate(self.constant(array.dequantize()), array)
        return self._add_initializer(
            ir.Value(name=self.make_unique_name(f"{self.scope}_constant")), np.asarray(array, order="C")
        )

    def op(self, op_type: str, /, *inputs: Operand, **attributes: Any) -> ir.Value:
        """Add an ONNX or zooquant operator with one output. Attributes that are None are omitted."""
        return self.ops(op_type, 1, *inputs, **attributes)[0]

    def ops(self, op_type: str, count: int, /, *inputs: Operand, **attributes: Any) -> list[ir.Value]:
        """Like `op`, with `count` outputs."""
        values = [value if value is None or isinstance(value, ir.Value) else self.constant(value) for value in inputs]
        names = [self.make_unique_name(f"{self.scope}_{op_type}") for _ in range(count)]
        provided = {key: value for key, value in attributes.items() if value is not None}
        domain = DOMAIN if op_type in OPERATORS else ""
        outputs = [ir.Value(name=key) for key in names]
        node = ir.node(op_type, values, provided, domain=domain, outputs=outputs, name=names[0])
        if self.before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.before, node)
        return self.infer_and_fold(node)

    def assign_name(self, value: ir.Value, key: str) -> ir.Value:
        """Name `value` after the source tensor `key`. If it already has a source name, add an Identity first."""
        if value.name == key:
            return value
        if value.name not in self._generated_names:
            value = self.op("Identity", value)
        self._used_names.add(key)
        value.name = key
        return value

    def infer_and_fold(self, node: ir.Node) -> list[ir.Value]:
        """Infer the types of the outputs of an inserted node. Constant outputs replace the node as initializers."""
        if pads := make_padding_explicit(node):
            before, self.before = self.before, node
            node.replace_input_with(0, self.op("Pad", node.inputs[0], np.array(pads, np.int64)))
            self.before = before
        inference.infer(node)
        arrays = inference.evaluate(node)
        if arrays is None:
            return list(node.outputs)
        folded = [ir.Value(name=value.name, metadata_props=dict(value.metadata_props)) for value in node.outputs]
        annotations.propagate_to_folded(node, folded[0], np.shape(arrays[0]))
        ir.convenience.replace_all_uses_with(node.outputs, folded, replace_graph_outputs=True)
        self.graph.remove(node, safe=True)
        return [self._add_initializer(value, array) for value, array in zip(folded, arrays, strict=True)]

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Redirect the uses of `old` to `new`, which takes its name, and remove the nodes that become unused."""
        if new.is_graph_input() or new.is_graph_output() or new.uses() or new.is_initializer():
            if old.is_graph_output():  # both names must be preserved
                self.replace(old, self.op("Identity", new))
                return
        else:
            new.name, old.name = old.name, self.make_unique_name(get_name(old))
            new.metadata_props.update(old.metadata_props)
        ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
        worklist = [old]
        while worklist:
            node = worklist.pop().producer()
            if node and node.graph is self.graph and not any(v.uses() or v.is_graph_output() for v in node.outputs):
                worklist += iter_inputs(node)
                self.graph.remove(node, safe=True)

    def _add_initializer(self, value: ir.Value, array: Array) -> ir.Value:
        value.const_value = ir.tensor(array, name=value.name)
        value.dtype, value.shape = value.const_value.dtype, ir.Shape(array.shape)
        self.graph.register_initializer(value)
        return value
