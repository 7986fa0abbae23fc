"""Layers in bfloat16, as a CV18xx computes them. Values are held in float32 arrays."""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir
from numba.extending import register_jitable

from zooquant.backends.cv18xx import Bfloat16
from zooquant.data.signature import Array
from zooquant.ir.graph import (
    get_attributes,
    get_clamp_range,
    get_constant,
    get_input,
    get_name,
    get_rank,
    get_static_shape,
    is_constant,
    is_float,
    iter_inputs,
)
from zooquant.ir.operators.custom import CustomAttributes
from zooquant.ir.runner import Stage, create_node_runner
from zooquant.ir.table import QuantizationParameters
from zooquant.ir.traits import LOOKUP_TABLE_ACTIVATIONS
from zooquant.ir.weights import get_group_count, has_weights
from zooquant.ir.windows import Window
from zooquant.simulator.conversions import Conversion, enumerate_values, saturate
from zooquant.simulator.fixedpoint import round_half_away
from zooquant.simulator.float_unit import FloatUnit
from zooquant.simulator.functions import get_float64_function
from zooquant.simulator.kernels.bfloat16 import (
    FORMULAS,
    NO_PARAMETERS,
    apply_binary,
    clamp,
    create_convolution,
    create_matrix_product,
    round_lanes,
    round_to_bfloat16,
    truncate_to_bfloat16,
)
from zooquant.simulator.kernels.elementwise import INT32_LIMITS, combine, look_up
from zooquant.simulator.kernels.softmax import Softmax
from zooquant.simulator.kernels.vectors import bitcast_to_float32, broadcast_like
from zooquant.simulator.model import Layer
from zooquant.simulator.registry import INTEGER_OPERATORS
from zooquant.targets import Target

ALL_VALUES = (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32)
MAX_VALUE = ALL_VALUES[0x7F7F]
TABLE_SIZE, SOFTMAX_TABLE_LIMIT = 256, 15
MASK_THRESHOLD = 2**13
"""Larger magnitudes are masks. They get the exact function value, since extrapolation would leave its range."""


class Bfloat16Unit(FloatUnit):
    bits = 16
    tolerance = 2.0**-5

    def __init__(self, target: Target, spec: Bfloat16) -> None:
        super().__init__(target)
        self.spec, self.is_default_precision = spec, spec.everywhere

    def create_runner(self, node: ir.Node) -> Stage:
        """Operands and results are bfloat16; the computation between them is float32."""
        if not _is_npu_node(node, self.spec):
            return create_node_runner(node)
        return self._truncate_host_inputs(node, _create_float32_runner(node, self.spec))

    def create_compiled_runner(self, node: ir.Node) -> Stage | None:
        compute = _create_compiled_runner(node, self.spec) if _is_npu_node(node, self.spec) else None
        return compute and self._truncate_host_inputs(node, compute)

    def _truncate_host_inputs(self, node: ir.Node, compute: Stage) -> Stage:
        host_inputs = [
            get_name(v) for v in iter_inputs(node) if not is_constant(v) and not _is_npu_node(v.producer(), self.spec)
        ]
        return lambda tensors: compute(tensors | {key: truncate_to_bfloat16(tensors[key]) for key in host_inputs})

    def create_quantizer(self, parameters: QuantizationParameters, value: ir.Value) -> Conversion:
        """The host quantizes the model's inputs in float32. All other tensors pass through bfloat16."""
        if value.is_graph_input():
            coefficients = np.array([1 / np.float32(parameters.scale), parameters.zero_point], np.float32)
            return lambda x: combine(_multiply_and_round, x, x, coefficients, parameters.limits, parameters.dtype)
        with np.errstate(invalid="ignore"):
            steps = np.rint(
                round_to_bfloat16(ALL_VALUES.clip(-(2**30), 2**30) * round_to_bfloat16(1 / parameters.scale))
            )
        return partial(look_up, saturate(np.nan_to_num(steps), parameters))

    def create_dequantizer(self, parameters: QuantizationParameters) -> Conversion:
        steps = enumerate_values(parameters).astype(np.float32) - parameters.zero_point
        return partial(look_up, round_to_bfloat16(steps * round_to_bfloat16(parameters.scale)))

    def list_unrounded_values(self, graph: ir.Graph, float_nodes: Sequence[ir.Node]) -> list[ir.Value]:
        """The chip quantizes a float result only where an integer layer reads it."""
        written = {*graph.inputs, *(value for node in float_nodes for value in node.outputs)}
        return [value for node in float_nodes for value in iter_inputs(node) if value in written and is_float(value)]


def _is_npu_node(node: ir.Node | None, spec: Bfloat16) -> bool:
    if node and (use := CustomAttributes.from_node(node)):
        return bool(use.tpu and use.do_quant)
    return node is not None and (node.op_type in INTEGER_OPERATORS or node.op_type in spec.operators)


def _create_compiled_runner(node: ir.Node, spec: Bfloat16) -> Stage | None:
    """Compiled kernels for the operators that dominate the run time."""
    x, y, operator = get_name(node.inputs[0]), get_name(node.outputs[0]), INTEGER_OPERATORS.get(node.op_type)
    if not operator or not operator.accepts(node) or not all(map(is_float, (node.inputs[0], *node.outputs))):
        return None
    if formula := FORMULAS.get(node.op_type):
        constants = {
            get_name(v): round_to_bfloat16(array) for v in node.inputs if (array := get_constant(v)) is not None
        }
        return lambda tensors: {y: apply_binary(formula, *((tensors | constants)[get_name(v)] for v in node.inputs))}
    if is_constant(node.inputs[0]):
        return None
    if node.op_type == "Conv" and (weight := get_constant(node.inputs[1])) is not None:
        bias = get_constant(get_input(node, 2))
        bias = np.zeros(len(weight), np.float32) if bias is None else bias
        convolve = create_convolution(weight, bias, get_group_count(node), Window.from_node(node))
        return lambda tensors: {y: convolve(tensors[x])}
    if node.op_type == "MatMul" and _is_summed_in_order(node):
        multiply, right = create_matrix_product(), get_name(node.inputs[1])
        return lambda tensors: {y: multiply(tensors[x], tensors[right])}
    if node.op_type == "Softmax":
        axis = node.attributes.get_int("axis", -1)
        return lambda tensors: {y: _get_softmax(tensors[x].shape[axis])(tensors[x], axis)}
    if bounds := get_clamp_range(node):
        ends = np.array(bounds, np.float32)
        return lambda tensors: {y: clamp(tensors[x], ends)}
    if node.op_type in LOOKUP_TABLE_ACTIVATIONS:
        with np.errstate(all="ignore"):
            table = _create_float32_runner(node, spec)({x: ALL_VALUES})[y]
        return lambda tensors: {y: look_up(table, tensors[x])}
    return None


def _is_summed_in_order(node: ir.Node) -> bool:
    """Whether onnxruntime also sums this MatMul of activations in order. It splits longer rows into blocks."""
    left, right = (get_static_shape(value) or () for value in node.inputs)
    if is_constant(node.inputs[1]) or min(len(left), len(right)) < 2 or min(*left[-2:], *right[-2:]) < 2:
        return False
    return 0 not in (*left, *right) and left[-1] <= (256 if right[-1] <= 64 else 128)


def _create_float32_runner(node: ir.Node, spec: Bfloat16) -> Stage:
    x, y, formula = get_name(node.inputs[0]), get_name(node.outputs[0]), _get_formula(node, spec)
    compute = (
        (lambda tensors: {y: formula(tensors[x])}) if formula else create_node_runner(_copy_with_rounded_weights(node))
    )
    return lambda tensors: {
        key: round_to_bfloat16(v) if v.dtype == np.float32 else v for key, v in compute(tensors).items()
    }


def _get_formula(node: ir.Node, spec: Bfloat16) -> Conversion | None:
    """For operators that the chip computes in several rounded steps, and for averages."""
    node_attributes, function = get_attributes(node), get_float64_function(node)
    if node.op_type in spec.tables and function:
        return _create_interpolation(function, spec.tables[node.op_type])
    if axes := _get_global_average_axes(node):  # onnxruntime would first reorder a convolution's result
        dropped_axes = () if node_attributes.get("keepdims", 1) else axes
        return lambda x: x.sum(axes, keepdims=True).squeeze(dropped_axes) / math.prod(x.shape[2:])
    if node.op_type == "HardSigmoid":
        return lambda x: (
            x * round_to_bfloat16(node_attributes.get("alpha", 0.2)) + np.float32(node_attributes.get("beta", 0.5))
        ).clip(0, 1)
    if node.op_type == "HardSwish":
        return lambda x: x * round_to_bfloat16(x * round_to_bfloat16(1 / 6) + 0.5).clip(0, 1)
    return None


def _get_global_average_axes(node: ir.Node) -> tuple[int, ...]:
    """The reduced axes if `node` is a global average; otherwise empty."""
    dims, listed_axes = get_rank(node.inputs[0]) or 0, get_constant(get_input(node, 1))
    spatial = tuple(range(2, dims))
    by_axes = (
        node.op_type == "ReduceMean"
        and spatial
        and listed_axes is not None
        and sorted(listed_axes % dims) == [*spatial]
    )
    return spatial if is_float(node.inputs[0]) and (by_axes or node.op_type == "GlobalAveragePool") else ()


def _create_interpolation(function: Callable[[Array], Array], limit: float) -> Conversion:
    """Piecewise linear interpolation in [-limit, limit], with slopes away from zero, extrapolated outside."""
    half = TABLE_SIZE // 2
    values = round_to_bfloat16(function(np.arange(-half, half) * limit / half))
    ends = np.array([-limit, limit])
    outermost, steps = (
        round_to_bfloat16((function(3 * ends) - function(ends)) / (TABLE_SIZE * np.sign(ends))),
        np.diff(values),
    )
    slopes = round_to_bfloat16(np.concatenate([outermost[:1], steps[: half - 1], steps[half:], outermost[1:]]))

    def run(x: Array) -> Array:
        position = round_to_bfloat16(x.clip(-MASK_THRESHOLD, MASK_THRESHOLD) * round_to_bfloat16(half / limit))
        integer_part = np.trunc(np.nan_to_num(position).clip(-half, half - 1))
        index = integer_part.astype(np.intp) + half
        y, is_mask = (
            round_to_bfloat16(
                values[index] + round_to_bfloat16(round_to_bfloat16(position - integer_part) * slopes[index])
            ),
            np.abs(x) > MASK_THRESHOLD,
        )
        y[is_mask] = function(x[is_mask].astype(np.float64)).clip(-MAX_VALUE, MAX_VALUE)
        return y

    return run


@cache
def _get_exp_table() -> Array:
    with np.errstate(all="ignore"):
        return _create_interpolation(np.exp, SOFTMAX_TABLE_LIMIT)(ALL_VALUES)


@lru_cache(8)
def _get_softmax(length: int) -> Softmax:
    weight = round_to_bfloat16(round_to_bfloat16(length) / max(length, 1))  # the chip sums with an average pool
    with np.errstate(all="ignore"):
        terms = _get_exp_table() * weight
    return Softmax(_get_exp_table(), terms, NO_PARAMETERS, INT32_LIMITS, "float32", _normalize, get_index=_get_index)


def _copy_with_rounded_weights(node: ir.Node) -> ir.Node:
    """A copy outside the graph. Biases stay float32."""
    rounded_inputs = [
        *Layer(node, INTEGER_OPERATORS.get(node.op_type)).operands,
        *(node.inputs[1:2] if has_weights(node) else ()),
    ]

    def copy(value: ir.Value | None) -> ir.Value | None:
        array = get_constant(value)
        if array is not None and value in rounded_inputs and is_float(value):
            array = round_to_bfloat16(array)
        tensor = None if array is None else ir.tensor(array)
        return value and ir.Value(name=value.name, type=value.type, shape=value.shape, const_value=tensor)

    inputs = {value: copy(value) for value in node.inputs}
    return ir.Node(
        node.domain,
        node.op_type,
        [inputs[value] for value in node.inputs],
        node.attributes.values(),
        outputs=[ir.Value(name=value.name) for value in node.outputs],
        name=node.name,
    )


@register_jitable
def _get_index(x: Any, maximum: Any) -> Any:
    """The bit pattern of `x - maximum` in bfloat16."""
    return (round_lanes(x - maximum, 0, 0) >> 16) & 0xFFFF


@register_jitable
def _normalize(exponentials: Any, total: Any, _: Array) -> Any:
    rounded_total = bitcast_to_float32(round_lanes(broadcast_like(exponentials, total), 0, 0))
    return round_lanes(exponentials * bitcast_to_float32(round_lanes(1 / rounded_total, 0, 0)), 0, 0)


@register_jitable
def _multiply_and_round(x: Any, _: Any, coefficients: Array) -> Any:
    return round_half_away(x * coefficients[0]) + coefficients[1]
