"""What the steps of the pipeline take and return, and the one test of whether a step helped."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from zooquant.config.calibration import QuantizationSettings
from zooquant.ir.table import QuantizationTable
from zooquant.quantization.mixed_precision.constraints import AccuracyConstraints
from zooquant.quantization.parameters.tables import RangeFunction, build_table
from zooquant.quantization.plan import PrecisionPlan
from zooquant.quantization.profile import FloatProfile
from zooquant.quantization.split import CalibrationSplit
from zooquant.simulator.model import QuantizedModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    """One way to quantize the model."""

    plan: PrecisionPlan
    get_range: RangeFunction
    fitted_table: QuantizationTable | None = None
    """None rounds each weight to its nearest integer."""
    loss: float | None = None
    """On the validation batches, once measured."""
    tensor_costs: Mapping[str, float] = field(default_factory=dict)
    """The output noise of the tensors that equalization changed, by name."""
    notes: tuple[str, ...] = ()

    @cached_property
    def model(self) -> QuantizedModel:
        return self.plan.lowered.bind_table(self.fitted_table or build_table(self.plan, self.get_range))

    def with_plan(self, plan: PrecisionPlan) -> Candidate:
        return replace(self, plan=plan, fitted_table=None, loss=None)


@dataclass(frozen=True)
class StepContext:
    split: CalibrationSplit
    method: QuantizationSettings
    constraints: AccuracyConstraints

    @property
    def is_tuning(self) -> bool:
        """Whether the steps of `method: auto` run."""
        return self.method.method == "auto" and bool(self.split.plan.layers) and self.split.can_validate

    @cached_property
    def profile(self) -> FloatProfile:
        return FloatProfile(self.split)

    def select_better(self, current: Candidate, candidate: Candidate, label: str, max_ratio: float = 1) -> Candidate:
        """`candidate` if its validation loss is below `max_ratio` times that of `current`."""
        (current, current_loss), (candidate, loss) = self.measure_loss(current), self.measure_loss(candidate)
        logger.info("%s: from %.1f to %.1f dB on validation samples", label, *map(_to_decibels, (current_loss, loss)))
        return candidate if loss < max_ratio * current_loss else current

    def measure_loss(self, candidate: Candidate) -> tuple[Candidate, float]:
        loss = self.split.compute_validation_loss(candidate.model) if candidate.loss is None else candidate.loss
        return replace(candidate, fitted_table=candidate.model.table, loss=loss), loss


def _to_decibels(noise_ratio: float) -> float:
    return -10 * math.log10(max(noise_ratio, 1e-20))
