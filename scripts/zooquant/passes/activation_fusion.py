"""Fuses decomposed activation functions into single operators.

Exporters decompose each in many ways, so patterns are not matched. Instead, any single-input, single-output
subgraph of elementwise nodes is evaluated on probe values and compared with the known functions.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_attributes, get_constant, get_rank, get_static_shape, is_constant, is_float

MAX_REGION_NODES = 12
_MAGNITUDES = np.concatenate([np.arange(0.125, 8, 0.25), 10.0 ** np.arange(1, 9)])
PROBE = np.concatenate([[-1.0, 0.0], -_MAGNITUDES, _MAGNITUDES])

NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Max": lambda *xs: np.max(np.broadcast_arrays(*xs), 0),
    "Min": lambda *xs: np.min(np.broadcast_arrays(*xs), 0),
    "Neg": np.negative,
    "Abs": np.abs,
    "Exp": np.exp,
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
    "Relu": lambda x: np.maximum(x, 0),
    "Clip": lambda x, low=None, high=None: np.clip(x, -np.inf if low is None else low, high),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1),
}
KNOWN_ACTIVATIONS: list[tuple[str, dict[str, Any], Callable[[Array], Array]]] = [
    ("Swish", {}, lambda x: x / (1 + np.exp(-x))),
    ("HardSwish", {}, lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    ("HardSigmoid", {"alpha": 1 / 6, "beta": 0.5}, lambda x: np.clip(x / 6 + 0.5, 0, 1)),
    ("Gelu", {}, lambda x: x * (1 + NUMPY_FUNCTIONS["Erf"](x / math.sqrt(2))) / 2),
    ("Gelu", {"approximate": "tanh"}, lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2),
    ("Mish", {}, lambda x: x * np.tanh(np.logaddexp(x, 0))),
]


def fuse_activation(builder: Builder, node: ir.Node) -> ir.Value | None:
    region, frontier = list[ir.Node](), {node.outputs[0]}
    while len(region) < MAX_REGION_NODES:
        # Add a node whose output is used only inside the region, which keeps the region in reverse topological order.
        inner = (value for value in frontier if not region or _is_internal(value, region))
        producers = [p for value in inner if (p := value.producer()) and _is_elementwise(p)]
        if not producers:
            return None
        next_node = min(producers, key=lambda producer: producer.outputs[0].name or "")
        region.append(next_node)
        frontier.remove(next_node.outputs[0])
        frontier.update(value for value in next_node.inputs if value is not None and not is_constant(value))
        if (
            len(frontier) == 1
            and len(region) > 1
            and (fused := _match_activation(builder, region, next(iter(frontier))))
        ):
            return fused
    return None


def _is_internal(value: ir.Value, region: list[ir.Node]) -> bool:
    return not value.is_graph_output() and all(consumer in region for consumer in value.consumers())


def _is_elementwise(node: ir.Node) -> bool:
    """Whether `node` is a float elementwise operator whose constants vary along at most one axis."""
    shapes = [get_static_shape(value) or () for value in node.inputs if is_constant(value)]
    are_vectors = all(math.prod(shape) == max(shape, default=1) for shape in shapes)
    return node.op_type in NUMPY_FUNCTIONS and node.domain == "" and is_float(node.outputs[0]) and are_vectors


def _match_activation(builder: Builder, region: list[ir.Node], x: ir.Value) -> ir.Value | None:
    input_rank = get_rank(x)
    if input_rank is None or x.shape != region[0].outputs[0].shape:
        return None
    probe = PROBE.reshape(-1, *[1] * input_rank)
    values: dict[ir.Value | None, Any] = {x: probe}
    with np.errstate(all="ignore"):
        for node in reversed(region):
            arguments = [values.get(value, get_constant(value)) for value in node.inputs]
            values[node.outputs[0]] = y = NUMPY_FUNCTIONS[node.op_type](*arguments, **get_attributes(node))
            if y.size > len(PROBE) * 2**13:
                return None
        for op_type, attrs, function in KNOWN_ACTIVATIONS:
            if np.allclose(y, function(probe), rtol=2e-5, atol=2e-5):
                return builder.op(op_type, x, **attrs)
        slope = -y[0]
        if np.all(slope == 1) or not np.allclose(y, np.where(probe > 0, probe, slope * probe), rtol=1e-6, atol=0):
            return None
    if slope.size == 1:
        return builder.op("LeakyRelu", x, alpha=float(slope.item()))
    return builder.op("PRelu", x, slope.astype(np.float32))
