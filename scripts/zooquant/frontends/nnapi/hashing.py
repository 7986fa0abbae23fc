"""Hash tables, locality-sensitive hashing and sampling."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from zooquant.data.specs.cases import Tensor
from zooquant.errors import ZooError
from zooquant.frontends.nnapi.common import decode_enum, register_converter
from zooquant.frontends.tflite.common import cast, get_shape, make_constant_like, to_int64
from zooquant.ir.annotations import get_source_parameters
from zooquant.ir.builder import Builder

PROJECTION_TYPES = {1: "SPARSE_DEPRECATED", 2: "DENSE", 3: "SPARSE"}


@register_converter("HASHTABLE_LOOKUP", data_count=3)
def convert_hashtable_lookup(builder: Builder, queries: ir.Value, keys: ir.Value, rows: ir.Value) -> list[ir.Value]:
    """A missing key gives a row of zero bytes."""
    matches = cast(builder, builder.op("Equal", builder.op("Unsqueeze", queries, to_int64([1])), keys), np.float32)
    hits = builder.op("ReduceMax", matches, to_int64([1]), keepdims=0)
    found = builder.op("Gather", rows, builder.op("ArgMax", matches, axis=1, keepdims=0))
    mask = builder.op("Reshape", cast(builder, hits, bool), to_int64([-1] + [1] * (len(get_shape(rows)) - 1)))
    quant = get_source_parameters(rows)
    missing = make_constant_like(rows, -quant.zero_point * quant.scale if quant else 0)
    return [builder.op("Where", mask, found, missing), hits]


@register_converter("LSH_PROJECTION", data_count=0, data_indices=(1,))
def convert_lsh_projection(
    builder: Builder, seeds: ir.Value, x: ir.Value, weights: ir.Value | None, code: int, *, operands: Sequence[Tensor]
) -> ir.Value:
    """A sparse projection packs each hash function's bits into one integer, most significant first."""
    projection_type, (function_count, bit_count) = decode_enum(code, PROJECTION_TYPES, "projection"), get_shape(seeds)
    if bit_count > 32:
        raise ZooError(f"a hash function has {bit_count} bits, but the limit is 32")
    if quant := get_source_parameters(x):  # the stored integers are hashed
        steps = builder.op("Round", builder.op("Div", x, np.float32(quant.scale)))
        x = builder.op("Add", steps, np.float32(quant.zero_point))
    row_weights = weights if weights and get_shape(weights) != [0] else np.ones(get_shape(x)[0], np.float32)
    bits = builder.op("HashSignBits", x, seeds, row_weights, dtype=operands[1].dtype.name)
    if projection_type == "DENSE":
        return builder.op("Reshape", bits, to_int64([-1]))
    packed = builder.op("MatMul", cast(builder, bits, np.int64), to_int64(1 << np.arange(bit_count)[::-1]))
    if projection_type == "SPARSE":
        packed = builder.op("Add", packed, to_int64(np.arange(function_count) << bit_count))
    return cast(builder, packed, np.int32)


@register_converter("RANDOM_MULTINOMIAL")
def convert_multinomial(builder: Builder, logits: ir.Value, count: int, seeds: ir.Value) -> ir.Value:
    return builder.op("SampleClasses", logits, seeds, count=count)
