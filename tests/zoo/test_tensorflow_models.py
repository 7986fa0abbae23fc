"""Published TensorFlow models: their scores, and their quantized forms."""

import gzip

import cv2
import numpy as np
import pytest

from support import compute_min_sqnr, create_simulator
from zooquant import frontends
from zooquant.config.source import ModelSource
from zooquant.ir.runner import FloatRunner


def load_graph(test_data, file, **settings):
    return frontends.convert_model(ModelSource(model=str(test_data / "zoo/tensorflow" / file), **settings)).graph


def load_mnist(test_data):
    images, labels = (gzip.decompress(path.read_bytes()) for path in sorted(test_data.glob("datasets/mnist/t10k-*")))
    graph = load_graph(test_data, "mnist_softmax/simple_mnist_tf.pb", shapes={"Placeholder": [1, 784]})
    return graph, np.frombuffer(images, "u1")[16:].reshape(-1, 784) / np.float32(255), np.frombuffer(labels, "u1")[8:]


def load_keyword_spotting(test_data):
    with np.load(test_data / "datasets/speech_commands_mfcc/test1000.npz") as data:
        features = (data["features"].astype("f") - 83) * 0.5847029
        return load_graph(test_data, "kws_dscnn_savedmodel"), features, data["labels"]


def load_imagenet(test_data):
    directory = test_data / "datasets/imagenet1000"
    paths, labels = zip(*map(str.split, (directory / "labels.txt").read_text().splitlines()), strict=True)

    def load_center_crop(path):
        image = cv2.imread(str(directory / path), cv2.IMREAD_COLOR_RGB)
        top, left = ((length - 224) // 2 for length in image.shape[:2])
        return image[top : top + 224, left : left + 224] / np.float32(127.5) - 1

    return (
        load_graph(test_data, "mobilenet_v1_025_224/frozen_graph.pb"),
        map(load_center_crop, paths),
        np.array(labels, int) + 1,
    )


def assert_simulates(graph, feeds, min_sqnr_db):
    for target in ("tflite", "cv18xx"):
        assert compute_min_sqnr(graph, create_simulator(graph, target, feeds), feeds[0]) > min_sqnr_db, target


@pytest.mark.parametrize(
    ("load", "score", "min_sqnr_db"),
    [(load_mnist, 88.9, 25), (load_keyword_spotting, 91.3, 15), (load_imagenet, 56.3, 0)],
)
def test_classifier_scores(test_data, load, score, min_sqnr_db):
    graph, samples, labels = load(test_data)
    run, calibration_feeds, predictions = FloatRunner(graph), [], []
    for sample in samples:
        feeds = {graph.inputs[0].name: sample[None]}
        calibration_feeds += [feeds] * (len(calibration_feeds) < 16)
        (scores,) = run(feeds).values()
        predictions.append(scores[0, labels.min() :].argmax() + labels.min())  # ImageNet's class 0 is a background
    assert round(100 * np.mean(predictions == labels), 2) == score
    assert_simulates(graph, calibration_feeds, min_sqnr_db)


def test_super_resolution_psnr(test_data):
    scores = []
    for path in sorted(test_data.glob("datasets/set5/*_LR.png")):
        images = (cv2.imread(str(path).replace("_LR.", suffix)) for suffix in ("_LR.", "_HR."))
        low, high = (cv2.cvtColor(x, cv2.COLOR_BGR2YCrCb)[None, ..., :1] / np.float32(255) for x in images)
        feeds = {"IteratorGetNext": low}
        graph = load_graph(
            test_data, "fsrcnn_x2/FSRCNN_x2.pb", shapes={"IteratorGetNext": low.shape}, outputs="NHWC_output"
        )
        error = (FloatRunner(graph)(feeds)["NHWC_output"].clip(0, 1) * 255).round() / 255 - high
        scores.append(-10 * np.log10(np.mean(error[:, 2:-2, 2:-2] ** 2)))
    assert np.mean(scores) == pytest.approx(33.53, abs=0.005)
    assert_simulates(graph, [feeds], 20)
