"""The vector-Jacobian product of each operator type."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.graph import DOMAIN, get_attributes, get_clamp_range, get_constant, get_name, is_float
from zooquant.ir.runner import create_node_runner
from zooquant.ir.session import Session
from zooquant.ir.traits import LOOKUP_TABLE_ACTIVATIONS
from zooquant.ir.weights import get_group_count, has_weights
from zooquant.ir.windows import Window, has_explicit_padding
from zooquant.simulator.kernels.jit import kernel

Derivative = Callable[[Sequence[Any], Sequence[Array], Sequence[Array]], Sequence[Array | None]]
"""From a node's inputs, outputs and output gradients, to the gradients of its first inputs."""

MOVES = (
    "Concat", "DepthToSpace", "Expand", "Gather", "GatherElements", "GatherND", "Pad", "Resize", "Slice",
    "SpaceToDepth", "Split", "Tile",
)  # fmt: skip
RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
STEPS = ("Ceil", "Floor", "Round", "Sign")


def get_derivative(node: ir.Node) -> Derivative | None:
    """None if the operator is not differentiable, such as non-maximum suppression, or is not implemented here."""
    node_attributes, op_type = get_attributes(node), node.op_type
    if node.domain not in ("", DOMAIN) or not all(map(is_float, node.outputs)):
        return None
    if op_type in MOVES:
        return _create_data_movement_derivative(node)
    if len(node.outputs) > 1 or not has_explicit_padding(node):
        return None
    if op_type in RESHAPES:
        return lambda xs, ys, gs: [gs[0].reshape(xs[0].shape)]
    if bounds := get_clamp_range(node):
        return lambda xs, ys, gs: [_backpropagate_clamp(ys[0], gs[0], *bounds)]
    if op_type in (*LOOKUP_TABLE_ACTIVATIONS, "PRelu") and op_type not in STEPS:
        return _create_finite_difference(node)
    if op_type in ("Conv", "ConvTranspose") and has_weights(node):
        return _create_convolution_derivative(node) if min(node_attributes.get("pads") or [0]) >= 0 else None
    if op_type in ("Gemm", "Linear") and has_weights(node):
        return lambda xs, ys, gs: [gs[0] @ xs[1]]
    match op_type:
        case "Add" | "Sub":
            return lambda xs, ys, gs: [gs[0], gs[0] if op_type == "Add" else -gs[0]]
        case "Mul":
            return lambda xs, ys, gs: [gs[0] * xs[1], gs[0] * xs[0]]
        case "Div":
            return lambda xs, ys, gs: [gs[0] / xs[1], -gs[0] * ys[0] / xs[1]]
        case "Rsqrt":
            return lambda xs, ys, gs: [gs[0] * -0.5 * ys[0] ** 3]
        case "Max" | "Min":
            return lambda xs, ys, gs: [gs[0] * (x == ys[0]) for x in xs]
        case "Where":
            return lambda xs, ys, gs: [None, gs[0] * xs[0], gs[0] * ~xs[0]]
        case "Transpose":
            return lambda xs, ys, gs: [
                gs[0].transpose(np.argsort(node_attributes["perm"]) if "perm" in node_attributes else None)
            ]
        case "MatMul":
            return _backpropagate_matmul
        case "Softmax":
            return lambda xs, ys, gs: [
                ys[0] * (gs[0] - (gs[0] * ys[0]).sum(node_attributes.get("axis", -1), keepdims=True))
            ]
        case "LogSoftmax":
            return lambda xs, ys, gs: [
                gs[0] - np.exp(ys[0]) * gs[0].sum(node_attributes.get("axis", -1), keepdims=True)
            ]
        case "LayerNormalization":
            return _create_layer_norm_derivative(node_attributes.get("axis", -1), node_attributes.get("epsilon", 1e-5))
        case "LRN":  # ignores the small cross-channel term
            return lambda xs, ys, gs: [gs[0] * np.where(xs[0] == 0, 1, ys[0] / xs[0])]
        case "MaxPool" | "AveragePool" if min(node_attributes.get("pads") or [0]) >= 0:
            return _create_pool_derivative(Window.from_node(node), op_type == "MaxPool")
        case "GlobalAveragePool" | "GlobalMaxPool" | "ReduceMean" | "ReduceSum" | "ReduceMax" | "ReduceMin":
            return _create_reduction_derivative(op_type, bool(node_attributes.get("noop_with_empty_axes")))
    return None


def _backpropagate_clamp(y: Array, g: Array, low: float, high: float) -> Array:
    result = np.empty(g.shape, np.float32)
    _mask_gradient(np.ravel(np.asarray(y, np.float32)), g.ravel(), np.float32(low), np.float32(high), result.ravel())
    return result


@kernel
def _mask_gradient(y: Array, g: Array, low: float, high: float, result: Array) -> None:
    for index in range(len(result)):
        result[index] = g[index] * np.float32((y[index] > low) & (y[index] < high))


def _create_finite_difference(node: ir.Node) -> Derivative:
    """The derivative of an elementwise function, by a forward difference."""
    run = create_node_runner(node)

    def backward(xs: Sequence[Any], ys: Sequence[Array], gs: Sequence[Array]) -> list[Array]:
        perturbed = np.abs(xs[0]) * np.float32(1e-3) + np.float32(1e-4) + xs[0]
        results = run(dict(zip(map(get_name, node.inputs), xs, strict=True)) | {get_name(node.inputs[0]): perturbed})
        return [gs[0] * (results[get_name(node.outputs[0])] - ys[0]) / (perturbed - xs[0])]

    return backward


def _create_data_movement_derivative(node: ir.Node) -> Derivative:
    """Runs the operator on element ids to find each output's source. Resize is treated as nearest."""
    sources = len(node.inputs) if node.op_type == "Concat" else 1
    inputs = [ir.val(f"input{index}") if value is not None else None for index, value in enumerate(node.inputs)]
    outputs = [ir.val(f"output{index}") for index in range(len(node.outputs))]
    node_attributes = dict(node.attributes) | (
        {"mode": ir.AttrString("mode", "nearest")} if node.op_type == "Resize" else {}
    )
    for unused in ("antialias", "exclude_outside", "extrapolation_value"):
        node_attributes.pop(unused, None)
    if node.op_type == "Pad" and len(inputs) > 2:
        inputs[2] = None
    run = Session(
        [ir.Node("", node.op_type, inputs, node_attributes.values(), outputs=outputs)], list(map(get_name, outputs))
    )
    id_dtype = (
        np.float64 if node.op_type in ("DepthToSpace", "SpaceToDepth") else np.int32
    )  # the types that onnxruntime implements

    def backward(xs: Sequence[Any], ys: Sequence[Array], gs: Sequence[Array]) -> list[Array]:
        starts = np.cumsum([1, *(x.size for x in xs[:sources])])  # padding gets 0
        element_ids = [
            np.arange(start, start + x.size, dtype=id_dtype).reshape(x.shape)
            for start, x in zip(starts[:-1], xs, strict=False)
        ]
        source_indices = run({f"input{index}": x for index, x in enumerate([*element_ids, *xs[sources:]])}).values()
        total = sum(
            np.bincount(index.astype(np.intp).ravel(), g.ravel(), starts[-1])
            for index, g in zip(source_indices, gs, strict=True)
        )
        parts = np.split(np.asarray(total, np.float32), starts[:-1])[1:]
        return [part.reshape(x.shape) for part, x in zip(parts, xs, strict=False)]

    return backward


def _create_convolution_derivative(node: ir.Node) -> Derivative:
    window, group_count, weight = Window.from_node(node), get_group_count(node), get_constant(node.inputs[1])
    assert weight is not None
    spatial, reach = tuple(range(2, weight.ndim)), [span - 1 for span in window.spans]
    settings: dict[str, Any] = {"group": group_count, "dilations": window.dilations}
    begins = window.begins  # the leading elements of the result that belong to the padding
    if node.op_type == "ConvTranspose":
        op_type, settings = "Conv", settings | {"strides": window.strides, "pads": window.begins + window.ends}
        begins = (0,) * len(reach)
    elif group_count == 1 and max(window.strides) > 1:
        op_type, settings = "ConvTranspose", settings | {"strides": window.strides}
    else:  # the mirrored convolution is several times faster than onnxruntime's ConvTranspose
        pads = [
            max(full_pad - node_attributes, 0)
            for full_pad, node_attributes in zip(reach * 2, window.begins + window.ends, strict=True)
        ]
        pads[len(reach) :] = reach if max(window.strides) > 1 else pads[len(reach) :]
        begins = tuple(
            max(node_attributes - full_pad, 0) for full_pad, node_attributes in zip(reach, window.begins, strict=True)
        )
        op_type, settings = "Conv", settings | {"pads": pads}
        grouped = np.flip(weight, spatial).reshape(group_count, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = grouped.reshape(-1, *grouped.shape[2:])
    inputs = [ir.val("g"), ir.val("w", const_value=ir.tensor(np.ascontiguousarray(weight)))]
    run = Session([ir.node(op_type, inputs, settings, outputs=[ir.val("x")])], ["x"], optimize=True)

    def backward(xs: Sequence[Any], ys: Sequence[Array], gs: Sequence[Array]) -> list[Array]:
        g, lengths = gs[0], xs[0].shape[2:]
        if op_type == node.op_type == "Conv" and max(window.strides) > 1:
            g = np.zeros((*g.shape[:2], *np.multiply(g.shape[2:], window.strides)), np.float32)
            g[:, :, *(slice(None, None, stride) for stride in window.strides)] = gs[0]
        gradient = run({"g": g})["x"][
            :, :, *(slice(index, index + n) for index, n in zip(begins, lengths, strict=True))
        ]
        missing_pads = [
            (0, expected_length - actual_length)
            for expected_length, actual_length in zip(xs[0].shape, gradient.shape, strict=True)
        ]
        return [gradient if gradient.shape == xs[0].shape else np.pad(gradient, missing_pads)]

    return backward


def _backpropagate_matmul(xs: Sequence[Any], ys: Sequence[Array], gs: Sequence[Array]) -> list[Array]:
    a, b = np.atleast_2d(xs[0]), xs[1][:, None] if xs[1].ndim == 1 else xs[1]
    g = gs[0].reshape(*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    second = a.swapaxes(-1, -2) @ g
    return [g @ b.swapaxes(-1, -2), second[..., 0] if xs[1].ndim == 1 else second]


def _create_layer_norm_derivative(axis: int, epsilon: float) -> Derivative:
    def backward(xs: Sequence[Any], ys: Sequence[Array], gs: Sequence[Array]) -> list[Array]:
        axes = tuple(range(axis % xs[0].ndim, xs[0].ndim))
        deviation = np.sqrt(xs[0].var(axes, keepdims=True) + np.float32(epsilon))
        unit, g = (xs[0] - xs[0].mean(axes, keepdims=True)) / deviation, gs[0] * xs[1]
        return [(g - g.mean(axes, keepdims=True) - unit * (g * unit).mean(axes, keepdims=True)) / deviation]

    return backward


def _create_pool_derivative(window: Window, is_max_pool: bool) -> Derivative:
    def backward(xs: Sequence[Any], ys: Sequence[Array], gs: Sequence[Array]) -> list[Array]:
        x = np.pad(xs[0], [(0, 0), (0, 0), *zip(window.begins, window.ends, strict=True)], constant_values=-np.inf)
        total, remaining = np.zeros_like(x), gs[0] / np.float32(1 if is_max_pool else math.prod(window.kernel))
        for tap in itertools.product(*map(range, window.kernel)):
            axes = zip(tap, window.dilations, window.strides, ys[0].shape[2:], strict=True)
            index = (
                slice(None),
                slice(None),
                *(slice(k * dilation, k * dilation + count * step, step) for k, dilation, step, count in axes),
            )
            share = remaining * (x[index] == ys[0]) if is_max_pool else remaining
            total[index] += share
            remaining = (
                remaining - share if is_max_pool else remaining
            )  # among equal maxima, the first receives the gradient
        return [
            total[:, :, *(slice(index, index + n) for index, n in zip(window.begins, xs[0].shape[2:], strict=True))]
        ]

    return backward


def _create_reduction_derivative(op_type: str, noop_with_empty_axes: bool) -> Derivative:
    def backward(xs: Sequence[Any], ys: Sequence[Array], gs: Sequence[Array]) -> list[Array]:
        x, listed_axes = xs[0], xs[1].ravel() if len(xs) > 1 and xs[1] is not None else []
        axes = (
            range(2, x.ndim)
            if op_type.startswith("Global")
            else listed_axes
            if len(listed_axes) or noop_with_empty_axes
            else range(x.ndim)
        )
        shape = [1 if axis in axes or axis - x.ndim in axes else n for axis, n in enumerate(x.shape)]
        g, y = gs[0].reshape(shape), ys[0].reshape(shape)
        if "Max" in op_type or "Min" in op_type:
            return [g * (x == y) / (x == y).sum(tuple(axes), np.float32, keepdims=True)]
        return [np.broadcast_to(g if op_type == "ReduceSum" else g * np.float32(y.size / x.size), x.shape)]

    return backward
