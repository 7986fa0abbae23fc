"""Published TFLite models against LiteRT, and through the whole workflow."""

import os

import cv2
import numpy as np
import pytest

from litert import Reference, assert_bit_exact, build_simulator
from support import Zoo, assert_matches, compute_min_sqnr, create_simulator, load_reference
from zooquant import frontends
from zooquant.config.source import ModelSource
from zooquant.ir.runner import FloatRunner
from zooquant.ir.weights import has_weights

FLOAT = [
    "blazeface_short/face_detection_short_range",
    "kws_dscnn/kws_ref_model_float32",
    "resnet8_cifar10/pretrainedResnet",
    "vww_mobilenet/vww_96_float",
]
QUANTIZED = {
    "kws_dscnn/kws_ref_model": "speech_commands_mfcc/test1000.npz",
    "resnet8_cifar10/pretrainedResnet_quant": "cifar10/test2000.npz",
    "vww_mobilenet/vww_96_int8": "coco128_val",
    "person_detect/person_detect": "coco128_val",
    "mobilenet_v1_025_128_uint8/mobilenet_v1_0.25_128_quant": "imagenet1000",
    "mobilenet_v2_int8/tf2_mobilenet_v2_1.0_224_ptq": "imagenet1000",
}
SAMPLES = 50


def load_graph(test_data, name):
    return frontends.convert_model(ModelSource(model=str(test_data / f"zoo/tflite/{name}.tflite"))).graph


def load_quantized_samples(data, shape, dtype):
    """Returns `SAMPLES` dataset samples as quantized integers."""
    if data.suffix == ".npz":
        arrays = np.load(data)
        samples = arrays["features" if "features" in arrays else "images"][:SAMPLES]
    else:
        flags = cv2.IMREAD_COLOR_RGB if shape[3] == 3 else cv2.IMREAD_GRAYSCALE
        files = sorted(path for path in data.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))[:SAMPLES]
        samples = np.stack([cv2.resize(cv2.imread(os.fspath(file), flags), (shape[2], shape[1])) for file in files])
    return (samples if samples.dtype == dtype else (samples ^ 128).view(dtype)).reshape(SAMPLES, *shape)


@pytest.mark.parametrize("name", QUANTIZED)
def test_every_tensor_equals_litert(test_data, name):
    simulator = build_simulator(load_graph(test_data, name))
    reference = Reference((test_data / f"zoo/tflite/{name}.tflite").read_bytes())
    assert all(step.bits for step in simulator.steps)
    ((key, details),) = reference.inputs.items()
    for sample in load_quantized_samples(test_data / "datasets" / QUANTIZED[name], details["shape"], details["dtype"]):
        assert_bit_exact(simulator, reference, {key: sample})


@pytest.mark.parametrize("name", FLOAT)
def test_float_models_match_their_reference_and_quantize(test_data, name):
    graph, (feeds, expected) = load_graph(test_data, name), load_reference(test_data / f"zoo/tflite/{name}.ref.npz")
    assert_matches(FloatRunner(graph)(feeds), expected)
    for target, min_sqnr_db in (("tflite", 8), ("cv18xx", 8), ("tflite-int16", 18)):
        simulator = create_simulator(graph, target, [feeds])
        assert compute_min_sqnr(graph, simulator, feeds) > min_sqnr_db, target
        assert all(step.bits for step in simulator.steps if has_weights(step.layer.node)), target


def test_scores_against_float_references(test_data, tmp_path):
    data, models = test_data / "datasets", test_data / "zoo/tflite"
    speech = {"data": str(data / "speech_commands_mfcc/test1000.npz")}
    people = {"data": str(data / "coco128_val/images"), "labels": str(data / "coco128_val/person_labels.txt")}
    cases = {
        "resnet": (
            "resnet8_cifar10/pretrainedResnet_quant",
            FLOAT[2],
            {"channel_order": "rgb"},
            {"data": str(data / "cifar10/test2000.npz")},
        ),
        "vww": (
            "vww_mobilenet/vww_96_int8",
            FLOAT[3],
            {"channel_order": "rgb", "mean": 128, "interpolation": "area"},
            people,
        ),
        "kws": ("kws_dscnn/kws_ref_model", FLOAT[1], None, speech),
    }
    entries = {
        name: {
            "model": f"{models}/{model}.tflite",
            "reference": f"{models}/{reference}.tflite",
            "preprocess": preprocess,
            "evaluation": evaluation,
        }
        for name, (model, reference, preprocess, evaluation) in cases.items()
    }
    zoo = Zoo(tmp_path)
    run = zoo.run({"defaults": {"limits": {"max_metric_drop": 3}}, "models": entries})
    assert run.returncode == 0, run.output
    rows = zoo.read_accuracy().xs("source", level="target")
    assert rows.float_score.round(2).to_dict() == {"resnet": 87.90, "vww": 85.94, "kws": 90.5}
    # These match LiteRT's reference kernels; its optimized kernels score 87.25 on resnet.
    assert rows.quantized_score.round(2).to_dict() == {"resnet": 87.70, "vww": 84.38, "kws": 90.1}
