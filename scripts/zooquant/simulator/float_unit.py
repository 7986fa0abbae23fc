"""How a target computes the layers that do not run in integers."""

from collections.abc import Sequence

import onnx_ir as ir

from zooquant.ir.runner import Stage, create_node_runner
from zooquant.ir.table import QuantizationParameters
from zooquant.simulator.conversions import Conversion, create_dequantizer, create_quantizer
from zooquant.simulator.registry import Kernel, KernelContext
from zooquant.targets import Target


class FloatUnit:
    """float32 on the host. A back end with other float arithmetic overrides it."""

    bits = 32
    tolerance = 1e-4
    """The error of an equivalent implementation, as a fraction of a tensor's largest magnitude."""
    is_default_precision = False
    """Whether layers run here even if they have an integer kernel."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def approximate(self) -> FloatUnit:
        """A unit for estimates, which may differ in the last bits."""
        return self

    def create_runner(self, node: ir.Node) -> Stage:
        return create_node_runner(node)

    def create_compiled_runner(self, node: ir.Node) -> Stage | None:
        """A faster replacement for `create_runner` that calls compiled kernels, so that a tape can record it."""
        return None

    def create_quantized_kernel(self, context: KernelContext) -> Kernel | None:
        """The kernel of a quantized layer that the runtime dequantizes and computes in float; None for others."""
        return None

    def create_quantizer(self, parameters: QuantizationParameters, value: ir.Value) -> Conversion:
        return create_quantizer(parameters, self.target)

    def create_dequantizer(self, parameters: QuantizationParameters) -> Conversion:
        return create_dequantizer(parameters)

    def list_unrounded_values(self, graph: ir.Graph, float_nodes: Sequence[ir.Node]) -> list[ir.Value]:
        """The tensors that `float_nodes` read in float, even where integer layers read them quantized."""
        return []
