"""A model that is already quantized, with its own parameters, for its own runtime or for another target."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from zooquant.config.source import ModelSource
from zooquant.data.samples import Samples
from zooquant.errors import ZooError
from zooquant.ir import traits
from zooquant.ir.annotations import extract_table, is_quantized
from zooquant.ir.graph import get_name
from zooquant.ir.table import QuantizationParameters, QuantizedConstant
from zooquant.ir.weights import from_rows, has_weights, to_rows
from zooquant.lowering import assemble_model
from zooquant.lowering.backend import load_backend
from zooquant.quantization.legalization.conversions import SPECS
from zooquant.quantization.parameters.scales import compute_activation_parameters
from zooquant.simulator.conversions import saturate
from zooquant.simulator.model import QuantizedModel
from zooquant.targets import Target

INT8 = QuantizationParameters("int8", 1)
ROUNDING = {"AveragePool", "Concat", "GlobalAveragePool", "ReduceMean"}
RANGE_PRESERVING = {*ROUNDING, *traits.SCALE_PRESERVING, "Identity", "Split"}


def import_quantized_graph(
    graph: ir.Graph, source: ModelSource, target_name: str, target: Target, samples: Samples | None
) -> QuantizedModel:
    """`target_name` is that of the row: `source`, or one of the model's own targets."""
    if not is_quantized(graph):
        raise ZooError("the model is not quantized, so it needs 'calibration' data and a target other than 'source'")
    graph = graph.clone()
    model = assemble_model(graph, extract_table(graph), target)
    return load_backend(target).adopt_model(model, source, target_name == "source", samples)


def fill_float_gaps(model: QuantizedModel) -> QuantizedModel:
    """Quantizes the inputs, outputs, data movement and pools that the source leaves in float beside integer layers."""
    activations, reached = dict(model.table.activations), dict[ir.Value, set[QuantizationParameters | None]]()
    gaps = [layer for layer in model.layers if layer.operator and layer.node.op_type in RANGE_PRESERVING]
    for value in (*(value for layer in reversed(gaps) for value in layer.outputs), *model.graph.inputs):
        # The parameters with which the source quantizes these values next; None where it uses them in float.
        uses = [reached.get(y, {None}) for node in value.consumers() for y in node.outputs]
        own = activations.get(get_name(value))
        reached[value] = {own} if own else set().union(*uses)
    for value in model.graph.inputs:
        if len(reached[value]) == 1 and (parameters := next(iter(reached[value]))):
            activations[get_name(value)] = parameters
    count = 0
    for layer in gaps:
        inputs = [activations.get(get_name(value)) for value in layer.operands]
        missing = [value for value in layer.outputs if get_name(value) not in activations]
        if not missing or not all(inputs) or any(None in reached[value] for value in missing):
            continue
        candidates = set(filter(None, inputs))
        if layer.node.op_type in ROUNDING:
            if not reached[missing[0]]:  # only outputs follow, so nothing would be gained for the rounding error
                continue
            count, next_parameters = count + 1, set(filter(None, reached[missing[0]]))
            candidates = next_parameters if len(next_parameters) == 1 else candidates
        activations |= dict.fromkeys(map(get_name, missing), _merge_parameters(candidates))
    notes = [f"{count} concatenations and pools that the source computes in float run in integers"] if count else []
    return replace(model, table=replace(model.table, activations=activations, notes=(*model.table.notes, *notes)))


def _merge_parameters(candidates: set[QuantizationParameters]) -> QuantizationParameters:
    if len(candidates) == 1:
        return next(iter(candidates))
    bounds = np.array([item.dequantize(np.array(item.limits)) for item in candidates])
    spec = SPECS[max(item.bits for item in candidates)]
    return compute_activation_parameters((float(bounds.min()), float(bounds.max())), spec)


def convert_to_signed(model: QuantizedModel) -> QuantizedModel:
    """The model with int8 or symmetric int16 activations, and symmetric int8 weights. Notes name any loss."""
    table = model.table
    activations = {key: _convert_parameters(parameters) for key, parameters in table.activations.items()}
    constants, requantized_count = dict(table.constants), 0
    for layer in model.layers:
        key, kernel = get_name(layer.node), model.get_kernel_context(layer)
        if not kernel:
            continue
        for index in kernel.constants.keys() & range(len(kernel.inputs)):
            constants[key, index] = _convert_operand(kernel.constants[index])
        if has_weights(layer.node):
            weight = constants[key, 1] = _convert_weight(layer.node, kernel.constants[1])
            requantized_count += bool((weight.scale != kernel.constants[1].scale).any())
            if bias := kernel.constants.get(2):
                x = kernel.inputs[0]
                input_scale = _convert_parameters(x).scale
                factors = x.scale / input_scale * np.divide(kernel.constants[1].scale, weight.scale, dtype=np.float64)
                values = np.rint(bias.values * factors).astype(bias.values.dtype)
                constants[key, 2] = QuantizedConstant(values, np.asarray(weight.scale * np.float32(input_scale)))
    rescaled_count = sum(activations[key].scale != item.scale for key, item in table.activations.items())
    notes = (*table.notes, *_list_losses(requantized_count, rescaled_count))
    converted = replace(table, activations=activations, constants=constants, notes=notes)
    return replace(model, table=converted)


def _list_losses(layer_count: int, tensor_count: int) -> Iterator[str]:
    if layer_count:
        yield f"in {layer_count} layers, the output channels whose weights do not fit symmetric int8 are requantized"
    if tensor_count:
        yield f"{tensor_count} 16-bit tensors have a new scale, since their zero point must be 0"


def _convert_parameters(parameters: QuantizationParameters) -> QuantizationParameters:
    zero_point = parameters.zero_point - parameters.limits[0] - 2 ** (parameters.bits - 1)
    if parameters.bits != 16 or not zero_point:
        return QuantizationParameters(f"int{parameters.bits}", parameters.scale, zero_point)
    low, high = parameters.dequantize(np.array(parameters.limits)).tolist()
    return compute_activation_parameters((low, high), SPECS[16])


def _convert_operand(constant: QuantizedConstant) -> QuantizedConstant:
    old, new = constant.parameters, _convert_parameters(constant.parameters)
    steps = np.rint((constant.values.astype(np.float64) - old.zero_point) * (old.scale / new.scale))
    return QuantizedConstant(saturate(steps, new), np.array(new.scale, np.float32), new.zero_point)


def _convert_weight(node: ir.Node, weight: QuantizedConstant) -> QuantizedConstant:
    """A channel keeps its scale if its values fit int8 without the zero point."""
    rows = to_rows(node, weight.values).astype(np.int32) - weight.zero_point
    fits = (rows.min(1) >= INT8.limits[0]) & (rows.max(1) <= INT8.limits[1])
    factors = np.where(fits, 1, np.abs(rows).max(1) / INT8.limits[1])
    values = from_rows(node, np.rint(rows / factors[:, None]).astype(np.int8), weight.values.shape)
    return QuantizedConstant(values, weight.scale if fits.all() else (weight.scale * factors).astype(np.float32))
