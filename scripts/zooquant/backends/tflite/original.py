"""A quantized .tflite source, whose own file is the deployable one."""

from pathlib import Path
from typing import Literal

import onnx_ir as ir
from ai_edge_litert import schema_py_generated as schema

from zooquant.backends.tflite.flatbuffer import pack_model
from zooquant.backends.tflite.layout import Order
from zooquant.frontends.tflite.file import list_tensor_names
from zooquant.ir.graph import SOURCE_ORDER, get_name, get_rank

ORIGINAL_FILE_KEY = "zooquant.original_file"
"""In the `metadata_props` of a graph that the source file computes: `source` on that row, otherwise `target`."""


def mark_original(graph: ir.Graph, row: Literal["source", "target"]) -> None:
    graph.metadata_props[ORIGINAL_FILE_KEY] = row


def read_original(path: str, graph: ir.Graph) -> tuple[bytes, dict[str, tuple[int, Order]]]:
    """The file, and by IR name the index and axis order of each of its tensors that `graph` computes."""
    content = Path(path).read_bytes()
    indices = {key: index for index, key in enumerate(list_tensor_names(content))}
    values = (*graph.inputs, *(value for node in graph for value in node.outputs))
    return content, {get_name(v): (indices[get_name(v)], _get_source_order(v)) for v in values if v.name in indices}


def repair_bias_axes(content: bytes) -> bytes | None:
    """Older converters gave a bias its weights' quantized axis, which LiteRT now refuses. None if there is none."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    tensors = (tensor for graph in model.subgraphs for tensor in graph.tensors if tensor.shape is not None)
    vectors = (tensor.quantization for tensor in tensors if len(tensor.shape) == 1 and tensor.quantization)
    invalid = [quantization for quantization in vectors if quantization.quantizedDimension]
    for quantization in invalid:
        quantization.quantizedDimension = 0
    return pack_model(model) if invalid else None


def _get_source_order(value: ir.Value) -> Order:
    order = value.metadata_props.get(SOURCE_ORDER)
    return tuple(map(int, order.split(","))) if order else tuple(range(get_rank(value) or 0))
