import numpy as np
import pytest

from zooquant.config.evaluation import Scoring
from zooquant.data.samples import Placement, Sample
from zooquant.data.signature import Input, Signature
from zooquant.metrics.tasks import TASKS
from zooquant.metrics.tensors import Difference


def compute_scores(pairs, placement=Placement(), **keys):  # noqa: B008
    """`pairs` hold a list of outputs and a label."""
    names = [str(index) for index in range(len(pairs[0][0]))]
    scoring = Scoring(**keys)
    task = TASKS[scoring.kind](
        scoring, Signature(inputs=[Input(name="x", dtype="float32", shape=(1, 3, 10, 20))], outputs=names)
    )
    sample = Sample("s", placement=placement)
    return task.compute_scores(
        [
            task.create_record(dict(zip(names, map(np.array, outputs), strict=True)), np.array(label), sample)
            for outputs, label in pairs
        ]
    )


def test_differences_pool_over_samples():
    total = Difference.between(np.array([3.0]), np.array([4.0])) + Difference.between(np.array([4.0]), np.array([3.0]))
    assert (total.sqnr_db, total.cosine) == pytest.approx((10 * np.log10(25 / 2), 24 / 25))


@pytest.mark.parametrize(
    ("reference", "actual", "cosine"),
    [([1], [0], 0), ([0], [1], 0), ([0], [0], 1), ([], [], 1), ([1], [], None), ([np.nan], [1], None)],
)
def test_cosine_of_zero_empty_and_nan_tensors(reference, actual, cosine):
    assert Difference.between(np.array(reference), np.array(actual)).cosine == cosine


def test_classification_with_ties_and_a_background_class():
    assert compute_scores([([[9, 1, 1, 0]], 0), ([[9, 1, 1, 0]], 1)], label_offset=1) == {"top1": 50, "top5": 100}


def test_average_precision_of_known_example():
    objects = [[0, 0, 0.4, 0.4, 0, 0], [0.5, 0.5, 1, 1, 0, 0]]
    detections = [[0, 0, 0.4, 0.4, 0.9, 0], [0, 0, 0.4, 0.39, 0.8, 0], [0.5, 0.5, 1, 1, 0.7, 0]]
    assert compute_scores([([detections], objects)], detection={"head": "boxes"})["map50"] == pytest.approx(
        100 * (1 + 2 / 3) / 2
    )


@pytest.mark.parametrize("metric", ["map50", "map"])
@pytest.mark.parametrize(
    ("head", "outputs"),
    [
        ("yolov5", [[[[10, 5, 10, 2.5, 1, 0.1, 0.9]]]]),
        ("yolov8", [[[[10], [5], [10], [2.5], [0.1], [0.9]]]]),
        ("ssd", [[[[0.1, 0.9]]], [[[0.25, 0.375, 0.75, 0.625]]]]),
        ("detection_output", [[[[[0, 1, 0.9, 0.25, 0.375, 0.75, 0.625]]]]]),
        ("boxes", [[[0.25, 0.375, 0.75, 0.625]], [1], [0.9]]),
    ],
)
def test_every_head_finds_a_letterboxed_box(head, outputs, metric):
    scores = compute_scores(
        [(outputs, [[0.25, 0.25, 0.75, 0.75, 1, 0]])],
        Placement(0, 0.25, 1, 0.5),
        detection={"head": head, "metric": metric},
    )
    assert scores[metric] == pytest.approx(100)


def test_miou_uses_label_resolution():
    logits = [[[[1, 0]], [[0, 1]]]]
    assert compute_scores([([logits], [[0, 0, 0, 1], [255, 255, 255, 255]])], task="segmentation")[
        "miou"
    ] == pytest.approx(100 * (2 / 3 + 1 / 2) / 2)


def test_psnr_and_embedding_cosine():
    assert compute_scores([([np.full((1, 1, 4, 4), 0.9)], np.full((4, 4), 255, np.uint8))], task="restoration")[
        "psnr"
    ] == pytest.approx(20)
    assert compute_scores([([[[3, 4]]], [4, 3])], task="embedding")["embedding_cosine"] == pytest.approx(96)
