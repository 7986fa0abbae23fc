"""The NNAPI converter registry and helpers. Most operators map to TFLite's, with the options as operands."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.frontends.conversion import Converter, ConverterRegistry
from zooquant.frontends.tflite.common import get_shape, require_constant, to_int64
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_attributes, get_rank
from zooquant.passes.axis_remapping import get_channels_last_permutation
from zooquant.passes.layout_propagation import to_channels_first, to_channels_last

OPERATORS = ConverterRegistry("NNAPI")
DATA_OPERANDS: dict[str, tuple[slice, Sequence[int]]] = {}
"""The leading inputs that are data, and the indices of later ones. The rest are weights and parameters: constants."""
ACTIVATIONS = {0: "NONE", 1: "RELU", 2: "RELU_N1_TO_1", 3: "RELU6"}


def register_converter[Function: Converter](
    *op_types: str, data_count: int | None = 1, data_indices: Sequence[int] = ()
) -> Callable[[Function], Function]:
    """Registers a converter. The first `data_count` inputs and `data_indices` are data.

    Other scalars are passed as Python numbers.
    """

    def register(convert: Function) -> Function:
        @wraps(convert)
        def converter(builder: Builder, *inputs: ir.Value | None, **keywords: Any) -> list[ir.Value]:
            tensors = inputs[:data_count]
            operands = (require_constant(v).item() if v and get_rank(v) == 0 else v for v in inputs[len(tensors) :])
            results = convert(builder, *tensors, *operands, **keywords)
            # NNAPI has no tensors of rank 0.
            return [
                builder.op("Reshape", value, to_int64([1])) if get_rank(value) == 0 else value
                for value in ([results] if isinstance(results, ir.Value) else results)
            ]

        OPERATORS.register(*op_types)(converter)
        DATA_OPERANDS.update(dict.fromkeys(op_types, (slice(data_count), data_indices)))
        return convert

    return register


def decode_enum(code: int, names: dict[int, str], description: str) -> str:
    if code not in names:
        raise ZooError(f"unknown {description} code {code}")
    return names[code]


def decode_fused_activation(code: int) -> dict[str, str]:
    return {"fused_activation_function": decode_enum(code, ACTIVATIONS, "activation")}


def apply_in_nhwc(
    convert: Converter, builder: Builder, x: ir.Value, *inputs: Any, nchw: bool, **options: Any
) -> ir.Value:
    """Applies a TFLite converter, which requires NHWC, transposing around it if `nchw`."""
    y = convert(builder, to_channels_last(builder, x) if nchw else x, *inputs, **options)
    assert isinstance(y, ir.Value)
    producer = y.producer()
    if (
        nchw
        and producer
        and producer.op_type == "Transpose"
        and list(get_attributes(producer)["perm"]) == get_channels_last_permutation(4)
    ):
        return producer.inputs[0] or y  # so that the layer's own output gets the result's name and scale
    return to_channels_first(builder, y) if nchw else y


def apply_along_axis(axis: int, convert: Converter, builder: Builder, x: ir.Value, **options: Any) -> ir.Value:
    """Applies a TFLite converter that operates on the last axis to `axis`."""
    order = list(range(len(get_shape(x))))
    order[axis], order[-1] = order[-1], order[axis]
    is_last_axis = order == sorted(order)
    y = convert(builder, x if is_last_axis else builder.op("Transpose", x, perm=order), **options)
    assert isinstance(y, ir.Value)
    return y if is_last_axis else builder.op("Transpose", y, perm=order)
