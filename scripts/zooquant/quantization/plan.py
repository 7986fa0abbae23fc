"""Per-tensor bit widths and scale-sharing groups, fixed before range selection."""

from collections.abc import Container, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np
import onnx_ir as ir

from zooquant.calibration.statistics import Statistics
from zooquant.config.calibration import Override
from zooquant.errors import ZooError, format_suggestion
from zooquant.ir.graph import get_name, is_constant
from zooquant.ir.precision import WidePrecision, get_marked_precision
from zooquant.ir.state import get_state_pairs
from zooquant.ir.table import QuantizationParameters
from zooquant.ir.weights import is_product
from zooquant.lowering import LoweredGraph
from zooquant.quantization.widening.dataflow import find_requirements
from zooquant.simulator.model import Layer
from zooquant.targets import Activations, Target

type ScaleGroup = tuple[ir.Value, ...]


class PrecisionPlan:
    def __init__(
        self,
        lowered: LoweredGraph,
        statistics: Statistics,
        overrides: Sequence[Override] = (),
        widened: Mapping[str, WidePrecision] | None = None,
    ) -> None:
        """`widened` adds to the graph's marks, by tensor name. `overrides` take precedence over both."""
        self.widened = widened or {}
        self.lowered, self.overrides = lowered, overrides
        self.graph, self.backend, self.target = graph, _, target = (
            lowered.graph,
            lowered.backend,
            lowered.backend.target,
        )
        requirements = find_requirements(graph, statistics, self._get_marked_bits)
        self.statistics, self.host_nodes = requirements.statistics, requirements.host_nodes
        """Nodes that run in float whether or not they have an integer kernel."""
        if self.backend.float_unit.is_default_precision:
            self.host_nodes.update(layer.node for layer in lowered.layers)
        per_tensor = target.weights.model_copy(update={"per_channel": False})
        self.weights = {n: per_tensor if n.op_type in target.weights.per_tensor else target.weights for n in graph}
        self.ranges = requirements.ranges
        """Ranges that no calibration method may change."""
        marks = self._resolve_marks(set(requirements.float_values))
        self._precisions = dict(marks)
        for override in overrides:
            self._apply_override(override)
        float_values = {value for value, precision in self._precisions.items() if precision == "float"}
        self.host_nodes |= {layer.node for layer in lowered.layers if float_values.intersection(layer.tensors)}
        self.layers = [layer for layer in lowered.layers if layer.operator and layer.node not in self.host_nodes]
        """The layers that run in integers."""
        self.groups = group_by_scale(self.layers, target, {v for v in marks if self._precisions[v] == "int16"})
        """For each integer tensor, all tensors that share its scale."""
        self.aliases = {
            value
            for layer in self.layers
            if layer.operator and layer.operator.keeps_scale
            for value in layer.outputs
            if value not in self.groups or layer.operands[0] in self.groups[value]
        }
        """Outputs of data movement, and state inputs, which hold another tensor's integers."""
        self._join_state_groups()
        formats = {
            str(key): QuantizationParameters(spec.dtype, float(np.float32(spec.scale)))
            for key, spec in target.formats.items()
        }
        self.formats = {
            member: formats[key]
            for layer in self.layers
            for value, key in layer.formats.items()
            for member in self.groups.get(value, (value,))
        }
        """Tensors and constants whose type and scale the target fixes."""

    def with_overrides(self, overrides: Sequence[Override]) -> PrecisionPlan:
        return PrecisionPlan(self.lowered, self.statistics, overrides, self.widened)

    def with_widened(self, widened: Mapping[str, WidePrecision]) -> PrecisionPlan:
        return PrecisionPlan(self.lowered, self.statistics, self.overrides, widened)

    def with_graph(self, graph: ir.Graph) -> PrecisionPlan:
        """For a modified clone of this plan's graph."""
        return PrecisionPlan(
            LoweredGraph.from_graph(graph, self.backend), self.statistics, self.overrides, self.widened
        )

    def is_pinned(self, value: ir.Value) -> bool:
        """Whether an override or a mark sets the width of an integer tensor."""
        return any(member in self._precisions for member in self.groups[value])

    def list_8_bit_tensors(self) -> list[ir.Value]:
        """The tensors in which rounding to 8 bits adds noise."""
        return [value for value in self.groups if value not in self.aliases and self.get_spec(value).bits == 8]

    def get_spec(self, value: ir.Value) -> Activations:
        """The type of an integer tensor: the widest precision requested in its group."""
        default = self.target.activations
        requested = {self._precisions.get(member) for member in self.groups[value]}
        if "int16" in requested and default.bits == 8:
            return get_16_bit_spec(self.target)
        if "int8" in requested and "int16" not in requested and default.bits == 16:
            return Activations(dtype="int8" if default.dtype == "int16" else "uint8", symmetric=default.symmetric)
        return default

    def _join_state_groups(self) -> None:
        """A state's input and output share their parameters, so that a device copies the bytes."""
        values = {get_name(value): value for value in (*self.graph.inputs, *self.graph.outputs)}
        for pair in get_state_pairs(self.graph):
            ends = values[pair.input], values[pair.output]
            if any(value in self.groups for value in ends) and not is_constant(ends[1]):
                _join_groups(self.groups, ends)
                self.aliases.update(ends[:1] if pair.initial_values is None else ())

    def find_max_precisions(self) -> dict[ir.Value, str]:
        """For the tensors of multiply-accumulates, the widest precision that leaves those in 8 bits."""
        products = [layer for layer in self.lowered.layers if layer.operator and is_product(layer.node)]
        outputs = (value for layer in products for value in layer.outputs)
        operands = (value for layer in products for value in layer.operands)
        output_precision = "int8" if self.target.output_sets_width else "int16"
        return dict.fromkeys(outputs, output_precision) | dict.fromkeys(operands, "int8")

    def _get_mark(self, value: ir.Value) -> str | None:
        return self.widened.get(get_name(value)) or get_marked_precision(value)

    def _get_marked_bits(self, value: ir.Value) -> int:
        return 16 if self._get_mark(value) in ("int16", "float") else self.target.activations.bits

    def _resolve_marks(self, float_values: Container[ir.Value]) -> dict[ir.Value, str]:
        """The precision of each marked tensor, and of the copies that data movement makes of a 16-bit one."""
        limits, marks = self.find_max_precisions(), dict[ir.Value, str]()

        def add_mark(value: ir.Value, inherited: str | None) -> None:
            precision = self._get_mark(value) or inherited
            precision = "float" if value in float_values else precision
            precision = precision and limits.get(value, "float" if self.target.wide == "float" else precision)
            if precision == "float" or (precision == "int16" and self.target.activations.bits == 8):
                marks[value] = precision

        outputs = {get_name(value): value for value in self.graph.outputs}
        sources = {pair.input: outputs[pair.output] for pair in get_state_pairs(self.graph)}
        for _ in range(2 if sources else 1):  # a state input inherits from its output
            for value in self.graph.inputs:
                add_mark(value, "int16" if marks.get(sources.get(get_name(value), value)) == "int16" else None)
            for layer in self.lowered.layers:
                inherits = _shares_scale(layer, self.target) and "int16" in map(marks.get, layer.operands)
                for value in layer.outputs:
                    add_mark(value, "int16" if inherits else None)
        return marks

    def _apply_override(self, override: Override) -> None:
        precision = override.precision
        if precision == "bf16" or (precision == "int16" and self.target.wide == "float"):
            precision = "float"
        values = [*self.graph.inputs, *(value for node in self.graph for value in node.outputs)]
        _require_match(override.tensor, "tensor", map(get_name, values))
        _require_match(override.layer, "layer", [*map(get_name, self.graph), *map(get_name, values)])
        outputs = tensors = [
            value for value in values if override.tensor and _is_match(override.tensor, [get_name(value)])
        ]
        weight_settings = {"bits": override.weight_bits, "per_channel": override.per_channel}
        weight_settings = {key: setting for key, setting in weight_settings.items() if setting is not None}
        for layer in () if override.tensor else self.lowered.layers:
            names = [*map(get_name, layer.nodes), *(get_name(value) for node in layer.nodes for value in node.outputs)]
            if _is_match(override.layer, names) and _is_match(override.operator, [n.op_type for n in layer.nodes]):
                self.weights[layer.node] = self.weights[layer.node].model_copy(update=weight_settings)
                outputs = [*outputs, *layer.outputs]
                if precision == "float":  # adjacent layers are unaffected
                    self.host_nodes.add(layer.node)
                elif precision:
                    self.host_nodes.discard(layer.node)
                    tensors = [*tensors, *layer.tensors]
        self._precisions |= dict.fromkeys(tensors, precision) if precision else {}
        self.ranges |= dict.fromkeys(outputs, override.range) if override.range else {}


def get_16_bit_spec(target: Target) -> Activations:
    signed = target.activations.dtype.startswith("int")  # targets with signed types have no 16-bit zero point
    return Activations(dtype="int16" if signed else "uint16", symmetric=target.activations.symmetric or signed)


def _shares_scale(layer: Layer, target: Target) -> bool:
    return bool(layer.operator and (layer.operator.keeps_scale or layer.node.op_type in target.same_scale))


def group_by_scale(layers: list[Layer], target: Target, wide: Container[ir.Value]) -> dict[ir.Value, ScaleGroup]:
    """A layer between a tensor in `wide` and another one requantizes."""
    groups: dict[ir.Value, ScaleGroup] = {}
    for layer in layers:
        values = layer.tensors
        for value in values:
            groups.setdefault(value, (value,))
        if _shares_scale(layer, target):
            values = [value for value in values if (value in wide) == (layer.outputs[0] in wide)]
            if layer.formats:  # coordinates keep their format, and further inputs their own scales
                values = [v for v in values if v not in layer.formats and v not in layer.operands[1:]]
            _join_groups(groups, values)
    return groups


def _join_groups(groups: dict[ir.Value, ScaleGroup], values: Iterable[ir.Value]) -> None:
    joined = tuple(dict.fromkeys(member for value in values for member in groups.get(value, (value,))))
    groups.update(dict.fromkeys(joined, joined))


def _is_match(patterns: Sequence[str], names: Sequence[str]) -> bool:
    """Brackets are literal, since tensor names contain them. An empty `patterns` matches everything."""
    return not patterns or any(
        fnmatchcase(key, pattern.replace("[", "[[]")) if "*" in pattern or "?" in pattern else key == pattern
        for pattern in patterns
        for key in names
    )


def _require_match(patterns: Sequence[str], subject: str, names: Iterable[str]) -> None:
    known = list(names)
    for pattern in patterns:
        if pattern not in known and not _is_match([pattern], known):
            raise ZooError(
                f"an override names the {subject} '{pattern}', which the model lacks{format_suggestion(pattern, known)}"
            )
