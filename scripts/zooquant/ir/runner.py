"""Float execution: onnxruntime sessions, with Python kernels between them."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array, Tensors
from zooquant.errors import wrap_parse_errors
from zooquant.ir import operators
from zooquant.ir.graph import describe, get_attributes, get_constant, get_name, get_static_shape, iter_inputs
from zooquant.ir.operators.custom import CustomAttributes
from zooquant.ir.session import Session
from zooquant.ir.state import get_state_pairs
from zooquant.ir.traits import NONDETERMINISTIC

MAX_THREAD_BYTES = 400 * 2**20

Stage = Callable[[Tensors], Tensors]


class FloatRunner:
    """Computes the named tensors of a graph; by default its outputs."""

    def __init__(
        self, graph: ir.Graph, output_names: Iterable[str] | None = None, segment: Sequence[ir.Node] | None = None
    ) -> None:
        """With `segment`, only those nodes run, and the feeds must have their inputs."""
        self.output_names = [get_name(value) for value in graph.outputs] if output_names is None else list(output_names)
        self._state_pairs = get_state_pairs(graph)
        self.state: Tensors = {}
        """The values of the state inputs that the next feeds lack."""
        required = {*self.output_names, *(pair.output for pair in self._state_pairs)}
        self.constants = {
            key: value.const_value.numpy()
            for key, value in graph.initializers.items()
            if key in required and value.const_value
        }
        self.stages: list[Stage] = []
        for in_python, group in groupby(reversed(list(graph) if segment is None else segment), has_python_kernel):
            downstream_inputs, nodes = set(required), list[ir.Node]()
            for node in group:
                if any(value.name in required for value in node.outputs):
                    required.update(map(get_name, iter_inputs(node)))
                    nodes.append(node)
            if in_python:
                self.stages += map(create_node_runner, nodes)
            elif nodes:
                outputs = [
                    get_name(value) for node in nodes for value in node.outputs if value.name in downstream_inputs
                ]
                self.stages.append(Session(nodes[::-1], outputs))
        self.stages.reverse()

    def __call__(self, feeds: Tensors) -> Tensors:
        tensors = self.constants | self.state | feeds
        for stage in self.stages:
            tensors |= stage(tensors)
        self.state = {pair.input: tensors[pair.output] for pair in self._state_pairs}
        return {key: tensors[key] for key in self.output_names}


def create_node_runner(node: ir.Node) -> Stage:
    """A function that runs `node` in float, on inputs of any shape."""
    operator, outputs = operators.find(node), [get_name(value) for value in node.outputs]
    if operator is None or operator.kernel is None:
        return Session([node], [key for key in outputs if key], any_shape=True)
    kernel, attrs = operator.kernel, get_attributes(node)

    def run(tensors: Tensors) -> Tensors:
        with wrap_parse_errors(describe(node), IndexError, ValueError):
            results = kernel(*(tensors.get(get_name(value), get_constant(value)) for value in node.inputs), **attrs)
        results = results if isinstance(results, tuple) else (results,)
        return {key: np.asarray(result) for key, result in zip(outputs, results, strict=False)}

    return run


def apply_chain(nodes: Sequence[ir.Node], x: Array) -> Array:
    """Run a chain of single-input `nodes` on `x`."""
    for node in nodes:
        x = create_node_runner(node)({get_name(value): x for value in node.inputs if get_constant(value) is None})[
            get_name(node.outputs[0])
        ]
    return x


def count_usable_threads(graph: ir.Graph, thread_count: int) -> int:
    """Each thread holds every activation."""
    return max(min(thread_count, MAX_THREAD_BYTES // count_activation_bytes(graph)), 1) if is_repeatable(graph) else 1


def is_repeatable(graph: ir.Graph) -> bool:
    """A random operator or a plugin's kernel may keep state between calls."""
    return not any(node.op_type in NONDETERMINISTIC or CustomAttributes.from_node(node) for node in graph.all_nodes())


def count_activation_bytes(graph: ir.Graph) -> int:
    return sum(map(count_float_bytes, (*graph.inputs, *(value for node in graph for value in node.outputs))))


def count_float_bytes(value: ir.Value) -> int:
    return 4 * math.prod(get_static_shape(value) or ())


def has_python_kernel(node: ir.Node) -> bool:
    operator = operators.find(node)
    return operator is not None and operator.kernel is not None
