"""Converts a model to the IR's opset, or lists every operator that cannot be converted."""

from collections.abc import Callable
from typing import Any

import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes import common

from zooquant.errors import UnsupportedModelError, ZooError
from zooquant.frontends.onnx.functions import inline_functions
from zooquant.frontends.onnx.legacy import LEGACY_DOMAIN, expand_legacy_nodes, move_to_legacy_domain, restore_resize
from zooquant.ir.functions import get_default_attribute, get_function_body
from zooquant.ir.graph import OPSET, describe, get_name
from zooquant.ir.session import RUNTIME_OPSETS

STANDARD_DOMAINS = ("", "ai.onnx")
MAX_INLINE_ELEMENTS = 1024  # elements; a larger constant is not a shape, axis or bound
CHANGED_IN = {"HammingWindow": 29, "MeanVarianceNormalization": 29}  # the opset that changes their semantics


def get_opset(proto: onnx.ModelProto) -> int:
    return next((opset.version for opset in proto.opset_import if opset.domain in STANDARD_DOMAINS), OPSET)


def to_ir_opset(proto: onnx.ModelProto) -> ir.Model:
    proto = inline_functions(proto)
    version, model = get_opset(proto), ir.from_proto(proto)
    if not 0 < version <= onnx.defs.onnx_opset_version():
        raise ZooError(f"its opset is {version}, but the known ones are 1 to {onnx.defs.onnx_opset_version()}")
    move_to_legacy_domain(model, version)
    _raise_unsupported(model, {node: _find_node_error(node, version) for node in model.graph.all_nodes()})
    model.graph.sort()
    if version < OPSET:
        model = _upgrade_opset(model, version)
    while version > OPSET and any(_find_newer_feature(node, version) for node in model.graph.all_nodes()):
        model = _expand_newer_operators(model, version)
    for node in model.graph.all_nodes():
        node.version = None
        for key in _list_newer_attributes(node) if version > OPSET else ():
            del node.attributes[key]
    model.opset_imports.pop("ai.onnx", None)
    model.opset_imports[""] = OPSET
    expand_legacy_nodes(model)
    for value in (value for node in model.graph for value in node.outputs):
        value.type = value.shape = None
    return model


def _raise_unsupported(model: ir.Model, errors: dict[ir.Node, str | None]) -> None:
    if messages := [f"{describe(node)}: {error}" for node, error in errors.items() if error]:
        raise UnsupportedModelError(messages, list(map(get_name, model.graph.outputs)), prefix="unsupported: ")


def _find_node_error(node: ir.Node, version: int) -> str | None:
    if not isinstance(node.op_type, str):  # protobuf returns bytes for invalid text
        return "its type is not UTF-8"
    if not node.outputs:
        raise ZooError(f"node '{node.name}' ({node.op_type}) has no output")
    if node.domain != "":
        return None if node.domain in (*RUNTIME_OPSETS, LEGACY_DOMAIN) else f"unknown domain '{node.domain}'"
    if not onnx.defs.has(node.op_type, version):
        return f"not an operator of opset {version}"
    if (node.op_type, version) == ("Scan", 8):
        return "its batch axis in opset 8 has no counterpart in later ones"
    schema: Any = onnx.defs.get_schema(node.op_type, version)
    # ONNX's version converter does not validate its input, and would crash on these nodes.
    if not schema.min_input <= len(node.inputs) <= schema.max_input:
        return f"cannot take {len(node.inputs)} inputs"
    for key, declared in schema.attributes.items():
        if declared.required and key not in node.attributes:
            return f"lacks attribute '{key}'"
        if key in node.attributes and node.attributes[key].type != declared.type.value:
            return f"attribute '{key}' has the wrong type"
    return None if schema.has_function or schema.has_context_dependent_function else _find_newer_feature(node, version)


def _upgrade_opset(model: ir.Model, version: int) -> ir.Model:
    try:
        model = _apply_onnx_tool(model, lambda proto: onnx.version_converter.convert_version(proto, OPSET))
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise ZooError(
            f"cannot be brought from opset {version} to {OPSET}: {str(error).split('failed: ')[-1]}"
        ) from None
    for node in model.graph.all_nodes():
        if node.op_type == "Resize" and version < 11:
            restore_resize(node, version)
    return model


def _apply_onnx_tool(model: ir.Model, tool: Callable[[onnx.ModelProto], onnx.ModelProto]) -> ir.Model:
    """Applies one of ONNX's tools. Each copies the model several times, so large weights are detached first."""
    weights = {}
    for key, value in model.graph.initializers.items():
        if (tensor := value.const_value) is not None and tensor.size > MAX_INLINE_ELEMENTS:
            weights[key] = tensor
            value.const_value = ir.ExternalTensor(
                "aside", 0, 0, tensor.dtype, shape=ir.Shape(tensor.shape.numpy()), name=key
            )
    model = ir.from_proto(tool(ir.to_proto(model)))
    for key in weights.keys() & model.graph.initializers.keys():
        model.graph.initializers[key].const_value = weights[key]
    return model


def _find_newer_feature(node: ir.Node, version: int) -> str | None:
    """Describes the operator or attribute of `node` that the IR's opset lacks, if any."""
    if node.domain != "" or version <= OPSET:
        return None
    if not onnx.defs.has(node.op_type, OPSET) or version >= CHANGED_IN.get(node.op_type, version + 1):
        return f"newer than opset {OPSET}"
    if node.op_type.startswith("Scatter") and node.attributes.get_string("reduction") == "mean":
        return f"reduction 'mean' is newer than opset {OPSET}"
    declared = onnx.defs.get_schema(node.op_type, version).attributes
    for key in _list_newer_attributes(node):
        if key not in declared or node.attributes[key].value != get_default_attribute(declared[key]).value:
            return f"attribute '{key}' is newer than opset {OPSET}"
    return None


def _list_newer_attributes(node: ir.Node) -> list[str]:
    known = onnx.defs.get_schema(node.op_type, OPSET).attributes if node.domain == "" else node.attributes
    return [key for key in node.attributes if key not in known]


def _expand_newer_operators(model: ir.Model, version: int) -> ir.Model:
    """Replaces each newer operator by its function body, which may depend on the input types."""
    model = _apply_onnx_tool(model, onnx.shape_inference.infer_shapes)
    bodies = {
        node: get_function_body(node, version) for node in model.graph.all_nodes() if _find_newer_feature(node, version)
    }
    _raise_unsupported(
        model, {node: _find_newer_feature(node, version) for node, body in bodies.items() if not body.node}
    )
    for index, (node, body) in enumerate(bodies.items()):
        for position, value in enumerate(node.outputs):
            value.name = value.name or f"{node.outputs[0].name}_unused_{position}"
        produced = {key for inner in body.node for key in inner.output}
        body.output[:] = [key if key in produced else body.output[0] for key in body.output[: len(node.outputs)]]
        function = ir.serde.deserialize_function(body)
        function.domain, function.overload = node.domain, node.overload = "body", str(index)
        function.opset_imports[""] = model.opset_imports[""] = version
        model.functions[function.identifier()] = function
    return common.InlinePass()(model).model
