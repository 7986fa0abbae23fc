"""Files that are already quantized: their data, their float reference models, and their rows."""

import json

import numpy as np
import onnx
import pytest

from litert import Reference, Tensor, build_model, make_constant, make_operator
from support import make_normal, parse_onnx_model
from zooquant.config.dataset import Dataset
from zooquant.config.preprocess import Preprocess
from zooquant.config.source import ModelSource
from zooquant.data.signature import Input, InputQuantization, Signature
from zooquant.data.transpose import load_first_sample
from zooquant.errors import ZooError
from zooquant.frontends.float_reference import load_float_graph
from zooquant.ir.postprocessing import list_compared_tensors
from zooquant.ir.runner import FloatRunner

WEIGHT = make_normal(6, 3, 3, 3)
PIXELS = np.arange(0, 256, 5, dtype=np.uint8)[:48].reshape(1, 4, 4, 3)


def build_convolution(stored):
    """Two layers, in int8 or in float."""

    def make_tensor(name, scale, zero_point, shape=()):
        kind = ("int8", shape, scale, zero_point) if stored else ("float32", shape)
        return Tensor(*kind, extra={"name": name})

    suffix = "_int8" * stored
    x, inner, y = (
        make_tensor(f"x{suffix}", 1 / 255, -128, (1, 4, 4, 3)),
        make_tensor(f"conv;{suffix}", 0.08, 3),
        make_tensor(f"y{suffix}", 0.04, 0),
    )
    layer = (
        [make_constant((WEIGHT * 30).round(), "int8", 1 / 30), make_constant([0] * 6, "int32", 1 / 255 / 30)]
        if stored
        else [WEIGHT, [0.0] * 6]
    )
    return build_model(
        make_operator("CONV_2D", [x, *layer], inner, "Conv2D", strideH=1, strideW=1),
        make_operator("MEAN", [inner, [1, 2]], y, "Reducer"),
    )


def load_sample(tmp_path, data, preprocess=None, name="data.npy"):
    np.save(tmp_path / name, data) if name.endswith("npy") else data.tofile(tmp_path / name)
    stored = InputQuantization(dtype="int8", scale=1 / 255, zero_point=-128)
    model_input = Input(name="x", dtype="float32", shape=(1, 4, 4, 3), channels_last=True, stored=stored)
    settings = preprocess and Preprocess(channel_order="rgb", **preprocess)
    return load_first_sample(Dataset(data=str(tmp_path / name)), settings, Signature(inputs=[model_input], outputs=()))[
        "x"
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        {"data": PIXELS / 255},
        {"data": (PIXELS ^ 128).view("i1")},
        {"data": PIXELS.astype(int) - 128},
        {"data": PIXELS ^ 128, "name": "data.bin"},
        {"data": PIXELS, "preprocess": {"raw_scale": 1}},
        {"data": PIXELS, "preprocess": {"mean": 128}},
    ],
)
def test_real_and_stored_values_give_the_same_sample(tmp_path, arguments):
    np.testing.assert_allclose(load_sample(tmp_path, **arguments), PIXELS / 255, atol=1e-6)


def test_data_that_is_neither_real_nor_stored_is_refused(tmp_path):
    with pytest.raises(ZooError, match=r"uint8 values that do not fit input 'x' .int8"):
        load_sample(tmp_path, PIXELS)
    with pytest.raises(ZooError, match=r"from 0 to 255, but input 'x' .* represents 0 to 1"):
        load_sample(tmp_path, PIXELS, {"mean": 0})


def test_a_reference_in_another_layout_is_aligned_and_a_mismatch_rejected(tmp_path):
    (tmp_path / "m.tflite").write_bytes(build_convolution(True))
    text = (
        "(float[1,3,4,4] image) => (z) { c = Conv<pads = [1,1,1,1]>(image, w) z = ReduceMean<keepdims = 0>(c, axes) }"
    )
    source = ModelSource(model=f"{tmp_path}/m.tflite", reference=f"{tmp_path}/twin.onnx")
    onnx.save(parse_onnx_model(text, w=WEIGHT.transpose(0, 3, 1, 2), axes=[2, 3]), tmp_path / "twin.onnx")
    x = np.float32(PIXELS / 255)
    expected = Reference(build_convolution(False))({"x": x})["y"]
    np.testing.assert_allclose(FloatRunner(load_float_graph(source))({"x_int8": x})["y_int8"], expected, atol=1e-5)
    onnx.save(parse_onnx_model(text, w=make_normal(5, 3, 3, 3), axes=[2, 3]), tmp_path / "twin.onnx")
    with pytest.raises(ZooError, match=r"the reference has shape \[1, 5\] where the model has \[1, 6\]"):
        load_float_graph(source)


def test_a_detectors_reference_is_compared_before_box_selection(tmp_path):
    def write_detector(conversion, dtype, scale):
        inputs, reals = (
            [Tensor(dtype, (1, 9, n), scale) for n in (4, 3)],
            [Tensor(extra={"name": f"{dtype}{n}"}) for n in (4, 3)],
        )
        options = dict.fromkeys(
            ["y_scale", "x_scale", "h_scale", "w_scale", "nms_score_threshold", "nms_iou_threshold"], 0.5
        )
        last = make_operator(
            "TFLite_Detection_PostProcess",
            [*reals, make_normal(9, 4)],
            [Tensor() for _ in range(4)],
            num_classes=3,
            max_detections=5,
            **options,
        )
        (tmp_path / f"{dtype}.tflite").write_bytes(
            build_model(*(make_operator(conversion, [x], y) for x, y in zip(inputs, reals, strict=True)), last)
        )
        return f"{tmp_path}/{dtype}.tflite"

    reference = load_float_graph(
        ModelSource(model=write_detector("DEQUANTIZE", "int8", 0.1), reference=write_detector("TANH", "float32", None))
    )
    assert list_compared_tensors(reference) == ["int84", "int83"]


def test_one_row_with_the_files_own_integers(zoo):
    content = build_convolution(True)
    for name, own in {"int8": content, "float": build_convolution(False), "cut": content[:200]}.items():
        (zoo.directory / f"{name}.tflite").write_bytes(own)
    stored = np.random.default_rng(0).integers(-128, 128, (5, 4, 4, 3), np.int8)
    np.save(zoo.directory / "data.npy", stored)
    defaults = {"targets": ["onnx", "cv18xx"], "calibration": {"samples": 3}, "evaluation": {"data": "data.npy"}}
    models = {"twinned": {"model": "int8.tflite", "reference": "float.tflite"}, "cut": {"model": "cut.tflite"}}
    zoo.run({"defaults": defaults, "models": models})
    rows = zoo.read_accuracy()
    assert rows.status.to_dict() == {("twinned", "source"): "pass", ("cut", "source"): "error"}
    assert "cut.tflite: the file is truncated" in rows.message["cut", "source"]
    assert zoo.read_layers().set_index("tensor").sqnr_db["conv;_int8"] > 25
    results = zoo.directory / "results/models/twinned"
    golden = np.load(results / "source/golden.npz")
    for key, expected in ({"x_int8": stored[:1]} | Reference(content)({"x_int8": stored[:1]})).items():
        np.testing.assert_array_equal(golden[key], expected, strict=True)
    reference = Reference(build_convolution(False))({"x": np.float32((stored[:1] + 128.0) / 255)})["y"]
    np.testing.assert_allclose(np.load(results / "float/golden.npz")["y_int8"], reference, atol=1e-5)
    scales = json.loads((results / "source/scales.json").read_text())
    assert scales["conv;_int8"] == {"dtype": "int8", "scale": float(np.float32(0.08)), "zero_point": 3}
