"""Simulates float layers in the target's own runtime, since one differing float bit can change a later integer."""

from collections.abc import Callable
from functools import cache
from threading import Lock
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.backends.tflite import TfliteTarget
from zooquant.backends.tflite.builder import UnsupportedError
from zooquant.backends.tflite.writer import write_node
from zooquant.data.signature import Tensors
from zooquant.ir import traits
from zooquant.ir.graph import get_name, is_constant, is_float, iter_inputs
from zooquant.ir.runner import Stage
from zooquant.ir.table import QuantizationTable
from zooquant.simulator.float_unit import FloatUnit

INEXACT = {
    *traits.WEIGHTED, *traits.LOOKUP_TABLE_ACTIVATIONS - traits.STEP_FUNCTIONS - {"Abs", "Clip", "Neg", "Relu"},
    "AveragePool", "CumSum", "DecodeBoxes", "DetectionOutput", "GlobalAveragePool", "LogSoftmax", "LRN", "MatMul",
    "MulticlassNms", "ReduceMean", "ReduceProd", "ReduceSum", "Resize", "Rsqrt", "Softmax", "TopK",
}  # fmt: skip
"""The operators whose result IEEE 754 does not define: it depends on the order of a sum, on ties or on a library."""


class RuntimeFloatUnit(FloatUnit):
    target: TfliteTarget

    def __init__(self, target: TfliteTarget, create_runtime: Callable[[bytes], Any]) -> None:
        super().__init__(target)
        self.create_runtime = create_runtime

    def approximate(self) -> FloatUnit:
        """The reference kernels' float products are a hundred times slower than onnxruntime's."""
        return FloatUnit(self.target)

    def create_runner(self, node: ir.Node) -> Stage:
        if node.op_type not in INEXACT or not is_float(node.outputs[0]):
            return super().create_runner(node)
        try:
            writer = write_node(node, None, self.target, QuantizationTable({}))
        except UnsupportedError:
            return super().create_runner(node)
        input_names = [get_name(value) for value in iter_inputs(node) if not is_constant(value)]
        for value in node.outputs:
            writer.add_output(value)
        file, lock = writer.serialize(), Lock()
        indices = {key: index for key, (index, _) in file.tensor_locations.items()}
        output_indices = {key: indices[key] for key in map(get_name, node.outputs)}
        get_runtime = cache(lambda: self.create_runtime(file.content))

        def run(tensors: Tensors) -> Tensors:
            inputs = {indices[key]: np.asarray(tensors[key], order="C") for key in input_names}
            with lock:
                results = get_runtime().run(inputs, output_indices.values())
            return {key: np.asarray(results[index]) for key, index in output_indices.items()}

        return run
