"""Values whose requirements follow from the graph, since calibration samples may not show them.

Each kind is traced from the nodes that create it, through those that pass it on, to those that depend on it.
A sentinel is a huge constant, such as an attention mask, that a saturating operator discards. An exact integer is an
index or a class.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from zooquant.calibration.ranges import Range
from zooquant.calibration.statistics import Histogram, Statistics, get_observed_value
from zooquant.data.signature import Array
from zooquant.ir import traits
from zooquant.ir.graph import get_constant, get_name, is_float

MIN_SENTINEL = 1e4
MIN_SOFTMAX_MASK = 100  # the smallest magnitude in use; only before a Softmax is it distinct from an ordinary constant
BIN_WIDTH_RATIO = 1 + 2**-8  # from a histogram bin's center to its outer edge
COPYING = traits.PERMUTATIONS | traits.LINEAR_DATA_MOVEMENT | {"Cast", "ScatterElements", "ScatterND", "Trilu", "Where"}
SENTINEL_SOURCES = COPYING | {"Add", "Mul", "Sub"}
SENTINEL_CARRIERS = SENTINEL_SOURCES | {"Div", "Neg"}
SELECTING = frozenset({"Clip", "GlobalMaxPool", "Max", "MaxPool", "Min", "ReduceMax", "ReduceMin", "Relu"})
"""Their output is one of their inputs, so the others may saturate."""
SOFTMAXES = frozenset({"LogSoftmax", "Softmax"})
SATURATING = SELECTING | SOFTMAXES | {"ArgMax", "ArgMin", "Exp", "Sigmoid", "Tanh", "TopK"}
INTEGER_ARITHMETIC = SELECTING | {"Abs", "Add", "Mod", "Mul", "Neg", "ReduceSum", "Sub"}


@dataclass
class Requirements:
    statistics: Statistics
    """Without the sentinels that saturate."""
    float_values: list[ir.Value] = field(default_factory=list)
    host_nodes: set[ir.Node] = field(default_factory=set)
    """The nodes that write a sentinel."""
    ranges: dict[ir.Value, Range] = field(default_factory=dict)
    """Of the inputs of exponentials, which need a margin for sentinels to saturate in."""


def find_requirements(graph: ir.Graph, statistics: Statistics, get_bits: Callable[[ir.Value], int]) -> Requirements:
    requirements = Requirements(
        replace(statistics, histograms=dict(statistics.histograms)), _find_exact_integers(graph)
    )
    for min_magnitude, sinks in ((MIN_SENTINEL, SATURATING - SOFTMAXES), (MIN_SOFTMAX_MASK, SOFTMAXES)):
        values = _find_sentinels(graph, statistics, min_magnitude, sinks)
        for value in values:
            requirements.host_nodes.update(filter(None, [value.producer()]))
            consumers = value.consumers()
            if value.is_graph_output() or any(
                node.op_type not in sinks or node.outputs[0] in values for node in consumers
            ):
                requirements.float_values.append(value)
            elif all(node.op_type in SELECTING for node in consumers):
                key, histogram = get_name(get_observed_value(value)), statistics.get_histogram(value)
                requirements.statistics.histograms[key] = histogram.select_range(
                    *_get_ordinary_range(histogram, min_magnitude)
                )
            else:
                bits = max(get_bits(node.outputs[0]) for node in consumers)
                requirements.ranges |= _compute_saturating_ranges(value, statistics, min_magnitude, bits)
    return requirements


def _trace_values(
    graph: ir.Graph,
    inputs: Iterable[ir.Value],
    writes: Callable[[ir.Node, set[ir.Value]], bool],
    is_required: Callable[[ir.Value], bool],
) -> list[ir.Value]:
    """The float tensors on a path from `inputs`, or from a node that `writes` the kind of value, to a required one."""
    reached, traced = set(inputs), dict[ir.Value, None]()
    for node in graph:
        if is_float(node.outputs[0]) and writes(node, reached):
            reached.update(filter(is_float, node.outputs))
    for value in reversed([*graph.inputs, *(value for node in graph for value in node.outputs)]):
        successors = (output for node in value.consumers() for output in node.outputs)
        if value in reached and (is_required(value) or any(output in traced for output in successors)):
            traced[value] = None
    return list(traced)


def _find_exact_integers(graph: ir.Graph) -> list[ir.Value]:
    """Integers in float tensors that are cast to an integer type, tested for equality or returned."""

    def writes_integers(node: ir.Node, reached: set[ir.Value]) -> bool:
        operands = list(filter(is_float, node.inputs))
        if node.op_type in traits.STEP_FUNCTIONS or (node.op_type == "Cast" and not operands):
            return True
        if reached.isdisjoint(operands) or node.op_type == "Resize":
            return False
        return node.op_type in COPYING or (
            node.op_type in INTEGER_ARITHMETIC and all(x in reached or _is_integer_constant(x) for x in operands)
        )

    def is_required(value: ir.Value) -> bool:
        exact_readers = (node for node in value.consumers() if node.op_type in ("Cast", "Equal"))
        return value.is_graph_output() or any(not is_float(node.outputs[0]) for node in exact_readers)

    return _trace_values(graph, (), writes_integers, is_required)


def _find_sentinels(
    graph: ir.Graph, statistics: Statistics, min_magnitude: float, sinks: frozenset[str]
) -> list[ir.Value]:
    def holds_sentinel(value: ir.Value) -> bool:
        histogram = statistics.get_histogram(value)
        ordinary_range = _get_ordinary_range(histogram, max(min_magnitude, 10 * MIN_SOFTMAX_MASK))
        return histogram.non_finite_count > 0 or ordinary_range != (histogram.low, histogram.high)

    def writes_sentinel(node: ir.Node, reached: set[ir.Value]) -> bool:
        if not reached.isdisjoint(node.inputs):  # a maximum over sentinels alone is one too
            return node.op_type in SENTINEL_CARRIERS or (node.op_type in SELECTING and holds_sentinel(node.outputs[0]))
        constants = (get_constant(x) for x in node.inputs if node.op_type in SENTINEL_SOURCES and is_float(x))
        return any(x is not None and max(-x.min(initial=0), x.max(initial=0)) >= min_magnitude for x in constants)

    def is_required(value: ir.Value) -> bool:
        is_returned = value.is_graph_output() and min_magnitude == MIN_SENTINEL and holds_sentinel(value)
        return is_returned or any(node.op_type in sinks for node in value.consumers())

    inputs = (value for value in graph.inputs if is_float(value) and holds_sentinel(value))
    return _trace_values(graph, inputs, writes_sentinel, is_required)


def _compute_saturating_ranges(
    value: ir.Value, statistics: Statistics, min_magnitude: float, bits: int
) -> dict[ir.Value, Range]:
    low, high = _get_ordinary_range(statistics.get_histogram(value), min_magnitude)
    margin = (bits + 3) * math.log(2)  # far enough for an exponential to round to 0
    # A mask may leave a single position, with probability 1.
    probabilities = {node.outputs[0]: (0.0, 1.0) for node in value.consumers() if node.op_type == "Softmax"}
    return {value: (low - margin, high)} | probabilities


def _get_ordinary_range(histogram: Histogram, min_magnitude: float) -> Range:
    """The range without sentinels: values of about `min_magnitude` or more, beyond a gap of at least an octave."""
    values, _ = histogram.get_finite_bins()

    def find_peak(signed_values: Array, extreme: float) -> float:
        magnitudes = np.sort(np.append(signed_values[signed_values > 0], 0))
        gaps = np.flatnonzero((magnitudes[1:] > min_magnitude / 2) & (magnitudes[1:] > 2 * magnitudes[:-1]))
        return float(magnitudes[gaps[0]]) * BIN_WIDTH_RATIO if gaps.size else extreme

    return -find_peak(-values, -histogram.low), find_peak(values, histogram.high)


def _is_integer_constant(value: ir.Value | None) -> bool:
    array = get_constant(value)
    return array is not None and bool((array == np.rint(array)).all())
