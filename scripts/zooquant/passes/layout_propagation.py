"""The layout pass, for every format whose channels come last.

A front end keeps its source's layout, and puts each convolution or pool between `channels_first`
and `channels_last`. This pass moves the channels to the front in what lies between, so that those
transposes cancel. Graph inputs and outputs stay as they are. Any other tensor that moves keeps its
name, `meta` and metadata, and gains SOURCE_ORDER.
"""

import math
import re
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from zooquant.ir.builder import Builder
from zooquant.ir.graph import SOURCE_ORDER, attributes, constant, is_constant, name, rank, static_shape
from zooquant.ir.marks import mark, quant_of
from zooquant.ir.traits import CHANNELS_FIRST
from zooquant.passes.axis_remapping import first_order, last_order, moved


def channels_first(builder: Builder, x: ir.Value) -> ir.Value:
    return builder.op("Transpose", x, perm=first_order(rank(x) or 4))


def channels_last(builder: Builder, x: ir.Value) -> ir.Value:
    return builder.op("Transpose", x, perm=last_order(rank(x) or 4))


class LayoutPropagationPass(ir.passes.InPlacePass):
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        nodes = list(model.graph)
        cancel_transposes(model.graph)
        return ir.passes.PassResult(model, modified=list(model.graph) != nodes)


def cancel_transposes(graph: ir.Graph) -> None:
    transposes = [node for node in graph if _is_to_first(node) or _is_to_last(node)]
    if not transposes:
        return
    builder = Builder(graph)
    for node in reversed(transposes):  # a scale must outlive the transpose that has it
        if (x := node.inputs[0]) and x.producer() and (quant := quant_of(node.outputs[0])):
            mark(x, quant)
    for node in transposes:
        if node.graph is graph and _is_to_last(node) and (x := node.inputs[0]):
            # With three axes, the transposes there and back look alike.
            _settle(builder, node, _is_made_up(x) and (rank(x) != 3 or _is_first(x)))
    for region in _regions([node for node in graph if moved(node) and not any(map(_is_first, _tensors(node)))]):
        # Where a whole region is better off as it is, its edges may still be worth moving.
        for part in [region] if _pays(region) else ([node] for node in region):
            if part is region or _pays(part):
                for node in part:
                    _move(builder, node)
    for node in graph:
        if _is_to_first(node) and (x := node.inputs[0]) and _is_made_up(node.outputs[0]):
            _inherit(node.outputs[0], x)
    for node in [node for node in graph if _moves_nothing(node)]:
        builder.before, builder.scope = node, name(node.outputs[0])
        builder.replace(node.outputs[0], builder.op("Reshape", node.inputs[0], np.array(static_shape(node.outputs[0]))))


def _order(node: ir.Node | None) -> list[int]:
    """That of a transpose, unless it also changes the scale of a quantized tensor."""
    if node is None or node.op_type != "Transpose":
        return []
    quants = {quant_of(node.inputs[0]), quant_of(node.outputs[0])} - {None}
    return list(attributes(node).get("perm", ())) if len(quants) < 2 else []


def _is_to_first(node: ir.Node | None) -> bool:
    return len(order := _order(node)) > 2 and order == first_order(len(order))


def _is_to_last(node: ir.Node | None) -> bool:
    return len(order := _order(node)) > 2 and order == last_order(len(order))


def _moves_nothing(node: ir.Node) -> bool:
    """A transpose of a tensor with one pixel, as around the dense layers of a squeeze and excitation."""
    if not (_is_to_first(node) or _is_to_last(node)):
        return False
    shape = static_shape(node.outputs[0] if _is_to_first(node) else node.inputs[0]) or ()
    return set(shape[2:]) == {1} and 0 not in shape


def _is_made_up(value: ir.Value) -> bool:
    """Whether it still has the name that the builder gave it, and so stands for no tensor of the source."""
    node = value.producer()
    return node is not None and node.name == value.name and bool(re.search(rf"_{node.op_type}(_\d+)?$", name(value)))


def _is_first(value: ir.Value) -> bool:
    """Whether its channels are known to come first."""
    nodes = [node for node in (value.producer(), *value.consumers()) if node]
    return SOURCE_ORDER in value.metadata_props or any(node.op_type in CHANNELS_FIRST for node in nodes)


def _tensors(node: ir.Node) -> list[ir.Value]:
    """The computed tensors that change when the node moves."""
    form = moved(node)
    values = [*(form.data if form else ()), *node.outputs]
    return [value for value in values if value is not None and not is_constant(value) and (rank(value) or 0) > 2]


def _regions(nodes: list[ir.Node]) -> Iterator[list[ir.Node]]:
    """Groups of movable nodes that are joined by their tensors, each in the graph's order."""
    places, seen = {node: place for place, node in enumerate(nodes)}, set[ir.Node]()
    for start in nodes:
        region = [] if start in seen else [start]
        seen.add(start)
        for node in region:
            for other in (n for value in _tensors(node) for n in (value.producer(), *value.consumers())):
                if other is not None and other in places and other not in seen:
                    seen.add(other)
                    region.append(other)
        if region:
            yield sorted(region, key=places.__getitem__)


def _pays(region: list[ir.Node]) -> bool:
    """Whether the region borders on channels that come first, and would transpose no more elements if it moved."""
    inside, saved, borders = set(region), 0, False
    for value in {value for node in region for value in _tensors(node)}:
        producer, others = value.producer(), [node for node in value.consumers() if node not in inside]
        twins = [node.outputs[0] for node in others if _is_to_first(node)]
        still_needed = len(twins) < len(others) or value.is_graph_output()
        if producer in inside:
            count = len(twins) - still_needed
        elif producer and _is_to_last(producer):
            twins, count = [v for v in producer.inputs if v], int(not still_needed)
        else:
            count = -(not twins)
        saved += count * math.prod(static_shape(value) or ())
        borders |= any(map(_is_first, twins))
    return borders and saved >= 0


def _move(builder: Builder, node: ir.Node) -> None:
    form = moved(node)
    assert form is not None
    builder.before, builder.scope = node, name(node.outputs[0])
    dims = max(rank(value) or 0 for value in form.data)
    data = [value and _first(builder, value, dims) for value in form.data]
    results = builder.ops(form.op_type, len(node.outputs), *data, *form.parameters, **form.attributes)
    twin = results[0].producer()
    assert twin is not None
    twin.meta.update(node.meta)
    twin.metadata_props.update(node.metadata_props)
    pairs = [
        (old, new, channels_last(builder, new) if (rank(new) or 0) > 2 else new)
        for old, new in zip(node.outputs, results, strict=True)
    ]
    for old, _, back in pairs:
        back.meta.update(old.meta)
        builder.replace(old, back)
    twin.name = node.name
    for _, new, back in pairs:
        if back is not new and (transpose := back.producer()):
            _settle(builder, transpose, True)


def _first(builder: Builder, x: ir.Value, dims: int) -> ir.Value:
    """`x` with its channels first, as an operand among others of `dims` axes."""
    shape, producer = static_shape(x) or (), x.producer()
    if dims < 3 or (len(shape) < dims and math.prod(shape) == 1):
        return x
    whole = (1,) * (dims - len(shape)) + shape
    if (array := constant(x)) is not None and not x.meta:  # marked ones are folded, so that their marks follow
        return builder.constant(array.reshape(whole).transpose(first_order(dims)))
    if len(shape) < dims:
        x, thin = builder.op("Reshape", x, np.array(whole)), x
        _inherit(x, thin)
    elif producer and _is_to_last(producer) and producer.inputs[0]:
        return producer.inputs[0]
    elif twin := next((node for node in x.consumers() if _is_to_first(node) and node.graph is builder.graph), None):
        _hoist(builder, twin, x)
        return twin.outputs[0]
    return channels_first(builder, x)


def _hoist(builder: Builder, transpose: ir.Node, x: ir.Value) -> None:
    if producer := x.producer():
        producer.append(transpose)
    elif builder.graph[0] is not transpose:
        builder.graph[0].prepend(transpose)


def _settle(builder: Builder, transpose: ir.Node, hand_over: bool) -> None:
    """Let the input of a transpose to channels last stand for its output, wherever it can."""
    inner, outer = transpose.inputs[0], transpose.outputs[0]
    assert inner is not None
    if hand_over:
        _inherit(inner, outer)
        inner.metadata_props[SOURCE_ORDER] = ",".join(map(str, attributes(transpose)["perm"]))
        if not outer.is_graph_output():
            key, outer.name = name(outer), builder.unique(f"{name(outer)}_Transpose")
            inner.name = key
    for node in outer.consumers():
        if _is_to_first(node) and node.graph is builder.graph:
            builder.before, builder.scope = node, name(node.outputs[0])
            builder.replace(node.outputs[0], inner)


def _inherit(value: ir.Value, twin: ir.Value) -> None:
    for key, note in twin.meta.items():
        value.meta.setdefault(key, note)
    value.metadata_props.update({key: text for key, text in twin.metadata_props.items() if key != SOURCE_ORDER})
