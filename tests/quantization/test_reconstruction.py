import numpy as np

from support import compute_min_sqnr, convert_onnx_text, make_normal, make_random_feeds
from tflite_files import quantize
from zooquant.simulator.executor import Simulator


def test_a_clipped_token_that_no_output_needs_does_not_spoil_the_fit():
    text = """(float[1,20,32] x) => (y) { begin = Constant<value_ints=[0,1]>() end = Constant<value_ints=[1,20]>()
        p = MatMul(x, w) y = Slice(p, begin, end) }"""
    graph = convert_onnx_text(text, w=make_normal(32, 16))
    *feeds, unseen = [
        {"x": make_random_feeds(graph, seed)["x"] @ make_normal(32, 32).clip(0) / 8} for seed in range(41)
    ]
    for feed in feeds:
        feed["x"][0, 0] = 500
    limit = float(np.abs(unseen["x"]).max() * 2)
    overrides = [
        {"tensor": "x", "range": [-limit, limit]},
        {"tensor": "p", "range": [-20 * limit, 20 * limit]},
        {"operator": "*", "weight_bits": 4},
    ]
    nearest, fitted = (quantize(graph, "onnx", feeds, method, overrides=overrides) for method in ("minmax", "auto"))
    nearest_db, fitted_db = (compute_min_sqnr(graph, Simulator(model), unseen) for model in (nearest, fitted))
    assert fitted_db > nearest_db + 1
