"""model.tflite as a user receives it: its interface options, and its verification."""

import json

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import zooquant
from support import DEMO, make_normal, parse_onnx_model
from zooquant.backends.tflite.verify import verify_file
from zooquant.backends.tflite.writer import write_model
from zooquant.errors import ZooError

PREPROCESS = {"channel_order": "rgb", "mean": [120, 110, 100], "std": [60, 55, 70]}
PIXELS = np.random.default_rng(0).integers(0, 256, (9, 6, 5, 3), np.uint8)


def quantize_text(tmp_path, body, target="tflite", options=None, **load_keys):
    text = f"(float[1,3,6,5] image) => (y) {{ {body} }}"
    onnx.save(
        parse_onnx_model(text, w=make_normal(4, 3, 1, 1), v=make_normal(4, 4, 1, 1), size=640.0),
        tmp_path / "model.onnx",
    )
    model = zooquant.load_model(tmp_path / "model.onnx", **load_keys)
    data = {"image": PIXELS if load_keys else make_normal(9, 3, 6, 5)}
    return zooquant.quantize_model(model, data, target, method="minmax", **({"tflite": options} if options else {}))


def open_runner(directory):
    resolver = OpResolverType.BUILTIN_REF
    return Interpreter(str(directory / "model.tflite"), experimental_op_resolver_type=resolver).get_signature_runner()


def to_nhwc(array):
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1))


@pytest.mark.parametrize("dtype", [None, "uint8", "float32"])
def test_the_signature_reproduces_golden_npz_with_each_interface_type(tmp_path, dtype):
    quantized = quantize_text(
        tmp_path, "y = Conv(image, w)", options=dtype and {"input_type": dtype, "output_type": dtype}
    )
    assert zooquant.export_model(quantized, tmp_path).columns["verified"].startswith("LiteRT 2.")
    golden = np.load(tmp_path / "golden.npz")
    assert golden["image"].dtype == golden["y"].dtype == (dtype or "int8")
    np.testing.assert_equal(
        open_runner(tmp_path)(image=to_nhwc(golden["image"]))["y"], to_nhwc(golden["y"]), strict=True
    )


@pytest.mark.parametrize("target", ["tflite", "tflite-int16"])
def test_a_file_with_folded_preprocessing_takes_raw_pixels(tmp_path, target):
    options = {"fold_preprocess": True, "output_type": "float32"}
    zooquant.export_model(
        quantize_text(tmp_path, "y = Conv(image, w)", target, options, preprocess=PREPROCESS), tmp_path
    )
    expected = ((PIXELS[3:4] - np.array(PREPROCESS["mean"])) / PREPROCESS["std"]) @ make_normal(4, 3, 1, 1)[..., 0, 0].T
    np.testing.assert_allclose(
        open_runner(tmp_path)(image=PIXELS[3:4])["y"], expected, atol=0.02 * np.abs(expected).max()
    )


def test_folding_needs_preprocess(tmp_path):
    with pytest.raises(ZooError, match="fold_preprocess: the model has no image input"):
        quantize_text(tmp_path, "y = Conv(image, w)", options={"fold_preprocess": True})


def test_an_outputs_parts_can_be_separate_integer_outputs(tmp_path):
    body = "a = Conv(image, w) scores = Sigmoid(a) boxes = Mul(scores, size) y = Concat<axis=1>(boxes, scores)"
    zooquant.export_model(quantize_text(tmp_path, body, options={"split_outputs": True}), tmp_path)
    golden = np.load(tmp_path / "golden.npz")
    outputs = open_runner(tmp_path)(image=to_nhwc(golden["image"]))
    assert {key: array.dtype.kind for key, array in outputs.items()} == {"boxes": "i", "scores": "i"}
    np.testing.assert_equal(outputs, {key: to_nhwc(golden[key]) for key in outputs})


def test_one_changed_weight_fails_verification_at_the_first_tensor_that_differs(tmp_path):
    model = quantize_text(tmp_path, "a = Conv(image, w) b = Tanh(a) c = Conv(b, v) y = Sigmoid(c)").lowered
    file, feeds = write_model(model), [{"image": make_normal(1, 3, 6, 5)}]
    weights = next(entry.values for entry in model.table.constants.values() if entry.values.shape == (4, 4, 1, 1))
    changed = file.content.replace(
        weights.tobytes(), (weights ^ np.eye(1, 16, dtype=np.int8).reshape(weights.shape) * 32).tobytes()
    )
    assert "tensor 'c' differs" in verify_file(changed, file.tensor_locations, model, feeds)["verification_error"]


def test_the_segments_around_a_custom_operator_are_verified_and_the_row_names_it(tmp_path):
    quantized = quantize_text(tmp_path, "a = Conv(image, w) b = Atan(a) y = Conv(b, v)", "tflite-int16")
    columns = zooquant.export_model(quantized, tmp_path).columns
    assert columns["verified"] and columns["custom_operators"] == ["Atan"]
    assert """'outputs: ["a"]' avoids them""" in columns["notes"]
    assert json.loads((tmp_path / "tensors.json").read_text())["y"]["axes"] == [0, 2, 3, 1]


def test_a_row_fails_at_verify_if_the_simulated_arithmetic_is_not_the_runtimes(zoo):
    (zoo.directory / "claimed.yaml").write_text("extends: tflite\nbackend: tflite\nrounding: {accumulator: single}\n")
    (zoo.directory / "other.yaml").write_text("extends: tflite\nrounding: {accumulator: single}\n")
    entry = {
        "model": str(DEMO / "models/classifier.onnx"),
        "preprocess": {"channel_order": "rgb", "raw_scale": 1},
        "calibration": {"data": str(DEMO / "data/calibration"), "method": "minmax"},
        "targets": ["claimed.yaml", "other.yaml"],
    }
    assert zoo.run({"models": {"net": entry}}).returncode != 0
    claimed, other = (zoo.read_accuracy().loc["net", target] for target in ("claimed", "other"))
    assert (claimed.status, claimed.stage) == ("fail", "verify") and "differs from the simulator" in claimed.message
    assert other.status == "pass" and not (zoo.directory / "results/models/net/other/model.tflite").exists()
