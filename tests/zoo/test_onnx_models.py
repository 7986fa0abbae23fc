"""Published ONNX models through the whole workflow."""

import gzip

import cv2
import numpy as np
import pytest

from support import Zoo, assert_matches, compute_min_sqnr, create_simulator, load_reference
from zooquant import frontends
from zooquant.config.source import ModelSource
from zooquant.ir.runner import FloatRunner

MODELS = {
    "mnist": "mnist_cntk/mnist",
    "yolo": "yolo_fastest_xl/yolo-fastest-xl-heads",
    "ultraface": "ultraface_rfb_320/version-RFB-320",
    "yunet": "yunet_n_320/yunet_n_320_320",
    "backbone": "nanotrack_v2/nanotrack_backbone_sim",
    "head": "nanotrack_v2/nanotrack_head_sim",
    "ppocr": "ppocr_cls/ch_ppocr_mobile_v2.0_cls_mobile",
}


@pytest.mark.parametrize("name", MODELS)
def test_float_outputs_match_the_stored_reference(test_data, name):
    feeds, expected = load_reference(test_data / f"zoo/onnx/{MODELS[name]}.ref.npz")
    source = ModelSource(
        model=str(test_data / f"zoo/onnx/{MODELS[name]}.onnx"), shapes={key: feeds[key].shape for key in feeds}
    )
    assert_matches(FloatRunner(frontends.convert_model(source).graph)(feeds), expected)


def test_scores_and_integer_shares(test_data, tmp_path):
    data = test_data / "datasets"
    images, labels = (gzip.decompress(path.read_bytes()) for path in sorted(data.glob("mnist/t10k-*")))
    np.savez(
        tmp_path / "mnist.npz",
        images=np.frombuffer(images, "u1")[16:].reshape(-1, 28, 28),
        labels=np.frombuffer(labels, "u1")[8:],
    )
    np.savez(tmp_path / "head.npz", **load_reference(test_data / f"zoo/onnx/{MODELS['head']}.ref.npz")[0])
    coco, lines = str(data / "coco128_val/images"), str(data / "text_lines/lines.npz")
    yolo = {"head": "yolov3", "anchors": [[115, 73, 119, 199, 242, 238], [12, 18, 37, 49, 52, 132]]}
    entries = {
        "mnist": {
            "preprocess": {"raw_scale": 1},
            "calibration": {"data": "mnist.npz"},
            "evaluation": {"data": "mnist.npz"},
        },
        "yolo": {
            "preprocess": {"channel_order": "rgb", "raw_scale": 1},
            "evaluation": {
                "data": coco,
                "labels": str(data / "coco128_val/boxes.csv"),
                "detection": yolo,
                "layer_samples": 2,
            },
        },
        "ultraface": {"preprocess": {"channel_order": "rgb", "mean": 127, "std": 128}},
        "yunet": {"preprocess": {"channel_order": "bgr"}},
        "backbone": {
            "preprocess": {"channel_order": "bgr"},
            "shapes": {"input": [1, 3, 127, 127]},
            "calibration": {"method": "auto"},  # mse reaches only 8 dB, below the default limit
        },
        "head": {"calibration": {"data": "head.npz"}},
        "ppocr": {
            "preprocess": {"channel_order": "bgr", "mean": 127.5, "std": 127.5},
            "shapes": {"x": [1, 3, 48, 192]},
            "calibration": {"data": lines},
            "evaluation": {"data": lines},
        },
    }
    defaults = {
        "targets": ["onnx"],
        "calibration": {"data": coco, "samples": 16, "method": "mse"},
        "limits": {"min_cosine": 0.8, "max_metric_drop": 5},
    }
    zoo = Zoo(tmp_path)
    run = zoo.run(
        {
            "defaults": defaults,
            "models": {
                name: {"model": str(test_data / f"zoo/onnx/{MODELS[name]}.onnx"), **entries[name]} for name in entries
            },
        }
    )
    assert run.returncode == 0, run.output
    rows = zoo.read_accuracy().droplevel("target")
    assert (rows.integer_mac_share >= 0.99).all()
    assert rows.float_score[["mnist", "ppocr"]].round(2).tolist() == [98.90, 97.44]
    assert round(rows.float_score["yolo"], 1) == 35.9


def test_auto_improves_on_minmax_for_held_out_images(test_data):
    graph = frontends.convert_model(
        ModelSource(model=str(test_data / f"zoo/onnx/{MODELS['backbone']}.onnx"), shapes={"input": [1, 3, 127, 127]})
    ).graph
    paths = sorted(test_data.glob("datasets/coco128_val/images/*.jpg"))[:24]
    feeds = [{"input": np.float32(cv2.resize(cv2.imread(path), (127, 127)).transpose(2, 0, 1)[None])} for path in paths]
    sqnr_db = {}
    for method in ("minmax", "auto"):
        simulator = create_simulator(graph, "onnx", feeds[:16], method)
        sqnr_db[method] = np.median([compute_min_sqnr(graph, simulator, feed) for feed in feeds[16:]])
    assert sqnr_db["auto"] > max(sqnr_db["minmax"] + 5, 12), sqnr_db
