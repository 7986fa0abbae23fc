"""Operators that onnxruntime runs in the standard domain, but ONNX's version converter rejects or mistranslates.

They wait in `LEGACY_DOMAIN` while the opset changes. Then each is replaced by a function body at the IR's opset.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
from onnx_ir.passes import common

from zooquant.errors import wrap_parse_errors
from zooquant.ir.graph import OPSET, describe, get_attributes

LEGACY_DOMAIN = "zooquant.legacy"
MAX_INT64 = 2**63 - 1
type BodyWriter = Callable[..., str]
"""Takes a node and its attributes. Returns ONNX text that computes `y` from the inputs `x`, `a`, `b` and `c`."""
BODY_WRITERS: dict[str, tuple[range, BodyWriter | None]] = {
    "LayerNormalization": (range(1, 17), None),
    "ThresholdedRelu": (range(1, 10), None),
}
"""By operator type: the opsets concerned, and the body, or None if the IR's operator of that name is equivalent."""


def move_to_legacy_domain(model: ir.Model, version: int) -> None:
    for node in model.graph.all_nodes():
        if node.domain == "" and node.op_type in BODY_WRITERS and version in BODY_WRITERS[node.op_type][0]:
            node.domain, model.opset_imports[LEGACY_DOMAIN] = LEGACY_DOMAIN, 1


def expand_legacy_nodes(model: ir.Model) -> None:
    if model.opset_imports.pop(LEGACY_DOMAIN, None) is None:
        return
    for index, node in enumerate(node for node in model.graph.all_nodes() if node.domain == LEGACY_DOMAIN):
        if (write_body := BODY_WRITERS[node.op_type][1]) is None:
            node.domain = ""
            continue
        with wrap_parse_errors(describe(node), TypeError, ValueError):  # a missing, unknown or mistyped attribute
            body = write_body(node, **get_attributes(node))
            outputs = ", ".join(["y", "inverse"][: len(node.outputs)])
            text = f'<domain: "{LEGACY_DOMAIN}", opset_import: ["": {OPSET}]> f (x, a, b, c) => ({outputs}) {{{body}}}'
            function = ir.serde.deserialize_function(onnx.parser.parse_function(text))
        node.attributes.clear()
        function.name, function.overload = node.op_type, node.overload = node.op_type, str(index)
        for inner in function:
            inner.name = f"{node.outputs[0].name}_{inner.op_type}"
            for value in inner.outputs:
                value.name = f"{node.outputs[0].name}_{value.name}"
        model.functions[function.identifier()] = function
    with wrap_parse_errors("legacy operators", ValueError):  # too many inputs or outputs
        common.InlinePass()(model)


def restore_resize(node: ir.Node, version: int) -> None:
    """The converter leaves the newer defaults in force. In opset 10, nearest mode rounds up on axes that shrink."""
    node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
    node.attributes.add(ir.AttrString("nearest_mode", "floor"))
    x, scales, prefix = node.inputs[0], node.inputs[2], node.outputs[0].name
    if version < 10 or scales is None or node.attributes.get_string("mode", "nearest") != "nearest":
        return
    known = ir.convenience.get_const_tensor(scales)
    if known is not None and (known.numpy() >= 1).all():
        return
    if known is not None and (known.numpy() <= 1).all():
        node.attributes.add(ir.AttrString("nearest_mode", "ceil"))
        return
    one = ir.node("Constant", [], {"value_float": 1.0})
    down, up = (ir.node(op_type, [scales, one.outputs[0]]) for op_type in ("Min", "Max"))
    reduction = ir.node("Resize", [x, None, down.outputs[0]], {**node.attributes, "nearest_mode": "ceil"})
    for added in (one, down, up, reduction):
        added.name = added.outputs[0].name = f"{prefix}_downsampling_{added.op_type}"
        node.prepend(added)
    node.replace_input_with(0, reduction.outputs[0])
    node.replace_input_with(2, up.outputs[0])


def _register(op_type: str, end_opset: int, start_opset: int = 1) -> Callable[[BodyWriter], BodyWriter]:
    def add_writer(writer: BodyWriter) -> BodyWriter:
        BODY_WRITERS[op_type] = range(start_opset, end_opset), writer
        return writer

    return add_writer


def _write_floats(**constants: Any) -> str:
    """Constants of the same type as `x`."""
    lines = []
    for name, values in constants.items():
        array = np.asarray(values, np.float32)
        shape, text = str(list(array.shape)) if array.ndim else "", ", ".join(f"{value:.9e}" for value in array.flat)
        lines.append(f"{name}_f = Constant <value = float{shape} {{{text}}}> () {name} = CastLike({name}_f, x) ")
    return "".join(lines)


def _write_ints(**constants: list[int]) -> str:
    return "".join(
        f"{name} = Constant <value_ints = {list(map(int, values))}> () " for name, values in constants.items()
    )


@_register("SimplifiedLayerNormalization", MAX_INT64)
def _write_rms_normalization(node: ir.Node, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> str:
    axes = f"""shape = Shape(x) rank = Size(shape) first = Constant <value_int = {int(axis)}> ()
        one = Constant <value_int = 1> () axes = Range(first, rank, one) """
    return f"""{_write_floats(epsilon=epsilon)} {_write_ints(axes=list(range(axis, 0))) if axis < 0 else axes}
        square = Mul(x, x) mean = ReduceMean(square, axes) variance = Add(mean, epsilon) rms = Sqrt(variance)
        normalized = Div(x, rms) y = Mul(normalized, a) {"inverse = Reciprocal(rms)" * (len(node.outputs) > 1)}"""


@_register("GroupNormalization", 21, start_opset=18)
def _write_group_normalization(node: ir.Node, num_groups: int, epsilon: float = 1e-5) -> str:
    """Scale and bias are per group in opset 18, and per channel from opset 21."""
    expansions = (
        f"{name}_2d = Reshape({name}, column) {name}_all = Expand({name}_2d, grid)"
        f" {name}_1d = Reshape({name}_all, flat)"
        for name in "ab"
    )
    return f"""{_write_ints(groups=[num_groups], column=[-1, 1], flat=[-1])}
        channels = Shape <start = 1, end = 2> (x) group_size = Div(channels, groups)
        grid = Concat <axis = 0> (groups, group_size) {" ".join(expansions)}
        y = GroupNormalization <num_groups = {int(num_groups)}, epsilon = {epsilon:.9e}> (x, a_1d, b_1d)"""


@_register("MeanVarianceNormalization", 9)
def _write_mean_variance_normalization(node: ir.Node, across_channels: int = 0, normalize_variance: int = 1) -> str:
    scaling = "square = Mul(centered, centered) variance = ReduceMean(square, axes) std = Sqrt(variance)"
    return f"""{_write_ints(axes=[0, 1, 2, 3] if across_channels else [0, 2, 3])}
        mean = ReduceMean(x, axes) centered = Sub(x, mean)
        {f"{scaling} y = Div(centered, std)" if normalize_variance else "y = Identity(centered)"}"""


@_register("Affine", 10)
def _write_affine(node: ir.Node, alpha: float = 1, beta: float = 0) -> str:
    return _write_floats(alpha=alpha, beta=beta) + "scaled = Mul(x, alpha) y = Add(scaled, beta)"


@_register("Scale", 10)
def _write_scale(node: ir.Node, scale: float = 1) -> str:
    return _write_floats(scale=scale) + "y = Mul(x, scale)"


@_register("ImageScaler", 10)
def _write_image_scaler(node: ir.Node, scale: float = 1, bias: Any = (0,)) -> str:
    return (
        _write_floats(scale=scale, bias=np.reshape(bias, (-1, 1, 1))) + "scaled = Mul(x, scale) y = Add(scaled, bias)"
    )


@_register("ScaledTanh", 10)
def _write_scaled_tanh(node: ir.Node, alpha: float, beta: float) -> str:
    return _write_floats(alpha=alpha, beta=beta) + "scaled = Mul(x, beta) unit = Tanh(scaled) y = Mul(unit, alpha)"


@_register("ParametricSoftplus", 10)
def _write_parametric_softplus(node: ir.Node, alpha: float, beta: float) -> str:
    return _write_floats(alpha=alpha, beta=beta) + "scaled = Mul(x, beta) unit = Softplus(scaled) y = Mul(unit, alpha)"


@_register("DynamicSlice", 10)
def _write_dynamic_slice(node: ir.Node) -> str:
    return "y = Slice(x, a, b, c)"


@_register("Crop", 10)
def _write_crop(node: ir.Node, border: list[int], scale: list[int] | None = None) -> str:
    left, top, right, bottom = border
    ends = [top + scale[0], left + scale[1]] if scale else [-bottom or MAX_INT64, -right or MAX_INT64]
    return _write_ints(starts=[top, left], ends=ends, axes=[2, 3]) + "y = Slice(x, starts, ends, axes)"
