"""Node rewrites that need tensor types from the model file, run before conversion."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from zooquant.frontends.conversion import SourceNode
from zooquant.frontends.tflite.file import Subgraph
from zooquant.ir.annotations import SourceConstant

HYBRID = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 0, "FULLY_CONNECTED": 0, "TRANSPOSE_CONV": 2}
"""Operators with a hybrid kernel, and the index of the float input that it quantizes."""
# These apply separately to the real and imaginary parts of a complex tensor.
DATA_MOVEMENT_OPERATORS = (
    "RESHAPE",
    "SQUEEZE",
    "EXPAND_DIMS",
    "TRANSPOSE",
    "STRIDED_SLICE",
    "SLICE",
    "CONCATENATION",
    "GATHER",
    "PAD",
)


def annotate_hybrid_layer(node: SourceNode, graph: Subgraph) -> SourceNode:
    """Sets `rounding` on a hybrid layer: integer weights and a float input, which LiteRT quantizes dynamically."""
    if node.op_type not in HYBRID or len(node.inputs) <= max(HYBRID[node.op_type], 1) or not all(node.inputs[:2]):
        return node
    x, weight = graph.tensors[node.inputs[HYBRID[node.op_type]]], graph.tensors[node.inputs[1]].data
    if x.dtype != "float32" or not isinstance(weight, SourceConstant):
        return node
    symmetric = {
        "CONV_2D": weight.scale.min() == weight.scale.max() and x.shape and x.shape[-1] == weight.values.shape[-1],
        "FULLY_CONNECTED": not node.attributes.get("asymmetric_quantize_inputs"),
    }.get(node.op_type)
    return replace(node, attributes={**node.attributes, "rounding": "SYMMETRIC" if symmetric else "ASYMMETRIC"})


def split_complex_tensors(nodes: Iterable[SourceNode], graph: Subgraph) -> Iterator[SourceNode]:
    """Splits each complex tensor into real and imaginary tensors, since onnxruntime lacks complex kernels."""

    def get_part_names(keys: Iterable[str], suffix: str) -> list[str]:
        return [f"{key}#{suffix}" if key and graph.tensors[key].dtype == "complex64" else key for key in keys]

    for node in nodes:
        real, imaginary = (
            replace(node, inputs=get_part_names(node.inputs, suffix), outputs=get_part_names(node.outputs, suffix))
            for suffix in ("real", "imaginary")
        )
        if node.op_type == "RFFT2D":
            yield replace(real, outputs=[*real.outputs, *imaginary.outputs])
        elif node.op_type in ("COMPLEX_ABS", "REAL", "IMAG"):
            yield replace(real, inputs=[*real.inputs, *imaginary.inputs])
        elif real == node:
            yield node
        elif node.op_type in DATA_MOVEMENT_OPERATORS:
            yield from (real, imaginary)
        else:
            yield replace(real, op_type=f"{node.op_type} of complex numbers")
