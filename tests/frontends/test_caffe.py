"""Caffe layers against OpenCV's importer where it supports them, and against their definitions otherwise."""

import hashlib
from pathlib import Path

import cv2
import numpy as np
import pytest

from support import DEMO, assert_matches, create_simulator, list_op_types, make_normal
from zooquant import frontends
from zooquant.config.source import ModelSource
from zooquant.errors import ZooError
from zooquant.frontends.caffe.blobs import MESSAGES
from zooquant.ir.runner import FloatRunner

OPENCV_OUTPUTS = Path(__file__).with_name("caffe_opencv_outputs.npz")
SHAPE = (2, 4, 7, 6)
X = make_normal(*SHAPE)


def format_layer(layer_type, fields="", bottoms="x", tops="y", name=None):
    blobs = [f'{side}: "{key}"' for side, keys in (("bottom", bottoms), ("top", tops)) for key in keys.split()]
    return f'layer {{ name: "{name or tops.split()[0]}" type: "{layer_type}" {" ".join(blobs)} {fields} }}\n'


@pytest.fixture
def make_source(tmp_path):
    def write_net(text, blobs=None, inputs=None, layer_field="layer", **keys):
        shapes = {"x": SHAPE} if inputs is None else inputs
        input_text = "".join(f'input: "{key}" input_shape {{ dim: {list(shape)} }}\n' for key, shape in shapes.items())
        (tmp_path / "net.prototxt").write_text(input_text + text)
        stored = MESSAGES["Net"]()
        for name, arrays in (blobs or {}).items():
            getattr(stored, layer_field).add(
                name=name, blobs=[{"shape": {"dim": a.shape}, "data": a.ravel()} for a in arrays]
            )
        (tmp_path / "net.caffemodel").write_bytes(stored.SerializeToString())
        return ModelSource(model=str(tmp_path / "net.prototxt"), **keys)

    return write_net


def run_source(source, **feeds):
    return FloatRunner(frontends.convert_model(source, feeds or {"x": X}).graph)(feeds or {"x": X})


def get_opencv_output(source, **feeds):
    """Returns OpenCV 4.14's recorded output. A missing one is recorded under OpenCV 4; 5 has no Caffe importer."""
    key = hashlib.sha256(Path(source.model).read_bytes()).hexdigest()[:16]
    recorded = dict(np.load(OPENCV_OUTPUTS))
    if key not in recorded:
        model = cv2.dnn.readNetFromCaffe(source.model, source.get_weights_path())
        for name, array in (feeds or {"x": X}).items():
            model.setInput(array, name)
        recorded[key] = model.forward()
        np.savez_compressed(OPENCV_OUTPUTS, **recorded)
    return recorded[key]


POOLED = format_layer("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 }", tops="small")
OPENCV_CASES = [
    (format_layer("Convolution", "convolution_param { num_output: 6 kernel_size: 3 kernel_size: 2 dilation: 2 pad: 1 group: 2 }"), [(6, 2, 3, 2), (6,)]),
    (format_layer("Deconvolution", "convolution_param { num_output: 4 kernel_size: 4 stride: 2 pad: 1 group: 4 bias_term: false }"), [(4, 1, 4, 4)]),
    (format_layer("InnerProduct", "inner_product_param { num_output: 3 }"), [(3, 168), (3,)]),
    (format_layer("BatchNorm", "batch_norm_param { eps: 0.01 }"), [(4,), (4,), (1,)]),
    (format_layer("Scale", "scale_param { bias_term: true }"), [(4,), (4,)]),
    (format_layer("Scale", "scale_param { axis: 2 num_axes: 2 }"), [(7, 6)]),
    (format_layer("PReLU"), [(4,)]),
    (format_layer("Normalize", "norm_param { across_spatial: false channel_shared: false }"), [(4,)]),
    (format_layer("Normalize"), [(1,)]),
    (format_layer("Pooling", "pooling_param { kernel_size: 3 stride: 3 pad: 1 }"), []),
    (format_layer("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }"), []),
    (format_layer("Pooling", "pooling_param { kernel_size: 2 stride: 2 ceil_mode: false }"), []),
    (format_layer("Pooling", "pooling_param { pool: AVE global_pooling: true }"), []),
    (format_layer("ReLU", "relu_param { negative_slope: 0.1 }"), []),
    (format_layer("Power", "power_param { power: 2 scale: 0.5 shift: -1 }"), []),
    (format_layer("Exp", "exp_param { base: 2 scale: 0.5 shift: 1 }"), []),
    *((format_layer(layer_type), []) for layer_type in ("ReLU6", "ELU", "Sigmoid", "TanH", "AbsVal", "BNLL", "Swish", "Mish", "Flatten")),
    (format_layer("Permute", "permute_param { order: 0 order: 2 order: 3 order: 1 }"), []),
    (format_layer("Reshape", "reshape_param { shape { dim: 0 dim: -1 dim: 2 } axis: 1 num_axes: 3 }"), []),
    (format_layer("ShuffleChannel", "shuffle_channel_param { group: 2 }"), []),
    (format_layer("Interp", "interp_param { zoom_factor: 3 }"), []),
    (format_layer("MVN", "mvn_param { across_channels: true }"), []),
    (POOLED + format_layer("Crop", "crop_param { offset: 1 offset: 2 }", "x small"), []),
    (format_layer("Slice", "slice_param { slice_point: 1 }", tops="a b") + format_layer("Concat", "", "b a"), []),
    (format_layer("TanH", tops="a") + format_layer("Eltwise", "eltwise_param { coeff: 2 coeff: -1 }", "x a"), []),
    (format_layer("TanH", tops="a") + format_layer("Eltwise", "eltwise_param { operation: MAX }", "x a"), []),
    (POOLED + format_layer("PriorBox", "prior_box_param { min_size: 2 max_size: 5 aspect_ratio: 2 aspect_ratio: 3 flip: true clip: true variance: 0.1 }", "small x"), []),
]  # fmt: skip


@pytest.mark.parametrize(("text", "shapes"), OPENCV_CASES)
def test_layers_equal_opencv(make_source, text, shapes):
    source = make_source(text, {"y": [np.abs(make_normal(*shape, seed=index)) for index, shape in enumerate(shapes)]})
    assert_matches(run_source(source), {"y": get_opencv_output(source)})


def test_reorg_matches_darknet(make_source):
    x = make_normal(1, 8, 4, 6)
    source = make_source(format_layer("Reorg", "reorg_param { stride: 2 }"), inputs={"x": x.shape})
    expected = x.reshape(2, 4, 2, 6, 2).transpose(2, 4, 0, 1, 3).reshape(1, 32, 2, 3)
    np.testing.assert_equal(run_source(source, x=x)["y"], expected)


GAIN, SHIFT = make_normal(1, 4, 1, 1), make_normal(1, 4, 1, 1, seed=1)
STANDARDIZED = (X - X.mean((0, 2, 3), keepdims=True)) / X.std((0, 2, 3), keepdims=True)
DEFINITION_CASES = [
    (format_layer("BN", "bn_param { bn_mode: INFERENCE }"), [GAIN, SHIFT], X * GAIN + SHIFT),
    (format_layer("BN"), [GAIN, SHIFT], STANDARDIZED * GAIN + SHIFT),
    (format_layer("Bias"), [SHIFT], X + SHIFT),
    (format_layer("Upsample", "upsample_param { scale: 3 }"), [], X.repeat(3, 2).repeat(3, 3)),
    (format_layer("Permute", "permute_param { order: 2 }"), [], X.transpose(2, 0, 1, 3)),
    (format_layer("Tile", "tile_param { tiles: 2 }"), [], np.hstack([X, X])),
    (format_layer("Threshold", "threshold_param { threshold: 0.5 }"), [], X > 0.5),
    (format_layer("Log", "log_param { base: 10 shift: 9 }"), [], np.log10(X + 9)),
    (format_layer("Reduction", "reduction_param { operation: SUMSQ axis: 2 coeff: 2 }"), [], 2 * (X**2).sum((2, 3))),
    (format_layer("ArgMax", "argmax_param { axis: 1 }"), [], X.argmax(1, keepdims=True)),
    (format_layer("ArgMax", "argmax_param { top_k: 2 }"), [], np.argsort(-X.reshape(2, 1, -1, 1), 2)[:, :, :2]),
    (format_layer("Dropout", "dropout_param { dropout_ratio: 0.2 scale_train: false }"), [], X * 0.8),
    (format_layer("InnerProduct", "inner_product_param { num_output: 2 axis: -1 transpose: true bias_term: false }"), [make_normal(6, 2)], X @ make_normal(6, 2)),
    (format_layer("Reduction", "reduction_param { axis: 2 }", tops="a") + format_layer("Scale", "scale_param { axis: 0 }", "x a"), [], X * X.sum((2, 3), keepdims=True)),
    (format_layer("SPP", "spp_param { pyramid_height: 1 }"), [], X.max((2, 3), keepdims=True)),
]  # fmt: skip


@pytest.mark.parametrize(("text", "blobs", "expected"), DEFINITION_CASES)
def test_layers_equal_their_definition(make_source, text, blobs, expected):
    assert_matches(run_source(make_source(text, {"y": blobs})), {"y": expected.astype(float)})


def test_lstm_resets_state_at_sequence_start(make_source):
    blobs, x = [make_normal(8, 3), make_normal(8), make_normal(8, 2)], make_normal(4, 1, 3)
    text = format_layer("LSTM", "recurrent_param { num_output: 2 }", "x cont")
    actual = run_source(
        make_source(text, {"y": blobs}, {"x": x.shape, "cont": (4, 1)}), x=x, cont=np.float32([[0], [1], [0], [1]])
    )["y"]
    for steps in (slice(2), slice(2, 4)):
        hidden = cell = np.zeros(2)
        for step, y in zip(x[steps, 0], actual[steps, 0], strict=True):
            gates = (blobs[0] @ step + blobs[1] + blobs[2] @ hidden).reshape(4, 2)
            input_gate, forget_gate, output_gate = 1 / (1 + np.exp(-gates[:3]))
            cell = forget_gate * cell + input_gate * np.tanh(gates[3])
            hidden = output_gate * np.tanh(cell)
            np.testing.assert_allclose(y, hidden, atol=1e-6)


@pytest.mark.parametrize("code_type", ["CENTER_SIZE", "CORNER"])
@pytest.mark.parametrize("shared", [True, False])
def test_detection_output_equals_opencv(make_source, code_type, shared):
    feeds = {"x": X, "loc": make_normal(2, 108 if shared else 324), "conf": np.abs(make_normal(2, 81))}
    priors = "prior_box_param { min_size: 4 aspect_ratio: 2 flip: true clip: false variance: [0.1, 0.1, 0.2, 0.2] }"
    fields = f"""detection_output_param {{ num_classes: 3 share_location: {shared} background_label_id: 0
        code_type: {code_type} keep_top_k: 9 confidence_threshold: 0.3 nms_param {{ nms_threshold: 0.4 top_k: 15 }} }}"""
    text = (
        POOLED
        + format_layer("PriorBox", priors, "small x", "priors")
        + format_layer("DetectionOutput", fields, "loc conf priors")
    )
    source = make_source(text, inputs={key: array.shape for key, array in feeds.items()})
    rows = get_opencv_output(source, **feeds)[0, 0]  # sorted by score; Caffe sorts by label first
    assert_matches(run_source(source, **feeds), {"y": rows[None, None, np.lexsort((rows[:, 1], rows[:, 0]))]})
    assert run_source(source, **feeds | {"conf": feeds["conf"] * 0})["y"].tolist() == [
        [[[n] + [-1] * 6 for n in (0, 1)]]
    ]


def test_yolo_output_decodes_a_box(make_source):
    input_text = np.full((1, 7, 2, 4), -20, np.float32)
    input_text[0, :, 1, 2] = [0, 0, 0, np.log(2), 20, -1, 0]
    fields = "yolov3_detection_output_param { num_classes: 2 num_box: 1 mask_group_num: 1 biases: [1, 1, 8, 4] mask: 1 anchors_scale: 8 }"
    rows = run_source(
        make_source(format_layer("Yolov3DetectionOutput", fields), inputs={"x": input_text.shape}), x=input_text
    )["y"]
    np.testing.assert_allclose(rows[0, 0], [[0, 2, 0.5, 0.5, 0.5, 0.75, 1]], atol=1e-6)


def test_prior_box_truncates_sizes_and_supports_anakin_fields(make_source):
    def compute_boxes(fields):
        source = make_source(
            format_layer("PriorBox", f"prior_box_param {{ img_size: 20 {fields} }}"), inputs={"x": (1, 1, 2, 2)}
        )
        return run_source(source, x=make_normal(1, 1, 2, 2))["y"][0, 0].reshape(-1, 4)

    first_cell = [
        [0, 0, 0.325, 0.325],
        [0.175, 0, 0.575, 0.325],
        [0, 0.175, 0.325, 0.575],
        [0.175, 0.175, 0.575, 0.575],
    ]
    np.testing.assert_allclose(compute_boxes("fixed_size: 8 fixed_ratio: 1 density: 2")[:4], first_cell, atol=1e-7)
    sizes = "max_size: 9 aspect_ratio: 4 flip: false"
    np.testing.assert_equal(
        compute_boxes(f"min_size: 4.9 {sizes} order: [MIN, COM, MAX]")[:3],
        compute_boxes(f"min_size: 4 {sizes}")[[0, 2, 1]],
    )
    with pytest.raises(ZooError, match="at least one fixed ratio"):
        compute_boxes("fixed_size: 8 density: 2")


def format_unpooling(window, size="upsample_h: 7 upsample_w: 6"):
    pool = format_layer("Pooling", f"pooling_param {{ {window} }}", tops="pooled mask")
    return pool + format_layer("Upsample", f"upsample_param {{ {size} }}", "pooled mask")


def test_unpooling_restores_the_first_maximum_to_its_index(make_source):
    x = np.float32([[[[1, 5], [5, 2], [3, 4]]]])
    source = make_source(
        format_unpooling("kernel_size: 2 stride: 2", "pad_out_h: true"), inputs={"x": x.shape}, outputs=["mask", "y"]
    )
    results = run_source(source, x=x)
    assert (results["mask"].ravel().tolist(), results["y"].ravel().tolist()) == ([1, 5], [0, 5, 0, 0, 0, 4])


@pytest.mark.parametrize(
    "window", ["kernel_size: 2 stride: 2", "kernel_size: 3 stride: 2 pad: 1", "kernel_h: 3 kernel_w: 1"]
)
@pytest.mark.parametrize("target", ["tflite", "cv18xx"])
def test_integer_unpooling_equals_float_on_quantized_input(make_source, window, target):
    graph, feeds = (
        frontends.convert_model(make_source(format_unpooling(window))).graph,
        {"x": X.round() - 1},
    )  # with many ties
    simulator = create_simulator(graph, target, [feeds])
    stored = simulator(feeds, keep_all=True)
    is_custom = target == "tflite" and "3" in window  # LiteRT cannot unpool overlapping windows
    assert all(step.bits for step in simulator.steps) != is_custom and "mask" not in simulator.table.activations
    for key, expected in FloatRunner(graph, ["mask", "pooled", "y"])(
        {"x": simulator.dequantize("x", stored["x"])}
    ).items():
        np.testing.assert_equal(simulator.dequantize(key, stored[key]), expected)


def test_last_in_place_layer_keeps_the_blob_name(make_source):
    text = format_layer("Power", "power_param { scale: 2 }", "x", "x", "double") + format_layer("TanH", "", "x", "a")
    text += (
        format_layer("ReLU", "", "a", "a", "relu")
        + format_layer("Dropout", "", "a", "a", "drop")
        + format_layer("Exp", "", "a")
    )
    results = FloatRunner(frontends.convert_model(make_source(text)).graph, ["a@a", "a"])({"x": X})
    assert_matches(results, {"a@a": np.tanh(2 * X), "a": np.tanh(2 * X).clip(0)})


def test_a_v1_training_file_runs_its_test_phase(make_source):
    text = """
    layers { name: "train" type: IMAGE_DATA top: "x" top: "label" include { phase: TRAIN } }
    layers { name: "test" type: DATA top: "x" top: "label" include { phase: TEST } data_param { source: "a" } }
    layers { name: "noise" type: TANH bottom: "x" top: "x" exclude { phase: TEST } }
    layers { name: "ip" type: INNER_PRODUCT bottom: "x" top: "y" blobs_lr: 1 inner_product_param { num_output: 3 bias_term: false } }
    layers { name: "relu" type: RELU bottom: "y" top: "y" }
    layers { name: "loss" type: SOFTMAX_LOSS bottom: "y" bottom: "label" top: "loss" }"""
    results = run_source(make_source(text, {"ip": [make_normal(1, 1, 3, 168)]}, {}, "layers", shapes={"x": SHAPE}))
    assert list(results) == ["y"]
    assert_matches(results, {"y": (X.reshape(2, -1) @ make_normal(1, 1, 3, 168)[0, 0].T).clip(0)})


def test_prototxt_accepts_bom_crlf_and_syntax_variants(make_source, tmp_path):
    source = make_source(format_layer("ReLU", "relu_param { negative_slope: 0.5 }"))
    expected = run_source(source)
    text = "# \xd6\xd0 }\r\ninput:'x';input_dim:2,input_dim:4 input_dim:7\tinput_dim:6\r\nlayer: <type:'ReLU' bottom:'x' top:'y' relu_param{negative_slope:.5f engine:CAFFE}>"
    (tmp_path / "net.prototxt").write_bytes(b"\xef\xbb\xbf" + text.encode("latin-1"))
    (tmp_path / "net.caffemodel").unlink()  # it has no weights
    assert_matches(run_source(source), expected)


def test_unsupported_layers_are_listed_unless_pruned(make_source):
    text = (
        format_layer("ReLU")
        + format_layer("Python", "", "y", "a")
        + format_layer("ReLU", "relu_param { cap: 6 }", "a", "b")
    )
    with pytest.raises(ZooError, match=r"net.prototxt.*'a' \(Python\): unsupported operator.*'b' \(ReLU\).*'cap'"):
        run_source(make_source(text))
    assert list_op_types(frontends.convert_model(make_source(text, outputs=["y"])).graph) == ["Relu"]


CONVOLUTION = format_layer("Convolution", "convolution_param { num_output: 2 kernel_size: 1 bias_term: false }")


@pytest.mark.parametrize(
    ("text", "blobs", "message"),
    [
        (CONVOLUTION, {"other": [make_normal(2, 4, 1, 1)]}, "net.caffemodel has no weights for this layer"),
        (CONVOLUTION, {"y": [make_normal(4, 2, 1, 1)]}, r"does not match.*\[4, 2, 1, 1\].*needs \[2, 4, 1, 1\]"),
        (CONVOLUTION, {"y": [make_normal(2, 4, 1, 1), make_normal(2)]}, "does not match.*2 blobs"),
        (CONVOLUTION[:-3], {}, "truncated"),
        (CONVOLUTION.replace("false", "flase"), {}, "'bias_term' must be true or false, not 'flase'"),
        (CONVOLUTION.replace(": 2", "= 2"), {}, "line 2"),
        (format_layer("ReLU", "", "z"), {}, "no node produces its input 'z'"),
        (format_layer("Pooling", "pooling_param { kernel_size: 1 stride: 4 }"), {}, "last window is empty"),
        (format_layer("Pooling", "pooling_param { pool: STOCHASTIC kernel_size: 2 }"), {}, "'pool: STOCHASTIC'"),
    ],
)
def test_invalid_model_error_names_the_cause(make_source, text, blobs, message):
    with pytest.raises(ZooError, match=message):
        run_source(make_source(text, blobs))


def test_missing_or_truncated_caffemodel_error_names_the_file(tmp_path):
    source = ModelSource(model=str(DEMO / "models/segnet"), weights=str(tmp_path / "cut.caffemodel"))
    with pytest.raises(ZooError, match=r"cut\.caffemodel: no such file"):
        frontends.read_model(source)
    (tmp_path / "cut.caffemodel").write_bytes((DEMO / "models/segnet.caffemodel").read_bytes()[:-99])
    with pytest.raises(ZooError, match=r"cut\.caffemodel is truncated"):
        frontends.read_model(source)


def test_stem_or_caffemodel_path_resolves_both_files():
    stem = str(DEMO / "models/segnet")
    for model in (stem, f"{stem}.caffemodel"):
        assert ModelSource(model=model).list_files() == [f"{stem}.prototxt", f"{stem}.caffemodel"]
