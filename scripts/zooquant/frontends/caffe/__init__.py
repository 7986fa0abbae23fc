"""Caffe and its common forks. The structure comes from the prototxt and only the blobs from the caffemodel,
because forks reuse field numbers but not field names.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from zooquant.config.source import ModelSource
from zooquant.errors import ZooError
from zooquant.frontends import ImportedModel
from zooquant.frontends.caffe import data_movement, detection, elementwise, spatial, weighted_layers  # noqa: F401  (register common)
from zooquant.frontends.caffe.blobs import Blobs, Caffemodel
from zooquant.frontends.caffe.common import OPERATORS
from zooquant.frontends.caffe.net import read_net
from zooquant.frontends.caffe.prototxt import parse_prototxt
from zooquant.frontends.conversion import SourceNode, convert_nodes
from zooquant.frontends.inputs import resolve_input_shapes
from zooquant.frontends.node_passes import drop_hint_attributes, get_converter_parameters, prune_nodes
from zooquant.ir.builder import Builder
from zooquant.ir.graph import create_graph

__all__ = ["OPERATORS", "read"]

HINT_SUFFIXES = ("filler", "engine", "force_nd_im2col")
"""Suffixes of the fields that only affect training or select an implementation."""


def read(source: ModelSource) -> ImportedModel:
    # Comments may use any encoding.
    net = read_net(parse_prototxt(Path(source.model).read_text(encoding="utf-8-sig", errors="replace")))
    outputs = list(dict.fromkeys(source.outputs or net.outputs))
    nodes = prune_nodes(net.nodes, outputs, net.inputs)
    used = {*outputs, *(key for node in nodes for key in node.inputs)}
    declared = {key: shape for key, shape in net.inputs.items() if key in used}
    builder = Builder(create_graph(), [key for node in net.nodes for key in node.outputs])
    values = {
        key: builder.add_input(key, np.float32, shape) for key, shape in resolve_input_shapes(declared, source).items()
    }
    for node in nodes:
        _check_scalar_fields(node)
    weights = Caffemodel(str(source.get_weights_path()))
    blobs = [weights.get_blobs(node.name) for node in nodes]
    convert_nodes(builder, map(_attach_blobs, nodes, blobs, strict=False), OPERATORS, values)
    for node, layer_blobs in zip(nodes, blobs, strict=True):
        if layer_blobs.unread_count and "blobs" in get_converter_parameters(node, OPERATORS):
            mismatch = layer_blobs.describe_mismatch(f"{len(layer_blobs.stored)} blobs", layer_blobs.read_count)
            raise ZooError(f"node '{node.name}' ({node.op_type}): {mismatch}")
    builder.graph.outputs.extend(values[key] for key in outputs)
    return ImportedModel(builder.graph)


def _attach_blobs(node: SourceNode, blobs: Blobs) -> SourceNode:
    """Passes `blobs` only to a converter that has such a parameter."""
    extended = replace(node, attributes={**node.attributes, "blobs": blobs})
    return drop_hint_attributes(extended, OPERATORS, lambda key: key == "blobs" or key.endswith(HINT_SUFFIXES))


def _check_scalar_fields(node: SourceNode) -> None:
    """Type-checks scalar fields. Without a schema, `clip: flase` would parse and be truthy."""
    for key, parameter in get_converter_parameters(node, OPERATORS).items():
        value = node.attributes.get(key, 0)
        if isinstance(parameter.default, int | float) and not isinstance(value, int | float):
            expected = "true or false" if isinstance(parameter.default, bool) else "one number"
            raise ZooError(f"node '{node.name}' ({node.op_type}): '{key}' must be {expected}, not {value!r}")
