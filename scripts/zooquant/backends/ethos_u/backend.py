"""Chooses the forms of a layer that the NPU runs."""

from dataclasses import replace

import onnx_ir as ir

from zooquant.backends.ethos_u import EthosTarget, builder  # noqa: F401  (a change to it reruns legalization)
from zooquant.backends.tflite.backend import WIDE_SOFTMAX_OUTPUT, TfliteBackend
from zooquant.backends.tflite.builder import UnsupportedError
from zooquant.backends.tflite.writer import write_node
from zooquant.ir.table import QuantizationParameters, QuantizationTable
from zooquant.lowering.decompositions.elementwise import QUANTIZABLE
from zooquant.quantization.legalization.conversions import widen_parameters
from zooquant.simulator.registry import KernelContext

INT16_SOFTMAX_OUTPUT = QuantizationParameters("int16", 2.0**-15)


class EthosBackend(TfliteBackend):
    target: EthosTarget

    def supports_layer(self, node: ir.Node, kernel: KernelContext | None, table: QuantizationTable) -> bool:
        """A lookup table is a GATHER, which U55 lacks, so an activation function is decomposed if it can be."""
        try:
            operators = write_node(node, kernel, self.target, table).builder.operators
        except UnsupportedError:
            return False
        is_table = node.op_type in QUANTIZABLE and any(operator.name == "GATHER" for operator in operators)
        return self.target.is_u85 or not is_table

    def adjust_kernel_parameters(self, original: KernelContext, uniform: KernelContext) -> KernelContext:
        required = super().adjust_kernel_parameters(original, uniform)
        if list(required.outputs) == [WIDE_SOFTMAX_OUTPUT]:  # the NPU has no int16 zero point
            return replace(required, inputs=[widen_parameters(original.inputs[0], 16)], outputs=[INT16_SOFTMAX_OUTPUT])
        return required


BACKEND = EthosBackend
