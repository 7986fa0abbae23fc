"""Multiply-accumulates of any node, including those that only ever run in float: contrib operators and subgraphs."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from zooquant.ir.graph import get_attributes, get_constant, get_input, get_subgraphs
from zooquant.ir.weights import count_macs

type Shape = Sequence[int]

# By operator, the index of the weight input.
CONVOLUTIONS = {"FusedConv": 1, "NhwcConv": 1, "ConvInteger": 1, "DeformConv": 1, "QLinearConv": 3}
MATRIX_PRODUCTS = {
    "FusedMatMul", "TransposeMatMul", "FusedGemm", "GemmFastGelu", "QGemm", "MatMulInteger", "MatMulInteger16",
    "QLinearMatMul", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulNBits", "MatMulBnb4",
}  # fmt: skip


def count_node_macs(node: ir.Node, inputs: Sequence[Shape], output: Shape) -> int:
    """An If counts its larger branch, and a Loop without a constant trip count one iteration."""
    if graphs := get_subgraphs(node):
        return _get_iteration_count(node, inputs) * max(sum(map(_count_static_macs, graph)) for graph in graphs)
    settings, output_size = get_attributes(node), math.prod(output)
    if node.op_type in CONVOLUTIONS:
        return output_size * math.prod(inputs[CONVOLUTIONS[node.op_type]][1:])
    if node.op_type in MATRIX_PRODUCTS:
        return output_size * inputs[0][-2 if settings.get("transA") and len(inputs[0]) > 1 else -1]
    match node.op_type:
        case "Attention" | "QAttention" if node.domain == "com.microsoft":  # the projection, then Q·K and P·V
            return math.prod(inputs[0][:-1]) * math.prod(inputs[1]) + 2 * output_size * inputs[0][1]
        case "MultiHeadAttention" | "GroupQueryAttention":
            keys = inputs[1] if len(inputs) > 1 and inputs[1] else inputs[0]
            return 2 * output_size * keys[2 if len(keys) == 4 else 1]
        case "DynamicQuantizeLSTM" | "AttnLSTM":
            return math.prod(inputs[0][:2]) * (math.prod(inputs[1]) + math.prod(inputs[2]))
        case "LinearClassifier" | "LinearRegressor":
            return math.prod(inputs[0][:-1]) * len(settings["coefficients"])
    return count_macs(node, inputs, output)


def _count_static_macs(node: ir.Node) -> int:
    """A length that shape inference left open counts as 1, so the result is a lower bound."""
    return count_node_macs(node, list(map(_get_min_shape, node.inputs)), _get_min_shape(node.outputs[0]))


def _get_min_shape(value: ir.Value | None) -> Shape:
    if value is None:
        return ()
    return [length if isinstance(length, int) else 1 for length in value.shape or (1, 1, 1)]


def _get_iteration_count(node: ir.Node, inputs: Sequence[Shape]) -> int:
    if node.op_type == "Scan":
        settings = get_attributes(node)
        return int(inputs[-settings["num_scan_inputs"]][settings.get("scan_input_axes", [0])[0]])
    count = get_constant(get_input(node, 0)) if node.op_type == "Loop" else None
    return 1 if count is None or not 0 <= count.item() < 2**31 - 1 else int(count.item())  # larger: a while loop
