"""TensorFlow's protobuf messages, and their tensors and attributes as Python values."""

import math
from typing import Any

import numpy as np

from zooquant.data.signature import Array
from zooquant.errors import ZooError
from zooquant.frontends.inputs import DeclaredShape
from zooquant.frontends.protobuf import declare_messages
from zooquant.sizes import check_tensor_size

MESSAGES = declare_messages(
    SavedModel="repeated MetaGraph meta_graphs = 2",
    MetaGraph="MetaInfo info = 1; Graph graph = 2; repeated NamedSignature signatures = 5",
    MetaInfo="repeated string tags = 4",
    NamedSignature="string key = 1; Signature value = 2",
    Signature="repeated Port inputs = 1; repeated Port outputs = 2",
    Port="string key = 1; TensorInfo value = 2",
    TensorInfo="string name = 1; int32 dtype = 2; Shape shape = 3",
    Graph="repeated Node node = 1; Library library = 2; Versions versions = 4",
    Versions="int32 producer = 1",
    Library="repeated Function function = 1",
    Function="Prototype signature = 1; repeated Node node = 3; repeated Result results = 4",
    Prototype="string name = 1; repeated Named inputs = 2; repeated Named outputs = 3",
    Named="string name = 1",
    Result="string key = 1; string value = 2",
    Node="string name = 1; string op = 2; repeated string input = 3; repeated Attribute attr = 5",
    Attribute="string key = 1; Value value = 2",
    Value="""List list = 1; bytes s = 2; int64 i = 3; float f = 4; bool b = 5; int32 type = 6; Shape shape = 7;
        Tensor tensor = 8; Named func = 10""",
    List="""repeated bytes s = 2; repeated int64 i = 3; repeated float f = 4; repeated bool b = 5;
        repeated int32 type = 6; repeated Shape shape = 7; repeated Named func = 9""",
    Shape="repeated Length dim = 2; bool unknown_rank = 3",
    Length="int64 size = 1",
    Tensor="""int32 dtype = 1; Shape shape = 2; bytes content = 4; repeated float floats = 5;
        repeated double doubles = 6; repeated int32 ints = 7; repeated bytes strings = 8; repeated int64 longs = 10;
        repeated bool bools = 11; repeated int32 halves = 13; repeated uint32 uints = 16;
        repeated uint64 ulongs = 17""",
    BundleHeader="int32 shards = 1; int32 big_endian = 2",
    BundleEntry="int32 dtype = 1; Shape shape = 2; int32 shard = 3; int64 offset = 4; int64 size = 5; fixed32 crc = 6",
)
HALF, BFLOAT = 19, 14
NUMERIC_TYPES = {
    1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 9: "int64", 10: "bool", 17: "uint16",
    11: "int8", 12: "uint8", 22: "uint32", 23: "uint64", HALF: "float32", BFLOAT: "float32",
}  # fmt: skip
"""NumPy dtype names by DataType value. 16-bit floats are widened; 11 and 12 are qint8 and quint8."""
OTHER_TYPES = {7: "string", 8: "complex", 18: "complex", 20: "resource", 21: "variant"}


def get_type_name(code: int) -> str:
    return (NUMERIC_TYPES | OTHER_TYPES).get(code % 100, f"type {code}")  # code + 100 is the reference type


def parse_shape(shape: Any) -> DeclaredShape:
    return None if shape.unknown_rank else [length.size if length.size >= 0 else None for length in shape.dim]


def decode_bytes(data: bytes, code: int, shape: Any) -> Array:
    if code not in NUMERIC_TYPES:
        raise ZooError(f"unsupported type {get_type_name(code)}")
    values = np.frombuffer(data, {HALF: "float16", BFLOAT: "uint16"}.get(code, NUMERIC_TYPES[code]))
    values = (values.astype(np.uint32) << 16).view(np.float32) if code == BFLOAT else values
    return values.astype(NUMERIC_TYPES[code], copy=False).reshape([length.size for length in shape.dim])


def decode_tensor(tensor: Any) -> Array:
    """Decodes a TensorProto. A value list shorter than the shape is padded with its last value."""
    if tensor.content or tensor.dtype not in NUMERIC_TYPES:
        return decode_bytes(tensor.content, tensor.dtype, tensor.shape)
    shape = [length.size for length in tensor.shape.dim]
    check_tensor_size("it", shape)
    listed = next((list(items) for field, items in tensor.ListFields() if field.number > 4), [0])
    values = np.array(listed, np.uint16 if tensor.dtype in (HALF, BFLOAT) else NUMERIC_TYPES[tensor.dtype])
    padded = np.pad(values, (0, max(math.prod(shape) - len(values), 0)), "edge")[: math.prod(shape)]
    return decode_bytes(padded.tobytes(), tensor.dtype, tensor.shape)


def parse_attributes(node: Any) -> dict[str, Any]:
    """Tensor attributes remain messages. Names that start with an underscore are TensorFlow-internal and skipped."""
    return {entry.key: _parse_attribute(entry.value) for entry in node.attr if not entry.key.startswith("_")}


def _parse_attribute(message: Any) -> Any:
    for field, value in message.ListFields():
        if field.name == "list":
            return [_parse_field(kind.name, item) for kind, items in value.ListFields() for item in items]
        return _parse_field(field.name, value)
    return []


def _parse_field(kind: str, value: Any) -> Any:
    match kind:
        case "s":
            return value.decode(errors="replace")
        case "type":
            return get_type_name(value)
        case "shape":
            return parse_shape(value)
        case "func":
            return value.name
    return value
