"""The ONNX front end."""

from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from zooquant import sizes
from zooquant.config.onnx_header import read_header, resolve_external_data
from zooquant.config.source import ModelSource
from zooquant.data.signature import Tensors
from zooquant.errors import ZooError, format_suggestion
from zooquant.frontends import ImportedModel
from zooquant.frontends.inputs import DeclaredShape, create_constant, resolve_input_shapes
from zooquant.frontends.onnx.opsets import get_opset, to_ir_opset
from zooquant.frontends.onnx.plugin_nodes import OPERATORS, isolate_plugin_nodes
from zooquant.frontends.onnx.precision import to_float32
from zooquant.frontends.onnx.quantized import annotate_quantized_graph
from zooquant.frontends.onnx.saturation import convert_factors_to_uint8
from zooquant.frontends.onnx.shape_inference import infer_graph_shapes
from zooquant.ir.graph import DOMAIN, IR_VERSION, OPSET, get_name
from zooquant.ir.large_files import attach_weights, read_proto
from zooquant.ir.module_paths import annotate_module_paths
from zooquant.ir.session import SATURATING, open_session
from zooquant.ir.traits import NONDETERMINISTIC

__all__ = ["OPERATORS", "read"]

MIN_RUNTIME_OPSET = 7  # the oldest opset that onnxruntime runs


def read(source: ModelSource) -> ImportedModel:
    sizes.check_file_size(source.model, sizes.MAX_ONNX_FILE_BYTES)
    proto, weights = read_proto(source.model)
    if not proto.graph.output:
        raise ZooError("not an ONNX model, or one without outputs")
    output_types = _select_outputs(proto.graph, source)
    _set_input_shapes(proto, source)
    _set_random_seeds(proto.graph)
    overridden = isolate_plugin_nodes(proto)
    model = to_ir_opset(proto)
    files = {
        location: resolve_external_data(source.model, location)
        for location in read_header(source.model).external_data_files
    }
    consumed = {get_name(value) for node in model.graph.all_nodes() for value in node.inputs}
    attach_weights(model.graph, weights)
    _load_constants(model, files)
    ir.passes.Sequential(common.RemoveInitializersFromInputsPass(), common.RemoveUnusedNodesPass())(model)
    model.graph.opset_imports[DOMAIN] = 1
    annotate_module_paths(model.graph)
    retyped = to_float32(model, output_types)
    infer_graph_shapes(model.graph)
    saturates = convert_factors_to_uint8(model.graph)
    dequantized = annotate_quantized_graph(model.graph)
    linked = any(not file.is_relative_to(Path(source.model).parent.resolve()) for file in files.values())
    # Otherwise onnxruntime refuses the file or computes in another precision, and only the rewrites are checked.
    differs = retyped or linked or overridden or dequantized or saturates
    comparable = MIN_RUNTIME_OPSET <= get_opset(proto) <= OPSET and not differs
    run_source = partial(_run_source, proto, source.model, {key: weights[key] for key in weights.keys() & consumed})
    return ImportedModel(model.graph, run_source=run_source if comparable else None)


def _select_outputs(graph: onnx.GraphProto, source: ModelSource) -> list[int]:
    """Returns the element types that the file declares for them, or 0."""
    known = [key for node in graph.node for key in node.output]
    for key in source.outputs:
        if key not in known:
            raise ZooError(f"the model has no tensor '{key}'{format_suggestion(key, known)}")
    declared = {value.name: value.type.tensor_type.elem_type for value in graph.output}
    names = dict.fromkeys(source.outputs or declared)
    # Declared shapes are dropped: they may be wrong, or hold for other input shapes only.
    del graph.output[:], graph.value_info[:]
    graph.output.extend(onnx.ValueInfoProto(name=key) for key in names)
    if source.outputs:  # nodes beyond the selected outputs may be invalid
        model = ir.Model(ir.serde.deserialize_graph(graph), ir_version=onnx.IR_VERSION)
        common.RemoveUnusedNodesPass()(model)
        graph.CopyFrom(ir.to_proto(model.graph))
    return [declared.get(key, 0) for key in names]


def _set_input_shapes(proto: onnx.ModelProto, source: ModelSource) -> None:
    weights = {tensor.name for tensor in proto.graph.initializer}
    inputs = [value for value in proto.graph.input if value.name not in weights]
    shapes = resolve_input_shapes({value.name: _get_declared_shape(value) for value in inputs}, source)
    fixed = [onnx.helper.make_tensor_value_info(v.name, v.type.tensor_type.elem_type, shapes[v.name]) for v in inputs]
    del proto.graph.input[:]
    for value in fixed:
        if value.name in source.constants:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            constant = create_constant(source, value.name, dtype, shapes[value.name])
            proto.graph.initializer.append(onnx.numpy_helper.from_array(constant, value.name))
        else:
            proto.graph.input.append(value)
    proto.ir_version = IR_VERSION  # before 4, weights had to be inputs too; onnxruntime refuses the newest


def _set_random_seeds(graph: onnx.GraphProto) -> None:
    """Seeds random operators, so that the float and quantized runs are comparable."""
    for index, node in enumerate(graph.node):
        if node.op_type in NONDETERMINISTIC and all(attribute.name != "seed" for attribute in node.attribute):
            node.attribute.append(onnx.helper.make_attribute("seed", float(index)))


def _get_declared_shape(value: onnx.ValueInfoProto) -> DeclaredShape:
    if not value.type.tensor_type.HasField("shape"):
        return None
    dims = value.type.tensor_type.shape.dim
    return [dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in dims]


def _load_constants(model: ir.Model, files: dict[str, Path]) -> None:
    def load_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        sizes.check_tensor_size(f"the constant '{tensor.name}'", tensor.shape.numpy())
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        file, offset = files[str(tensor.location)], tensor.offset or 0
        if file.stat().st_size < offset + tensor.nbytes:
            raise ZooError(f"its side file {tensor.location} ends before the weight '{tensor.name}' does")
        stored = ir.ExternalTensor(
            file.name,
            offset,
            tensor.nbytes,
            tensor.dtype,
            shape=tensor.shape,
            name=tensor.name or "",
            base_dir=file.parent,
        )
        return ir.external_data.convert_tensors_from_external([stored])[0]

    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        value.const_value = value.const_value and load_tensor(value.const_value)
    for node in model.graph.all_nodes():
        for attribute in [
            attribute for attribute in node.attributes.values() if attribute.type == ir.AttributeType.TENSOR
        ]:
            node.attributes.add(ir.AttrTensor(attribute.name, load_tensor(attribute.value)))


def _run_source(proto: onnx.ModelProto, path: str, weights: Tensors, feeds: Tensors) -> Tensors:
    seen = set()
    for node in proto.graph.node:
        node.name = "" if node.name in seen else node.name  # onnxruntime refuses two nodes of one name
        seen.add(node.name)
    optimize = any(node.op_type in SATURATING for node in proto.graph.node)
    session = open_session(
        proto.SerializeToString(), optimize=optimize, data_directory=str(Path(path).parent), weights=weights
    )
    return dict(zip((value.name for value in proto.graph.output), session.run(None, feeds), strict=True))
