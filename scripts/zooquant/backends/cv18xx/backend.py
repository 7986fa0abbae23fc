"""tpu-mlir's rules for merging, fusion and thresholds."""

import math
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import cached_property

import onnx_ir as ir

from zooquant.backends.cv18xx import Cv18xxTarget, compiler
from zooquant.backends.cv18xx.bfloat16 import Bfloat16Unit
from zooquant.backends.cv18xx.merging import merge_pointwise_convolutions
from zooquant.backends.cv18xx.vendor_tables import read_qtable, read_thresholds
from zooquant.calibration.ranges import Range
from zooquant.calibration.statistics import Statistics
from zooquant.config.calibration import Override, QuantizationSettings
from zooquant.data.samples import SampleIndex
from zooquant.ir.graph import get_clamp_range, get_name
from zooquant.ir.table import QuantizationTable
from zooquant.lowering import lower_graph
from zooquant.lowering.backend import Backend
from zooquant.quantization.parameters.tables import RangeFunction, build_table
from zooquant.quantization.plan import PrecisionPlan
from zooquant.simulator.float_unit import FloatUnit
from zooquant.simulator.model import QuantizedModel
from zooquant.targets import Activations


class Cv18xxBackend(Backend):
    target: Cv18xxTarget
    derives_weight_scales = True

    def rewrite_graph(self, graph: ir.Graph, preserved_names: Container[str]) -> None:
        if self.target.thresholds and self.target.thresholds.merge_pointwise:
            merge_pointwise_convolutions(graph, preserved_names)

    def supports_fusion(self, node: ir.Node, activation: ir.Node) -> bool:
        low, _ = get_clamp_range(activation) or (0, math.inf)
        return super().supports_fusion(node, activation) and not (self.target.fuses_as_relu and low != 0)

    def get_fused_bounds(self, bounds: tuple[float, float]) -> tuple[float, float]:
        return (0, math.inf) if self.target.fuses_as_relu else bounds

    def read_overrides(self, graph: ir.Graph, method: QuantizationSettings) -> Sequence[Override]:
        return read_qtable(method.qtable, graph) if method.qtable else ()

    def import_quantization(
        self, graph: ir.Graph, statistics: Statistics, method: QuantizationSettings
    ) -> QuantizedModel | None:
        """The model that tpu-mlir derives from `method.table`: no search, widening or reconstruction."""
        if not method.table:
            return None
        thresholds = read_thresholds(method.table, graph)
        overrides = [*self.read_overrides(graph, method), *method.load_overrides()]
        preserved_names = {*thresholds, *(key for override in overrides for key in (*override.layer, *override.tensor))}
        default = Override(layer=("*",), precision="bf16" if self.float_unit.is_default_precision else "int8")
        plan, missing = PrecisionPlan(lower_graph(graph, self, preserved_names), statistics, [default, *overrides]), []

        def get_range(value: ir.Value, _: Activations) -> Range:
            if get_name(value) in thresholds:
                return 0, thresholds[get_name(value)]
            missing.append(get_name(value))
            return statistics.get_histogram(value).low, statistics.get_histogram(value).high

        table = build_table(plan, get_range)
        # A tensor that received another's threshold needed none of its own.
        provided = set(thresholds.values())
        if missing := [
            key for key in missing if key in table.activations and table.thresholds.get(key) not in provided
        ]:
            note = f"{method.table} lacks {len(missing)} tensors, first '{missing[0]}'; they got min/max ranges"
            table = replace(table, notes=(note,))
        return plan.lowered.bind_table(table)

    def compile_table(self, plan: PrecisionPlan, get_range: RangeFunction) -> QuantizationTable | None:
        rules = self.target.thresholds
        return compiler.compile_table(plan, get_range, rules) if rules else None

    def finalize_model(self, model: QuantizedModel, plan: PrecisionPlan, index: SampleIndex) -> QuantizedModel:
        rules = self.target.thresholds
        return replace(model, table=compiler.encode_rounding_in_weights(plan, model.table, rules)) if rules else model

    @cached_property
    def float_unit(self) -> FloatUnit:
        return Bfloat16Unit(self.target, self.target.bfloat16) if self.target.bfloat16 else FloatUnit(self.target)


BACKEND = Cv18xxBackend
