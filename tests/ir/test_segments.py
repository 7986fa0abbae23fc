import numpy as np
import pytest

from support import assert_matches, convert_onnx_text, make_normal, make_random_feeds
from zooquant.calibration.autodiff.backward import BackwardPass
from zooquant.data import spool
from zooquant.ir import segments

TEXT = """(float[8,16] x) => (y) { a = MatMul(x, w) b = Tanh(a) c = Mul(b, b) d = Sigmoid(c) e = Add(d, a)
    f = Softmax(e) g = Mul(f, x) h = Exp(g) y = Add(h, b) }"""


@pytest.mark.parametrize("segment_bytes", [1, 1000, 2000])
def test_segments_give_the_same_tensors_and_gradients(monkeypatch, segment_bytes):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", segment_bytes)
    graph = convert_onnx_text(TEXT, w=make_normal(16, 16))
    whole, segmented = BackwardPass(graph, ["y"]), BackwardPass(graph, ["y"], max_bytes=0)
    assert len(whole.forward.runners) == 1 < len(segmented.forward.runners)
    expected, actual = (backward.forward(make_random_feeds(graph)) for backward in (whole, segmented))
    assert_matches(dict(segmented(actual, {"y": 1}, 0)), dict(whole(expected, {"y": 1}, 0)))
    assert_matches(actual, expected)
    assert actual.get("absent") is None


def test_a_graph_with_a_random_operator_is_one_segment(monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 1)
    graph = convert_onnx_text("(float[8] x) => (y) { r = RandomNormalLike(x) y = Add(x, r) }")
    assert len(segments.SegmentedRunner(graph, ["y"], 0).runners) == 1


def test_spooled_tensors_keep_their_values_and_order(monkeypatch):
    tensors = {"b": make_normal(3, 4).T, "a": np.arange(5, dtype=np.int8)}
    assert spool.spool_tensors(tensors) is tensors
    monkeypatch.setattr(spool, "MAX_HELD_BYTES", 10)
    spooled = spool.spool_tensors(tensors)
    assert spooled is not tensors
    assert list(spooled) == ["b", "a"]
    np.testing.assert_equal(dict(spooled), tensors)
