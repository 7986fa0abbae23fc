"""The tensors and operators of a .tflite file, and their serialization through the schema's generated API."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from zooquant.data.signature import Array
from zooquant.ir.table import QuantizationParameters

type TensorType = QuantizationParameters | str
"""Quantization parameters, or the dtype of a tensor that is not quantized."""

SCHEMA_VERSION, BUFFER_ALIGNMENT = 3, 16
SIGNATURE_KEY = "serving_default"
OPTIONS_NAMES = {
    "AVERAGE_POOL_2D": "Pool2D", "BATCH_MATMUL": "BatchMatMul",
    "CONV_2D": "Conv2D", "DEPTHWISE_CONV_2D": "DepthwiseConv2D", "MAX_POOL_2D": "Pool2D",
    "LSTM": "LSTM", "SVDF": "SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
    **dict.fromkeys(["MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"], "Reducer"),
}  # fmt: skip
"""The operators whose options table is not named after them."""
BUILTIN_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
DTYPE_NAMES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}


@dataclass(eq=False)
class Tensor:
    shape: tuple[int, ...]
    """-1 is a length that depends on the data."""
    type: TensorType
    data: Array | None = None
    channel_scales: Array | None = None
    channel_axis: int = 0
    name: str | None = None
    producer: Operator | None = None
    is_variable: bool = False
    """Whether its reader updates it in place, and the runtime keeps it between calls."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> str:
        return self.type if isinstance(self.type, str) else self.type.dtype

    @property
    def parameters(self) -> QuantizationParameters | None:
        return None if isinstance(self.type, str) else self.type


@dataclass(eq=False)
class Operator:
    name: str
    """A member of `BuiltinOperator`, or the name of a custom operator."""
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    options: Mapping[str, Any] = field(default_factory=dict)
    is_custom: bool = False
    intermediates: Sequence[Tensor] = ()
    """Empty tensors that hold the scales of an LSTM's internal values."""


def list_tensors(operators: Sequence[Operator], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
    """In the order of their indices in the file."""
    used = (tensor for op in operators for tensor in (*op.inputs, *op.outputs, *op.intermediates) if tensor)
    return list(dict.fromkeys([*inputs, *used, *outputs]))


def serialize_graph(operators: Sequence[Operator], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bytes:
    indices = {tensor: index for index, tensor in enumerate(list_tensors(operators, inputs, outputs))}
    codes = {key: index for index, key in enumerate(dict.fromkeys((op.name, op.is_custom) for op in operators))}
    buffers: dict[bytes, int] = {}  # by content, since the iterations of an unrolled loop share their weights
    subgraph = schema.SubGraphT(
        name="main",
        tensors=[_convert_tensor(tensor, index, buffers) for tensor, index in indices.items()],
        inputs=[indices[tensor] for tensor in inputs],
        outputs=[indices[tensor] for tensor in outputs],
        operators=[_convert_operator(op, codes[op.name, op.is_custom], indices) for op in operators],
    )
    input_map, output_map = (
        [schema.TensorMapT(subgraph.tensors[indices[tensor]].name, indices[tensor]) for tensor in tensors]
        for tensors in (inputs, outputs)
    )
    model = schema.ModelT(
        version=SCHEMA_VERSION,
        description="zooquant",
        operatorCodes=[_convert_operator_code(*key) for key in codes],
        subgraphs=[subgraph],
        buffers=[schema.BufferT(), *map(_AlignedBuffer, buffers)],  # buffer 0 is empty, and serves all activations
        signatureDefs=[schema.SignatureDefT(input_map, output_map, SIGNATURE_KEY)],
    )
    return pack_model(model)


def pack_model(model: Any) -> bytes:
    builder = flatbuffers.Builder(2**16)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def list_operator_names(content: bytes) -> tuple[list[str], list[str]]:
    """The builtin and the custom operators that a runtime must have to load a file."""
    model = schema.Model.GetRootAs(content)
    names = sorted({get_operator_name(model.OperatorCodes(index)) for index in range(model.OperatorCodesLength())})
    return [name for name, is_custom in names if not is_custom], [name for name, is_custom in names if is_custom]


def get_operator_name(code: Any) -> tuple[str, bool]:
    """The name of a serialized `OperatorCode`, and whether it is a custom operator."""
    name = BUILTIN_NAMES[max(code.BuiltinCode(), code.DeprecatedBuiltinCode())]
    return (code.CustomCode().decode(errors="replace"), True) if name == "CUSTOM" else (name, False)


class _AlignedBuffer:
    """The schema requires 16-byte alignment, which the generated `BufferT` does not provide."""

    def __init__(self, content: bytes) -> None:
        self.content = content

    def Pack(self, builder: Any) -> Any:
        builder.Prep(BUFFER_ALIGNMENT, len(self.content))
        data = builder.CreateByteVector(self.content)
        schema.BufferStart(builder)
        schema.BufferAddData(builder, data)
        return schema.BufferEnd(builder)


def _convert_tensor(tensor: Tensor, index: int, buffers: dict[bytes, int]) -> Any:
    name = tensor.name or f"{tensor.producer.name.lower() if tensor.producer else 'constant'}#{index}"
    shape = np.array(tensor.shape, np.int32)
    result = schema.TensorT(name=name, shape=np.abs(shape), type=getattr(schema.TensorType, tensor.dtype.upper()))
    result.hasRank, result.shapeSignature = True, shape if -1 in tensor.shape else None
    result.isVariable = tensor.is_variable
    if parameters := tensor.parameters:
        scales = np.array(parameters.scale if tensor.channel_scales is None else tensor.channel_scales, "f", ndmin=1)
        zero_points = np.full(len(scales), parameters.zero_point, np.int64)
        result.quantization = schema.QuantizationParametersT(
            scale=scales, zeroPoint=zero_points, quantizedDimension=tensor.channel_axis
        )
    if tensor.data is not None:
        result.buffer = buffers.setdefault(tensor.data.tobytes(), len(buffers) + 1)
    return result


def _convert_operator(operator: Operator, code_index: int, indices: Mapping[Tensor, int]) -> Any:
    result = schema.OperatorT(
        opcodeIndex=code_index,
        inputs=[indices[tensor] if tensor else -1 for tensor in operator.inputs],
        outputs=[indices[tensor] for tensor in operator.outputs],
        intermediates=[indices[tensor] for tensor in operator.intermediates] or None,
    )
    if operator.is_custom:
        result.customOptions = np.frombuffer(flexbuffers.Dumps(dict(operator.options)), np.uint8)
    elif operator.options:
        table_name = f"{OPTIONS_NAMES.get(operator.name, operator.name.title().replace('_', ''))}Options"
        result.builtinOptionsType = getattr(schema.BuiltinOptions, table_name)
        result.builtinOptions = getattr(schema, f"{table_name}T")(**operator.options)
    return result


def _convert_operator_code(name: str, is_custom: bool) -> Any:
    code = getattr(schema.BuiltinOperator, "CUSTOM" if is_custom else name)
    legacy_code = min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return schema.OperatorCodeT(legacy_code, name if is_custom else None, version=1, builtinCode=code)
