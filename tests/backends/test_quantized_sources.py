"""Files that are already quantized, as deployable files."""

import numpy as np
import onnx
import pytest

import zooquant
from litert import Tensor, build_model, make_constant, make_operator
from support import make_normal, parse_onnx_model
from zooquant.config.zoo import load_zoo

DATA = {"x": make_normal(4, 4, 4, 3)}


def write_tflite(path, dtype):
    offset = 128 if dtype == "uint8" else 0
    x, y = Tensor(dtype, (1, 4, 4, 3), 0.03, offset, extra={"name": "x"}), Tensor(dtype, (1, 4, 4, 6), 0.06, offset)
    weight = (make_normal(6, 1, 1, 3) * 30).round() + offset
    layer = [make_constant(weight, dtype, 1 / 30, offset), make_constant([9] * 6, "int32", 0.03 / 30)]
    path.write_bytes(build_model(make_operator("CONV_2D", [x, *layer], y, "Conv2D", strideH=1, strideW=1)))
    return path


@pytest.mark.parametrize(
    ("dtype", "target", "is_original"),
    [("uint8", "source", True), ("int8", "tflite-micro", True), ("uint8", "tflite-micro", False)],
)
def test_the_original_file_is_deployed_if_the_runtime_takes_it(tmp_path, dtype, target, is_original):
    model = zooquant.load_model(path := write_tflite(tmp_path / "net.tflite", dtype))
    quantized = zooquant.quantize_model(model, target=target)
    columns = zooquant.export_model(quantized, tmp_path, DATA).columns
    assert ((tmp_path / "model.tflite").read_bytes() == path.read_bytes()) == is_original
    assert ("Micro" in columns["verified"]) == ("arena_bytes" in columns) == (target == "tflite-micro")
    assert quantized.scales["x"].scale == np.float32(0.03)
    assert zooquant.compare_models(model, quantized, DATA).sqnr_db > 30


def test_a_qdq_file_becomes_an_integer_tflite_file_with_its_scales(tmp_path):
    text = """(float[1,2,4,4] x) => (y) {
        xq = QuantizeLinear(x, fine, middle) xd = DequantizeLinear(xq, fine, middle)
        w = DequantizeLinear(stored, fine, low) c = Conv(xd, w)
        cq = QuantizeLinear(c, coarse, middle) cd = DequantizeLinear(cq, coarse, middle)
        joined = Concat<axis=1>(cd, xd) moved = Transpose<perm=[0,1,3,2]>(joined)
        yq = QuantizeLinear(moved, coarse, middle) y = DequantizeLinear(yq, coarse, middle) }"""
    scales = {"fine": np.float32(0.02), "coarse": np.float32(0.08), "middle": np.uint8(128), "low": np.uint8(20)}
    stored = np.uint8([0, 60, 30, 200]).reshape(2, 2, 1, 1)  # the second channel exceeds int8
    onnx.save(parse_onnx_model(text, stored=stored, **scales), tmp_path / "net.onnx")
    model, data = zooquant.load_model(tmp_path / "net.onnx"), {"x": make_normal(4, 2, 4, 4).clip(-2, 2)}
    quantized = zooquant.quantize_model(model, target="tflite")
    for key, scale in (("x", "fine"), ("y", "coarse")):
        assert vars(quantized.scales[key]) == {"dtype": "int8", "scale": scales[scale], "zero_point": 0}
    result = zooquant.compare_models(model, quantized, data, limits={"max_file_bytes": 100})
    assert result.verified and result.sqnr_db > 30 and not result.float_operators
    assert (
        "in 1 layers" in result.notes and result.missed == f"file_bytes {result.file_bytes} is above max_file_bytes 100"
    )


def test_only_a_models_own_tflite_targets_apply(tmp_path):
    entries = {
        "inherited": {},
        "own": {"targets": ["source", "ethos-u55"]},
        "vendor": {"targets": ["cv18xx"]},
        "option": {"tflite": {"input_type": "float32"}},
        "limit": {"limits": {"max_arena_bytes": 9}},
    }
    model = str(write_tflite(tmp_path / "net.tflite", "int8"))
    defaults = {"model": model, "targets": ["tflite-micro"], "evaluation": {"data": "data.npy"}}
    zoo = load_zoo([], {"defaults": defaults, "models": entries})
    assert [list(zoo.models[name].resolve_targets()) for name in ("inherited", "own")] == [
        ["source"],
        ["source", "ethos-u55"],
    ]
    assert {name: error.split()[0] for name, error in zoo.errors.items()} == {
        "vendor": "targets",
        "option": "tflite",
        "limit": "limits.max_arena_bytes",
    }
