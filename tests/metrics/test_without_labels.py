"""The float run's predictions as labels, and plugins' metrics."""

import numpy as np
import pytest

from support import make_normal, write_samples
from zooquant.config.evaluation import Scoring
from zooquant.data.signature import Input, Signature
from zooquant.errors import ZooError
from zooquant.evaluation.outputs import compare_outputs

SIGNATURE = Signature(inputs=[Input(name="x", dtype="float32", shape=(1, 3, 4, 4))], outputs=["y"])
BOX, SECOND_BOX, LOW_SCORE_BOX = [0, 0, 0.4, 0.4, 0.9, 0], [0.5, 0.5, 1, 1, 0.8, 0], [0, 0.5, 0.3, 1, 0.1, 0]


@pytest.fixture
def compare(tmp_path):
    def run(floats, quantized, metrics=None, **keys):
        samples = write_samples([{"x": make_normal(1, 2)} for _ in floats], tmp_path)
        runs = ([{"y": np.array([each], np.float32)} for each in outputs] for outputs in (floats, quantized))
        return compare_outputs(*runs, samples, SIGNATURE, Scoring(**keys), metrics=metrics)

    return run


@pytest.mark.parametrize(
    ("keys", "floats", "quantized", "metric", "score"),
    [
        ({}, [[0.7, 0.3], [0.4, 0.6]], [[0.6, 0.4], [0.6, 0.4]], "top1", 50),
        ({"task": "classification", "label_offset": 1}, [[9, 1, -2], [9, 1, 2]], [[0, 1, -2], [9, 3, 2]], "top1", 50),
        ({"task": "classification"}, [[0.9], [0.4]], [[0.6], [0.6]], "top1", 50),
        ({"detection": {"head": "boxes"}}, [[BOX, SECOND_BOX, LOW_SCORE_BOX]], [[BOX]], "map50", 50),
        (
            {"detection": {"head": "boxes", "metric": "map", "classes": [7]}},
            [[BOX]],
            [[LOW_SCORE_BOX, BOX]],
            "map",
            100,
        ),
        (
            {"task": "segmentation"},
            [[[[1, 1, 0, 0]], [[0, 0, 1, 1]]]],
            [[[[1, 0, 0, 0]], [[0, 1, 1, 1]]]],
            "miou",
            50 * (1 / 2 + 2 / 3),
        ),
        ({"task": "restoration"}, [np.full((3, 2, 2), 1.5)], [np.full((3, 2, 2), 0.9)], "psnr", 20),
        ({"task": "embedding"}, [[3, 4]], [[4, 3]], "embedding_cosine", 96),
    ],
)
def test_every_task_scores_against_float(compare, keys, floats, quantized, metric, score):
    row = compare(floats, quantized, **keys)
    assert (row["metric"], row["labels"]) == (metric, "float")
    assert (row["float_score"], row["quantized_score"]) == pytest.approx((100, score))


@pytest.mark.parametrize(
    "outputs", [make_normal(2, 16), make_normal(2, 3, 4, 4), [[1.0], [1.0]], [[0.5, 0.5], [0.5, 0.7]]]
)
def test_no_score_without_task_or_probabilities(compare, outputs):
    assert "metric" not in compare(outputs, outputs)


def test_no_score_without_float_detections(compare):
    assert "metric" not in compare([[LOW_SCORE_BOX]], [[LOW_SCORE_BOX]], detection={"head": "boxes"})


def test_a_feature_map_is_refused_as_a_classifier(compare):
    with pytest.raises(ZooError, match="not a score per class"):
        compare(make_normal(2, 3, 4, 4), make_normal(2, 3, 4, 4), task="classification")


def test_plugin_metric(compare):
    metrics = {
        "error": (lambda outputs, label: np.abs(outputs["y"] - label).max(), False),
        "confidence": (lambda outputs, label: outputs["y"][0, label], True),
        "nothing": (lambda outputs, label: None, True),
    }
    runs = [[1, 2], [5, 4]], [[1, 3], [2, 4]], metrics
    row = compare(*runs, metric="error")
    assert (row["float_score"], row["quantized_score"], row["higher_is_better"]) == (0, 2, False)
    assert [sample["sample"][-3:] for sample in row["worst_samples"]] == ["[1]", "[0]"]
    assert compare(*runs, metric="confidence", task="classification")["quantized_score"] == 2.5
    for name, message in (
        ("nothing", r"\[0\]: the metric 'nothing' gave None"),
        ("eror", "nearest known one is 'error'"),
    ):
        with pytest.raises(ZooError, match=message):
            compare(*runs, metric=name)
