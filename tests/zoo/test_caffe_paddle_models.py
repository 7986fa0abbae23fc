"""Published Caffe and Paddle models: their stored references, their scores, and their integer versions."""

import gzip
from functools import cache

import cv2
import numpy as np
import pandas as pd
import pytest

from support import assert_matches, create_simulator, load_reference, make_random_feeds
from zooquant import frontends
from zooquant.config.evaluation import Detection
from zooquant.config.source import ModelSource
from zooquant.data.signature import Input, Signature
from zooquant.ir.postprocessing import list_compared_tensors
from zooquant.ir.runner import FloatRunner
from zooquant.metrics.boxes import compute_map50, match_boxes
from zooquant.metrics.heads import decode_detections
from zooquant.metrics.tensors import Difference

MTCNN = [f"{format}/mtcnn_{stage}net" for format in ("caffe", "paddle") for stage in "pro"]
MODELS = [
    *(f"caffe/{name}" for name in ("lenet", "cifar10_m7", "mobilenetv2_yolov3_nano", "yufacedetectnet_v1")),
    *(f"paddle/{name}" for name in ("ppocr_cls", "face_mask_ssd", "density_prior_box_op")),
    *MTCNN,
]
LAYERS = "batch_norm concat convolution deconvolution inner_product lrn_channels lrn_spatial mvn pooling_ave pooling_max relu softmax"


@cache
def load_converted(directory):
    feeds, expected = load_reference(next(directory.glob("*.ref.npz")))
    keys = {"model": str(directory), "shapes": {key: array.shape for key, array in feeds.items()}}
    if directory.parent.name == "caffe":
        keys = {"model": str(*directory.glob("*.prototxt")), "weights": str(*directory.glob("*.caffemodel"))}
    return frontends.convert_model(ModelSource(**keys, outputs=list(expected)), feeds).graph, feeds, expected


@pytest.mark.parametrize("name", MODELS)
def test_float_outputs_match_the_stored_reference(test_data, name):
    graph, feeds, expected = load_converted(test_data / "zoo" / name)
    if "detection_out" in expected:  # OpenCV, unlike Caffe, zero-pads to keep_top_k rows
        expected = expected | {"detection_out": expected["detection_out"][:, :, expected["detection_out"][0, 0].any(1)]}
    assert_matches(FloatRunner(graph)(feeds), expected)


def assert_simulates(graph, feeds, target, min_cosine):
    program = create_simulator(graph, target, [feeds])
    stored = program(feeds, keep_all=True)
    assert all(
        step.bits for step in program.steps if step.layer.node.op_type in ("Conv", "ConvTranspose", "Gemm", "Unpool")
    )
    for key, expected_array in FloatRunner(graph, list_compared_tensors(graph))(feeds).items():
        assert Difference.between(expected_array, program.dequantize(key, stored[key])).cosine > min_cosine, key


@pytest.mark.parametrize("target", ["tflite", "cv18xx"])
@pytest.mark.parametrize("name", MODELS)
def test_models_simulate(test_data, name, target):
    assert_simulates(*load_converted(test_data / "zoo" / name)[:2], target, 0.95)


@pytest.mark.parametrize(
    ("file", "size"),
    [
        ("segnet_topology/segnet_basic_camvid", None),
        ("segnet_topology/segnet_model_driving_webdemo", None),
        ("yolov3_topology/yolov3-tiny", None),
        ("yolov3_topology/yolov3", [1, 3, 96, 96]),
    ],
)
def test_topologies_simulate_with_random_weights(test_data, file, size):
    source = ModelSource(
        model=str(test_data / f"zoo/caffe/{file}.prototxt"), weights="random", shapes={"data": size} if size else {}
    )
    graph = frontends.convert_model(source).graph
    assert_simulates(graph, make_random_feeds(graph), "tflite", 0.9)


@pytest.mark.parametrize("name", LAYERS.split())
def test_opencv_layer_cases_match_reference(test_data, name):
    stem = test_data / f"datasets/opencv_caffe_layers/layer_{name}"
    x = np.load(next(filter(lambda file: file.exists(), [stem.with_suffix(".input.npy"), stem.with_name("blob.npy")])))
    actual = FloatRunner(frontends.convert_model(ModelSource(model=f"{stem}.prototxt"), {"input": x}).graph)(
        {"input": x}
    )["output"]
    actual = (
        actual.reshape(-1, 2) if name == "inner_product" else actual
    )  # the reference has its leading axes flattened
    assert_matches({"output": actual}, {"output": np.load(stem.with_suffix(".npy"))})


def load_labelled_images(data, name, size):
    """Returns NHWC images, preprocessed as by the model's publisher, and their labels."""
    if name.endswith("lenet"):
        images, labels = (
            np.frombuffer(gzip.decompress(f.read_bytes()), "u1") for f in sorted(data.glob("mnist/t10k-*"))
        )
        return images[16:].reshape(-1, 28, 28, 1) / 255, labels[8:]
    if name.endswith("m7"):
        arrays = np.load(data / "cifar10/test2000.npz")
        return arrays["images"] - np.load(data / "cifar10/train_mean.npy"), arrays["labels"]
    arrays = np.load(data / ("text_lines/lines.npz" if name.endswith("cls") else "lfw_face_patches/patches.npz"))
    grey = np.array([cv2.resize(image, size) for image in arrays["images"]])[..., None].repeat(3, -1)
    scaled = (grey - 127.5) / (127.5 if name.endswith("cls") else 128)
    return scaled.swapaxes(1, 2) if name.startswith("caffe") else scaled, arrays["labels"]


@pytest.mark.parametrize(
    ("name", "score"),
    [
        ("caffe/lenet", 99.16),
        ("caffe/cifar10_m7", 79.45),
        ("paddle/ppocr_cls", 97.44),
        *zip(MTCNN, [97.5, 100, 100, 97, 100, 99], strict=True),
    ],
)
def test_top1_equals_the_published_score(test_data, name, score):
    graph, feeds, expected = load_converted(test_data / "zoo" / name)
    ((key, x),), output, run = feeds.items(), next(iter(expected)), FloatRunner(graph)
    images, labels = load_labelled_images(test_data / "datasets", name, x.shape[:1:-1])
    predictions = [run({key: image})[output].argmax() for image in images.transpose(0, 3, 1, 2)[:, None].astype("f")]
    assert round(100 * np.mean(predictions == labels), 2) == score


def test_yolo_equals_the_published_score(test_data):
    graph, _, expected = load_converted(test_data / "zoo/caffe/mobilenetv2_yolov3_nano")
    classes = np.array([4, 1, 14, 8, 39, 5, 2, 15, 56, 19, 60, 16, 17, 3, 0, 58, 18, 57, 6, 62])
    anchors = [[189, 126, 137, 236, 265, 259], [26, 48, 67, 84, 72, 175]]
    head = Detection(head="yolov3", anchors=anchors, scale_xy=[1.1, 1.05])
    signature = Signature(
        inputs=[Input(name="data", dtype="float32", shape=(1, 3, 320, 320))], outputs=sorted(expected)
    )
    table, run, matches = pd.read_csv(test_data / "datasets/coco128_val/boxes.csv"), FloatRunner(graph), []
    for file in sorted((test_data / "datasets/coco128_val/images").iterdir()):
        image = cv2.dnn.blobFromImage(cv2.imread(str(file)), 1 / 255, (320, 320), swapRB=True)
        detections = decode_detections(run({"data": image}), head, signature)
        detections[:, 4] = classes[detections[:, 4].astype(int)]
        rows = table[table.iloc[:, 0].str.endswith(file.name) & table.iloc[:, 1].isin(classes)].iloc[:, 1:].to_numpy()
        centres, halves = rows[:, 1:3], rows[:, 3:5] / 2
        ground_truth = np.column_stack([centres - halves, centres + halves, rows[:, 0], np.zeros(len(rows))])
        matches.append(match_boxes(detections, ground_truth, coco=False))
    assert round(compute_map50(matches)["map50"], 1) == 37.1
