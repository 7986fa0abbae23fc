"""A quantized source on one of its own targets: its .tflite file if the runtime takes that, or else a new file."""

from dataclasses import replace
from itertools import islice

import numpy as np

from zooquant.backends.tflite import TfliteOptions, TfliteTarget
from zooquant.backends.tflite.emitters.context import get_dtype_name
from zooquant.backends.tflite.interface import adapt_interface
from zooquant.backends.tflite.original import mark_original, read_original
from zooquant.backends.tflite.verify import verify_file
from zooquant.config.source import ModelSource
from zooquant.data.samples import Samples
from zooquant.data.signature import Tensors
from zooquant.ir.graph import get_name, get_static_shape
from zooquant.ir.state import get_state_pairs
from zooquant.ir.weights import has_weights
from zooquant.lowering.backend import Backend
from zooquant.quantization.importing import convert_to_signed, fill_float_gaps
from zooquant.quantization.legalization import legalize_model
from zooquant.quantization.pipeline import LEGALIZATION_BATCH_COUNT
from zooquant.simulator.model import QuantizedModel


def retarget_model(
    model: QuantizedModel, backend: Backend, source: ModelSource, samples: Samples | None
) -> QuantizedModel:
    assert isinstance(model.target, TfliteTarget)
    options, notes = model.target.interface, list[str]()
    feeds = [_generate_feeds(model)]
    if source.format == "tflite":
        if not (reason := _find_reason_to_rewrite(model, source, options, feeds)):
            mark_original(model.graph, "target")
            return model
        notes.append(f"model.tflite is rewritten with the source's scales, because {reason}")
    if samples and not samples.has_sequences:
        feeds = [batch.feeds for batch in islice(samples.iter_batches(), LEGALIZATION_BATCH_COUNT)]
    model = legalize_model(fill_float_gaps(convert_to_signed(model)), backend, lambda: feeds)
    if options != TfliteOptions():
        model = adapt_interface(model, backend, options, samples.index.normalizations if samples else {})
    return replace(model, table=replace(model.table, notes=(*notes, *model.table.notes)))


def _find_reason_to_rewrite(
    model: QuantizedModel, source: ModelSource, options: TfliteOptions, feeds: list[Tensors]
) -> str | None:
    if source.outputs or source.shapes or source.constants or options != TfliteOptions():
        return "the config changes its inputs or outputs"
    kernels = (model.get_kernel_context(layer) for layer in model.layers if has_weights(layer.node))
    if any(kernel and kernel.inputs[0].dtype == "uint8" for kernel in kernels):
        return "the source computes in uint8"
    error = verify_file(*read_original(source.model, model.graph), model, feeds).get("verification_error")
    return error and f"the source fails verification ({error})"


def _generate_feeds(model: QuantizedModel) -> Tensors:
    """Random values in each quantized input's range. State has its initial value, and other inputs are 0."""
    generator, feeds = np.random.default_rng(0), {}
    state = {pair.input: pair.initial_values or 0 for pair in get_state_pairs(model.graph)}
    for value in model.graph.inputs:
        key, shape = get_name(value), get_static_shape(value) or ()
        if (parameters := model.table.activations.get(key)) and key not in state:
            feeds[key] = parameters.dequantize(generator.integers(*parameters.limits, shape))
        else:
            feeds[key] = np.resize(state.get(key, 0), shape).astype(get_dtype_name(value))
    return feeds
