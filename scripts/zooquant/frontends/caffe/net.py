"""Converts a parsed prototxt to the nodes of Caffe's test phase, in SSA form."""

from dataclasses import dataclass

from zooquant.errors import ZooError
from zooquant.frontends.caffe.common import OPERATORS, as_list, parse_enum
from zooquant.frontends.caffe.prototxt import Message
from zooquant.frontends.conversion import SourceNode
from zooquant.frontends.inputs import DeclaredShape
from zooquant.frontends.node_passes import convert_to_ssa

METRIC_SUFFIXES = ("Loss", "Accuracy", "Evaluate")
"""Suffixes of the layer types that only compute a loss or a metric."""
NON_ATTRIBUTE_FIELDS = {
    "name", "type", "bottom", "top", "include", "exclude", "phase", "param", "blobs_lr", "weight_decay",
    "blob_share_mode", "propagate_down", "loss_weight", "loss_param", "transform_param",
}  # fmt: skip


@dataclass(frozen=True)
class Net:
    inputs: dict[str, DeclaredShape]
    nodes: list[SourceNode]
    outputs: list[str]
    """The blobs that no layer reads."""


def read_net(message: Message) -> Net:
    inputs, state = _get_net_inputs(message), message.get("state", {})
    layers = []
    for layer in (*as_list(message.get("layer")), *map(_upgrade_v1_layer, as_list(message.get("layers")))):
        layer_type, bottoms, tops = str(layer.get("type")), as_list(layer.get("bottom")), as_list(layer.get("top"))
        if not _is_included(layer, state) or layer_type.endswith(METRIC_SUFFIXES):
            continue
        if layer_type == "Input" or (layer_type.endswith("Data") and not bottoms):
            inputs |= _get_layer_inputs(tops, _get_attributes(layer))
        elif layer_type != "Dropout" or bottoms != tops or _get_attributes(layer).keys() - {"dropout_ratio"}:
            # An in-place Dropout is an identity; skip it here so that its later removal does not rename the blob.
            layers.append(
                SourceNode(str(layer.get("name", "".join(tops[:1]))), layer_type, bottoms, tops, _get_attributes(layer))
            )
    if not layers:
        raise ZooError("the network has no compute layers")
    nodes = convert_to_ssa(layers, inputs)
    consumed = {key for node in nodes for key in node.inputs}
    return Net(inputs, nodes, [key for node in nodes for key in node.outputs if key not in consumed])


def _get_attributes(layer: Message) -> Message:
    """Merges the fields of the layer's `*_param` blocks. Unknown fields are kept, so that they are reported."""
    attributes: Message = {}
    for key in layer.keys() - NON_ATTRIBUTE_FIELDS:
        for block in as_list(layer[key]):
            attributes |= block if isinstance(block, dict) and key.endswith("_param") else {key: block}
    return attributes


def _upgrade_v1_layer(layer: Message) -> Message:
    """Converts a V1 layer type such as INNER_PRODUCT to its current name."""
    if "layer" in layer:
        raise ZooError("this is Caffe's V0 format; run its upgrade_net_proto_text first")
    v1_type = str(layer.get("type")).replace("_", "")
    known = next((layer_type for layer_type in OPERATORS if layer_type.upper() == v1_type.upper()), None)
    return layer | {"type": known or str(layer.get("type")).title().replace("_", "")}


def _is_included(layer: Message, state: Message) -> bool:
    stages, level = set(as_list(state.get("stage"))), state.get("level", 0)

    def matches_state(rule: Message) -> bool:
        return (
            parse_enum("phase", rule.get("phase", "TEST"), "TRAIN", "TEST") == "TEST"
            and rule.get("min_level", level) <= level <= rule.get("max_level", level)
            and stages.issuperset(as_list(rule.get("stage")))
            and stages.isdisjoint(as_list(rule.get("not_stage")))
        )

    return any(map(matches_state, as_list(layer.get("include")) or [{}])) and not any(
        map(matches_state, as_list(layer.get("exclude")))
    )


def _get_net_inputs(message: Message) -> dict[str, DeclaredShape]:
    flat = as_list(message.get("input_dim"))
    shapes = as_list(message.get("input_shape")) or [
        {"dim": flat[start : start + 4]} for start in range(0, len(flat), 4)
    ]
    return _get_layer_inputs(as_list(message.get("input")), {"shape": shapes})


def _get_layer_inputs(tops: list[str], attributes: Message) -> dict[str, DeclaredShape]:
    """Returns the tops of an input or data layer as graph inputs, with their shapes if declared."""
    shapes = [as_list(shape.get("dim")) for shape in as_list(attributes.get("shape"))]
    if {"channels", "height", "width"} <= attributes.keys():
        shapes = [[1, attributes["channels"], attributes["height"], attributes["width"]]]
    declared: list[DeclaredShape] = [[length if length > 0 else None for length in shape] or None for shape in shapes]
    return dict(zip(tops, declared * len(tops) if len(declared) == 1 else declared + [None] * len(tops), strict=False))
