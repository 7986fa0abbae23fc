"""A quantized model: what quantization returns, and what the simulator and every writer take."""

from dataclasses import dataclass, field
from itertools import takewhile

import onnx_ir as ir

from zooquant.ir.graph import get_name, is_constant, is_float
from zooquant.ir.table import QuantizationTable
from zooquant.ir.weights import has_weights
from zooquant.simulator.float_unit import FloatUnit
from zooquant.simulator.registry import FixedFormats, IntegerOperator, KernelContext
from zooquant.targets import Target


@dataclass(frozen=True)
class Layer:
    """One operator of the target: a node, and any activation function fused into it."""

    node: ir.Node
    operator: IntegerOperator | None
    """None if the target has no integer kernel for the node."""
    activation: ir.Node | None = None
    clamp: tuple[float, float] | None = None
    """The bounds that the kernel applies, if `activation` is a Relu or a Clip."""

    @property
    def nodes(self) -> list[ir.Node]:
        return [self.node, self.activation] if self.activation else [self.node]

    @property
    def operands(self) -> list[ir.Value]:
        """The inputs that an integer kernel takes quantized, except weights and biases."""
        count = self.operator.operand_count if self.operator else 0
        inputs = takewhile(is_float, self.node.inputs) if count is None else self.node.inputs[:count]
        return [value for value in inputs if value is not None]

    @property
    def outputs(self) -> list[ir.Value]:
        return list((self.activation or self.node).outputs)

    @property
    def tensors(self) -> list[ir.Value]:
        """The activations that the integer kernel reads and writes."""
        return [value for value in (*self.operands, *self.outputs) if is_float(value) and not is_constant(value)]

    @property
    def formats(self) -> dict[ir.Value, str]:
        """The key in `Target.formats` of each tensor that has a fixed format."""
        formats = (self.operator and self.operator.formats) or FixedFormats()
        sides = (self.operands, formats.inputs), (self.outputs, formats.outputs)
        return {values[index]: key for values, keys in sides for index, key in keys.items()}


@dataclass(frozen=True, eq=False)
class QuantizedModel:
    """Immutable: code that needs a different graph clones this one."""

    graph: ir.Graph = field(repr=False)
    table: QuantizationTable = field(repr=False)
    target: Target
    layers: tuple[Layer, ...] = field(repr=False)
    """In execution order."""
    float_unit: FloatUnit = field(repr=False)

    def get_kernel_context(self, layer: Layer) -> KernelContext | None:
        """None if the layer runs in float: it has no integer kernel, or the table lacks one of its tensors."""
        node, activations = layer.node, self.table.activations
        if not layer.operator or get_name(node) in self.table.float_nodes:
            return None
        entries = (self.table.constants.get((get_name(node), index)) for index in range(len(node.inputs)))
        constants = {index: entry for index, entry in enumerate(entries) if entry}
        inputs = [
            constants[index].parameters if index in constants else activations.get(get_name(value))
            for index, value in enumerate(layer.operands)
        ]
        outputs = [activations.get(get_name(value)) for value in layer.outputs if is_float(value)]
        if not all([*inputs, *outputs]) or (has_weights(node) and 1 not in constants):
            return None
        parameters = list(filter(None, inputs)), list(filter(None, outputs))
        return KernelContext(node, layer.activation, self.target, *parameters, constants, layer.clamp)
