import copy
import logging
import subprocess
import sys
import tempfile

import numpy as np
import onnx
import pandas as pd
import pytest

import zooquant
from support import DEMO, ROOT, Zoo, make_normal, parse_onnx_model
from zooquant import ZooError, progress
from zooquant.api import export
from zooquant.ir.files import to_model
from zooquant.workflow.fingerprints import find_code_files

PREPROCESS = {"channel_order": "rgb", "raw_scale": 1}
CALIBRATION, EVALUATION, CLASSES = (DEMO / "data" / name for name in ("calibration", "evaluation", "classes.txt"))
X = make_normal(24, 8)
PLUGIN = """
from zooquant import plugins

@plugins.converter("onnx", "Relu")
def convert(builder, x):
    return plugins.add_custom_op(builder, x, operation_name="scale")

@plugins.operator("scale")
def scale(x):
    return x * {factor}
"""


def save_model(path, text="(float[1,8] x) => (y) { h = MatMul(x, w)  y = Relu(h) }"):
    onnx.save(parse_onnx_model(text, w=make_normal(8, 4)), path)
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return zooquant.load_model(save_model(tmp_path_factory.mktemp("api") / "net.onnx"))


@pytest.fixture(scope="module")
def quantized(model):
    return zooquant.quantize_model(model, {"x": X}, method="minmax")


def test_figures_and_files_equal_the_workflows(tmp_path):
    entry = {
        "preprocess": PREPROCESS,
        "calibration": {"data": str(CALIBRATION)},
        "evaluation": {"data": str(EVALUATION), "labels": str(CLASSES), "samples": 20},
        "limits": {"min_sqnr_db": 60},
    }
    paths = {"float": DEMO / "models/classifier.onnx", "int8": DEMO / "models/classifier_int8.tflite"}
    entries = {name: entry | {"model": str(path)} for name, path in paths.items()}
    Zoo(tmp_path).run({"models": entries})
    rows, layers = zooquant.read_results(tmp_path), zooquant.read_results(tmp_path, "layers")
    assert len(rows) == 2
    for row in rows.itertuples():
        model = zooquant.load_model(paths[row.model], preprocess=PREPROCESS)
        quantized = zooquant.quantize_model(model, CALIBRATION)
        result = zooquant.compare_models(
            model, quantized, EVALUATION, labels=CLASSES, samples=20, limits=entry["limits"]
        )
        assert result.status == "fail"
        for name in ("target", "status", "message", "samples", "sqnr_db", "cosine", "quantized_score", "weight_bytes"):
            assert getattr(result, name) == getattr(row, name), name
        expected_layers = layers[layers.model == row.model].drop(columns="model").reset_index(drop=True)
        pd.testing.assert_frame_equal(result.layers.drop(columns="model"), expected_layers, check_dtype=False)
        files = zooquant.export_model(quantized, tmp_path / row.model, EVALUATION).files
        assert {"model.qdq.onnx", "golden.npz", "scales.json"} <= files.keys()
        for name, path in files.items():
            assert path.read_bytes() == (tmp_path / "results/models" / row.model / row.target / name).read_bytes(), name


def test_the_example_runs(tmp_path):
    process = subprocess.run(
        [sys.executable, ROOT / "examples/quickstart.py", tmp_path], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "status='pass'" in process.stdout and (tmp_path / "model.qdq.onnx").exists()


def test_the_package_imports_the_api_lazily():
    code = "import sys, zooquant; assert not {'numpy', 'zooquant.api'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT / "scripts", check=True)
    assert not [file for file in find_code_files("quantize") if file.parent == ROOT / "scripts/zooquant/api"]


def test_run_model_returns_real_values_or_stored_integers(model, quantized):
    expected = np.maximum(X @ make_normal(8, 4), 0)
    np.testing.assert_allclose(zooquant.run_model(model, {"x": X})["y"], expected, atol=1e-5)
    np.testing.assert_allclose(zooquant.run_model(model, {"x": X[:1]})["y"], expected[:1], atol=1e-5)
    actual, stored = (zooquant.run_model(quantized, X, dequantize=flag)["y"] for flag in (True, False))
    np.testing.assert_allclose(actual, expected, atol=0.1)
    assert stored.dtype == np.int8
    np.testing.assert_array_equal(quantized.scales["y"].dequantize(stored), actual)


@pytest.mark.parametrize(
    ("text", "shapes", "expected_shape"),
    [
        ("(float[4,8] x) => (y) { y = MatMul(x, w) }", {"x": (6, 8)}, (6, 4)),
        ("(float[1,8] x) => (y) { y = ReduceSum<keepdims=0>(x) }", {"x": (3, 8)}, (3,)),
        ("(float[2,8] x, float[8,3] z) => (y) { y = MatMul(x, z) }", {"x": (2, 8), "z": (8, 3)}, (2, 3)),
        ("(float[2,8] x, float[8,3] z) => (y) { y = MatMul(x, z) }", {"x": (5, 2, 8), "z": (5, 8, 3)}, (5, 2, 3)),
    ],
)
def test_run_model_joins_the_outputs_of_all_samples(tmp_path, text, shapes, expected_shape):
    model = zooquant.load_model(save_model(tmp_path / "net.onnx", text))
    outputs = zooquant.run_model(model, {name: make_normal(*shape) for name, shape in shapes.items()})
    assert outputs["y"].shape == expected_shape


def test_every_form_of_data_gives_the_same_scales(model, quantized, tmp_path):
    np.savez(tmp_path / "x.npz", x=X)
    for data in (X, np.split(X, 4), tmp_path / "x.npz", ({"x": batch} for batch in np.split(X, 3))):
        assert zooquant.quantize_model(model, data, method="minmax").scales == quantized.scales


def test_calls_change_no_argument_and_leave_no_temporary_file(model, tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    arguments = {"data": {"x": X.copy()}, "limits": {"min_sqnr_db": 50}, "evaluation": {"layer_samples": 4}}
    original_arguments, original_graph = copy.deepcopy(arguments), str(to_model(model.graph.clone()))
    quantized = zooquant.quantize_model(model, **arguments, target="onnx", precision="auto")
    assert "min_sqnr_db" not in (zooquant.compare_models(model, quantized, X, limits={"min_sqnr_db": 5}).message or "")
    assert "precision.yaml" in zooquant.export_model(quantized, tmp_path / "exported").files
    np.testing.assert_equal(arguments, original_arguments)
    assert quantized.config.limits.min_sqnr_db == 50
    assert str(to_model(model.graph.clone())) == original_graph
    assert not list((tmp_path / "tmp").iterdir())


def test_labels_may_be_an_array(model, quantized):
    labels = zooquant.run_model(model, X)["y"].argmax(1)
    result = zooquant.compare_models(model, quantized, X, labels=labels)
    assert (
        result.float_score == zooquant.compare_models(model, quantized, {"x": X, "labels": labels}).float_score == 100
    )
    assert result.worst_samples[0]["sample"].startswith("data[")


def test_models_with_different_plugins_share_a_process(tmp_path):
    models = {}
    for factor in (2, 3):
        (plugin := tmp_path / f"{factor}.py").write_text(PLUGIN.format(factor=factor))
        models[factor] = zooquant.load_model(save_model(tmp_path / "net.onnx"), plugins=[plugin])
    for factor, model in models.items():
        outputs = zooquant.run_model(zooquant.quantize_model(model, X, method="minmax"), X)
        np.testing.assert_allclose(outputs["y"], factor * X @ make_normal(8, 4), atol=0.5)


@pytest.mark.parametrize(("target", "name"), [("cv18xx", "cvitek/calibration_table"), ("dpico", "cfg/net.cfg")])
def test_export_runs_the_targets_steps(model, tmp_path, target, name):
    files = zooquant.export_model(zooquant.quantize_model(model, X, target, method="minmax"), tmp_path).files
    assert (tmp_path / name).is_file() and name.partition("/")[0] in files


def test_export_raises_if_verification_fails(model, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "run_backend_step", lambda step, request: {"verification_error": "'y' differs"})
    with pytest.raises(ZooError, match="'y' differs"):
        zooquant.export_model(zooquant.quantize_model(model, X, "cv18xx", method="minmax"), tmp_path)


def test_a_quantized_file_runs_without_calibration(quantized, tmp_path):
    reloaded = zooquant.load_model(zooquant.export_model(quantized, tmp_path).files["model.qdq.onnx"])
    expected = zooquant.run_model(quantized, X)["y"]
    np.testing.assert_allclose(zooquant.run_model(reloaded, X)["y"], expected, atol=1.01 * quantized.scales["y"].scale)
    assert zooquant.compare_models(reloaded, reloaded, X).target == "source"
    assert zooquant.quantize_model(reloaded, X, "tflite").scales["y"].scale == quantized.scales["y"].scale
    with pytest.raises(ZooError, match="already quantized"):
        zooquant.quantize_model(reloaded, X, "cv18xx")


@pytest.mark.parametrize("shows_progress", [True, False])
def test_progress_goes_to_stderr(model, capsys, monkeypatch, shows_progress):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    zooquant.run_model(model, X, progress=shows_progress)
    assert ("run_model: 1 of 24 samples" in capsys.readouterr().err) == shows_progress


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, q: zooquant.load_model("missing.onnx"), "missing.onnx: no such file"),
        (lambda m, q: zooquant.load_model("a.onnx", shape={}), "the nearest known one is 'shapes'"),
        (lambda m, q: zooquant.load_model("a.onnx", method="mse"), "it belongs to quantize_model"),
        (lambda m, q: zooquant.load_model("a.onnx", weights="a.bin"), "weights has no effect"),
        (lambda m, q: zooquant.quantize_model("a.onnx", X), "model: expected a Model, not str"),
        (lambda m, q: zooquant.quantize_model(m, X, calibration={}), "pass its keys as keywords of quantize_model"),
        (lambda m, q: zooquant.quantize_model(m), "needs calibration data"),
        (lambda m, q: zooquant.quantize_model(m, X, "tflit"), "unknown target 'tflit'"),
        (lambda m, q: zooquant.quantize_model(m, X, "source"), "not quantized"),
        (lambda m, q: zooquant.quantize_model(m, X, method="best"), "calibration.method: Input should be"),
        (lambda m, q: zooquant.quantize_model(m, X, percentile=99), "percentile has no effect"),
        (lambda m, q: zooquant.quantize_model(m, X, dpico={"compile_mode": 0}), "dpico has no effect"),
        (lambda m, q: zooquant.quantize_model(m, X[:, :5]), r"^data\[0\]: a sample has shape \[5\]"),
        (lambda m, q: zooquant.run_model(m, X, dequantize=False), "is a float model"),
        (lambda m, q: zooquant.compare_models(m, m, X), "is a float model"),
        (lambda m, q: zooquant.compare_models(m, q, X, labels=[1, 2]), "^labels: has 2 labels"),
        (lambda m, q: zooquant.compare_models(m, q, X, limits={"min_cos": 1}), "unknown key 'min_cos'"),
        (lambda m, q: zooquant.read_results("missing"), "run the workflow in missing first"),
    ],
)
def test_a_mistake_is_a_one_line_error(model, quantized, call, message):
    with pytest.raises(ZooError, match=message) as error:
        call(model, quantized)
    assert "\n" not in str(error.value)
