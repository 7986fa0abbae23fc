"""Annotates each node output with the scale and zero point that the file declares."""

from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from zooquant.frontends.conversion import SourceNode
from zooquant.frontends.tflite.common import cast
from zooquant.frontends.tflite.file import Subgraph
from zooquant.ir.annotations import annotate, find_parameters, get_source_parameters
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_name, is_float
from zooquant.ir.table import QuantizationParameters

# LiteRT does not requantize in these operators, even if the output declares a different scale.
NON_REQUANTIZING = (
    "AVERAGE_POOL_2D", "EXPAND_DIMS", "GATHER", "MAX_POOL_2D", "RESHAPE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR",
    "SLICE", "SQUEEZE", "STRIDED_SLICE", "TILE", "TRANSPOSE",
)  # fmt: skip


def annotate_outputs(
    builder: Builder, nodes: Iterable[SourceNode], graph: Subgraph, values: dict[str, ir.Value]
) -> Iterator[SourceNode]:
    """Yields the nodes, annotating each node's outputs before the next is converted."""
    for node in nodes:
        yield node
        if node.op_type == "TFLite_Detection_PostProcess":  # outputs are float regardless of the declared type
            continue
        input_quant = (
            get_source_parameters(values.get(node.inputs[0]))
            if node.op_type in NON_REQUANTIZING and node.inputs
            else None
        )
        for key in node.outputs:
            if key in values and key in graph.tensors and (quant := graph.tensors[key].quant):
                if not is_float(values[key]):  # a CAST outputs quantized values
                    values[key] = _reinterpret_quantized(
                        builder, values[key], QuantizationParameters(quant.dtype, 1), quant
                    )
                elif input_quant and input_quant != quant:
                    values[key] = _reinterpret_quantized(
                        builder, annotate(values[key], input_quant), input_quant, quant
                    )
                annotate(values[key], quant)


def reinterpret_value(builder: Builder, value: ir.Value, new: QuantizationParameters | None) -> ir.Value:
    """A copy of the bytes of `value` into a tensor with the parameters `new`."""
    old = find_parameters(value)
    if new is None or old == new or not is_float(value):
        return value
    return annotate(_change_parameters(builder, value, old, new) if old else value, new)


def _reinterpret_quantized(
    builder: Builder, value: ir.Value, old: QuantizationParameters, new: QuantizationParameters
) -> ir.Value:
    """The result takes the name of `value`."""
    builder.scope = key = get_name(value)
    value.name = builder.make_unique_name(key)
    return builder.assign_name(_change_parameters(builder, value, old, new), key)


def _change_parameters(
    builder: Builder, value: ir.Value, old: QuantizationParameters, new: QuantizationParameters
) -> ir.Value:
    """Keeps the quantized values and replaces their quantization parameters `old` with `new`."""
    scaled = builder.op("Mul", cast(builder, value, np.float32), np.float32(new.scale / old.scale))
    return builder.op("Add", scaled, np.float32((old.zero_point - new.zero_point) * new.scale))
