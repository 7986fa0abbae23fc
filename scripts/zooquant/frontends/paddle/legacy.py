"""Maps the operators of Paddle 1 and 2 to those of version 3.

An entry is `name(operands, renamed attributes) -> outputs`; the outputs default to `Out`. For alternatives
`A|B`, the first input or attribute that is present is used. `*A` is a list of tensors.
"""

import re
from collections.abc import Mapping
from typing import Any

from zooquant.frontends.conversion import ConverterRegistry, SourceNode
from zooquant.frontends.paddle.program import Variable

Slots = dict[str, list[str]]

_RESIZE = "(X, OutSize, *SizeTensor, Scale)"
_STARTS_ENDS = "StartsTensor|*StartsTensorList|starts, EndsTensor|*EndsTensorList|ends"
_BINARY = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "max": "maximum", "min": "minimum"}
_BINARY |= {"pow": "elementwise_pow", "floordiv": "floor_divide", "mod": "remainder"}
UPGRADES = {
    **{f"elementwise_{old}": f"{new}(X, Y)" for old, new in _BINARY.items()},
    **{f"reduce_{key}": f"{key}(X, dim, keepdim=keep_dim)" for key in ("mean", "sum", "max", "min", "prod")},
    **{f"arg_{key}": f"arg{key}(X, axis)" for key in ("max", "min")},
    **{
        f"{mode}_interp{version}": f"{mode}_interp{_RESIZE}"
        for mode in ("nearest", "linear", "bilinear", "trilinear", "bicubic")
        for version in ("", "_v2")
    },
    **{key: f"{key}(Input, Filter, Bias) -> Output" for key in ("conv2d", "conv3d", "depthwise_conv2d")},
    **{
        key: f"{key}(Input, Filter, output_size, Bias) -> Output"
        for key in ("conv2d_transpose", "depthwise_conv2d_transpose")
    },
    **{
        f"{key}{v}": f"{key}(X, AxesTensor|*AxesTensorList|axes)" for key in ("squeeze", "unsqueeze") for v in ("", "2")
    },
    **dict.fromkeys(("reshape", "reshape2"), "reshape(X, *ShapeTensor|Shape|shape)"),
    **dict.fromkeys(("transpose", "transpose2"), "transpose(X, perm=axis)"),
    **dict.fromkeys(("flatten", "flatten2"), "flatten2(X)"),
    **dict.fromkeys(("top_k", "top_k_v2"), "topk(X, K|k) -> Out, Indices"),
    **{key: f"{key}(X, ksize)" for key in ("pool2d", "pool3d")},
    **{key: f"{key}(Input, Image) -> Boxes, Variances" for key in ("prior_box", "density_prior_box")},
    **{f"multiclass_nms{v}": f"multiclass_nms{v}(BBoxes, Scores) -> Out, Index, NmsRoisNum" for v in ("", "2", "3")},
    "affine_channel": "affine_channel(X, Scale, Bias, data_format=data_layout)",
    "argsort": "argsort(X) -> Out, Indices",
    "batch_norm": "batch_norm(X, Mean, Variance, Scale, Bias, data_format=data_layout) -> Y",
    "box_coder": "box_coder(PriorBox, PriorBoxVar, TargetBox) -> OutputBox",
    "brelu": "hardtanh(X)",
    "cast": "cast(X, dtype=out_dtype)",
    "clip": "clip(X, Min|min, Max|max)",
    "concat": "concat(*X, AxisTensor|axis)",
    "cumsum": "cumsum(X, axis)",
    "deformable_conv": "deformable_conv(Input, Offset, Filter, Mask) -> Output",
    "deformable_conv_v1": "deformable_conv(Input, Offset, Filter) -> Output",
    "dropout": "dropout(X, Seed, dropout_prob, mode=dropout_implementation)",
    "einsum": "einsum(*Operands)",
    "expand": "tile(X, ExpandTimes|*expand_times_tensor|expand_times)",
    "expand_as_v2": "expand_as(X, Y)",
    "expand_v2": "expand(X, Shape|*expand_shapes_tensor|shape)",
    "fill_any_like": "full_like(X, value)",
    "fill_constant": "full_with_tensor(ValueTensor|str_value|value, ShapeTensor|*ShapeTensorList|shape)",
    "flatten_contiguous_range": "flatten(X)",
    "gather": "gather(X, Index, Axis|axis)",
    "gather_nd": "gather_nd(X, Index)",
    "grid_sampler": "grid_sample(X, Grid) -> Output",
    "group_norm": "group_norm(X, Scale, Bias, data_format=data_layout) -> Y",
    "hard_sigmoid": "hardsigmoid(X)",
    "hard_swish": "hardswish(X)",
    "index_select": "index_select(X, Index, axis=dim)",
    "instance_norm": "instance_norm(X, Scale, Bias) -> Y",
    "layer_norm": "layer_norm(X, Scale, Bias) -> Y",
    "leaky_relu": "leaky_relu(X, negative_slope=alpha)",
    "lookup_table_v2": "embedding(Ids, W)",
    "matmul": "matmul(X, Y, transpose_x=transpose_X, transpose_y=transpose_Y)",
    "matmul_v2": "matmul(X, Y, transpose_x=trans_x, transpose_y=trans_y)",
    "matrix_nms": "matrix_nms(BBoxes, Scores) -> Out, Index, RoisNum",
    "max_pool2d_with_index": "max_pool2d_with_index(X, kernel_size=ksize) -> Out, Mask",
    "meshgrid": "meshgrid(*X) -> *Out",
    "pad": "pad(X, pad_value)",
    "pad2d": "pad2d(X, Paddings|paddings)",
    "pad3d": "pad3d(X, Paddings|paddings, pad_value=value)",
    "pow": "pow(X, FactorTensor|factor)",
    "prelu": "prelu(X, Alpha)",
    "range": "arange(Start, End, Step)",
    "rnn": "rnn(Input, *PreState, *WeightList) -> Out, DropoutState, *State",
    "roll": "roll(X, ShiftsTensor|shifts)",
    "scale": "scale(X, ScaleTensor|scale)",
    "set_value": f"set_value_with_tensor(Input, ValueTensor|values, {_STARTS_ENDS}, *StepsTensorList|steps)",
    "shuffle_channel": "channel_shuffle(X, groups=group)",
    "slice": f"slice(Input, {_STARTS_ENDS})",
    "split": "split(X, *SectionsTensorList|sections, AxisTensor|axis) -> *Out",
    "stack": "stack(*X) -> Y",
    "strided_slice": f"strided_slice(Input, {_STARTS_ENDS}, StridesTensor|*StridesTensorList|strides)",
    "sum": "add_n(*X)",
    "sync_batch_norm": "batch_norm(X, Mean, Variance, Scale, Bias, data_format=data_layout) -> Y",
    "take_along_axis": "take_along_axis(Input, Index, axis=Axis) -> Result",
    "tile": "tile(X, RepeatTimes|*repeat_times_tensor|repeat_times)",
    "unbind": "unbind(X) -> *Out",
    "unpool": "unpool(X, Indices, output_size, padding=paddings)",
    "unstack": "unstack(X) -> *Y",
    "yolo_box": "yolo_box(X, ImgSize) -> Boxes, Scores",
}
# Versions before 2.5 have no rank-0 tensors, so these operators return shape [1] instead.
RANK_REDUCING_PREFIXES = ("slice", "strided_slice", "reduce_", "mean", "arg_", "squeeze")
REDEFINED_OP_TYPES = ("sum", "expand", "flatten", "set_value")
"""Names that denote a different operator in version 3."""


def register_legacy_names(operators: ConverterRegistry) -> None:
    for old, entry in UPGRADES.items():
        operators.setdefault(old, operators[entry.partition("(")[0]])


def upgrade_operator(
    op_type: str, inputs: Slots, outputs: Slots, attributes: dict[str, Any], variables: Mapping[str, Variable]
) -> list[SourceNode]:
    """Returns the upgraded node, with the nodes that pack its operands and unpack its results.

    An operator without an entry takes its inputs and outputs in alphabetical slot order, with `Out` first.
    """
    node_name = next((keys[0] for slot in ("Out", "Y", "Output") if (keys := outputs.get(slot))), "") or next(
        (keys[0] for keys in outputs.values()), op_type
    )
    prologue, epilogue = list[SourceNode](), list[SourceNode]()
    if op_type not in UPGRADES:
        input_names = [key for slot in sorted(inputs) for key in inputs[slot]]
        output_names = [
            key for slot in sorted(outputs, key=lambda slot: (slot != "Out", slot)) for key in outputs[slot]
        ]
    else:
        new_op_type, *terms = re.split(r"[(,] ?", UPGRADES[op_type].partition(")")[0])
        for new, old in (term.split("=") for term in terms if "=" in term):
            attributes |= {new: attributes.pop(old)} if old in attributes else {}
        input_names = [
            _resolve_operand(term, node_name, inputs, attributes, prologue) for term in terms if "=" not in term
        ]
        output_names = [
            _resolve_result(s, node_name, outputs, epilogue)
            for s in (UPGRADES[op_type].partition("-> ")[2] or "Out").split(", ")
        ]
        attributes |= inputs  # unconsumed inputs are reported as unsupported
        op_type = new_op_type if op_type in REDEFINED_OP_TYPES else op_type
    if op_type.startswith(RANK_REDUCING_PREFIXES) and node_name in variables and variables[node_name].shape == [1]:
        output_names = [f"{node_name}:scalar"]
        epilogue.append(SourceNode(node_name, "flatten_contiguous_range", output_names, [node_name]))
    return [*prologue, SourceNode(node_name, op_type, input_names, output_names, attributes), *epilogue]


def _resolve_operand(
    term: str, node_name: str, inputs: Slots, attributes: dict[str, Any], prologue: list[SourceNode]
) -> str:
    candidates = []
    for slot in term.split("|"):
        key = f"{node_name}:{slot.lstrip('*')}"
        keys, value = inputs.pop(slot.lstrip("*"), None), attributes.pop(slot, None)
        if keys and slot.startswith("*"):
            prologue.append(SourceNode(node_name, "builtin.combine", keys, [key]))
        elif not keys and value not in (None, ""):
            prologue.append(SourceNode(node_name, "builtin.constant", [], [key], {"value": value}))
        else:
            key = keys[0] if keys else ""
        candidates.append(key)
    return next(filter(None, candidates), "")


def _resolve_result(slot: str, node_name: str, outputs: Slots, epilogue: list[SourceNode]) -> str:
    if not slot.startswith("*"):
        return outputs.get(slot, [""])[0]
    epilogue.append(SourceNode(node_name, "builtin.split", [f"{node_name}:{slot}"], outputs.get(slot[1:], [])))
    return f"{node_name}:{slot}"
