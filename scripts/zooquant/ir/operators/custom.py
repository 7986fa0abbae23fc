"""`Custom`: the operator type of all plugin operators."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.errors import ZooError
from zooquant.ir import plugin_files
from zooquant.ir.graph import DOMAIN, describe, get_attributes, get_static_shape
from zooquant.ir.operators import TensorType, define

CUSTOM = "Custom"
Shape = tuple[int, ...]


@dataclass(frozen=True)
class CustomAttributes:
    """A `Custom` node's attributes."""

    plugin: str
    digest: str
    operation_name: str
    param: str
    """JSON, since ONNX attributes have no booleans and no empty lists."""
    tpu: int
    do_quant: int
    threshold_overwrite: str

    @classmethod
    def from_node(cls, node: ir.Node) -> Self | None:
        return cls(**get_attributes(node)) if (node.domain, node.op_type) == (DOMAIN, CUSTOM) else None

    @property
    def operator(self) -> plugin_files.CustomOperator:
        # Never load the file here: an untrusted model file must not select code to run.
        if self.digest not in plugin_files.LOADED:
            raise ZooError(f"'{self.operation_name}' needs the plugin {self.plugin}, as it was at conversion")
        return plugin_files.LOADED[self.digest].operators[self.operation_name]

    @property
    def keywords(self) -> Mapping[str, Any]:
        return dict(json.loads(self.param))

    def infer_shapes(self, inputs: Sequence[Shape | None]) -> list[Shape]:
        declared: Any = self.operator.shape(*inputs, **self.keywords) if self.operator.shape else inputs[0] or ()
        is_multi_output = len(declared) > 0 and isinstance(declared[0], Sequence)
        return [tuple(map(int, shape)) for shape in (declared if is_multi_output else [declared])]

    def check_outputs(self, results: Any, inputs: Iterable[Array | None]) -> tuple[Array, ...]:
        """A kernel's `results` as arrays, checked against the shapes that the operator declares."""
        arrays = tuple(map(np.asarray, results if isinstance(results, tuple) else (results,)))
        actual = [y.shape for y in arrays]
        expected = self.infer_shapes([None if x is None else x.shape for x in inputs])
        if actual != expected:
            raise ZooError(f"{self.plugin}: '{self.operation_name}' returned shapes {actual}, but declares {expected}")
        return arrays


def get_operation_name(node: ir.Node) -> str:
    plugin = CustomAttributes.from_node(node)
    return plugin.operation_name if plugin else node.op_type


def load_plugins(graph: ir.Graph) -> None:
    """Load the plugins that a converted graph records."""
    for path in dict.fromkeys(use.plugin for use in map(CustomAttributes.from_node, graph) if use):
        plugin_files.load_plugin(path)


def _infer_types(node: ir.Node) -> list[TensorType]:
    if any(value is not None and get_static_shape(value) is None for value in node.inputs):
        raise ZooError(f"{describe(node)}: a custom operator needs inputs of fixed shapes")
    shapes = CustomAttributes(**get_attributes(node)).infer_shapes(list(map(get_static_shape, node.inputs)))
    return [(ir.DataType.FLOAT, shape) for shape in shapes]


def _run_kernel(*inputs: Array | None, **attrs: Any) -> tuple[Array, ...]:
    use = CustomAttributes(**attrs)
    # Inputs are copied, because an in-place kernel would corrupt them for their other consumers.
    results = use.operator.kernel(*(None if x is None else x.copy() for x in inputs), **use.keywords)
    return tuple(y.astype(np.float32, copy=False) for y in use.check_outputs(results, inputs))


define(CUSTOM, _infer_types, kernel=_run_kernel)
