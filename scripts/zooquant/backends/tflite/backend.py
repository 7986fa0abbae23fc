"""What LiteRT's kernels require of a quantized model."""

from collections.abc import Container
from dataclasses import replace
from functools import cached_property
from typing import Any

import onnx_ir as ir

from zooquant.backends.tflite import TfliteOptions, TfliteTarget
from zooquant.backends.tflite.builder import UnsupportedError
from zooquant.backends.tflite.float_unit import RuntimeFloatUnit
from zooquant.backends.tflite.importing import retarget_model
from zooquant.backends.tflite.interface import adapt_interface
from zooquant.backends.tflite.original import mark_original
from zooquant.backends.tflite.runtime import LiteRtRuntime
from zooquant.backends.tflite.writer import write_node
from zooquant.config.source import ModelSource
from zooquant.data.samples import SampleIndex, Samples
from zooquant.ir.graph import get_axis_length, is_only_copied
from zooquant.ir.table import QuantizationParameters, QuantizationTable
from zooquant.lowering.backend import Backend
from zooquant.lowering.folding import fold_hard_sigmoids
from zooquant.quantization.plan import PrecisionPlan
from zooquant.simulator.float_unit import FloatUnit
from zooquant.simulator.model import QuantizedModel
from zooquant.simulator.registry import KernelContext

MAX_INT8_SOFTMAX_LENGTH = 511  # with an int8 output, the kernel aborts once a row's sum of exp(x - max) reaches 512
MAX_SOFTMAX_LENGTH = 4095  # that sum has 12 integer bits
WIDE_SOFTMAX_OUTPUT = QuantizationParameters("int16", 2.0**-16, -(2**15))


class TfliteBackend(Backend):
    target: TfliteTarget
    runtime_class: Any = LiteRtRuntime

    def rewrite_graph(self, graph: ir.Graph, preserved_names: Container[str]) -> None:
        fold_hard_sigmoids(graph, preserved_names)

    def supports_integer(self, node: ir.Node) -> bool:
        return node.op_type != "Softmax" or get_axis_length(node) <= MAX_SOFTMAX_LENGTH

    def supports_layer(self, node: ir.Node, kernel: KernelContext | None, table: QuantizationTable) -> bool:
        try:
            write_node(node, kernel, self.target, table)
        except UnsupportedError:
            return False
        return True

    def adjust_kernel_parameters(self, original: KernelContext, uniform: KernelContext) -> KernelContext:
        node = original.node
        if node.op_type == "Softmax" and original.inputs[0].bits == 8:
            is_wide = get_axis_length(node) > MAX_INT8_SOFTMAX_LENGTH
            if original.output.bits > 8:  # QUANTIZE converts an int16 tensor with a zero point to int8 only
                is_wide = is_only_copied(node.outputs[0])
            return replace(original, outputs=[WIDE_SOFTMAX_OUTPUT]) if is_wide else uniform
        if node.op_type == "PRelu" and uniform.output.bits > 8:  # the slope stays int8
            slope = uniform.inputs[1]
            narrowed = (
                original.inputs[1]
                if original.inputs[1].bits == 8
                else QuantizationParameters("int8", slope.scale * 256)
            )
            return replace(uniform, inputs=[uniform.inputs[0], narrowed])
        return uniform

    def finalize_model(self, model: QuantizedModel, plan: PrecisionPlan, index: SampleIndex) -> QuantizedModel:
        options = self.target.interface
        return model if options == TfliteOptions() else adapt_interface(model, self, options, index.normalizations)

    def adopt_model(
        self, model: QuantizedModel, source: ModelSource, is_source_row: bool, samples: Samples | None
    ) -> QuantizedModel:
        if not is_source_row:
            return retarget_model(model, self, source, samples)
        mark_original(model.graph, "source")
        return model

    @cached_property
    def float_unit(self) -> FloatUnit:
        return RuntimeFloatUnit(self.target, self.runtime_class)


BACKEND = TfliteBackend
