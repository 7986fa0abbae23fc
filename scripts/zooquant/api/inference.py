"""`run_model`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from zooquant.api.arguments import check_type
from zooquant.api.models import Model, QuantizedModel
from zooquant.api.workspace import Data, load_samples, open_workspace
from zooquant.data.samples import Batch, Samples
from zooquant.data.signature import Array, Signature, Tensors
from zooquant.errors import ZooError


def run_model(model: Model | QuantizedModel, data: Data, *, dequantize: bool = True, progress: bool = True) -> Tensors:
    """Returns the outputs under the source's names: real values, or with `dequantize=False` the stored integers.

    The outputs of several samples are concatenated along their batch axis, or stacked if they have none.
    Those of sequences are stacked as `[sequences, steps, ...]`, and those of a single sequence as `[steps, ...]`.
    """
    check_type("model", model, Model, QuantizedModel)
    source, quantized = (model, model.source_quantization) if isinstance(model, Model) else (model.model, model)
    if not dequantize and not quantized:
        raise ZooError(f"dequantize has no effect: {source.config.model} is a float model")

    for state in source.signature.state:
        if isinstance(data, Mapping) and state.name in data:
            raise ZooError(f"data: '{state.name}' is state, which the model computes; pass whole sequences without it")

    def run_batch(batch: Batch) -> Tensors:
        outputs = quantized.simulator(batch.feeds) if quantized else source.float_runner(batch.feeds)
        if quantized and dequantize:
            outputs = {name: quantized.simulator.dequantize(name, stored) for name, stored in outputs.items()}
        # Copied, since an output may be one of the model's constants.
        return {name: np.array(batch.trim(tensor)) for name, tensor in outputs.items()}

    with open_workspace("run_model", progress) as directory:
        samples = load_samples(
            _wrap_feeds(data, source.signature), source.signature, source.config.preprocess, directory
        )
        runs = list(map(run_batch, samples.iter_batches()))
    if samples.has_sequences:
        return {name: _stack_steps(name, [run[name] for run in runs], samples) for name in runs[0]}
    batch_size = samples.index.batch_size
    batch_shapes = [(min(batch_size, len(samples) - start),) for start in range(0, len(samples), batch_size)]
    return {name: _join_outputs(name, [run[name] for run in runs], batch_shapes) for name in runs[0]}


def _wrap_feeds(data: Any, signature: Signature) -> Any:
    """Arrays with exactly the inputs' shapes are one batch, even if the inputs have no common batch axis."""
    if isinstance(data, Mapping) and all(
        getattr(data.get(spec.name), "shape", None) == spec.shape for spec in signature.inputs
    ):
        return [data]
    return data


def _stack_steps(name: str, tensors: list[Array], samples: Samples) -> Array:
    if len({sample.step_count for sample in samples.index.samples}) > 1:
        raise ZooError("the sequences differ in length; call run_model once for each sequence")
    if len({tensor.shape for tensor in tensors}) > 1:
        raise ZooError(f"the shape of output '{name}' varies between steps")
    is_single = len(samples) == 1 and samples.index.samples[0].position is None
    return np.stack(tensors) if is_single else np.stack(np.split(np.stack(tensors), len(samples)))


def _join_outputs(name: str, tensors: list[Array], batch_shapes: list[tuple[int]]) -> Array:
    if len(tensors) == 1:
        return tensors[0]
    shapes = [tensor.shape for tensor in tensors]
    if [shape[:1] for shape in shapes] == batch_shapes and len({shape[1:] for shape in shapes}) == 1:
        return np.concatenate(tensors)
    if len(set(shapes)) > 1:
        raise ZooError(f"the shape of output '{name}' varies between samples; call run_model once for each sample")
    return np.stack(tensors)
