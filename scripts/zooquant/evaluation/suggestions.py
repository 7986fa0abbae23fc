"""Checks the first-order blame by widening the likeliest tensors, and turns the measured gains into config lines."""

import json
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypedDict

import numpy as np
import onnx_ir as ir

from zooquant.calibration.autodiff.loss import Emphasis, OutputLoss
from zooquant.data.samples import Samples
from zooquant.data.signature import Array, Tensors
from zooquant.errors import ZooError
from zooquant.ir.graph import get_name
from zooquant.ir.runner import FloatRunner, count_activation_bytes
from zooquant.ir.state import iter_complete_feeds
from zooquant.ir.weights import count_static_macs
from zooquant.quantization.mixed_precision.editing import PrecisionEditor
from zooquant.quantization.reconstruction.emulation import BiasCorrector, round_weights_to_nearest
from zooquant.simulator.model import QuantizedModel
from zooquant.simulator.variants import VariantRunner
from zooquant.threads import map_in_threads

type Row = dict[str, Any]

CHECKED_TENSOR_COUNT, CHECKED_WEIGHT_COUNT = 10, 2
SUGGESTED_TENSOR_COUNTS = (3, 5)
MIN_GAIN_DB = 0.5  # also of each further suggestion over the previous one; a few samples resolve no less
MIN_FLOAT_GAIN_DB = 3  # over int16, since NPUs lack float
MAX_FLOAT_MAC_SHARE = 0.5  # beyond this, the advice would be not to quantize
MAX_SQNR_DB = 100
STANDARD_ERROR_COUNT = 2  # the half-width of the confidence interval of a trial
MAC_BUDGET, MIN_BATCH_COUNT, MAX_BATCH_COUNT = 1e10, 4, 8
MAX_FLOAT_BYTES = 2**30  # of all batches' activations, which are held as integers; a large batch suffices alone


class Suggestion(TypedDict):
    config: str
    tensors: list[str]
    gain_db: float
    cost: str


@dataclass(frozen=True)
class Trial:
    override: dict[str, Any]
    """An entry of `calibration.overrides`."""
    gain_db: float
    standard_error: float
    """Of `removed_share`. Widening a tensor also changes the rounding errors of all later ones, at random."""
    mac_share: float
    """The fraction of the multiply-accumulates that become wider."""
    byte_count: int
    """The growth of all activations together."""

    @property
    def removed_share(self) -> float:
        """The fraction of the output noise that the override removes."""
        return max(1 - 10 ** (-self.gain_db / 10), 0)

    def correct_share(self, estimate: float) -> float:
        """The value nearest to `estimate` in the confidence interval of `removed_share`."""
        margin = STANDARD_ERROR_COUNT * self.standard_error
        return min(max(estimate, self.removed_share - margin), self.removed_share + margin)


class OverrideTester:
    """Simulates a model with one more override. `rows` are its rows of layers.parquet."""

    def __init__(
        self,
        model: QuantizedModel,
        rows: Sequence[Row],
        batches: Sequence[Tensors],
        emphasis: Emphasis | None = None,
        is_fitted: bool = False,
    ) -> None:
        """`is_fitted` says that quantizing with the override would reconstruct the weights again."""
        model = round_weights_to_nearest(model) if is_fitted else model
        model = replace(model, float_unit=model.float_unit.approximate())
        self._model, self._loss = model, OutputLoss(model.graph, model.table.float_nodes, batches, emphasis)
        self.is_fitted = is_fitted
        self.editor = PrecisionEditor(model, {row["tensor"]: row["extremes"] for row in rows if "extremes" in row})
        self._element_counts = {row["tensor"]: math.prod(row["shape"]) for row in rows}
        self._runner = VariantRunner(
            model, self._loss.tensors, batches, BiasCorrector(model.graph, batches) if is_fitted else None
        )
        self._batch_noises = self._measure_batch_noises(model)
        self.noise = float(self._batch_noises.mean())

    def try_tensors(self, names: Sequence[str], in_float: bool = False) -> Trial:
        """Widens the tensors to the target's next precision, or to float."""
        activations, has_int16 = self._model.table.activations, self._model.target.wide == "int16"
        if has_int16 and not in_float and (narrow := [key for key in names if activations[key].bits == 8]):
            return self._run({"tensor": narrow, "precision": "int16"}, self.editor.widen_to_int16(narrow))
        return self._run({"tensor": list(names), "precision": "float"}, self.editor.widen_to_float(names))

    def try_layer(self, output_name: str) -> Trial:
        """Runs the layer that writes `output_name` in float, which removes the error of its weights."""
        nodes = [layer.node for layer in self._model.layers if get_name(layer.outputs[0]) == output_name]
        return self._run({"layer": [output_name], "precision": "float"}, self.editor.move_to_float(nodes))

    def _run(self, override: dict[str, Any], variant: QuantizedModel) -> Trial:
        try:
            noises = self._measure_batch_noises(variant)
        except ZooError:  # the target has no kernel for this precision
            noises = self._batch_noises
        ratio = float(noises.mean()) / self.noise
        standard_error = float(np.std(noises - ratio * self._batch_noises)) / self.noise / math.sqrt(len(noises))
        return Trial(override, 10 * math.log10(1 / ratio), standard_error, *self._measure_cost(variant))

    def _measure_batch_noises(self, model: QuantizedModel) -> Array:
        noises = self._loss.compute_batch_noise_ratios(self._runner.run_variant(model))
        return np.asarray(noises.clip(10 ** (-MAX_SQNR_DB / 10)))

    def _measure_cost(self, variant: QuantizedModel) -> tuple[float, int]:
        before, after = _get_layer_bits(self._model), _get_layer_bits(variant)
        macs = {get_name(node): count_static_macs(node) for node in self._model.graph}
        changed = [key for key, bits in before.items() if after.get(key, bits) > bits]
        share = sum(macs[key] for key in changed) / max(sum(macs.values()), 1)
        byte_count = sum(
            self._element_counts.get(key, 0) * (_get_tensor_bits(variant, key) - parameters.bits) // 8
            for key, parameters in self._model.table.activations.items()
        )
        return share, byte_count


def select_trial_feeds(reference: ir.Graph, samples: Samples, layer_sample_count: int) -> list[Tensors]:
    """Few, so that the trials cost less than the comparison of layers; but enough to estimate channel means."""
    count = max(int(MAC_BUDGET / max(sum(map(count_static_macs, reference)), 1)), MIN_BATCH_COUNT)
    count = min(count, MAX_BATCH_COUNT, max(layer_sample_count // 2, MIN_BATCH_COUNT))
    batches = islice(samples.iter_batches(), min(count, max(MAX_FLOAT_BYTES // count_activation_bytes(reference), 1)))
    feeds = (batch.feeds for batch in batches)
    return list(iter_complete_feeds(FloatRunner(reference), feeds) if samples.index.state else feeds)


def check_blame(tester: OverrideTester, rows: Sequence[Row], source_names: Container[str]) -> list[Suggestion]:
    """Sets `widening_gain_db` and `blame` in `rows`. An override can only name a tensor in `source_names`."""
    estimates = {row["tensor"]: row.get("rounding_noise", 0) for row in rows}
    # The deviation of reconstructed 8-bit weights is intended, so only narrower ones count there.
    weight_estimates = {
        row["tensor"]: row.get("weight_noise", 0)
        for row in rows
        if not tester.is_fitted or 4 * row.get("weight_bytes", 0) < row.get("float_weight_bytes", 0)
    }
    for group in dict.fromkeys(tester.editor.groups.values()):  # one tensor stands for those that share its scale
        members = [key for key in map(get_name, group) if key in estimates]
        if representative := max(members, key=lambda key: (key in source_names, estimates[key]), default=None):
            estimates |= dict.fromkeys(members, 0) | {representative: sum(estimates[key] for key in members)}

    def select_largest(noises: dict[str, float], count: int) -> list[str]:
        names = (key for key in noises if noises[key] and key in source_names and key in tester.editor.groups)
        return sorted(names, key=lambda key: -noises[key])[:count]

    checked = select_largest(estimates, CHECKED_TENSOR_COUNT)
    trials = dict(zip(checked, map_in_threads(tester.try_tensors, ([key] for key in checked)), strict=True))
    weight_trials = {key: tester.try_layer(key) for key in select_largest(weight_estimates, CHECKED_WEIGHT_COUNT)}
    shares = _correct_estimates(estimates, trials, tester.noise)
    ranked_trials = {key: trials[key] for key in sorted(trials, key=lambda key: -shares[key])}
    for key, share in _correct_estimates(weight_estimates, weight_trials, tester.noise).items():
        shares[key] += share
    total = sum(shares.values())
    for row in rows:
        row |= {"blame": shares[row["tensor"]] / total} if total and "blame" in row else {}
        row |= {"widening_gain_db": trial.gain_db} if (trial := trials.get(row["tensor"])) else {}
    return _select_suggestions(tester, ranked_trials, list(weight_trials.values())) if trials else []


def _correct_estimates(estimates: dict[str, float], trials: dict[str, Trial], noise: float) -> dict[str, float]:
    """Shares of `noise`: the estimates, scaled to the trials' sum, and corrected where a trial contradicts them."""
    measured = sum(trial.removed_share for trial in trials.values())
    factor = min(1 / noise, measured / sum(estimates[key] for key in trials)) if trials else 1 / noise
    shares = {key: factor * estimate for key, estimate in estimates.items()}
    return shares | {key: trial.correct_share(shares[key]) for key, trial in trials.items()}


def _select_suggestions(
    tester: OverrideTester, trials: dict[str, Trial], weight_trials: list[Trial]
) -> list[Suggestion]:
    """Alternatives in the order of their gain. Tensors in a chain, as before a logarithm, help only together."""
    ranking = list(trials)
    counts = dict.fromkeys(min(count, len(ranking)) for count in (*SUGGESTED_TENSOR_COUNTS, len(ranking)))
    options = [trials[ranking[0]], *map_in_threads(tester.try_tensors, (ranking[:n] for n in counts if n > 1))]
    float_options = weight_trials
    if options[-1].override["precision"] != "float":
        float_options = [*float_options, tester.try_tensors(ranking, in_float=True)]
    float_options = [trial for trial in float_options if trial.mac_share <= MAX_FLOAT_MAC_SHARE]
    selected: list[Trial] = []
    for candidates, min_gain_db in ((options, MIN_GAIN_DB), (float_options, MIN_FLOAT_GAIN_DB)):
        for trial in candidates:
            if trial.gain_db >= (selected[-1].gain_db + min_gain_db if selected else MIN_GAIN_DB):
                selected.append(trial)
    return list(map(_create_suggestion, selected))


def _create_suggestion(trial: Trial) -> Suggestion:
    (selector, names), (_, precision) = trial.override.items()
    entry = f"{{{selector}: {json.dumps(names, ensure_ascii=False)}, precision: {precision}}}"
    cost = f"{trial.mac_share:.1%} of the multiply-accumulates become wider; +{trial.byte_count:,} bytes of activations"
    return Suggestion(config=f"overrides:\n  - {entry}", tensors=names, gain_db=trial.gain_db, cost=cost)


def _get_layer_bits(model: QuantizedModel) -> dict[str, int]:
    contexts = {get_name(layer.node): model.get_kernel_context(layer) for layer in model.layers}
    return {
        key: max(x.bits for x in (*context.inputs, *context.outputs[: model.target.output_sets_width]))
        if context
        else 32
        for key, context in contexts.items()
    }


def _get_tensor_bits(model: QuantizedModel, key: str) -> int:
    return parameters.bits if (parameters := model.table.activations.get(key)) else model.float_unit.bits
