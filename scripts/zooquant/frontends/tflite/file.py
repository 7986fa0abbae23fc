"""Parses the flatbuffer into tensors and source nodes."""

import math
import re
import struct
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, Self

import numpy as np
import tflite as schema
from flatbuffers import flexbuffers

from zooquant.data.signature import Array
from zooquant.errors import ZooError
from zooquant.frontends.conversion import SourceNode
from zooquant.frontends.inputs import DeclaredShape
from zooquant.ir.annotations import SourceConstant
from zooquant.ir.table import QuantizationParameters

# The enum type of an option, by the suffix of its name.
ENUMERATIONS = {
    "Padding": schema.Padding,
    "ActivationFunction": schema.ActivationFunctionType,
    "WeightsFormat": schema.FullyConnectedOptionsWeightsFormat,
    "KernelType": schema.LSTMKernelType,
    "Mode": schema.MirrorPadMode,
    "Type": schema.TensorType,
}
FLEXBUFFER_OPERATORS = ("TFLite_Detection_PostProcess", "AudioSpectrogram", "Mfcc")
"""Custom operators whose options are a flexbuffer. Others receive the raw bytes as the keyword `options`."""


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: DeclaredShape
    quant: QuantizationParameters | None = None
    """Set for quantized activations."""
    data: Array | SourceConstant | None = None
    """Set for constants, and to its initial value for a variable tensor."""
    is_variable: bool = False


@dataclass(frozen=True)
class Subgraph:
    tensors: dict[str, Tensor]
    nodes: list[SourceNode]
    inputs: list[str]
    outputs: list[str]
    variables: dict[str, str]
    """For each variable tensor and each output of a VAR_HANDLE, the name of its variable in the whole model."""

    def with_prefix(self, prefix: str) -> Self:
        """Renames every tensor and node."""

        def rename(keys: Iterable[str]) -> list[str]:
            return [key and prefix + key for key in keys]

        nodes = [
            replace(node, name=prefix + node.name, inputs=rename(node.inputs), outputs=rename(node.outputs))
            for node in self.nodes
        ]
        tensors = {prefix + key: tensor for key, tensor in self.tensors.items()}
        variables = {prefix + key: name for key, name in self.variables.items()}
        return type(self)(tensors, nodes, rename(self.inputs), rename(self.outputs), variables)


def read_file(path: str) -> list[Subgraph]:
    """The first subgraph is the main one."""
    content = Path(path).read_bytes()
    if content[4:8] != b"TFL3":
        raise ZooError("not a TFLite model")
    try:
        model = schema.Model.GetRootAs(content)
        subgraphs = [_read_subgraph(content, model, index) for index in range(max(model.SubgraphsLength(), 1))]
        calls = [[index for node in graph.nodes for index in get_called_indices(node)] for graph in subgraphs]
        if not all(0 < index < len(subgraphs) for indices in calls for index in indices):
            raise ValueError("an operator calls a subgraph that does not exist")
        TopologicalSorter(dict(enumerate(calls))).prepare()  # rejects recursion
    except (struct.error, LookupError, TypeError, ValueError, AttributeError) as error:
        raise ZooError(f"the file is truncated or damaged ({error})") from error
    return subgraphs


def get_called_indices(node: SourceNode) -> list[int]:
    """The subgraphs that `node` calls."""
    return [index for key, index in node.attributes.items() if key.endswith("_subgraph_index")]


def _read_subgraph(content: bytes, model: Any, index: int) -> Subgraph:
    graph = model.Subgraphs(index)
    names = _make_unique_names(_read_tables(graph, "Tensors"))
    inputs, outputs = ([names[tensor] for tensor in _read_vector(graph, field)] for field in ("Inputs", "Outputs"))
    nodes = [_read_node(model, graph, operator, names) for operator in _read_tables(graph, "Operators")]
    computed = {*inputs, *(key for node in nodes for key in node.outputs)}
    # Other int32 tensors are indices, whatever scale they declare.
    final_conversions = {key for node in nodes if node.op_type == "QUANTIZE" for key in node.outputs}
    final_conversions -= {key for node in nodes for key in node.inputs}
    tensors = {}
    for key, tensor in zip(names, _read_tables(graph, "Tensors"), strict=True):
        stored = None if key in computed else _read_buffer(content, model.Buffers(tensor.Buffer()))
        tensors[key] = _read_tensor(tensor, stored, can_be_int32=key in final_conversions)
    variables = {key: f"subgraph{index}/{key}" for key, tensor in tensors.items() if tensor.is_variable}
    variables |= {node.outputs[0]: node.attributes["name"] for node in nodes if node.op_type == "VAR_HANDLE"}
    return Subgraph(tensors, nodes, inputs, outputs, variables)


def list_tensor_names(content: bytes) -> list[str]:
    """The IR name of each tensor of the main subgraph."""
    return _make_unique_names(_read_tables(schema.Model.GetRootAs(content).Subgraphs(0), "Tensors"))


def _read_tables(parent: Any, field: str) -> list[Any]:
    return [getattr(parent, field)(index) for index in range(getattr(parent, f"{field}Length")())]


def _read_vector(parent: Any, field: str) -> list[Any]:
    return list(getattr(parent, f"{field}AsNumpy")().tolist()) if getattr(parent, f"{field}Length")() else []


@cache
def _get_enum_names(enumeration: type) -> dict[int, str]:
    return {number: key for key, number in vars(enumeration).items() if not key.startswith("_")}


def _get_enum_name(enumeration: type, number: int) -> str:
    return _get_enum_names(enumeration).get(number, f"number {number}")


def _make_unique_names(tensors: list[Any]) -> list[str]:
    """Returns unique names. Tensors are identified by index, so names may be duplicated or stripped."""
    raw_names = [(tensor.Name() or b"").decode(errors="replace") for tensor in tensors]
    counts = Counter(raw_names)
    return [key if key and counts[key] == 1 else f"{key or 'tensor'}#{index}" for index, key in enumerate(raw_names)]


def _read_buffer(content: bytes, buffer: Any) -> Array:
    if buffer.Offset() > 1:  # large models store their weights after the flatbuffer
        return np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
    return np.asarray(buffer.DataAsNumpy() if buffer.DataLength() else [], np.uint8)


def _read_tensor(tensor: Any, stored: Array | None, can_be_int32: bool = False) -> Tensor:
    dtype, shape = _get_enum_name(schema.TensorType, tensor.Type()).lower(), _read_vector(tensor, "Shape")
    quantization = tensor.Quantization()
    scales = _read_vector(quantization, "Scale") if quantization and "int" in dtype else []
    zero_points = (_read_vector(quantization, "ZeroPoint") if scales else []) or [0]
    if not all(0 <= scale < math.inf for scale in scales):
        raise ValueError(f"a tensor has the scale {min(scales)}")
    if stored is None or not (stored.size or tensor.IsVariable() or 0 in shape):
        # A dynamic dimension keeps its saved value, unless that is the placeholder 1.
        signature = _read_vector(tensor, "ShapeSignature") or shape
        declared = [
            None if (n, signature_dim) == (1, -1) else n for n, signature_dim in zip(shape, signature, strict=True)
        ]
        is_activation = any(scales) and (dtype in ("int8", "uint8", "int16") or (dtype == "int32" and can_be_int32))
        return Tensor(
            dtype, declared, QuantizationParameters(dtype, scales[0], zero_points[0]) if is_activation else None
        )
    if dtype not in ("int4", *np.sctypeDict):
        return Tensor(dtype, shape)
    values = (
        _decode_values(stored, dtype, shape, tensor.Sparsity())
        if stored.size
        else np.full(shape, zero_points[0], dtype)
    )
    is_variable = bool(tensor.IsVariable())
    if not any(scales):
        return Tensor(dtype, shape, None, values.astype(np.float32) if dtype == "float16" else values, is_variable)
    # Some published files declare the weights' quantized dimension on the bias.
    axis = quantization.QuantizedDimension() if len(shape) > 1 else 0
    return Tensor(dtype, shape, None, SourceConstant.from_axis(values, scales, zero_points, axis), is_variable)


def _decode_values(stored: Array, dtype: str, shape: list[int], sparsity: Any) -> Array:
    if dtype == "int4":  # two values per byte, low nibble first
        flat = (np.column_stack([stored << 4, stored]).view(np.int8) >> 4).ravel()[: math.prod(shape)]
    else:
        flat = stored.view(dtype)
    return _densify(flat, shape, sparsity) if sparsity else flat.reshape(shape)


def _densify(flat: Array, shape: list[int], sparsity: Any) -> Array:
    """Each traversal level is dense, or lists the indices for each entry of the previous level (CSR)."""
    order, block_map = _read_vector(sparsity, "TraversalOrder"), _read_vector(sparsity, "BlockMap")
    levels, coordinates = _read_tables(sparsity, "DimMetadata"), np.zeros((1, 0), np.int64)
    for level in levels:
        if level.Format() == schema.DimensionType.DENSE:
            counts, level_indices = level.DenseSize(), np.tile(np.arange(level.DenseSize()), len(coordinates))
        else:
            segments, level_indices = (
                np.array(_read_vector(_read_union(schema.SparseIndexVector, level, field), "Values"), np.int64)
                for field in ("ArraySegments", "ArrayIndices")
            )
            counts = np.diff(segments)
        coordinates = np.column_stack([coordinates.repeat(counts, 0), level_indices])
    indices = list(coordinates.T[np.argsort(order)])
    for inner, axis in enumerate(block_map, len(shape)):
        indices[axis] = indices[axis] * levels[order.index(inner)].DenseSize() + indices[inner]
    dense = np.zeros(shape, flat.dtype)
    dense[tuple(indices[: len(shape)])] = flat
    return dense


def _read_union(union_type: type, parent: Any, field: str) -> Any:
    table = getattr(parent, field)()
    schema_class = getattr(schema, _get_enum_name(union_type, getattr(parent, f"{field}Type")()), None)
    if table is None or schema_class is None:
        return None
    member = schema_class()
    member.Init(table.Bytes, table.Pos)
    return member


def _read_node(model: Any, graph: Any, operator: Any, names: list[str]) -> SourceNode:
    code = model.OperatorCodes(operator.OpcodeIndex())
    op_type = _get_enum_name(schema.BuiltinOperator, max(code.BuiltinCode(), code.DeprecatedBuiltinCode()))
    inputs, outputs = (
        [names[index] if index >= 0 else "" for index in _read_vector(operator, s)] for s in ("Inputs", "Outputs")
    )
    if op_type == "CUSTOM":
        op_type, content = code.CustomCode().decode(errors="replace"), bytes(_read_vector(operator, "CustomOptions"))
        options = flexbuffers.Loads(content) if op_type in FLEXBUFFER_OPERATORS and content else {"options": content}
        options = {key: options[key] for key in options if not key.startswith("_")}  # converter metadata
    else:
        options = _read_options(_read_union(schema.BuiltinOptions, operator, "BuiltinOptions"))
    if op_type == "CAST":  # its options are often omitted
        options["out_data_type"] = _get_enum_name(schema.TensorType, graph.Tensors(operator.Outputs(0)).Type())
    if op_type in ("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"):
        tensors = map(graph.Tensors, _read_vector(operator, "Intermediates"))
        options["intermediates"] = [_read_tensor(tensor, None).quant for tensor in tensors]
    if op_type == "VAR_HANDLE":
        parts = filter(None, (options.get("container"), options.get("shared_name")))
        options = {"name": b"/".join(parts).decode(errors="backslashreplace")}
    return SourceNode(outputs[0] if outputs else op_type, op_type, inputs, outputs, options)


def _read_options(table: Any) -> dict[str, Any]:
    fields, options = vars(type(table)) if table else {}, {}
    for field in fields:
        if not re.search("^_|^GetRootAs|^Init$|(Identifier|AsNumpy|Length|IsNone)$", field):
            value: Any = _read_vector(table, field) if f"{field}Length" in fields else getattr(table, field)()
            enumeration = next(
                (schema_class for suffix, schema_class in ENUMERATIONS.items() if field.endswith(suffix)), None
            )
            options[re.sub("(?<=.)([A-Z])", r"_\1", field).lower()] = (
                _get_enum_name(enumeration, value) if enumeration else value
            )
    return options
