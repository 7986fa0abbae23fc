"""Replaces an unsupported layer by its decomposition, and calibrates the new tensors."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array, Tensors
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_clamp_range, get_constant, get_name, get_sole_consumer
from zooquant.ir.runner import FloatRunner, create_node_runner
from zooquant.lowering.decompositions import decompose_node
from zooquant.lowering.decompositions.elementwise import QUANTIZABLE
from zooquant.lowering.decompositions.functions import find_function_body
from zooquant.lowering.decompositions.layers import decompose_layer_norm
from zooquant.lowering.decompositions.registry import DECOMPOSITIONS
from zooquant.quantization.legalization.conversions import SPECS
from zooquant.quantization.legalization.editor import ModelEditor
from zooquant.quantization.parameters import scales
from zooquant.quantization.range_selection import INT16_HEADROOM
from zooquant.simulator.conversions import enumerate_values
from zooquant.simulator.model import Layer, QuantizedModel
from zooquant.simulator.registry import INTEGER_OPERATORS, KernelContext


class Expander:
    def __init__(self, model: QuantizedModel, load_feeds: Callable[[], Iterable[Tensors]]) -> None:
        self._model, self._load_feeds = model, load_feeds

    def can_expand(self, node: ir.Node) -> bool:
        return node.op_type in DECOMPOSITIONS or bool(find_function_body(node))

    def expand_float_node(self, editor: ModelEditor, node: ir.Node) -> None:
        editor.float_nodes.update(map(get_name, editor.replace_node(node, decompose_node)))

    def expand_integer_layer(self, editor: ModelEditor, layer: Layer, kernel: KernelContext) -> bool:
        """Whether it has a decomposition that is accurate in integers."""
        node, x, key = layer.node, kernel.inputs[0], get_name(layer.node.inputs[0])
        if node.op_type in QUANTIZABLE:  # the input's few values give the exact ranges
            examples, bits, headroom = x.dequantize(enumerate_values(x)), x.bits, 1
            nodes = editor.replace_node(node, decompose_node)
        elif node.op_type == "LayerNormalization":
            examples = self._layer_norm_inputs.pop(get_name(node)).clip(*x.dequantize(np.array(x.limits)))

            def decompose(builder: Builder, node: ir.Node) -> list[ir.Value] | None:
                result = decompose_layer_norm(builder, node, examples)
                return [result] if result else None

            nodes, bits, headroom = editor.replace_node(node, decompose), 16, INT16_HEADROOM
        else:
            return False
        _calibrate_nodes(editor, nodes, {key: examples}, bits, headroom)
        return bool(nodes)

    @cached_property
    def _layer_norm_inputs(self) -> dict[str, Array]:
        """By node name, stacked over the feeds."""
        nodes = [node for node in self._model.graph if node.op_type == "LayerNormalization"]
        runs = list(
            map(FloatRunner(self._model.graph, [get_name(node.inputs[0]) for node in nodes]), self._load_feeds())
        )
        return {
            get_name(node): np.nan_to_num(np.stack([run[get_name(node.inputs[0])] for run in runs])) for node in nodes
        }


def _calibrate_nodes(editor: ModelEditor, nodes: Sequence[ir.Node], tensors: Tensors, bits: int, headroom: int) -> None:
    spec, target = SPECS[bits], editor.backend.target
    for node in nodes:
        operator, key = INTEGER_OPERATORS[node.op_type], get_name(node.outputs[0])
        for index, values in enumerate(map(get_constant, Layer(node, operator).operands)):
            if values is not None:
                editor.constants[get_name(node), index] = scales.quantize_operand(values, spec, target)
        if key in editor.activations:  # the decomposed layer's own output
            continue
        tensors |= create_node_runner(node)(tensors)
        consumer = get_sole_consumer(node.outputs[0])
        if operator.fuses_clamp and consumer and get_clamp_range(consumer):
            continue
        if fixed_range := target.fixed_ranges.get(node.op_type):
            editor.activations[key] = scales.compute_fixed_parameters(fixed_range, spec)
        else:
            finite = tensors[key][np.isfinite(tensors[key])]
            value_range = headroom * float(finite.min(initial=0)), headroom * float(finite.max(initial=0))
            editor.activations[key] = scales.compute_activation_parameters(value_range, spec)
