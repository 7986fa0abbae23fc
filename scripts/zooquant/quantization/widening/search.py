"""Widens the elementwise tensors whose rounding measurably damages a part of an output.

All candidates first run in float. If that helps, groups of them are narrowed again, to the default type and later to
int16, wherever that costs little accuracy.
"""

import logging
import math
from collections import deque
from collections.abc import Mapping
from functools import cache

import numpy as np
import onnx_ir as ir

from zooquant.config.calibration import QuantizationSettings
from zooquant.data.signature import Array
from zooquant.errors import ZooError
from zooquant.ir.graph import get_name, get_static_shape
from zooquant.ir.postprocessing import list_compared_tensors
from zooquant.ir.precision import WidePrecision
from zooquant.ir.runner import FloatRunner
from zooquant.ir.state import get_state_pairs
from zooquant.ir.weights import count_static_macs
from zooquant.metrics.part_noise import PartNoise
from zooquant.quantization.candidates import Candidate, StepContext
from zooquant.quantization.legalization import convert_mixed_layers
from zooquant.quantization.parameters.tables import RangeFunction, build_table
from zooquant.quantization.plan import PrecisionPlan
from zooquant.quantization.range_selection import HistogramRanges
from zooquant.quantization.split import CalibrationSplit, sample_evenly
from zooquant.quantization.widening.regions import list_candidates
from zooquant.simulator.variants import VariantRunner

type Precisions = Mapping[str, WidePrecision]

MIN_GAIN_DB = 3
HARMLESS_NOISE, NEGLIGIBLE_NOISE = 10**-3.5, 10**-5  # added to a part's noise: to decide on widening, and on narrowing
TOLERANCES_DB = {None: 0.04, "int16": 0.08}
"""By narrower precision, the loss that is accepted for each tensor. Float is the costly one, since NPUs lack it."""
MAX_GROUP_TOLERANCE_DB = {None: 0.5, "int16": 2}  # so that a large group cannot hide a harmful tensor
MAX_TRIAL_COUNT = 14  # for each of the two narrower precisions
MAC_BUDGET, MIN_BATCH_COUNT, MAX_BATCH_COUNT = 4e9, 2, 16
MAX_STEP_COUNT = 64  # a step covers less of the data than a sample does
MIN_VALUE_COUNT, SMALL_OUTPUT_BATCH_COUNT = 256, 8  # a smaller output shows its parts only over several samples

logger = logging.getLogger(__name__)


def widen_tensors(split: CalibrationSplit, method: QuantizationSettings) -> PrecisionPlan:
    """The plan in which the tensors that need it are float."""
    plan = split.plan
    if not (candidates := list_candidates(plan)):
        return plan
    wide_plan = plan.with_widened(dict.fromkeys(candidates, "float"))
    trials = _Trials(wide_plan, HistogramRanges(plan.statistics, method), split)
    narrow, wide = trials.measure_noise({}), trials.initial_noise
    gains = 10 * np.log10((narrow + HARMLESS_NOISE) / (wide + HARMLESS_NOISE))
    logger.info("%d elementwise tensors in float gain up to %.1f dB", len(candidates), gains.max(initial=0))
    if not (is_damaged := gains >= MIN_GAIN_DB).any():
        return plan
    plan = _narrow_groups(trials, np.where(is_damaged, wide, np.maximum(wide, narrow)), None)
    # A tensor between float layers is float too, and must not fall to 8 bits when those layers become int16.
    narrow_names = set(map(get_name, plan.groups)) - plan.widened.keys()
    return plan.with_widened({key: "float" for key in candidates if key not in narrow_names})


def narrow_to_int16(candidate: Candidate, context: StepContext) -> Candidate:
    """Runs once the 8-bit ranges are final, since their steps set the precision that later tensors need."""
    plan = candidate.plan
    if "float" not in plan.widened.values() or plan.target.wide != "int16" or plan.target.activations.bits > 8:
        return candidate
    trials = _Trials(plan, candidate.get_range, context.split)
    return candidate.with_plan(_narrow_groups(trials, trials.initial_noise, "int16"))


class _Trials:
    """Measures variants of `plan` on a few calibration samples."""

    def __init__(self, plan: PrecisionPlan, get_range: RangeFunction, split: CalibrationSplit) -> None:
        self.plan, self._get_range = plan, cache(get_range)
        self._table = build_table(plan, self._get_range)
        batches = list(split.iter_feeds(sample_evenly(sorted(split.batches, key=min), _count_batches(plan.graph))))
        state_outputs = [pair.output for pair in get_state_pairs(plan.graph)]  # their errors reach later steps
        compared = list(dict.fromkeys([*list_compared_tensors(plan.graph), *state_outputs]))
        self._noise = PartNoise(list(map(FloatRunner(plan.graph, compared), batches)))
        model = convert_mixed_layers(plan.lowered.bind_table(self._table), plan.backend)
        self._runner = VariantRunner(model, compared, batches)
        self.initial_noise = self._noise.compute_ratios(self._runner.run_variant(model))

    def measure_noise(self, widened: Precisions) -> Array:
        plan = self.plan.with_widened(widened)
        model = plan.lowered.bind_table(build_table(plan, self._get_range, self._table))
        try:
            return self._noise.compute_ratios(self._runner.run_variant(convert_mixed_layers(model, plan.backend)))
        except ZooError:  # rounding made a computed index or shape invalid
            return np.full(self._noise.part_count, np.inf)


def _narrow_groups(trials: _Trials, goal: Array, narrower: WidePrecision | None) -> PrecisionPlan:
    """Breadth-first bisection. The loss is how many decibels the worst part lies above its noise in `goal`."""
    widened, loss = trials.plan.widened, 0.0
    groups = deque([[key for key, precision in widened.items() if precision == "float"]])
    for _ in range(MAX_TRIAL_COUNT):
        if not groups:
            break
        group = groups.popleft()
        trial = {key: new for key, old in widened.items() if (new := narrower if key in group else old)}
        ratios = (trials.measure_noise(trial) + NEGLIGIBLE_NOISE) / (goal + NEGLIGIBLE_NOISE)
        trial_loss = 10 * math.log10(ratios.max(initial=1))
        if trial_loss - loss <= min(len(group) * TOLERANCES_DB[narrower], MAX_GROUP_TOLERANCE_DB[narrower]):
            widened, loss = trial, trial_loss
        elif middle := len(group) // 2:
            groups += group[:middle], group[middle:]
    return trials.plan.with_widened(widened)


def _count_batches(graph: ir.Graph) -> int:
    is_small = any(math.prod(get_static_shape(value) or ()) < MIN_VALUE_COUNT for value in graph.outputs)
    count = int(MAC_BUDGET / max(sum(map(count_static_macs, graph)), 1))
    max_count = MAX_STEP_COUNT if get_state_pairs(graph) else MAX_BATCH_COUNT
    return min(max(count, SMALL_OUTPUT_BATCH_COUNT if is_small else MIN_BATCH_COUNT), max_count)
