"""Rewrites that remove an operator which a target lacks by changing the weights before it."""

from collections.abc import Container

import numpy as np
import onnx_ir as ir

from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_attributes, get_constant, get_input, get_name, get_sole_consumer
from zooquant.ir.weights import from_rows, has_weights, to_rows
from zooquant.passes import simplify
from zooquant.passes.rewrite import RewritePass


def fold_hard_sigmoids(graph: ir.Graph, preserved_names: Container[str]) -> None:
    """HardSigmoid(Layer(x; w, b)) -> Clip(Layer(x; alpha * w, alpha * b + beta), 0, 1), whose clamp then fuses."""

    def fold_hard_sigmoid(builder: Builder, node: ir.Node) -> ir.Value | None:
        x = node.inputs[0] if node.op_type == "HardSigmoid" else None
        layer = x.producer() if x and get_sole_consumer(x) else None
        if not layer or not has_weights(layer) or any(get_name(item) in preserved_names for item in (x, node)):
            return None
        weight, bias = get_constant(layer.inputs[1]), get_constant(get_input(layer, 2))
        assert weight is not None
        alpha, beta = (np.float32(get_attributes(node).get(*item)) for item in (("alpha", 0.2), ("beta", 0.5)))
        rows = to_rows(layer, weight)
        bias = alpha * (np.zeros(len(rows), np.float32) if bias is None else bias) + beta
        scaled = from_rows(layer, alpha * rows, weight.shape)
        folded = builder.op(layer.op_type, layer.inputs[0], scaled, bias, **get_attributes(layer))
        if producer := folded.producer():
            producer.name = layer.name
        return builder.op("Clip", folded, np.float32(0), np.float32(1))

    if "HardSigmoid" not in preserved_names:
        simplify(graph, [RewritePass(fold_hard_sigmoid)])
