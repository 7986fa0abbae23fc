from support import convert_onnx_text, create_simulator, make_normal, make_random_feeds
from zooquant.ir.postprocessing import list_compared_tensors


def test_postprocessing_and_its_auxiliary_nodes_run_in_float():
    text = """(float[1,8] x, float[1,1] size) => (y, other) {
        scores = MatMul(x, w)  other = Tanh(scores)  best, places = TopK(scores, k)  half = Sigmoid(size)  y = Mul(best, half) }"""
    graph = convert_onnx_text(text, w=make_normal(8, 6), k=[2])
    assert list_compared_tensors(graph) == ["other", "scores"]
    steps = create_simulator(graph, "tflite", [make_random_feeds(graph)]).steps
    assert {step.layer.node.op_type for step in steps if not step.bits} == {"TopK", "Sigmoid", "Mul"}


def test_top_k_before_a_weighted_layer_is_not_postprocessing():
    text = "(float[1,8] x) => (y) { scores = MatMul(x, w)  best, places = TopK(scores, k)  y = MatMul(best, v) }"
    assert list_compared_tensors(convert_onnx_text(text, w=make_normal(8, 6), k=[2], v=make_normal(2, 3))) == ["y"]
