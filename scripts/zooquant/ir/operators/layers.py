"""Layers that take several ONNX nodes, but one NPU operation."""

import onnx_ir as ir

from zooquant.ir.operators import TensorType, define


def _infer_linear_types(node: ir.Node) -> list[TensorType]:
    x, weight = node.inputs[:2]
    assert x is not None and weight is not None and weight.shape is not None
    return [(x.dtype, None if x.shape is None else [*x.shape[:-1], weight.shape[0]])]


define("Swish", body="(x) => (y) { gate = Sigmoid(x) y = Mul(x, gate) }")
# Gemm for inputs of any rank. The weight is [outputs, inputs].
define("Linear", _infer_linear_types, body="(x, w, b) => (y) { t = Transpose(w) p = MatMul(x, t) y = Add(p, b) }")
