import numpy as np
import pytest

from zooquant.errors import ZooError
from zooquant.frontends.conversion import ConverterRegistry, SourceNode, convert_nodes
from zooquant.ir.builder import Builder
from zooquant.ir.graph import create_graph

TOY = ConverterRegistry("toy")
TOY["Scale"] = lambda builder, x, *, by=1: builder.op("Mul", x, np.float32(by))
TOY["Skip"] = lambda builder, x: x


def convert(*nodes):
    builder = Builder(create_graph())
    convert_nodes(builder, nodes, TOY, {"x": builder.add_input("x", "float32", [2])})
    return [(node.op_type, node.outputs[0].name) for node in builder.graph]


def test_every_tensor_keeps_its_name():
    nodes = SourceNode("n", "Scale", ["x"], ["a"], {"by": 2}), SourceNode("m", "Skip", ["a"], ["b"])
    assert convert(*nodes) == [("Mul", "a"), ("Identity", "b")]


def test_all_errors_are_reported_together():
    with pytest.raises(
        ZooError, match=r"'n' \(Odd\): unsupported operator; node 'k' \(Scale\): unsupported attribute 'to'"
    ):
        convert(
            SourceNode("n", "Odd", ["x"], ["a"]),
            SourceNode("m", "Skip", ["a"], ["b"]),
            SourceNode("k", "Scale", ["b"], ["c"], {"to": 1}),
        )
