"""Applies a precision override to a finished model, without calibrating it again."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from zooquant.calibration.ranges import Range
from zooquant.ir.graph import get_constant, get_name
from zooquant.ir.table import QuantizationParameters, QuantizedConstant
from zooquant.ir.weights import has_weights
from zooquant.lowering.backend import load_backend
from zooquant.quantization.legalization import convert_mixed_layers
from zooquant.quantization.parameters import scales
from zooquant.quantization.plan import get_16_bit_spec, group_by_scale
from zooquant.quantization.range_selection import INT16_HEADROOM
from zooquant.simulator.model import QuantizedModel


class PrecisionEditor:
    def __init__(self, model: QuantizedModel, extremes: Mapping[str, Range]) -> None:
        """`extremes` are observed float values by tensor name, which may lie outside a clipped 8-bit range."""
        self._model, self._extremes, self._backend = model, extremes, load_backend(model.target)
        self._layers = [layer for layer in model.layers if model.get_kernel_context(layer)]
        tensors = (value for layer in self._layers for value in layer.tensors)
        wide = {value for value in tensors if model.table.activations[get_name(value)].bits > 8}
        self.groups = {
            get_name(value): group for value, group in group_by_scale(self._layers, model.target, wide).items()
        }
        """For each integer tensor, by name, the tensors that share its scale."""

    def widen_to_int16(self, names: Collection[str]) -> QuantizedModel:
        model, spec = self._model, get_16_bit_spec(self._model.target)
        widened: dict[str, QuantizationParameters] = {}
        for group in (self.groups[key] for key in names):
            ends = np.array([self._get_extremes(value) for value in group]) * INT16_HEADROOM
            parameters = scales.compute_activation_parameters((float(ends.min()), float(ends.max())), spec)
            widened |= dict.fromkeys(map(get_name, group), parameters)
        constants = dict(model.table.constants)
        for layer in self._layers:
            y = get_name(layer.outputs[0])
            if y in widened and (fixed_range := model.target.fixed_ranges.get(layer.nodes[-1].op_type)):
                widened[y] = scales.compute_fixed_parameters(fixed_range, spec)
        for layer in self._layers:
            key, x = get_name(layer.node), get_name(layer.tensors[0])
            if x not in widened:
                continue
            for index, values in enumerate(map(get_constant, layer.operands)):
                if values is not None:
                    constants[key, index] = scales.quantize_operand(values, spec, model.target)
            if has_weights(layer.node) and (bias := constants.get((key, 2))):
                factor = model.table.activations[x].scale / widened[x].scale
                constants[key, 2] = QuantizedConstant(
                    np.rint(bias.values * factor).astype(np.int64), bias.scale / factor
                )
        table = replace(model.table, activations={**model.table.activations, **widened}, constants=constants)
        return convert_mixed_layers(replace(model, table=table), self._backend)

    def widen_to_float(self, names: Collection[str]) -> QuantizedModel:
        """Every layer that reads or writes one of the tensors `names` runs in float, also behind a conversion."""
        selected = set(names)
        for layer in (*self._layers, *reversed(self._layers)):
            if layer.node.op_type == "Identity" and selected.intersection(map(get_name, layer.tensors)):
                selected.update(map(get_name, layer.tensors))
        return self.move_to_float(
            {item.node for item in self._layers if selected.intersection(map(get_name, item.tensors))}
        )

    def move_to_float(self, nodes: Collection[ir.Node]) -> QuantizedModel:
        table = self._model.table
        kept = {get_name(value) for layer in self._layers if layer.node not in nodes for value in layer.tensors}
        released = {get_name(value) for layer in self._layers for value in layer.tensors} - kept
        activations = {key: parameters for key, parameters in table.activations.items() if key not in released}
        float_nodes = *table.float_nodes, *map(get_name, nodes)
        return replace(self._model, table=replace(table, activations=activations, float_nodes=float_nodes))

    def _get_extremes(self, value: ir.Value) -> tuple[float, ...]:
        parameters = self._model.table.activations[get_name(value)]
        return *parameters.dequantize(np.array(parameters.limits)), *self._extremes.get(get_name(value), (0, 0))
