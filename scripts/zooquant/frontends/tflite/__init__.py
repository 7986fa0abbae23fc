"""TFLite files: float, float16, hybrid, uint8, int8 and int16x8."""

import numpy as np
import onnx_ir as ir

from zooquant.config.source import ModelSource
from zooquant.errors import ZooError
from zooquant.frontends import ImportedModel
from zooquant.frontends.inputs import add_input, resolve_input_shapes
from zooquant.frontends.tflite import custom, data_movement, elementwise, layers, recurrent, reductions, spectral  # noqa: F401  (they register)
from zooquant.frontends.tflite.common import OPERATORS
from zooquant.frontends.tflite.effects import prune_main_graph
from zooquant.frontends.tflite.file import read_file
from zooquant.frontends.tflite.subgraphs import SubgraphConverter
from zooquant.ir.annotations import annotate
from zooquant.ir.builder import Builder
from zooquant.ir.graph import create_graph

__all__ = ["OPERATORS", "read"]


def read(source: ModelSource) -> ImportedModel:
    subgraphs = read_file(source.model)
    main = subgraphs[0]
    outputs = list(dict.fromkeys(source.outputs or main.outputs))
    nodes = prune_main_graph(subgraphs, outputs)
    builder, inputs = Builder(create_graph(), main.tensors), dict[str, ir.Value]()
    shapes = resolve_input_shapes({key: main.tensors[key].shape for key in main.inputs}, source, channels_last=True)
    for key, shape in shapes.items():
        tensor = main.tensors[key]
        if tensor.dtype not in np.sctypeDict:
            raise ZooError(f"input '{key}' is not a tensor of numbers")
        inputs[key] = add_input(builder, source, key, np.float32 if tensor.quant else tensor.dtype, shape)
        if tensor.quant:
            annotate(inputs[key], tensor.quant)
    converter = SubgraphConverter(builder, subgraphs, nodes)
    builder.graph.outputs.extend(converter.convert(0, nodes, inputs, outputs))
    converter.variables.declare_states()
    return ImportedModel(builder.graph, channels_last=True)
