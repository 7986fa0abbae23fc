"""Stores embedding tables in 8 bits, with one scale per row. A layer with the same weights shares their integers."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from zooquant.calibration.autodiff.loss import find_weightless_tail
from zooquant.data.signature import Array
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_constant, get_name
from zooquant.ir.traits import FULLY_CONNECTED
from zooquant.ir.weights import get_embedding_table, shares_embedding_table
from zooquant.lowering.backend import Backend
from zooquant.quantization.candidates import Candidate, StepContext
from zooquant.quantization.equalization.scaling import get_channel_factors
from zooquant.quantization.legalization.editor import ModelEditor
from zooquant.quantization.parameters.scales import MIN_SCALE
from zooquant.simulator.model import QuantizedModel

MAX_SHARED_NOISE_RATIO = 3e-3  # 25 dB; a layer's weights of fewer bits, or of one scale, may be too coarse to share
MAX_VALIDATED_NOISE_RATIO, MAX_LOSS_RATIO = 0.1, 1.26  # 10 dB, if validation loses at most 1 dB
COMPARED_ROW_COUNT = 256

type Factorization = tuple[Array, Array, Array | None]
"""A table as int8 values, times a scale for each row, times an optional factor for each column."""


def quantize_embeddings(candidate: Candidate, context: StepContext) -> QuantizedModel:
    """Equalization coarsens a layer's weights as a table, so only validation shows whether they can be shared."""
    model, backend = candidate.model, candidate.plan.backend
    if context.is_tuning and any(map(shares_embedding_table, context.split.plan.graph)):
        shared = _replace_lookups(model, backend, MAX_VALIDATED_NOISE_RATIO)
        if context.split.compute_validation_loss(shared) <= MAX_LOSS_RATIO * context.measure_loss(candidate)[1]:
            return shared
    return _replace_lookups(model, backend, MAX_SHARED_NOISE_RATIO)


def _replace_lookups(model: QuantizedModel, backend: Backend, max_noise_ratio: float) -> QuantizedModel:
    """Applies to the lookups that precede a layer with weights."""
    tail = find_weightless_tail(model.graph)
    names = {
        get_name(node)
        for node in model.graph
        if get_embedding_table(node) is not None and node not in tail and node.name not in model.table.float_nodes
    }
    if not names:
        return model
    editor = ModelEditor(model, backend)
    for node in [node for node in editor.graph if node.name in names]:
        editor.float_nodes.update(
            map(get_name, editor.replace_node(node, partial(_write_lookup, model, max_noise_ratio)))
        )
    return editor.build_model()


def count_embedding_bytes(model: QuantizedModel, node: ir.Node) -> tuple[int, int] | None:
    """The bytes that the 8-bit table of a Gather adds to `model`, and those of the float table."""
    table = get_constant(node.inputs[0]) if node.op_type == "Gather" else None
    if table is None or table.dtype not in (np.int8, np.uint8):
        return None
    weights = (constant.values for constant in model.table.constants.values() if constant.values.shape == table.shape)
    is_shared = any(np.array_equal(_to_stored(model, values), table) for values in weights)
    return 0 if is_shared else table.size, 4 * table.size


def _to_stored(model: QuantizedModel, values: Array) -> Array:
    """The file of a target with unsigned activations holds uint8 weights."""
    return np.asarray(values.view(np.uint8) ^ 128) if model.target.activations.dtype.startswith("u") else values


def _write_lookup(model: QuantizedModel, max_noise_ratio: float, builder: Builder, node: ir.Node) -> list[ir.Value]:
    table, indices = get_embedding_table(node), node.inputs[1]
    assert table is not None
    values, scales, factors = next(_find_shared_weights(model, table, max_noise_ratio), None) or _quantize_rows(table)
    stored = _to_stored(model, values)
    rows = builder.op("Cast", builder.op("Gather", stored, indices), to=ir.DataType.FLOAT)
    rows = builder.op("Sub", rows, np.float32(128)) if stored.dtype == np.uint8 else rows
    rows = builder.op("Mul", rows, builder.op("Gather", scales, indices))
    return [rows if factors is None else builder.op("Mul", rows, factors)]


def _quantize_rows(table: Array) -> Factorization:
    scales = (np.maximum(table.max(1), -table.min(1))[:, None] / 127).clip(MIN_SCALE)
    steps = table / scales
    return np.rint(steps, out=steps).astype(np.int8), scales, None


def _find_shared_weights(model: QuantizedModel, table: Array, max_noise_ratio: float) -> Iterator[Factorization]:
    """The integer weights that approximate `table` once their layer's equalization is undone."""
    rows = slice(None, None, max(len(table) // COMPARED_ROW_COUNT, 1))
    for node in (node for node in model.graph if node.op_type in FULLY_CONNECTED):
        weight = model.table.constants.get((get_name(node), 1))
        if weight and weight.values.shape == table.shape:
            scales = np.resize(weight.scale, (len(table), 1))
            factors = get_channel_factors(model.graph).get(get_name(node.inputs[0]))
            errors = weight.values[rows] * scales[rows] * (1 if factors is None else factors) - table[rows]
            if np.square(errors).sum() <= max_noise_ratio * np.square(table[rows]).sum():
                yield weight.values, scales, factors
