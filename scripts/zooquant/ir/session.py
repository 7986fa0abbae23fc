"""Runs a subset of a graph's nodes in onnxruntime."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when onnxruntime is imported

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from zooquant.data.signature import Tensors
from zooquant.errors import wrap_parse_errors
from zooquant.ir import operators
from zooquant.ir.graph import (
    DOMAIN,
    IR_VERSION,
    OPSET,
    describe,
    get_name,
    get_static_shape,
    get_subgraphs,
    is_constant,
    is_float,
    iter_inputs,
)

RUNTIME_OPSETS = {"": OPSET, DOMAIN: 1, "ai.onnx.ml": 3, "com.microsoft": 1}
INTEGER_TYPES = {f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)}
NUMERIC_TYPES = INTEGER_TYPES | {"BOOL", "FLOAT16", "FLOAT", "DOUBLE"}
SATURATING = {"DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat", "QAttention"}
"""Without VNNI these are exact only in an optimized session, which converts their weights to uint8."""
MAX_INLINE_BYTES = 2**16  # larger weights are passed as external initializers: protobuf is limited to 2 GiB
MAX_COPIED_BYTES = 2**26  # and still larger ones as inputs, of which onnxruntime keeps no copy


def has_numeric_type(value: ir.Value) -> bool:
    """Whether `value` is a tensor of a numeric type that both NumPy and onnxruntime support."""
    return isinstance(value.type, ir.TensorType) and value.type.dtype.name in NUMERIC_TYPES


def mark_external(tensor: onnx.TensorProto) -> None:
    """For an initializer whose value is among the `weights` of `open_session`."""
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="memory")


@cache
def _register_shared_arena() -> None:
    """An arena for each session would keep that session's peak. Without any, every run causes page faults."""
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    with suppress(RuntimeError):  # the caller of the API has registered one
        onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({"arena_extend_strategy": 1}))


def open_session(
    model: bytes | str, *, optimize: bool = True, data_directory: str | None = None, weights: Tensors | None = None
) -> Any:
    """A single-threaded session. Integer kernels may saturate unless `optimize` is set.

    External data is read from `data_directory` or taken from `weights`.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    _register_shared_arena()
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.log_severity_level = 4  # failures still raise
    options.add_session_config_entry("session.x64quantprecision", "1")
    if data_directory:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", data_directory)
    if weights:
        ort_values = [
            onnxruntime.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array)) for array in weights.values()
        ]
        options.add_external_initializers(list(weights), ort_values)
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class Session:
    """Computes `outputs` from the external inputs of `nodes`."""

    def __init__(
        self, nodes: Sequence[ir.Node], outputs: Sequence[str], *, any_shape: bool = False, optimize: bool = False
    ) -> None:
        """`optimize` runs the graph optimizer even on a single node."""
        self.nodes, self.outputs, self.any_shape = nodes, list(outputs), any_shape
        self.optimize = optimize or len(nodes) > 1 or any(node.op_type in SATURATING for node in nodes)
        produced = {value for node in nodes for value in node.outputs}
        consumed = dict.fromkeys(value for node in nodes for value in iter_inputs(node))
        self.external_values = [value for value in consumed if value not in produced]
        self.inputs = [get_name(value) for value in self.external_values if not is_constant(value)]
        self._fed_weights = {
            get_name(value): value.const_value.numpy()
            for value in self.external_values
            if value.const_value is not None and value.const_value.nbytes > MAX_COPIED_BYTES and is_float(value)
        }
        self.subject = describe(nodes[0]) if len(nodes) == 1 else "onnxruntime"
        self._session: Any = None

    def __call__(self, tensors: Tensors) -> Tensors:
        feeds = {key: tensors[key] for key in self.inputs} | self._fed_weights
        with wrap_parse_errors(self.subject, RuntimeError):
            if self._session is None:  # created on the first call, because only the data gives every input's type
                model, weights = self._build_model(feeds)
                self._session = open_session(model, optimize=self.optimize, weights=weights)
            return dict(zip(self.outputs, self._session.run(self.outputs, feeds), strict=True))

    def _build_model(self, feeds: Tensors) -> tuple[bytes, Tensors]:
        opsets = [onnx.helper.make_opsetid(*opset) for opset in RUNTIME_OPSETS.items()]
        functions = operators.collect_functions(self.nodes)
        model = onnx.ModelProto(ir_version=IR_VERSION, opset_import=opsets, functions=functions)
        graph, weights = model.graph, {}
        graph.name = "part"
        for node in self.nodes:
            ir.serde.serialize_node_into(graph.node.add(), node)
        for value in self.external_values:
            tensor = None if value.name in feeds else value.const_value
            if tensor is not None and tensor.nbytes > MAX_INLINE_BYTES and has_numeric_type(value):
                weights[get_name(value)] = array = tensor.numpy()
                mark_external(graph.initializer.add(name=value.name, data_type=tensor.dtype, dims=array.shape))
            elif tensor is not None:
                graph.initializer.append(onnx.numpy_helper.from_array(tensor.numpy(), value.name))
            elif isinstance(value.type, ir.SequenceType):
                ir.serde.serialize_value_into(graph.input.add(), value)
            else:
                element = onnx.helper.np_dtype_to_tensor_dtype(feeds[get_name(value)].dtype)
                shape = None if self.any_shape and not any(map(get_subgraphs, self.nodes)) else get_static_shape(value)
                graph.input.append(onnx.helper.make_tensor_value_info(get_name(value), element, shape))
        graph.output.extend(onnx.ValueInfoProto(name=key) for key in self.outputs)
        return bytes(model.SerializeToString()), weights
