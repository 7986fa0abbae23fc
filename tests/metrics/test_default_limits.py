"""The default verdict on synthetic outputs: broken models fail with their cause, and working ones pass."""

import pickle

import numpy as np
import pytest

from support import make_normal, write_samples
from zooquant.config.evaluation import Scoring
from zooquant.config.limits import Limits
from zooquant.config.zoo import load_zoo
from zooquant.data.signature import Signature
from zooquant.evaluation.outputs import compare_outputs
from zooquant.metrics.limits import find_violations
from zooquant.metrics.parts import OutputStatistics

COUNT = 100
LIMITS_OF_FIRST_RELEASE = dict.fromkeys(
    ["min_centered_sqnr_db", "min_part_sqnr_db", "min_discrete_agreement", "max_probability_sum_error", "min_score"]
)


@pytest.fixture
def compare(tmp_path):
    """Arrays are [sample, ...]. Further outputs are pairs of arrays in `others`."""

    def compare_arrays(expected, actual, labels=None, others=None, channel_order=None, metrics=None, **scoring):
        samples = write_samples([{"x": make_normal(1, 2)}] * len(expected), tmp_path)
        if labels is not None:
            np.save(tmp_path / "labels.npy", labels)
            scoring["labels"] = str(tmp_path / "labels.npy")
        outputs = {"y": (expected, actual)} | (others or {})
        runs = [
            [{name: pair[side][index : index + 1] for name, pair in outputs.items()} for index in range(len(expected))]
            for side in (0, 1)
        ]
        signature = Signature(inputs=samples.index.inputs, outputs=list(outputs))
        return compare_outputs(*runs, samples, signature, Scoring(**scoring), None, metrics, channel_order)

    return compare_arrays


def get_message(row, **limits):
    return "; ".join(violation.message for violation in find_violations(row, Limits(**limits)))


def round_to_bytes(values):
    step = np.ptp(np.append(values, 0)) / 255
    return np.round(values / step) * step


def add_noise(values, sqnr_db):
    return values + make_normal(*values.shape, seed=9) * values.std() * 10 ** (-sqnr_db / 20)


def apply_sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def apply_softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def make_peaked_logits(class_count=10):
    return make_normal(COUNT, class_count) + 6 * np.eye(class_count)[np.arange(COUNT) % class_count]


@pytest.mark.parametrize(
    ("shape", "index", "part"),
    [
        ((7, 30), np.s_[:, 4:], "[:, 4:7]"),
        ((30, 5), np.s_[:, :, 4], "[:, :, 4]"),
        ((5,), np.s_[:, 0], "[:, 0]"),
        ((36,), np.s_[:, 2::3], "[:, [2, 5, 8, 11, ...]]"),
    ],
)
def test_scores_lost_beside_boxes_fail_along_any_axis(compare, shape, index, part):
    expected = 640 * apply_sigmoid(make_normal(COUNT, *shape))
    expected[index] /= 640
    row = compare(expected, round_to_bytes(expected))
    assert row["sqnr_db"] > 40
    assert f"of output 'y'{part} is below min_part_sqnr_db 10" in get_message(row)
    assert not get_message(row, **LIMITS_OF_FIRST_RELEASE)
    assert not get_message(compare(expected, expected * 1.01))


def test_part_with_own_offset_is_measured_alone(compare):
    expected = make_normal(COUNT, 2, 20) + np.array([[0], [1000]])
    assert "is below min_part_sqnr_db" in get_message(compare(expected, round_to_bytes(expected)))


def test_inactive_channels_and_classes_that_never_score_are_no_parts(compare):
    features = np.maximum(make_normal(COUNT, 16, 50), 0)
    features[:, 0] = 0
    features[:, 1] = np.maximum(make_normal(COUNT, 50) - 2, 0) / 100
    features[:, 2] = 0.001
    assert not get_message(compare(features, round_to_bytes(features)))
    scores = apply_sigmoid(make_normal(COUNT, 4, 50) - np.array([[0], [1], [12], [14]]))
    assert not get_message(compare(scores, round_to_bytes(scores)))


def test_class_index_in_float_output_must_be_exact(compare):
    expected = apply_sigmoid(make_normal(COUNT, 8, 6))
    expected[..., 5] = np.random.default_rng(0).integers(0, 7, (COUNT, 8))
    actual = round_to_bytes(expected)
    assert "of output 'y'[:, :, 5] is below min_discrete_agreement" in get_message(compare(expected, actual))
    actual[..., 5] = expected[..., 5]
    assert not get_message(compare(expected, actual))


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_discrete_outputs_are_compared_by_agreement(compare, dtype):
    classes = np.arange(500, 500 + COUNT).astype(dtype)
    assert "discrete_agreement 0 of output 'y'" in get_message(compare(classes, classes + 1))
    assert not get_message(compare(classes, np.where(np.arange(COUNT) % 20, classes, 400).astype(dtype)))


def test_lost_sparse_mask_fails_and_image_off_by_one_passes(compare):
    mask = make_normal(COUNT, 16, 16) > 2
    assert "min_discrete_agreement" in get_message(compare(mask, np.zeros_like(mask)), min_cosine=None)
    image = np.random.default_rng(0).integers(0, 255, (COUNT, 8, 8), np.uint8)
    assert not get_message(compare(image, image + 1))


def test_probabilities_must_sum_to_one(compare):
    expected = apply_softmax(make_peaked_logits())
    assert "probability_sum_error 0.37 of output 'y'" in get_message(compare(expected, 0.63 * expected))
    assert not get_message(compare(expected, round_to_bytes(expected)))


@pytest.mark.parametrize("offset", [1000, 300 * make_normal(COUNT, 1)], ids=["constant", "per sample"])
def test_offset_is_no_signal(compare, offset):
    expected = make_normal(COUNT, 10) + offset
    row = compare(expected, round_to_bytes(expected))
    assert row["sqnr_db"] > 35 and "is below min_centered_sqnr_db" in get_message(row)


@pytest.mark.parametrize(("sqnr_db", "passes"), [(7.5, False), (12, False), (16, True)])
def test_features_need_the_default_sqnr(compare, sqnr_db, passes):
    expected = make_normal(COUNT, 8, 8)
    assert (not get_message(compare(expected, add_noise(expected, sqnr_db)))) == passes


def test_noisy_logits_pass_if_their_decisions_are_kept(compare):
    logits = make_peaked_logits()
    row = compare(logits, add_noise(logits, 12))
    assert not get_message(row) and "min_centered_sqnr_db 13" in get_message(row, min_centered_sqnr_db=13)
    assert "centered_sqnr_db" in get_message(compare(logits, logits / 4))
    detections = make_normal(COUNT, 20, 20) - 8 + 12 * (make_normal(COUNT, 20, 20, seed=1) > 2)
    assert not get_message(compare(detections, add_noise(detections, 12)))


def test_score_replaces_sqnr_only_for_the_scored_output_and_while_it_is_bounded(compare):
    logits, boxes = make_peaked_logits(), make_normal(COUNT, 4)
    row = compare(logits, logits / 4, logits.argmax(1))
    assert not get_message(row) and "centered_sqnr_db" in get_message(row, max_metric_drop=None)
    row = compare(logits, logits, logits.argmax(1), {"boxes": (boxes, boxes / 2)})
    assert "of output 'boxes' is below min_centered_sqnr_db" in get_message(row)
    row = compare(logits, logits / 4, logits.argmax(1), metric="m", metrics={"m": (lambda outputs, label: 0.5, True)})
    assert "centered_sqnr_db" in get_message(row) and not get_message(row, max_metric_drop=0.1)


def test_agreement_on_one_constant_class_does_not_cover_the_output(compare):
    logits = make_normal(COUNT, 10) + 6 * np.eye(10)[0]
    assert "centered_sqnr_db" in get_message(compare(logits, logits / 4, task="classification"))


@pytest.mark.parametrize(("task", "shape"), [("embedding", (64,)), ("restoration", (1, 8, 8))])
def test_score_that_an_offset_saturates_does_not_cover_the_output(compare, task, shape):
    expected = make_normal(COUNT, *shape) + 1000
    row = compare(expected, round_to_bytes(expected), task=task)
    assert row["quantized_score"] > 99 and "centered_sqnr_db" in get_message(row)


def test_task_without_labels_is_gated_against_float(compare):
    logits = make_normal(COUNT, 10) / 10 + np.arange(10) // 5 * 20
    row = compare(logits, logits + make_normal(COUNT, 10, seed=1) / 5, task="classification")
    assert "against the float model's predictions is below min_score 76" in get_message(row)


def test_nan_in_float_fails_and_masked_logits_pass(compare):
    values = make_normal(COUNT, 10)
    values[:3, 0] = -np.inf
    assert not get_message(compare(values, values))
    values[:3, 0] = np.nan
    assert get_message(compare(values, values)) == "the float model's output 'y' holds NaN on 3 of 100 samples"


@pytest.mark.parametrize("class_count", [2, 10, 100])
@pytest.mark.parametrize("seed", range(3))
def test_guessing_is_at_chance_level(compare, class_count, seed):
    logits = make_normal(COUNT, class_count, seed=seed)
    labels = np.random.default_rng(seed).integers(0, class_count, COUNT)
    assert "is at chance level" in get_message(compare(logits, logits, labels))
    labels[::2] = logits.argmax(1)[::2]
    assert not get_message(compare(logits, logits, labels))


def test_majority_class_is_chance_level_unless_it_is_the_only_label(compare):
    logits = make_normal(COUNT, 2) + np.array([9, 0])
    assert "top1 95.00 is at chance level" in get_message(compare(logits, logits, np.arange(COUNT) < 5))
    assert not get_message(compare(logits, logits, np.zeros(COUNT)))


@pytest.mark.parametrize(
    ("task", "shape", "labels"),
    [
        ("segmentation", (3, 8, 8), np.random.default_rng(0).integers(0, 3, (COUNT, 8, 8))),
        ("restoration", (3, 8, 8), apply_sigmoid(make_normal(COUNT, 3, 8, 8, seed=1))),
        ("embedding", (64,), make_normal(COUNT, 64, seed=1)),
    ],
)
def test_unrelated_labels_are_at_chance_level(compare, task, shape, labels):
    outputs = apply_sigmoid(make_normal(COUNT, *shape))
    assert "is at chance level" in get_message(compare(outputs, outputs, labels, task=task))


@pytest.mark.parametrize("limit", ["min_top1_agreement", "min_score", "max_metric_drop", "max_mean_bias"])
def test_explicit_limit_without_figure_fails(compare, limit):
    row = compare(make_normal(COUNT, 4, 4), make_normal(COUNT, 4, 4))
    assert get_message(row, **{limit: 1}).startswith(f"{limit} is set, but")
    assert not get_message(row, **{limit: None})


def test_drop_limit_in_defaults_applies_only_with_labels(compare):
    entry = {"model": "m.onnx", "calibration": {"data": "d"}}
    models = {"inherited": entry, "own": entry | {"limits": {"max_metric_drop": 1}}}
    zoo = load_zoo([], {"defaults": {"limits": {"max_metric_drop": 1}}, "models": models})
    inherited, own = (model.limits for model in zoo.models.values())
    logits = make_peaked_logits()
    unlabelled = compare(logits, logits)
    assert not find_violations(unlabelled, inherited) and find_violations(unlabelled, own)
    labelled = compare(logits, logits, logits.argmax(1)) | {"quantized_score": 98.5}
    assert [violation.limit for violation in find_violations(labelled, inherited)] == ["max_metric_drop"]


@pytest.mark.parametrize("encode", [lambda x: x, apply_sigmoid, lambda x: (x > 0).astype(np.int64)])
@pytest.mark.parametrize(("task", "shape"), [("classification", (1,)), ("segmentation", (1, 4, 4))])
def test_single_channel_is_a_logit_a_probability_or_a_class(compare, task, shape, encode):
    logits = 2 * make_normal(COUNT, *shape)
    logits[0] = 0.3  # a logit that looks like a probability
    row = compare(encode(logits), encode(logits), (logits[:, 0] > 0).astype(int), task=task)
    assert row["float_score"] == 100 and not get_message(row)


@pytest.mark.parametrize("order", ["rgb", "bgr"])
def test_restoration_follows_the_channel_order(compare, order):
    labels = np.random.default_rng(0).integers(0, 256, (4, 5, 6, 3), np.uint8)
    outputs = (labels[..., ::-1] if order == "bgr" else labels).transpose(0, 3, 1, 2) / 255
    assert compare(outputs, outputs, labels, channel_order=order, task="restoration")["float_score"] == 100


def test_statistics_do_not_grow_with_samples_of_varying_length():
    statistics, sizes = OutputStatistics("y"), []
    for length in range(2, 50):
        boxes = apply_sigmoid(make_normal(length, 5)) * [640, 640, 640, 640, 1]
        statistics.update(boxes, boxes.round(-1))
        sizes.append(len(pickle.dumps(statistics)))
    assert max(sizes) == sizes[0]
    assert statistics.measure()[0]["part"] == "[:, 4]"
