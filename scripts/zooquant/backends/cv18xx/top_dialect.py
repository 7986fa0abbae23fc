"""Each operator of the IR in tpu-mlir's Top dialect."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.graph import get_attributes, get_clamp_range, get_constant, get_input, get_static_shape, is_constant
from zooquant.ir.operators.custom import CustomAttributes
from zooquant.ir.weights import get_group_count, has_weights, to_rows
from zooquant.ir.windows import Window, has_explicit_padding
from zooquant.simulator.operators.resize import compute_source_coordinates


class Signed(int):
    """An `si32` attribute; a plain int is an `i64`."""


class TopOperation(NamedTuple):
    name: str
    operands: Sequence[ir.Value | Array | None]
    attributes: dict[str, Any]


Emitter = Callable[[ir.Node], Iterator[TopOperation]]
"""Yields one operation per output of a node, or none if the dialect cannot express it."""
EMITTERS: dict[str, Emitter] = {}
SAME_NAME = {
    "Abs",
    "Add",
    "Exp",
    "HardSwish",
    "Max",
    "Min",
    "Mish",
    "Mul",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "Sub",
    "Tanh",
}
DEFAULT_ATTRIBUTES: dict[str, dict[str, float]] = {
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
}


def register_emitter(*op_types: str) -> Callable[[Emitter], Emitter]:
    def register(emitter: Emitter) -> Emitter:
        EMITTERS.update(dict.fromkeys(op_types, emitter))
        return emitter

    return register


def _get_shape(value: ir.Value | None) -> list[int]:
    return list(get_static_shape(value) or ())


def _get_window_attributes(node: ir.Node) -> dict[str, Any] | None:
    window = Window.from_node(node)
    if len(window.kernel) != 2 or not has_explicit_padding(node):
        return None
    return {"kernel_shape": window.kernel, "strides": window.strides, "pads": (*window.begins, *window.ends)}


@register_emitter(*SAME_NAME, *DEFAULT_ATTRIBUTES)
def emit_elementwise(node: ir.Node) -> Iterator[TopOperation]:
    """The compiler requires a constant operand to come second and to have full rank."""
    rank, swap = len(_get_shape(node.outputs[0])), is_constant(node.inputs[0])
    operands = [x if (array := get_constant(x)) is None else np.array(array, ndmin=rank) for x in node.inputs]
    op_attributes = DEFAULT_ATTRIBUTES.get(node.op_type, {}) | get_attributes(node)
    if not (swap and node.op_type == "Sub"):
        yield TopOperation(node.op_type, operands[::-1] if swap else operands, op_attributes)


@register_emitter("Swish", "Gelu")
def emit_gated_activation(node: ir.Node) -> Iterator[TopOperation]:
    if get_attributes(node).get("approximate") != "tanh":
        yield TopOperation({"Swish": "SiLU", "Gelu": "GELU"}[node.op_type], node.inputs, {})


@register_emitter("Relu", "Clip")
def emit_clamp(node: ir.Node) -> Iterator[TopOperation]:
    if (bounds := get_clamp_range(node)) and bounds[
        0
    ] == 0:  # a Clip from zero would be fused even if its input has other consumers
        yield TopOperation("Relu", node.inputs[:1], {"relu_limit": get_relu_limit(node)})
    elif bounds:
        yield TopOperation(
            "Clip", node.inputs[:1], dict(zip(("min", "max"), np.clip(bounds, -3e38, 3e38).tolist(), strict=True))
        )


def get_relu_limit(node: ir.Node) -> float:
    _, high = get_clamp_range(node) or (0, np.inf)
    return -1.0 if high == np.inf else high


@register_emitter("PRelu")
def emit_prelu(node: ir.Node) -> Iterator[TopOperation]:
    slope, shape = get_constant(node.inputs[1]), _get_shape(node.inputs[0])
    per_channel = [length if axis == 1 else 1 for axis, length in enumerate(shape)]
    if slope is not None and list(np.broadcast_shapes(slope.shape, per_channel)) == per_channel:
        yield TopOperation("PRelu", [node.inputs[0], np.broadcast_to(slope, per_channel)], {})


@register_emitter("Conv", "ConvTranspose")
def emit_convolution(node: ir.Node) -> Iterator[TopOperation]:
    weight = get_constant(node.inputs[1])
    if weight is not None and has_weights(node) and (window := _get_window_attributes(node)):
        rows, op_attributes = (
            to_rows(node, weight),
            {"dilations": Window.from_node(node).dilations, "group": get_group_count(node)},
        )
        if extra := get_attributes(node).get("output_padding"):
            op_attributes["output_padding"] = extra
        operands = [node.inputs[0], rows.reshape(len(rows), -1, *weight.shape[2:]), get_input(node, 2)]
        yield TopOperation("Conv" if node.op_type == "Conv" else "Deconv", operands, window | op_attributes)


@register_emitter("Gemm", "Linear", "MatMul")
def emit_matmul(node: ir.Node) -> Iterator[TopOperation]:
    weight = get_constant(node.inputs[1])
    if has_weights(node) and weight is not None:
        yield TopOperation("MatMul", [node.inputs[0], weight.T, get_input(node, 2)], {})
    elif node.op_type == "MatMul" and not any(map(is_constant, node.inputs)):
        yield TopOperation("MatMul", [*node.inputs, None], {})


@register_emitter("MaxPool", "AveragePool")
def emit_pool(node: ir.Node) -> Iterator[TopOperation]:
    if (window := _get_window_attributes(node)) and max(Window.from_node(node).dilations) == 1:
        counted = {"count_include_pad": bool(get_attributes(node).get("count_include_pad"))}
        yield TopOperation(node.op_type.replace("Average", "Avg"), node.inputs, window | counted)


@register_emitter("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum")
def emit_reduction(node: ir.Node) -> Iterator[TopOperation]:
    shape, op_attributes = _get_shape(node.inputs[0]), get_constant(get_input(node, 1))
    if node.op_type.startswith("Global"):
        op_attributes = np.arange(2, len(shape))
    if op_attributes is None or not op_attributes.size:
        return
    axes, keep = sorted((op_attributes % len(shape)).tolist()), len(_get_shape(node.outputs[0])) == len(shape)
    mode = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}.get(node.op_type, node.op_type)
    if axes == [2, 3] and len(shape) == 4 and keep and mode == "ReduceMean":
        window = {"kernel_shape": shape[2:], "strides": [1, 1], "pads": [0] * 4, "count_include_pad": True}
        yield TopOperation("AvgPool", node.inputs[:1], window)
    else:
        yield TopOperation("Reduce", node.inputs[:1], {"axes": axes, "keepdims": keep, "mode": mode})


@register_emitter("Softmax", "Concat")
def emit_axis_operator(node: ir.Node) -> Iterator[TopOperation]:
    yield TopOperation(
        node.op_type,
        node.inputs,
        {"axis": Signed(get_attributes(node).get("axis", -1) % len(_get_shape(node.inputs[0])))},
    )


@register_emitter("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
def emit_reshape(node: ir.Node) -> Iterator[TopOperation]:
    yield TopOperation("Reshape", node.inputs[:1], {"shape": _get_shape(node.outputs[0])})


@register_emitter("Transpose")
def emit_transpose(node: ir.Node) -> Iterator[TopOperation]:
    yield TopOperation(
        "Permute",
        node.inputs,
        {"order": get_attributes(node).get("perm") or range(len(_get_shape(node.inputs[0])))[::-1]},
    )


@register_emitter("DepthToSpace")
def emit_depth_to_space(node: ir.Node) -> Iterator[TopOperation]:
    size, is_crd = get_attributes(node)["blocksize"], get_attributes(node).get("mode") == "CRD"
    yield TopOperation(
        "Depth2Space", node.inputs, {"block_h": size, "block_w": size, "is_CRD": is_crd, "is_inversed": False}
    )


@register_emitter("Resize")
def emit_upsample(node: ir.Node) -> Iterator[TopOperation]:
    """Only nearest-neighbor upsampling by an integer factor."""
    old, new = _get_shape(node.inputs[0]), _get_shape(node.outputs[0])
    if len(old) == 4 and old[:2] == new[:2] and all(x is None or is_constant(x) for x in node.inputs[1:]):
        factors = [max(after // before, 1) for before, after in zip(old, new, strict=True)]
        sources = compute_source_coordinates(node).items()
        if all(np.array_equal(source, np.arange(old[axis]).repeat(factors[axis])) for axis, source in sources):
            yield TopOperation("Upsample", node.inputs[:1], {"scale_h": factors[2], "scale_w": factors[3]})


@register_emitter("Pad")
def emit_pad(node: ir.Node) -> Iterator[TopOperation]:
    pads, fill, mode = (
        get_constant(node.inputs[1]),
        get_constant(get_input(node, 2)),
        get_attributes(node).get("mode", "constant"),
    )
    is_supported = mode != "wrap" and not get_input(node, 3) and (fill is not None or not get_input(node, 2))
    if is_supported and pads is not None and pads.min() >= 0:
        value = 0.0 if fill is None else float(fill.item())
        yield TopOperation("Pad", node.inputs[:1], {"paddings": pads.tolist(), "val": value, "mode": mode})


@register_emitter("Split")
def emit_split(node: ir.Node) -> Iterator[TopOperation]:
    axis, start = get_attributes(node).get("axis", 0), 0
    for part in node.outputs:
        yield _create_slice(node, {axis: slice(start, start := start + _get_shape(part)[axis])})


@register_emitter("Slice")
def emit_slice(node: ir.Node) -> Iterator[TopOperation]:
    starts, ends, axes, steps = (get_constant(get_input(node, index)) for index in range(1, 5))
    if starts is not None and ends is not None and all(x is None or is_constant(x) for x in node.inputs[1:]):
        steps, axes = np.ones_like(starts) if steps is None else steps, np.arange(len(starts)) if axes is None else axes
        if steps.min() > 0:
            yield _create_slice(
                node, dict(zip(axes.tolist(), map(slice, starts, ends, steps, strict=False), strict=True))
            )


def _create_slice(node: ir.Node, slices: dict[int, slice]) -> TopOperation:
    shape = _get_shape(node.inputs[0])
    bounds = [slices.get(axis, slices.get(axis - len(shape), slice(None))).indices(n) for axis, n in enumerate(shape)]
    op_attributes = dict(zip(("offset", "ends", "steps"), zip(*bounds, strict=True), strict=True))
    return TopOperation("Slice", [node.inputs[0], None, None, None], op_attributes)


@register_emitter("Custom")
def emit_custom(node: ir.Node) -> Iterator[TopOperation]:
    use = CustomAttributes(**get_attributes(node))
    params = [{key: value} for key, value in use.keywords.items()]
    yield TopOperation("Custom", node.inputs, {"name": use.operation_name, "params": params})
