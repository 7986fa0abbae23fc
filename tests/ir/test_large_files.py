import numpy as np
import onnx
import pytest

from support import assert_matches, make_normal, parse_onnx_model
from zooquant.config.source import ModelSource
from zooquant.errors import ZooError
from zooquant.frontends import convert_model
from zooquant.ir import large_files, session
from zooquant.ir.files import load_graph, save_graph
from zooquant.ir.runner import FloatRunner

WEIGHTS = {
    "u": make_normal(256, 1024),
    "v": make_normal(1024, 512),
    "b": make_normal(512),
    "unused": make_normal(2**18),
}
FEEDS = {"x": make_normal(2, 256)}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(large_files, "MIN_FILE_BYTES", 2**20)
    monkeypatch.setattr(session, "MAX_COPIED_BYTES", WEIGHTS["u"].nbytes)
    text = "(float[2,256] x) => (y) { h = MatMul(x, u) r = Relu(h) p = MatMul(r, v) y = Add(p, b) }"
    onnx.save(parse_onnx_model(text, opset=17, **WEIGHTS), tmp_path / "source.onnx")
    return tmp_path / "source.onnx"


def test_only_large_weights_bypass_protobuf(path):
    proto, weights = large_files.read_proto(path)
    assert [tensor.name for tensor in proto.graph.initializer if tensor.raw_data] == ["b"]
    assert weights.keys() == {"u", "v", "unused"}
    assert all(np.array_equal(weights[key], WEIGHTS[key]) for key in weights)


def test_a_large_model_converts_and_is_saved_as_one_standard_file(path):
    saved = path.with_name("saved.onnx")
    save_graph(convert_model(ModelSource(model=str(path)), FEEDS).graph, saved)
    expected = {"y": np.maximum(FEEDS["x"] @ WEIGHTS["u"], 0) @ WEIGHTS["v"] + WEIGHTS["b"]}
    assert_matches(FloatRunner(load_graph(saved))(FEEDS), expected)
    onnx.checker.check_model(saved, full_check=True)
    assert_matches({"y": session.open_session(saved.read_bytes()).run(None, FEEDS)[0]}, expected)


def test_a_truncated_large_file_is_an_error(path):
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(ZooError, match=r"source\.onnx"):
        convert_model(ModelSource(model=str(path)))
