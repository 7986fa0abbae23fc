import onnx
import pytest

from support import make_normal, parse_onnx_model
from zooquant import frontends
from zooquant.config.source import ModelSource
from zooquant.ir.module_paths import NAME_SCOPES_KEY, get_module_path


@pytest.mark.parametrize(
    ("node_name", "scopes", "expected"),
    [
        ("node_conv2d", "['', 'blocks', 'blocks.0', 'blocks.0.se.reduce', 'conv2d_3']", "blocks.0.se.reduce"),
        ("node_conv2d", "['', 'conv2d']", None),
        ("/blocks/blocks.0/blocks.0.1/se/reduce/Conv", None, "blocks.0.1.se.reduce"),
        ("/Conv", None, None),
        ("model/conv2d/Conv2D", None, None),
    ],
)
def test_the_module_path_outlives_the_folding_of_its_node(tmp_path, node_name, scopes, expected):
    text = "(float[1,2,4,4] x) => (y) { a = Conv(x, w) y = Mul(a, k) }"
    model = parse_onnx_model(text, w=make_normal(2, 2, 1, 1), k=make_normal(1, 2, 1, 1))
    for node in model.graph.node:
        node.name = node_name + node.op_type
        onnx.helper.set_metadata_props(node, {NAME_SCOPES_KEY: scopes} if scopes else {})
    onnx.save(model, tmp_path / "m.onnx")
    graph = frontends.convert_model(ModelSource(model=str(tmp_path / "m.onnx")), {"x": make_normal(1, 2, 4, 4)}).graph
    assert (len(graph), get_module_path(graph.outputs[0])) == (1, expected)
