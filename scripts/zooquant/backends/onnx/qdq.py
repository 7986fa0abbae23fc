"""The quantized model as ONNX with QuantizeLinear and DequantizeLinear nodes."""

from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import DeduplicateHashedInitializersPass, InlinePass

from zooquant.backends.onnx import OnnxTarget
from zooquant.backends.onnx.exact_writer import ExactWriter
from zooquant.backends.onnx.writer import QdqWriter
from zooquant.ir.builder import Builder
from zooquant.ir.files import save_model, to_model
from zooquant.ir.graph import DOMAIN, get_name
from zooquant.ir.table import QuantizationTable
from zooquant.ir.weights import is_unrolled
from zooquant.passes import drop_unused
from zooquant.simulator.model import QuantizedModel


def export_qdq(model: QuantizedModel, path: str | Path) -> None:
    save_model(build_qdq_model(model), path)


def build_qdq_model(model: QuantizedModel) -> ir.Model:
    """A tensor's name denotes its dequantized value."""
    graph = model.graph.clone()
    builder, clones = Builder(graph), dict(zip(model.graph, graph, strict=True))
    writer = (ExactWriter if isinstance(model.target, OnnxTarget) else QdqWriter)(builder)
    for value in graph.inputs:
        _insert_qdq_pair(writer, value, model.table)
    for layer in model.layers:
        nodes, builder.scope = [clones[node] for node in layer.nodes], get_name(layer.node)
        if context := model.get_kernel_context(layer):
            outputs = writer.write_layer(context, nodes[0].inputs)
            for old, new in zip(nodes[-1].outputs, outputs, strict=True):
                new.shape = old.shape
                builder.replace(old, new)
                _insert_qdq_pair(writer, new, model.table)
        else:
            for node in nodes:
                writer.prepare_float_node(node)
                for value in node.outputs:
                    _insert_qdq_pair(writer, value, model.table)
    graph.sort()
    drop_unused(graph)
    exported = to_model(graph)
    InlinePass()(exported)
    has_tied_embeddings = any(value.dtype == ir.DataType.UINT8 for value in model.graph.initializers.values())
    if has_tied_embeddings or is_unrolled(graph):
        DeduplicateHashedInitializersPass()(exported)
    if not any(node.domain == DOMAIN for node in graph):
        exported.opset_imports.pop(DOMAIN, None)
    return exported


def _insert_qdq_pair(writer: QdqWriter, value: ir.Value, table: QuantizationTable) -> None:
    key, builder = get_name(value), writer.builder
    if key not in table.activations:
        return
    uses, builder.scope = list(value.uses()), key
    dequantized = writer.add_qdq_pair(value, table.activations[key])
    for node, index in uses:
        node.replace_input_with(index, dequantized)
    if not value.is_graph_input():
        value.name, dequantized.name = builder.make_unique_name(f"{key}_float"), key
        if value.is_graph_output():
            builder.graph.outputs[builder.graph.outputs.index(value)] = dequantized
