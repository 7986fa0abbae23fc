"""The box operators against onnxruntime and analytically derived values, and their dtypes on a target."""

import numpy as np
import pytest

from support import DEMO, convert_onnx_text, create_simulator, make_normal, run_dequantized
from zooquant import frontends
from zooquant.config.source import ModelSource
from zooquant.data.specs.language import load_base_cases
from zooquant.errors import ZooError
from zooquant.ir.builder import Builder
from zooquant.ir.graph import create_graph
from zooquant.ir.operators.proposals import generate_proposals, run_soft_nms, transform_boxes
from zooquant.ir.operators.regions import find_heatmap_peaks, run_roi_align, run_roi_pooling
from zooquant.ir.runner import FloatRunner
from zooquant.ir.table import QuantizationParameters, QuantizationTable
from zooquant.lowering import assemble_model
from zooquant.simulator.executor import Simulator
from zooquant.simulator.fixedpoint import get_rescaling
from zooquant.targets import Activations, load_target

TWO_STAGE = str(DEMO / "models/two_stage.mod.py")
BOX_QUANTIZATION = QuantizationParameters("uint16", 0.125)
BATCH_INDICES = np.arange(40, dtype=np.int32) % 2


def make_floats(*rows):
    return np.array(rows, np.float32)


def make_random_boxes(count, side):
    corners = np.random.default_rng(count).uniform(0, side, (count, 2, 2)).astype(np.float32)
    return np.sort(corners, 1).reshape(count, 4)


@pytest.mark.parametrize("samples", [0, 1, 3])
def test_region_align_matches_onnxruntime(samples):
    x, boxes = make_normal(2, 3, 9, 9), make_random_boxes(40, 32)
    settings = f"output_height = 2, output_width = 3, sampling_ratio = {samples}, spatial_scale = 0.25"
    text = f'y = RoiAlign<{settings}, coordinate_transformation_mode = "output_half_pixel">(x, boxes, images)'
    graph = convert_onnx_text(
        f"(float[2,3,9,9] x) => (y) {{ {text} }}", boxes=boxes, images=BATCH_INDICES.astype(np.int64)
    )
    actual = run_roi_align(x, boxes, BATCH_INDICES, size=[2, 3], strides=[4, 4], samples=[samples] * 2)
    np.testing.assert_allclose(actual, FloatRunner(graph)({"x": x})["y"], atol=1e-5)


def test_region_max_matches_onnxruntime():
    x, boxes = make_normal(2, 3, 9, 9), make_random_boxes(40, 36)
    text = "(float[2,3,9,9] x) => (y) { y = MaxRoiPool<pooled_shape = [2, 4], spatial_scale = 0.25>(x, rois) }"
    graph = convert_onnx_text(text, rois=np.column_stack([BATCH_INDICES, boxes]))
    actual = run_roi_pooling(x, boxes, BATCH_INDICES, size=[2, 4], strides=[4, 4])
    np.testing.assert_array_equal(actual, FloatRunner(graph)({"x": x})["y"])


def test_integer_bilinear_weights_are_rounded_individually():
    """At the centre of four features each weight is 64/255, so a constant map of 200 gives 200 * 256/255."""
    builder = Builder(create_graph())
    inputs = builder.add_input("x", "f", [1, 1, 2, 2]), builder.add_input("boxes", "f", [1, 4]), np.zeros(1, np.int32)
    y = builder.op("RegionAlign", *inputs, size=[1, 1], strides=[1.0, 1.0], samples=[1, 1])
    builder.graph.outputs.append(builder.assign_name(y, "y"))
    table = QuantizationTable(
        {
            "x": QuantizationParameters("uint8", 1, 10),
            "boxes": BOX_QUANTIZATION,
            "y": QuantizationParameters("uint8", 1, 3),
        }
    )
    feeds = {"x": np.full((1, 1, 2, 2), 200, np.float32), "boxes": make_floats([0, 0, 1, 1])}
    assert Simulator(assemble_model(builder.graph, table, load_target("nnapi")))(feeds)["y"].item() == 201 + 3


@pytest.mark.parametrize(
    ("box", "image", "cause"),
    [([0, 0, 40, 8], 0, "outside the 9x9 feature map"), ([8, 0, 4, 8], 0, "ends before"), ([0, 0, 4, 4], 2, "index 2")],
)
def test_malformed_box_is_rejected(box, image, cause):
    with pytest.raises(ZooError, match=cause):
        run_roi_align(
            make_normal(2, 3, 9, 9), make_floats(box), np.array([image]), size=[1, 1], strides=[4, 4], samples=[0, 0]
        )


def test_box_transform_clips_to_its_image_and_is_finite():
    boxes, deltas = make_floats([0, 0, 8, 8], [2, 2, 2, 6]), make_floats([1, 0, 0, np.log(2)], [0, 0, 500, 500])
    transformed = transform_boxes(boxes, deltas, make_floats([20, 30], [10, 12]), np.array([1, 0]))
    np.testing.assert_allclose(transformed, [[8, 0, 12, 10], [2, 0, 2, 20]])


@pytest.mark.parametrize(
    ("changes", "expected_scores"),
    [
        ({}, [0.8]),
        ({"threshold": 0.51}, [0.8, 0.7]),
        ({"candidates": 1}, []),
        ({"max_count": 0}, []),
        ({"min_size": 0.9}, [0.9, 0.8]),
    ],
)
def test_proposals_apply_top_k_then_min_size_then_nms(changes, expected_scores):
    """The top-scoring box has exactly `min_size`, and the other two have an IoU of exactly 0.5."""
    anchors = make_floats([0, 0, 1, 1], [0, 0, 8, 8], [0, 0, 8, 4])
    scores = make_floats(0.9, 0.8, 0.7).reshape(1, 3, 1, 1)
    settings = {"strides": [1, 1], "candidates": -1, "max_count": -1, "threshold": 0.5, "min_size": 1} | changes
    result = generate_proposals(scores, np.zeros((1, 12, 1, 1), "f"), anchors, make_floats([9, 9]), **settings)
    np.testing.assert_array_equal(result[0], make_floats(*expected_scores))
    assert [part.shape for part in result] == [
        (len(expected_scores),),
        (len(expected_scores), 4),
        (len(expected_scores),),
    ]


@pytest.mark.parametrize(
    ("decay", "min_decayed_score", "second"),
    [
        ("hard", 0.1, []),
        ("hard", 0, [0]),
        ("linear", 0.1, [0.4]),
        ("gaussian", 0.1, [0.8 * 0.60653]),
        ("linear", 0.5, []),
    ],
)
def test_soft_nms_kernels_decay_the_score_at_iou_half(decay, min_decayed_score, second):
    scores = make_floats([1, 0.8], [1, 0.9], [1, 0.7])
    boxes = np.tile(make_floats([0, 0, 8, 4], [0, 0, 8, 8], [0, 0, 8, 8]), 2)
    settings = {
        "min_score": 0.2,
        "max_count": -1,
        "threshold": 0.5,
        "sigma": 0.5,
        "min_decayed_score": min_decayed_score,
    }
    result, _, classes, images = run_soft_nms(scores, boxes, np.array([3, 3, 5], np.int32), decay=decay, **settings)
    np.testing.assert_allclose(result, [0.9, *second, 0.7], rtol=1e-5)
    assert (classes.tolist(), images.tolist()) == ([1] * len(result), [3, *[3] * len(second), 5])


def test_heatmap_peak_has_subpixel_accuracy():
    y, x = np.indices((5, 5), np.float32) - make_floats(1.8, 2.3)[:, None, None]
    score, position = find_heatmap_peaks((2 - x * x - 2 * y * y + x * y / 2)[None, None], make_floats([10, 20, 20, 40]))
    np.testing.assert_allclose([score.item(), *position.ravel()], [2, 10 + 2.8 * 2, 20 + 2.3 * 4], rtol=1e-5)
    assert [part.shape for part in find_heatmap_peaks(np.zeros((0, 3, 5, 5), "f"), np.zeros((0, 4), "f"))] == [
        (0, 3), (0, 3, 2),
    ]  # fmt: skip


@pytest.fixture(scope="module")
def detector():
    """Returns the demo's float detector, a sample with boxes, and one whose proposals are all below `min_size`."""
    full = {
        key: tensor.get_real_values() for key, tensor in load_base_cases(TWO_STAGE)[0].select_tensors("input").items()
    }
    empty = full | {"shifts": np.tile(make_floats(0, 0, -2, -2), (1, 2, 2, 1))}
    return frontends.convert_model(ModelSource(model=TWO_STAGE), full).graph, full, empty


def test_nnapi_stores_boxes_in_eighths_of_a_pixel(detector):
    graph, full, empty = detector
    simulator = create_simulator(graph, "nnapi", [full, empty])
    table = simulator.table
    assert {key for key, quant in table.activations.items() if quant.dtype != "int8"} == {
        "size", "proposals", "class_boxes", "boxes",
    }  # fmt: skip
    assert {table.activations[key] for key in ("size", "proposals", "class_boxes", "boxes")} == {BOX_QUANTIZATION}
    assert next(iter(table.constants.values())).parameters == QuantizationParameters("int16", 0.125)
    assert {constant.scale.size for (_, index), constant in table.constants.items() if index == 1} == {1}
    for before, after in (("objectness", "proposal_scores"), ("class_scores", "scores")):
        assert table.activations[before] == table.activations[after] != table.activations["shifts"]
    assert all(step.bits for step in simulator.steps)
    expected, actual = FloatRunner(graph)(full), run_dequantized(simulator, full)
    for key, error in {"scores": 0.02, "boxes": 0.25, "classes": 0, "batches": 0}.items():
        np.testing.assert_allclose(actual[key], expected[key], atol=error)
    assert [tensor.shape for tensor in simulator(empty).values()] == [(0,), (0,), (0, 4), (0,), (0,)]


@pytest.mark.parametrize("target", ["tflite", "cv18xx"])
def test_boxes_stay_float_on_targets_without_a_box_dtype(detector, target):
    graph, full, empty = detector
    simulator = create_simulator(graph, target, [full, empty])
    assert not {"size", "proposals", "class_boxes", "boxes"} & set(simulator.table.activations)
    np.testing.assert_allclose(simulator(full)["boxes"], FloatRunner(graph)(full)["boxes"], atol=0.25)
    assert simulator(empty)["boxes"].shape == (0, 4)


def test_nnapi_rounds_the_product_of_scales_to_float32():
    scales = float(np.float32(0.1)), float(np.float32(0.3))
    multipliers = [int(get_rescaling(name).encode(scales, 1.0)[0]) for name in ("double_nnapi", "double")]
    assert multipliers == [round(float(np.float32(0.1) * np.float32(0.3)) * 2**36), round(np.prod(scales) * 2**36)]
    assert multipliers[0] != multipliers[1]


def test_int16_input_does_not_overflow_requantization():
    graph = convert_onnx_text("(float[1,4096] x) => (y) { y = Gemm<transB = 1>(x, w) }", w=np.ones((2, 4096)))
    wide = load_target("nnapi").model_copy(update={"activations": Activations(dtype="int16", symmetric=True)})
    feeds = {"x": np.ones((1, 4096), np.float32)}
    np.testing.assert_allclose(run_dequantized(create_simulator(graph, wide, [feeds]), feeds)["y"], 4096, rtol=1e-3)
