"""Makes every layer of a quantized model one that the target's runtime has.

It runs after quantization, because what a runtime supports depends on bit widths and scales. A layer first gets the
conversions that its kernel needs. If it is still unsupported, it is decomposed in integers, or else runs in float,
where it is decomposed again. What remains is a custom operator.
"""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from zooquant.data.signature import Tensors
from zooquant.ir.operators.custom import CUSTOM
from zooquant.lowering.backend import Backend
from zooquant.quantization.legalization.conversions import insert_conversions
from zooquant.quantization.legalization.editor import ModelEditor
from zooquant.quantization.legalization.expansion import Expander
from zooquant.simulator.model import Layer, QuantizedModel
from zooquant.simulator.registry import KernelContext

MIXED_TYPES = {CUSTOM, "ByteLstm", "ByteSvdf", "Identity"}
"""Their kernels take tensors of different types."""
INTERPOLATED = {"Exp", "Log", "Rsqrt", "Softmax", "Sqrt"}
"""Their 16-bit kernels interpolate a table, which is inexact where the function is steep."""


def legalize_model(
    model: QuantizedModel, backend: Backend, load_feeds: Callable[[], Iterable[Tensors]]
) -> QuantizedModel:
    """`load_feeds` yields a few typical inputs, which calibrate the tensors inside a decomposed layer norm."""
    editor, expander = ModelEditor(model, backend), Expander(model, load_feeds)
    converted, checked = set[ir.Node](), set[ir.Node]()
    while True:
        model = editor.build_model()
        for layer in (layer for layer in model.layers if layer.node not in converted):
            if (kernel := model.get_kernel_context(layer)) and layer.node.op_type not in MIXED_TYPES:
                insert_conversions(editor, layer, kernel)
            converted.add(layer.node)
        model = editor.build_model()
        pending = [(layer, model.get_kernel_context(layer)) for layer in model.layers if layer.node not in checked]
        if not pending:
            return model
        for layer, kernel in pending:
            checked.add(layer.node)
            if not kernel:
                for node in layer.nodes:
                    if not backend.supports_layer(node, None, model.table):
                        expander.expand_float_node(editor, node)
            elif not backend.supports_layer(layer.node, kernel, model.table):
                if expander.expand_integer_layer(editor, layer, kernel):
                    continue
                # If builtin operators cannot compute it in float either, it stays an integer custom operator.
                if backend.supports_layer(layer.node, None, model.table) or expander.can_expand(layer.node):
                    editor.move_to_float(layer.node)
                    checked.remove(layer.node)


def convert_mixed_layers(model: QuantizedModel, backend: Backend) -> QuantizedModel:
    """The part of legalization that changes accuracy: an interpolated function of two widths gets one."""

    def list_mixed_layers(current: QuantizedModel) -> list[tuple[Layer, KernelContext]]:
        kernels = ((x, current.get_kernel_context(x)) for x in current.layers if x.node.op_type in INTERPOLATED)
        return [(layer, kernel) for layer, kernel in kernels if kernel and kernel.inputs[0].bits != kernel.output.bits]

    if not model.target.uniform_types or not list_mixed_layers(model):
        return model
    editor = ModelEditor(model, backend)
    for layer, kernel in list_mixed_layers(editor.build_model()):
        insert_conversions(editor, layer, kernel)
    return editor.build_model()
