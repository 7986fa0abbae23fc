"""The interface between the core and a directory of `zooquant/backends/`. docs/extending.md walks through it."""

import importlib
from collections.abc import Container, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import onnx
import onnx_ir as ir

import zooquant.simulator.operators  # noqa: F401  (registers the default kernels)
from zooquant.config.calibration import Override, QuantizationSettings
from zooquant.config.source import ModelSource
from zooquant.data.samples import SampleIndex, Samples
from zooquant.errors import ZooError, format_suggestion
from zooquant.ir import operators
from zooquant.ir.table import QuantizationTable
from zooquant.simulator.float_unit import FloatUnit
from zooquant.simulator.model import QuantizedModel
from zooquant.simulator.registry import KernelContext
from zooquant.targets import BUILT_IN, Target

if TYPE_CHECKING:
    from zooquant.calibration.statistics import Statistics
    from zooquant.quantization.parameters.tables import RangeFunction
    from zooquant.quantization.plan import PrecisionPlan


class Backend:
    """What a target's YAML cannot express. The defaults describe a chip that has no further rules."""

    derives_weight_scales = False
    """Whether the vendor's compiler computes the weight scales, so that quantization must not adjust them."""

    def __init__(self, target: Target) -> None:
        self.target = target

    # Lowering

    def rewrite_graph(self, graph: ir.Graph, preserved_names: Container[str]) -> None:
        """Rewrites the float graph in place into operators that the target has, keeping its function."""

    def supports_integer(self, node: ir.Node) -> bool:
        """Whether the target has an integer kernel for a node for which the simulator has one."""
        return True

    def supports_fusion(self, node: ir.Node, activation: ir.Node) -> bool:
        return activation.op_type in self.target.fuse

    def get_fused_bounds(self, bounds: tuple[float, float]) -> tuple[float, float]:
        """The bounds that a kernel applies for a fused clamp to `bounds`."""
        return bounds

    # Quantization

    def read_overrides(self, graph: ir.Graph, method: QuantizationSettings) -> Sequence[Override]:
        """Overrides from the vendor's own files; `method.overrides` take precedence."""
        return ()

    def import_quantization(
        self, graph: ir.Graph, statistics: Statistics, method: QuantizationSettings
    ) -> QuantizedModel | None:
        """The model that the vendor's own files define, if `method` names such files."""
        return None

    def compile_table(self, plan: PrecisionPlan, get_range: RangeFunction) -> QuantizationTable | None:
        """The table, if the vendor's compiler derives it by rules of its own."""
        return None

    def finalize_model(self, model: QuantizedModel, plan: PrecisionPlan, index: SampleIndex) -> QuantizedModel:
        """The last step of quantization, after legalization. `index` describes the calibration samples."""
        return model

    def adopt_model(
        self, model: QuantizedModel, source: ModelSource, is_source_row: bool, samples: Samples | None
    ) -> QuantizedModel:
        """Replaces quantization for a file that has its own parameters. Other rows need `Target.imports_parameters`."""
        return model

    # Legalization, for a target with `uniform_types`

    def adjust_kernel_parameters(self, original: KernelContext, uniform: KernelContext) -> KernelContext:
        """The parameters that a layer's kernel requires, given those of the table and those of one type."""
        return uniform

    def supports_layer(self, node: ir.Node, kernel: KernelContext | None, table: QuantizationTable) -> bool:
        """Whether the runtime computes `node` with these parameters; in float if `kernel` is None."""
        return True

    # Simulation

    @cached_property
    def float_unit(self) -> FloatUnit:
        return FloatUnit(self.target)


def load_backend(target: Target) -> Backend:
    """A back end's directory may hold `backend.py`, which assigns its subclass to `BACKEND`."""
    _check_operator_names(target)
    if not target.backend or not (BUILT_IN / target.backend / "backend.py").exists():
        return Backend(target)
    backend: Backend = importlib.import_module(f"zooquant.backends.{target.backend}.backend").BACKEND(target)
    return backend


def _register_kernels() -> None:
    """Any target may name any back end's recipes."""
    for path in sorted([*BUILT_IN.glob("*/kernels.py"), *BUILT_IN.glob("*/kernels")]):
        importlib.import_module(f"zooquant.backends.{path.parent.name}.kernels")


def _check_operator_names(target: Target) -> None:
    for op_type in target.list_operator_names():
        if op_type not in operators.OPERATORS and not onnx.defs.has(op_type):
            known = [*operators.OPERATORS, *(schema.name for schema in onnx.defs.get_all_schemas())]
            raise ZooError(
                f"target '{target.name}' names the unknown operator '{op_type}'{format_suggestion(op_type, known)}"
            )


_register_kernels()  # on import, so that `INTEGER_OPERATORS` is complete before a target is loaded
