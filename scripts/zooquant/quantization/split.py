"""Splits the calibration samples into training batches, which steps are fitted to, and validation batches."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import onnx_ir as ir

from zooquant.calibration.autodiff.loss import OutputLoss
from zooquant.calibration.statistics import Histogram, collect_statistics
from zooquant.config.evaluation import Detection
from zooquant.data.samples import Batch, Samples
from zooquant.data.signature import Signature, Tensors
from zooquant.ir.graph import get_name, get_static_shape
from zooquant.ir.runner import FloatRunner
from zooquant.metrics.heads import compute_error_weights
from zooquant.quantization.plan import PrecisionPlan
from zooquant.quantization.sequences import iter_selected_steps, select_steps
from zooquant.simulator.executor import Simulator
from zooquant.simulator.model import QuantizedModel
from zooquant.threads import map_in_threads

type BatchIndices = Sequence[int]
MIN_SAMPLE_COUNT, MAX_BATCH_COUNT, VALIDATION_STRIDE = 8, 256, 5
HISTOGRAM_BATCH_COUNT, HEADROOM = 16, 1.25
MAX_BYTES = 600e6  # of the integer tensors that reconstruction holds for all batches at once


class CalibrationSplit:
    def __init__(self, plan: PrecisionPlan, samples: Samples, detection: Detection | None) -> None:
        self.plan, self.samples, self._detection = plan, samples, detection
        indices, batch_size = samples.get_inlier_indices(), samples.index.batch_size
        sizes = (math.prod(get_static_shape(value) or ()) * plan.get_spec(value).bits // 8 for value in plan.groups)
        max_count = max(min(int(MAX_BYTES / 3 / max([*sizes, 1])), MAX_BATCH_COUNT), MIN_SAMPLE_COUNT)
        if samples.has_sequences:
            indices = select_steps(samples, indices, max_count := min(max_count, _count_affordable_steps(samples)))
        self.can_validate = len(indices) >= MIN_SAMPLE_COUNT and len(indices) > batch_size
        batches = sample_evenly([indices[i : i + batch_size] for i in range(0, len(indices), batch_size)], max_count)
        self.validation_batches = batches[1::VALIDATION_STRIDE]
        self.training_batches = [batch for batch in batches if batch not in self.validation_batches]
        self.batches = [*self.training_batches, *self.validation_batches]

    def iter_batches(self, batches: Iterable[BatchIndices], model: QuantizedModel | None = None) -> Iterator[Batch]:
        """The step of a sequence comes with the state that `model`, by default the float graph, reaches there."""
        if not self.samples.index.state:
            return map(self.samples.load_batch, batches)
        runner = Simulator(model) if model else FloatRunner(self.plan.graph)
        return iter_selected_steps(self.samples, (row for [row] in batches), runner)

    def iter_feeds(self, batches: Iterable[BatchIndices], model: QuantizedModel | None = None) -> Iterator[Tensors]:
        return (batch.feeds for batch in self.iter_batches(batches, model))

    def measure_histograms(self, graph: ir.Graph, names: Sequence[str]) -> dict[str, Histogram]:
        """For the tensors that a rewrite added. They come from a few batches, so their extremes get headroom."""
        batches = self.iter_batches(sample_evenly(self.training_batches, HISTOGRAM_BATCH_COUNT))
        return {
            key: replace(histogram, low=HEADROOM * histogram.low, high=HEADROOM * histogram.high)
            for key, histogram in collect_statistics(graph, batches, names).histograms.items()
        }

    def compute_validation_loss(self, model: QuantizedModel) -> float:
        simulator = Simulator(model, self.loss.tensors)
        results = map_in_threads(simulator, self.iter_feeds(self.validation_batches, model))
        return self.loss.compute_noise_ratio({key: simulator.dequantize(key, x[key]) for key in x} for x in results)

    @cached_property
    def loss(self) -> OutputLoss:
        graph, feeds = self.plan.graph, self.iter_feeds(self.validation_batches or self.training_batches)
        signature = Signature(inputs=self.samples.index.inputs, outputs=tuple(map(get_name, graph.outputs)))
        compute_weights = partial(compute_error_weights, settings=self._detection, signature=signature)
        return OutputLoss(graph, set(map(get_name, self.plan.host_nodes)), feeds, compute_weights)


def _count_affordable_steps(samples: Samples) -> int:
    """Reconstruction holds the state of all its steps at once."""
    return max(int(MAX_BYTES / 3 / max(sum(state.size for state in samples.index.state), 1)), MIN_SAMPLE_COUNT)


def sample_evenly[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    count = min(len(items), max_count)
    return [items[index * len(items) // count] for index in range(count)]
