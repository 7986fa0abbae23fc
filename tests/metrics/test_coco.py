"""COCO's mAP against pycocotools."""

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from zooquant import frontends
from zooquant.config.dataset import Dataset
from zooquant.config.evaluation import Scoring
from zooquant.config.preprocess import Preprocess
from zooquant.config.source import ModelSource
from zooquant.data.labels import read_labels
from zooquant.data.reader import DatasetReader
from zooquant.data.transpose import transpose_dataset
from zooquant.ir.runner import FloatRunner
from zooquant.metrics import boxes, heads
from zooquant.metrics.tasks.detection import Detection


def create_coco(images, last_column):
    coco, rows = COCO(), [(image, row) for image, image_rows in enumerate(images) for row in image_rows.tolist()]
    coco.dataset = {
        "images": [{"id": image} for image in range(len(images))],
        "categories": [{"id": label} for label in range(80)],
        "annotations": [
            {"id": key, "image_id": image, "category_id": int(label), last_column: last}
            | {"bbox": [left, top, right - left, bottom - top], "area": (right - left) * (bottom - top)}
            for key, (image, (left, top, right, bottom, label, last)) in enumerate(rows, 1)
        ],
    }
    coco.createIndex()
    return coco


def compute_pycocotools_scores(detections, ground_truth):
    evaluation = COCOeval(create_coco(ground_truth, "iscrowd"), create_coco(detections, "score"), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return pytest.approx({"map": 100 * evaluation.stats[0], "coco_map50": 100 * evaluation.stats[1]}, abs=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_crowds_tied_scores_empty_images_and_over_100_boxes(seed):
    random, predictions, ground_truth = np.random.default_rng(seed), [], []
    for objects, detections in [(0, 5), (3, 0), (30, 400), *random.integers(1, 20, (10, 2))]:
        corners = random.random((objects + 1, 2)) / 3
        rows = np.column_stack(
            [corners, corners + 0.3, random.integers(0, 3, objects + 1), random.random(objects + 1) < 0.15]
        )
        noisy_rows = rows[random.integers(0, objects + 1, detections)]
        noisy_rows[:, :4] += random.normal(0, 0.02, (detections, 4))
        noisy_rows[:, 5] = random.random(detections).round(1)
        predictions.append(noisy_rows)
        ground_truth.append(rows[:objects])
    scores = boxes.compute_coco_map(
        [boxes.match_boxes(*pair, coco=True) for pair in zip(predictions, ground_truth, strict=True)]
    )
    assert scores == compute_pycocotools_scores(predictions, ground_truth)
    assert scores["map"] > 10


def test_yolo_fastest_xl(test_data, tmp_path):
    source, data = (
        ModelSource(model=str(test_data / "zoo/onnx/yolo_fastest_xl/yolo-fastest-xl-heads.onnx")),
        test_data / "datasets/coco128_val",
    )
    signature = frontends.get_signature(frontends.read_model(source), source)
    samples = transpose_dataset(
        DatasetReader(Dataset(data=str(data / "images")), Preprocess(channel_order="rgb", raw_scale=1), signature),
        tmp_path,
    )
    head = {"head": "yolov3", "anchors": [[115, 73, 119, 199, 242, 238], [12, 18, 37, 49, 52, 132]], "metric": "map"}
    scoring = Scoring(labels=str(data / "boxes.csv"), detection=head)
    run, task, labels = (
        FloatRunner(frontends.convert_model(source).graph),
        Detection(scoring, signature),
        read_labels(scoring, samples.index.samples),
    )
    predictions, ground_truth, records = [], [], []
    for batch in samples.iter_batches():
        outputs, (sample,) = run(batch.feeds), batch.samples
        predictions.append(heads.decode_detections(outputs, scoring.detection, signature))
        ground_truth.append(labels(sample))
        records.append(task.create_record(outputs, ground_truth[-1], sample))
    assert task.compute_scores(records) == compute_pycocotools_scores(predictions, ground_truth)
    assert task.compute_scores(records)["coco_map50"] == pytest.approx(35.9, abs=0.5)  # the published VOC-style figure
