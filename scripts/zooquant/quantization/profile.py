"""What `method: auto` measures on the float model: a forward pass on every batch, and a backward pass on some."""

import sys
from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from zooquant.calibration.autodiff.backward import BackwardPass
from zooquant.calibration.observers.sensitivity import SensitivityObserver
from zooquant.data.signature import Array, Tensors
from zooquant.ir.graph import get_name
from zooquant.ir.padding import Padding
from zooquant.ir.weights import has_tied_weights, has_weights, shares_embedding_table
from zooquant.progress import log_progress
from zooquant.quantization.equalization.proposal import Equalizer
from zooquant.quantization.reconstruction.patches import PatchSampler
from zooquant.quantization.split import BatchIndices, CalibrationSplit, sample_evenly
from zooquant.simulator.fusion import can_fuse
from zooquant.threads import starmap_in_threads, thread_count

type Gradients = Iterable[tuple[str, Array]]

GRADIENT_BATCH_COUNT = 32
EMPHASIZED_GRADIENT_BATCH_COUNT = 80  # if few output values matter, a batch has few large gradients


class FloatProfile:
    def __init__(self, split: CalibrationSplit) -> None:
        plan, statistics, gradient_batches = split.plan, split.plan.statistics, _select_gradient_batches(split)
        self.sensitivities = SensitivityObserver(plan.list_8_bit_tensors(), len(gradient_batches))
        self.equalizer = Equalizer(plan, statistics)
        bits = {layer.node: plan.weights[layer.node].bits for layer in plan.layers if has_weights(layer.node)}
        bits = {
            node: count for node, count in bits.items() if not (has_tied_weights(node) or shares_embedding_table(node))
        }
        self.sampler = PatchSampler(bits, len(split.batches), Padding.from_graph(plan.graph))
        # If few output values matter, so do few positions of a layer; only each batch's gradient locates them.
        is_weighted = bool(split.loss.emphasized)
        passes = _run_passes(split, split.batches, split.batches if is_weighted else gradient_batches)
        for batch, tensors, gradients in passes:
            all_gradients = dict(gradients) if is_weighted else None
            self.sampler.update(tensors, all_gradients)
            self.equalizer.update_ranges(tensors)  # of validation batches too, like the histograms
            if batch in gradient_batches:
                observers = self.sensitivities, self.equalizer
                _feed_gradients(plan.graph, tensors, all_gradients.items() if all_gradients else gradients, observers)
        sample_fraction = self.sensitivities.batch_count * split.samples.index.batch_size / statistics.sample_count
        for value in plan.list_8_bit_tensors():
            self.sensitivities[get_name(value)].extrapolate_clipping(statistics.get_histogram(value), sample_fraction)


def measure_sensitivities(split: CalibrationSplit) -> SensitivityObserver:
    """The part of a `FloatProfile` that `precision: auto` needs with any other method."""
    batches = _select_gradient_batches(split)
    sensitivities = SensitivityObserver(split.plan.list_8_bit_tensors(), len(batches))
    for _, tensors, gradients in _run_passes(split, batches, batches):
        _feed_gradients(split.plan.graph, tensors, gradients, [sensitivities])
    return sensitivities


def _feed_gradients(
    graph: ir.Graph, tensors: Tensors, gradients: Gradients, observers: Sequence[SensitivityObserver | Equalizer]
) -> None:
    """Holds a gradient only until the input of its activation function has one, since all would double the memory."""
    results = {get_name(node.inputs[0]): get_name(node.outputs[0]) for node in graph if can_fuse(node)}
    held, result_names = dict[str, Array](), set(results.values())
    for key, gradient in gradients:
        for observer in observers:
            observer.add_gradient(key, tensors, held | {key: gradient})
        held.pop(results.get(key, ""), None)
        held |= {key: gradient} if key in result_names else {}


def _select_gradient_batches(split: CalibrationSplit) -> list[BatchIndices]:
    """16-bit tensors are never clipped, so they need no gradients."""
    count = EMPHASIZED_GRADIENT_BATCH_COUNT if split.loss.emphasized else GRADIENT_BATCH_COUNT
    return sample_evenly(split.training_batches, count) if split.plan.list_8_bit_tensors() else []


def _run_passes(
    split: CalibrationSplit, batches: Sequence[BatchIndices], gradient_batches: Sequence[BatchIndices]
) -> Iterator[tuple[BatchIndices, Tensors, Gradients]]:
    """A batch's tensors are valid until the next one is requested."""
    backward, padding = (
        BackwardPass(split.plan.graph, split.loss.tensors, sys.maxsize),
        Padding.from_graph(split.plan.graph),
    )
    is_concurrent = thread_count.get() > 1

    def run_passes(batch: BatchIndices, feeds: Tensors) -> tuple[BatchIndices, Tensors, Gradients]:
        tensors, has_gradients = backward.forward(feeds), batch in gradient_batches
        gradients = backward(tensors, split.loss.compute_weights(tensors), seed=batch[0]) if has_gradients else ()
        filled = {key: padding.fill(key, tensor, feeds, 0) for key, tensor in tensors.items()}
        return batch, filled, list(gradients) if is_concurrent else gradients

    passes = starmap_in_threads(run_passes, zip(batches, split.iter_feeds(batches), strict=True))
    for batch, tensors, gradients in log_progress(passes, len(batches), "float runs"):
        yield batch, tensors, gradients
        tensors.clear()
