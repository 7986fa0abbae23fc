"""`precision: auto`: widens the tensors with the most noise per multiply-accumulate, until the limits are met."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from zooquant.config.calibration import Override
from zooquant.ir.graph import get_name
from zooquant.ir.weights import count_static_macs
from zooquant.quantization.candidates import Candidate, StepContext
from zooquant.quantization.mixed_precision.constraints import ConstraintChecker
from zooquant.quantization.parameters.tables import copy_fitted_weights
from zooquant.quantization.plan import PrecisionPlan
from zooquant.quantization.profile import measure_sensitivities
from zooquant.quantization.steps import compute_tensor_costs, reconstruct_weights

NEGLIGIBLE_NOISE = 1e-3  # as a fraction of all 8-bit noise
BISECTION_COUNT = 5
VIOLATION_TOLERANCE = 1.1  # relative to the widest model, for limits that it violates too


@dataclass(frozen=True)
class Widening:
    tensor: str
    """Represents its scale group."""
    noise: float
    """Its fraction of the output noise that 8-bit activations cause."""
    wide_share: float
    """The fraction of multiply-accumulates that are wide with this and all earlier widenings."""


@dataclass(frozen=True)
class _Result:
    widening_count: int
    candidate: Candidate
    violations: dict[str, float]


def defer_widenings(plan: PrecisionPlan) -> PrecisionPlan:
    """Without the overrides that widen named tensors, which would keep their neighbours from being equalized."""

    def is_deferred(override: Override) -> bool:
        has_wildcard = any(set(key) & {"*", "?"} for key in override.tensor)
        return bool(override.tensor) and override.precision == "int16" and not override.range and not has_wildcard

    remaining = [override for override in plan.overrides if not is_deferred(override)]
    return plan if len(remaining) == len(plan.overrides) else plan.with_overrides(remaining)


def apply_all_overrides(candidate: Candidate, context: StepContext) -> Candidate:
    """Adds the deferred ones, and those of a precision file."""
    overrides = context.method.load_overrides()
    is_complete = len(overrides) == len(candidate.plan.overrides)
    return candidate if is_complete else candidate.with_plan(candidate.plan.with_overrides(overrides))


def search_precision(initial: Candidate, context: StepContext) -> Candidate:
    plan, constraints = initial.plan, context.constraints
    if not context.method.searches_precision or not plan.layers:
        return initial
    checker = ConstraintChecker(plan, context.split, constraints, context.is_tuning)

    def evaluate(count: int, fit: Callable[[Candidate], Candidate]) -> _Result:
        override = Override(tensor=tuple(widening.tensor for widening in ranking[:count]), precision="int16")
        candidate = fit(initial.with_plan(plan.with_overrides([override, *plan.overrides])))
        return _Result(count, candidate, checker.compute_violation_ratios(candidate.model))

    def fit_weights(candidate: Candidate) -> Candidate:
        return reconstruct_weights(candidate, context) if context.is_tuning else candidate

    def reuse_weights(candidate: Candidate) -> Candidate:
        """Reconstruction costs several passes, so the bisection uses the weights of the widest model."""
        table = copy_fitted_weights(widest.candidate.model.table, candidate.plan, candidate.model.table)
        return replace(candidate, fitted_table=table)

    def is_sufficient(result: _Result) -> bool:
        allowed = widest.violations
        return all(ratio <= VIOLATION_TOLERANCE * allowed.get(key, 0) for key, ratio in result.violations.items())

    best, ranking = _Result(0, initial, checker.compute_violation_ratios(initial.model)), []
    if best.violations:
        sensitivities = context.profile.sensitivities if context.is_tuning else measure_sensitivities(context.split)
        widenings = rank_widenings(plan, compute_tensor_costs(initial, sensitivities))
        ranking = [widening for widening in widenings if widening.wide_share <= context.method.max_wide_share]
    if ranking:
        widest = evaluate(len(ranking), fit_weights)
        if not is_sufficient(best):
            minimum = _bisect(len(ranking), lambda count: is_sufficient(evaluate(count, reuse_weights)))
            # With its own weights that count may be too small, so a larger one is tried as well.
            counts = (count for count in (minimum, minimum + 1 + minimum // 4) if count < len(ranking))
            best = next(filter(is_sufficient, (evaluate(count, fit_weights) for count in counts)), widest)
    if constraints.file:
        _write_precision_file(ranking[: best.widening_count], constraints.file)
    notes = [f"precision: auto widened {best.widening_count} tensors"]
    if best.violations:
        notes[0] += f", and still misses {', '.join(best.violations)} on the calibration samples"
    if constraints.scoring.labels and constraints.limits.max_metric_drop is not None and not checker.is_classifier:
        notes.append("precision: auto cannot estimate this task's max_metric_drop without labels; set min_sqnr_db")
    return replace(best.candidate, notes=tuple(notes))


def _bisect(max_count: int, is_sufficient: Callable[[int], bool]) -> int:
    """Approximately the smallest sufficient count, given that `max_count` is sufficient and 0 is not.

    Each evaluation costs two float passes, so there are few, at the geometric mean of the bounds.
    """
    low, high = 0, max_count
    for _ in range(BISECTION_COUNT):
        if high - low > 1:
            middle = min(max(round(math.sqrt(low * high or high)), low + 1), high - 1)
            low, high = (low, middle) if is_sufficient(middle) else (middle, high)
    return high


def rank_widenings(plan: PrecisionPlan, costs: Mapping[str, float]) -> list[Widening]:
    """Greedy, since the inputs of one layer share the cost of widening it."""
    macs = {node: count_static_macs(node) for node in plan.graph}
    noises: dict[ir.Value, float] = {}
    for value in plan.list_8_bit_tensors():
        if value not in plan.formats and not plan.is_pinned(value):
            first = plan.groups[value][0]
            noises[first] = noises.get(first, 0) + costs.get(get_name(value), 0)
    affected = {first: set[ir.Node]() for first in noises}
    wide = set(macs) - {layer.node for layer in plan.layers}
    for layer in plan.layers:
        # A layer is as wide as its inputs, and on some targets as wide as its output too.
        for value in layer.tensors if plan.target.output_sets_width else plan.groups.keys() & layer.operands:
            affected.get(plan.groups[value][0], set()).add(layer.node)
            wide |= {layer.node} if plan.get_spec(value).bits > 8 else set()
    ranking, total_noise, total_macs = [], sum(noises.values()), max(sum(macs.values()), 1)
    while sum(noises.values()) > NEGLIGIBLE_NOISE * total_noise:
        # The constant term is the memory cost of a wide tensor.
        best = max(noises, key=lambda v: noises[v] / (sum(macs[n] for n in affected[v] - wide) / total_macs + 1e-3))
        wide |= affected[best]
        ranking.append(
            Widening(get_name(best), noises.pop(best) / total_noise, sum(macs[n] for n in wide) / total_macs)
        )
    return ranking


def _write_precision_file(widenings: Sequence[Widening], path: Path) -> None:
    lines = [
        "# The tensors that `precision: auto` widened, best first. To pin or edit this choice, copy the file",
        "# and give its path as `calibration.precision`.",
        "overrides:" if widenings else "overrides: []",
    ]
    for item in widenings:
        comment = f"{item.noise:.1%} of the noise; {item.wide_share:.1%} of the multiply-accumulates wide so far"
        lines.append(f"  - {{tensor: {json.dumps(item.tensor, ensure_ascii=False)}, precision: int16}}  # {comment}")
    path.write_text("\n".join([*lines, ""]), encoding="utf-8")
