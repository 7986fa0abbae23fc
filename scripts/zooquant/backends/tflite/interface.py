"""Adapts a model's inputs and outputs to the application, as layers that the simulator runs too."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from zooquant.backends.tflite import TfliteOptions
from zooquant.data.samples import Normalization
from zooquant.errors import ZooError
from zooquant.ir.graph import get_name, get_rank, get_static_shape
from zooquant.ir.operators.tflite import DENORMALIZE
from zooquant.ir.state import get_state_pairs
from zooquant.ir.table import QuantizationParameters
from zooquant.lowering.backend import Backend
from zooquant.quantization.legalization.editor import ModelEditor
from zooquant.quantization.parameters.scales import quantize_weight_and_bias
from zooquant.simulator.model import QuantizedModel
from zooquant.targets import Weights

PIXELS = QuantizationParameters("uint8", 1.0)
SIGNED_PIXELS = {8: QuantizationParameters("int8", 1.0, -128), 16: QuantizationParameters("int16", 2.0**-7)}


def adapt_interface(
    model: QuantizedModel, backend: Backend, options: TfliteOptions, normalizations: Mapping[str, Normalization]
) -> QuantizedModel:
    editor = ModelEditor(model, backend)
    if options.fold_preprocess and not normalizations:
        raise ZooError("fold_preprocess: the model has no image input with 'preprocess'")
    variables = {key for pair in get_state_pairs(model.graph) if pair.origin == "variable_tensor" for key in pair[:2]}
    for value in editor.graph.inputs:
        key, uses = get_name(value), list(value.uses())
        editor.builder.before, editor.builder.scope = editor.graph[0], key
        if options.fold_preprocess and key in normalizations:
            converted = _normalize_pixels(editor, value, normalizations[key])
        elif options.input_type and key in editor.activations and key not in variables:
            converted = editor.builder.op("Identity", value)
            _set_interface_type(editor, value, converted, options.input_type)
        else:
            continue
        for node, index in uses:
            node.replace_input_with(index, converted)
    for index, value in enumerate(editor.graph.outputs):
        key = get_name(value)
        if options.output_type == "float32" and key in editor.activations and editor.activations[key].bits == 32:
            del editor.activations[key]  # no operator reads int32, so its QUANTIZE becomes a DEQUANTIZE
        elif options.output_type and key in model.table.activations and value.producer() and key not in variables:
            editor.builder.before, editor.builder.scope = None, key
            output = editor.graph.outputs[index] = editor.builder.op("Identity", value)
            value.name, output.name = editor.builder.make_unique_name(f"{key}_stored"), key
            output.metadata_props.update(value.metadata_props)
            _set_interface_type(editor, output, value, options.output_type)
    return editor.build_model()


def _set_interface_type(editor: ModelEditor, outer: ir.Value, inner: ir.Value, dtype: str) -> None:
    """`inner` takes over the parameters that the table has under the name of `outer`."""
    parameters = editor.activations[get_name(inner)] = editor.activations.pop(get_name(outer))
    if dtype == "uint8":
        if parameters.dtype != "int8":
            raise ZooError(f"'{outer.name}' is {parameters.dtype}, so it cannot be uint8 in the file")
        editor.activations[get_name(outer)] = replace(parameters, dtype=dtype, zero_point=parameters.zero_point + 128)


def _normalize_pixels(editor: ModelEditor, x: ir.Value, normalization: Normalization) -> ir.Value:
    """The simulator's input stays normalized. It recovers the pixels, which are the file's input."""
    builder, parameters = editor.builder, editor.activations.pop(get_name(x), None)
    if not parameters or get_rank(x) != 4:
        raise ZooError(f"fold_preprocess: the input '{x.name}' is not a quantized image of rank 4")
    if normalization.follows_mean_image:
        raise ZooError("fold_preprocess: 'mean_file' cannot be folded; use one 'mean' per channel")
    channel_count = (get_static_shape(x) or ())[-1 if normalization.channels_last else 1]
    scale, offset = (
        np.resize(np.array(term, np.float32), channel_count) for term in (normalization.scale, normalization.offset)
    )

    def add_layer(
        output: QuantizationParameters, op_type: str, *inputs: ir.Value | np.ndarray, **attributes: object
    ) -> ir.Value:
        value = builder.op(op_type, *inputs, **attributes)
        editor.activations[get_name(value)] = output
        return value

    shape, signed = (-1,) if normalization.channels_last else (-1, 1, 1), SIGNED_PIXELS[parameters.bits]
    y = add_layer(
        SIGNED_PIXELS[8], "Identity", add_layer(PIXELS, DENORMALIZE, x, scale.reshape(shape), offset.reshape(shape))
    )
    y = add_layer(signed, "Identity", y) if parameters.bits > 8 else y
    y = add_layer(signed, "Transpose", y, perm=[0, 3, 1, 2]) if normalization.channels_last else y
    y = add_layer(parameters, "Conv", y, scale.reshape(-1, 1, 1, 1), -offset, group=channel_count)
    convolution = y.producer()
    assert convolution
    for index, constant in quantize_weight_and_bias(convolution, signed, parameters, Weights()).items():
        editor.constants[get_name(convolution), index] = constant
    return add_layer(parameters, "Transpose", y, perm=[0, 2, 3, 1]) if normalization.channels_last else y
