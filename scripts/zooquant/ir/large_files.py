"""Reads and writes an ONNX file's large weights directly, since protobuf would hold three copies of them."""

import math
import mmap
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from zooquant.config.onnx_header import iter_fields
from zooquant.data.signature import Tensors
from zooquant.ir.session import mark_external

MIN_FILE_BYTES, MIN_WEIGHT_BYTES = 2**24, 2**20
GRAPH, INITIALIZER, RAW_DATA = 7, 5, 9  # field numbers in onnx.proto
DTYPES: dict[int, str] = {ir.DataType.FLOAT: "<f4", ir.DataType.INT8: "i1", ir.DataType.UINT8: "u1"}

type Span = tuple[int, int]


def read_proto(path: str | Path) -> tuple[onnx.ModelProto, Tensors]:
    """The model, in which large initializers are marked as external, and their values by name."""
    if os.path.getsize(path) >= MIN_FILE_BYTES:
        with (
            suppress(ValueError, LookupError),  # protobuf names the cause below
            open(path, "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            return _split_file(path, data)
    return onnx.load(path, format="protobuf", load_external_data=False), {}


def attach_weights(graph: ir.Graph, weights: Tensors) -> None:
    """Gives the initializers of `graph` their values from `read_proto`."""
    for key in weights.keys() & graph.initializers.keys():
        weights[key].flags.writeable = False
        graph.initializers[key].const_value = ir.Tensor(weights[key], name=key)


def _split_file(path: str | Path, data: mmap.mmap) -> tuple[onnx.ModelProto, Tensors]:
    def parse_except(message: Any, span: Span, excluded_number: int) -> list[Span]:
        fields = list(iter_fields(data, *span))
        message.MergeFromString(b"".join(data[tag:end] for number, tag, _, end in fields if number != excluded_number))
        return [(start, end) for number, _, start, end in fields if number == excluded_number]

    proto, weights = onnx.ModelProto(), dict[str, np.ndarray]()
    for graph_span in parse_except(proto, (0, len(data)), GRAPH):
        for tensor_span in parse_except(proto.graph, graph_span, INITIALIZER):
            tensor = proto.graph.initializer.add()
            for start, end in parse_except(tensor, tensor_span, RAW_DATA)[-1:]:
                dtype, count = DTYPES.get(tensor.data_type), math.prod(tensor.dims)
                if dtype and end - start == count * np.dtype(dtype).itemsize >= MIN_WEIGHT_BYTES:
                    weights[tensor.name] = np.fromfile(path, dtype, count, offset=start).reshape(tensor.dims)
                    mark_external(tensor)
                else:
                    tensor.raw_data = data[start:end]
    return proto, weights


def write_model(model: ir.Model, path: str | Path) -> None:
    initializers = model.graph.initializers
    large = {
        key: tensor
        for key, value in initializers.items()
        if (tensor := value.const_value) is not None and tensor.nbytes >= MIN_WEIGHT_BYTES and tensor.dtype in DTYPES
    }
    try:
        for key, tensor in large.items():
            shape = ir.Shape(tensor.shape.numpy())
            initializers[key].const_value = ir.ExternalTensor("", 0, 0, tensor.dtype, shape=shape, name=key)
        proto = ir.to_proto(model)
    finally:
        for key, tensor in large.items():
            initializers[key].const_value = tensor
    graph_parts: list[bytes | memoryview] = []
    for stub in proto.graph.initializer:
        raw_data: list[bytes | memoryview] = []
        if stub.name in large:
            stub.ClearField("data_location")
            stub.ClearField("external_data")
            raw_data = _encode_field(RAW_DATA, np.ravel(large[stub.name].numpy()).data.cast("B"))
        graph_parts += _encode_field(INITIALIZER, stub.SerializeToString(), *raw_data)
    proto.graph.ClearField("initializer")
    graph_parts = _encode_field(GRAPH, proto.graph.SerializeToString(), *graph_parts)
    proto.ClearField("graph")
    with open(path, "wb") as file:
        file.writelines([proto.SerializeToString(), *graph_parts])


def _encode_field(number: int, *parts: bytes | memoryview) -> list[bytes | memoryview]:
    """A length-delimited field. `number` is below 16."""
    length = sum(map(len, parts))
    digits = [length >> shift & 127 for shift in range(0, length.bit_length() or 1, 7)]
    return [bytes([number << 3 | 2, *(digit | 128 for digit in digits[:-1]), digits[-1]]), *parts]
