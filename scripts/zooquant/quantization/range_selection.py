"""Functions that give each tensor its range: from its histogram alone, or from the outputs' sensitivity to it."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from zooquant.calibration.autodiff.loss import OutputLoss
from zooquant.calibration.observers.sensitivity import SensitivityObserver
from zooquant.calibration.ranges import Range, choose_range
from zooquant.calibration.statistics import Statistics
from zooquant.config.calibration import QuantizationSettings
from zooquant.ir.graph import get_name
from zooquant.quantization.equalization.proposal import EqualizationProposal
from zooquant.quantization.parameters.tables import RangeFunction
from zooquant.targets import Activations

INT16_HEADROOM = 2  # one of 16 bits is reserved for values beyond the calibrated range


@dataclass(frozen=True)
class HistogramRanges:
    statistics: Statistics
    method: QuantizationSettings

    def __call__(self, value: ir.Value, spec: Activations) -> Range:
        method = "minmax" if self.method.method == "auto" else self.method.method
        histogram, percentile = self.statistics.get_histogram(value), self.method.percentile
        return choose_range(histogram, method, bits=spec.bits, symmetric=spec.symmetric, percentile=percentile)


@dataclass(frozen=True)
class SensitivityRanges:
    statistics: Statistics
    sensitivities: SensitivityObserver
    loss: OutputLoss
    clipping_weight: float | None
    """None clips nothing."""
    clipping_penalty: float = 0

    def __call__(self, value: ir.Value, spec: Activations) -> Range:
        key, histogram = get_name(value), self.statistics.get_histogram(value)
        extremes = histogram.low, histogram.high
        if spec.bits > 8:
            return _add_headroom(extremes)
        # An output's rare peaks are its predictions, unless its task weights the values.
        is_output = key in self.loss.tensors and key not in self.loss.emphasized
        if not self.clipping_weight or key not in self.sensitivities or is_output:
            return extremes
        low, high = self.sensitivities[key].find_best_range(
            extremes, spec.symmetric, self.clipping_weight, self.clipping_penalty
        )
        # Softmax has no gradient far below its largest input, but clipping those inputs upward changes it.
        return extremes[0] if any(node.op_type == "Softmax" for node in value.consumers()) else low, high


@dataclass(frozen=True)
class EqualizedRanges:
    proposal: EqualizationProposal
    fallback: RangeFunction
    """For the tensors that were not equalized."""

    def __call__(self, value: ir.Value, spec: Activations) -> Range:
        if not (extremes := self.proposal.extremes.get(get_name(value))):
            return self.fallback(value, spec)
        return _add_headroom(extremes) if spec.bits > 8 else self.proposal.ranges.get(get_name(value), extremes)


@dataclass(frozen=True)
class KnownRanges:
    ranges: Mapping[str, Range]
    fallback: RangeFunction
    """For the tensors that `ranges` lacks."""

    def __call__(self, value: ir.Value, spec: Activations) -> Range:
        return self.ranges.get(get_name(value)) or self.fallback(value, spec)


def _add_headroom(extremes: Range) -> Range:
    return extremes[0] * INT16_HEADROOM, extremes[1] * INT16_HEADROOM
