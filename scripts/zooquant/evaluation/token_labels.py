"""The labels of token sequences: a language model's next tokens, and labels without their padding."""

import re

import numpy as np

from zooquant.data.labels import Labels
from zooquant.data.samples import Sample, Samples
from zooquant.data.signature import Array, Tensors
from zooquant.ir.padding import Padding

AUXILIARY_INPUT = re.compile(r"mask|pos|type|segment|len|index|step", re.IGNORECASE)
NO_TOKEN = -1


def create_next_token_labels(samples: Samples, padding: Padding, provided: Labels | None) -> Labels | None:
    """The token that follows each token of the input; None for a model that takes no tokens and has no labels.

    `provided` labels are used instead. Those that equal the input, as Hugging Face's do, are shifted like it.
    """
    names = [
        spec.name
        for spec in samples.index.inputs
        if np.dtype(spec.dtype).kind in "iu" and not AUXILIARY_INPUT.search(spec.name)
    ]
    if not names:
        return provided and strip_label_padding(samples, padding, provided)
    name, indices = "input_ids" if "input_ids" in names else names[0], _index_samples(samples)

    def get_next_tokens(sample: Sample) -> Array:
        steps = [batch.split(batch.feeds)[0] for batch in samples.iter_batches([indices[sample]])]
        tokens = np.concatenate([feeds[name].ravel() for feeds in steps]).astype(int)
        valid = _get_valid_tokens(padding, steps[0]) if padding.mask_input else np.ones(len(tokens), bool)
        if not provided:
            label = tokens
        elif (label := provided(sample)).size != tokens.size:
            return label
        tokens, label = tokens[valid], label.ravel()[valid].astype(int)
        if ((label == tokens) | (label < 0)).all():
            label = np.append(label[1:], NO_TOKEN)
        return label.reshape(sample.step_count, -1) if sample.step_count else label

    return get_next_tokens


def strip_label_padding(samples: Samples, padding: Padding, labels: Labels) -> Labels:
    """For labels with one entry per token."""
    indices = _index_samples(samples)

    def get_label(sample: Sample) -> Array:
        batch, label = samples.load_batch([indices[sample]]), labels(sample)
        valid = _get_valid_tokens(padding, batch.feeds)
        axis = label.shape.index(len(valid)) if len(valid) in label.shape else None
        return label if axis is None else label.compress(valid, axis)

    return get_label if padding.mask_input else labels


def _index_samples(samples: Samples) -> dict[Sample, int]:
    return {sample: index for index, sample in enumerate(samples.index.samples)}


def _get_valid_tokens(padding: Padding, feeds: Tensors) -> Array:
    return np.asarray(feeds[padding.mask_input][0] != 0)
