import pytest

from support import convert_onnx_text, create_simulator, make_normal, make_random_feeds
from zooquant.ir.precision import mark_wide


@pytest.mark.parametrize("target", ["tflite", "onnx", "cv18xx"])
@pytest.mark.parametrize("precision", ["int16", "float"])
def test_marks_widen_elementwise_tensors_but_no_product(target, precision):
    body = (
        "a = Conv(x, w) t = Transpose<perm=[0,1,3,2]>(a) s = Mul(t, t) r = Transpose<perm=[0,3,2,1]>(s) y = Conv(r, w)"
    )
    graph = convert_onnx_text(f"(float[1,4,4,4] x) => (y) {{ {body} }}", w=make_normal(4, 4, 1, 1))
    for node in graph:
        mark_wide(node.outputs[0], precision)
    simulator = create_simulator(graph, target, [make_random_feeds(graph)])
    bits = {
        (step.layer.node.op_type, step.bits) for step in simulator.steps if step.layer.node.op_type in ("Conv", "Mul")
    }
    assert bits == {("Conv", 8), ("Mul", 16 if precision == "int16" and target == "tflite" else None)}
