"""The context of an integer kernel, and the registries of kernel factories."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.graph import get_attributes
from zooquant.ir.table import QuantizationParameters, QuantizedConstant
from zooquant.simulator.conversions import quantize
from zooquant.simulator.fixedpoint import Rescaling, get_rescaling
from zooquant.simulator.kernels.rescaling import OutputStage
from zooquant.targets import Target

Kernel = Callable[..., Array | Sequence[Array]]
"""Takes all of a node's inputs, with None for an absent one. It keeps no state between calls."""


@dataclass(frozen=True)
class KernelContext:
    """The node, target and quantization parameters for which an integer kernel is created."""

    node: ir.Node
    activation: ir.Node | None
    """Fused behind the node; `outputs` then describes its result."""
    target: Target
    inputs: Sequence[QuantizationParameters]
    """Of the node's operands, in order."""
    outputs: Sequence[QuantizationParameters]
    constants: dict[int, QuantizedConstant]
    clamp: tuple[float, float] | None = None
    """The real bounds of a fused Relu or Clip."""

    @property
    def output(self) -> QuantizationParameters:
        return self.outputs[0]

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return get_attributes(self.node)

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and highest stored output, after any fused clamp."""
        low, high = quantize(np.array(self.clamp or (-np.inf, np.inf)), self.output, self.target)
        return int(low), int(high)

    def create_output_stage(self, rescale: Callable[..., Any], multiplier: Array, exponent: Array) -> OutputStage:
        return OutputStage(rescale, multiplier, exponent, self.output.zero_point, *self.limits, self.output.dtype)

    def get_rescaling(self, wide: bool = False) -> Rescaling:
        """How the target rescales this operator's accumulator; `wide` if that exceeds 32 bits."""
        rounding = self.target.rounding
        default = rounding.wide_accumulator if wide else rounding.accumulator
        configured = get_rescaling(rounding.operators.get(self.node.op_type, default))
        # A wide accumulator times a 31-bit multiplier would overflow.
        return get_rescaling(default) if wide and not configured.factor_type else configured


KernelFactory = TypeVar("KernelFactory", bound=Callable[[KernelContext], Kernel])


@dataclass(frozen=True)
class FixedFormats:
    """The inputs and outputs, by index, that are stored in one of `Target.formats`."""

    inputs: Mapping[int, str] = field(default_factory=dict)
    outputs: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class IntegerOperator:
    create_kernel: Callable[[KernelContext], Kernel]
    operand_count: int | None
    """The number of leading inputs that are quantized; None for all float inputs. Others are passed unchanged."""
    fuses_clamp: bool
    """Whether its kernel clamps to `KernelContext.limits`."""
    keeps_scale: bool
    """Whether its outputs are some of its first input's values."""
    accepts: Callable[[ir.Node], bool]
    formats: FixedFormats | None = None


INTEGER_OPERATORS: dict[str, IntegerOperator] = {}
RECIPES: dict[tuple[str, str], Callable[[KernelContext], Kernel]] = {}


def register_integer_operator(
    *op_types: str,
    operand_count: int | None = 1,
    fuses_clamp: bool = False,
    keeps_scale: bool = False,
    accepts: Callable[[ir.Node], bool] = lambda node: True,
    formats: FixedFormats | None = None,
) -> Callable[[KernelFactory], KernelFactory]:
    """Registers the kernel factory of `op_types`. A node that `accepts` rejects runs in float."""

    def register(create_kernel: KernelFactory) -> KernelFactory:
        INTEGER_OPERATORS.update(
            dict.fromkeys(
                op_types, IntegerOperator(create_kernel, operand_count, fuses_clamp, keeps_scale, accepts, formats)
            )
        )
        return create_kernel

    return register


def register_recipe(name: str, *op_types: str) -> Callable[[KernelFactory], KernelFactory]:
    """Registers an alternative kernel factory for `op_types`, which `Target.recipes` selects by `name`."""

    def register(create_kernel: KernelFactory) -> KernelFactory:
        RECIPES.update({(op_type, name): create_kernel for op_type in op_types})
        return create_kernel

    return register
