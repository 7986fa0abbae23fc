import numpy as np
import pytest

from support import DEMO, ROOT, Zoo, convert_onnx_text, create_simulator, make_normal, make_random_feeds, write_samples
from zooquant import frontends
from zooquant.backends.cv18xx.export import write_cvitek
from zooquant.calibration.statistics import collect_statistics
from zooquant.config import tables
from zooquant.config.calibration import QuantizationSettings
from zooquant.config.preprocess import Preprocess
from zooquant.config.source import ModelSource
from zooquant.data.images import ImagePreprocessor
from zooquant.data.signature import Input
from zooquant.errors import ZooError
from zooquant.evaluation.expected import compute_mean_bias
from zooquant.ir.builder import Builder
from zooquant.ir.graph import create_graph
from zooquant.ir.vendor_names import make_vendor_names, match_names
from zooquant.quantization.pipeline import quantize_graph


def compute_bias_from_text(directory, text, **outputs):
    (directory / "model.ms.out").write_text(text)
    return compute_mean_bias(f"{directory}/model.ms.out", {key: np.float32(values) for key, values in outputs.items()})


def test_mean_bias_counts_only_differing_values(tmp_path):
    assert compute_bias_from_text(tmp_path, "y 2 1 4\n1 2 0 4\n", y=[[1, 2.2, 0.001, 4]]) == pytest.approx(5.05, 1e-4)
    assert compute_bias_from_text(tmp_path, "y 3 2 1 1\r\n1 2\r\n\r\nn 0\r\n7", y=[1, 3], n=7) == 25
    assert compute_bias_from_text(tmp_path, "y 4 1 1 3 2\n1 4 2 5 3 6", y=[[[[1, 2, 3]], [[4, 5, 6]]]]) == 0


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "the model's outputs are"),
        ("z 1 2\n1 2", "the model's outputs are"),
        ("y 1 2\n1", "as many values"),
        ("y 1 -2\n1 2", "as many values"),
        ("y 1 3\n1 2 3", "has shape"),
        ("y 1 2\n1 nan", "NaN"),
    ],
)
def test_bad_expected_outputs(tmp_path, text, message):
    with pytest.raises(ZooError, match=message):
        compute_bias_from_text(tmp_path, text, y=[1, 2])


def test_any_tensor_name_is_valid_and_distinct():
    builder, names = Builder(create_graph()), ["a b", "a_b", "a\tb", '#"x\\', "été", "a_b_Relu"]
    x = builder.add_input("block/conv:0", "float32", [2])
    for key in names:
        x = builder.assign_name(builder.op("Relu", x), key)
    written = make_vendor_names(builder.graph)
    assert len(set(written.values())) == 7 and not set("".join(written.values())) & set(' \t#"\\é')
    assert match_names(builder.graph, written.values()) == written


def test_a_model_outside_the_dialect_keeps_its_tables(tmp_path):
    graph = convert_onnx_text("(float[1,4] x) => (y) { s = Sin(x) y = Relu(s) }")
    simulator = create_simulator(graph, "cv18xx", [make_random_feeds(graph)])
    assert "(Sin)" in write_cvitek(simulator.model, tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {"calibration_table", "qtable"}


def preprocess_array(image, shape, **settings):
    preprocessor = ImagePreprocessor(Input(name="x", dtype="float32", shape=shape), Preprocess(**settings))
    return preprocessor.get_normalization().apply(preprocessor.from_array(image, None)[0])


IMAGE = np.random.default_rng(0).integers(0, 256, (8, 6, 3), np.uint8)


def test_a_mean_image_is_cropped_with_the_image(tmp_path):
    np.save(tmp_path / "mean.npy", mean := make_normal(3, 8, 6))
    actual = preprocess_array(
        IMAGE, (1, 3, 5, 2), channel_order="bgr", resize_dims="8,6", mean_file=f"{tmp_path}/mean.npy"
    )
    np.testing.assert_array_equal(actual, (IMAGE[..., ::-1].transpose(2, 0, 1) - mean)[:, 2:7, 2:4])
    with pytest.raises(ZooError, match="does not cover"):
        preprocess_array(IMAGE, (1, 3, 9, 6), channel_order="bgr", mean_file=f"{tmp_path}/mean.npy")


def test_swapping_height_and_width():
    actual = preprocess_array(IMAGE, (1, 3, 6, 8), pixel_format="RGB_PACKED", swap_height_width=True)
    np.testing.assert_array_equal(actual, IMAGE.transpose(2, 1, 0))


def test_yuv420_subsamples_chroma():
    red_and_blue = np.uint8([[[200, 0, 0], [0, 0, 200]]] * 2)
    actual = preprocess_array(red_and_blue, (1, 3, 2, 2), channel_order="rgb", pixel_format="YUV_NV12")
    assert np.abs(actual[:, 0, 0] - [200, 0, 0]).max() <= 3 and actual[0, 0, 1] > 150 and actual[2, 0, 1] == 0


@pytest.mark.parametrize(
    "settings", [{"pixel_format": "RGB_PLANAR", "channel_order": "bgr"}, {"scale": 0.5, "raw_scale": 1}]
)
def test_contradictory_settings_are_refused(settings):
    with pytest.raises(ZooError, match=r"contradicts|either"):
        Preprocess.parse(settings, "preprocess")


def test_workflow_exports_and_checks_external_results(tmp_path):
    zoo, plugin = Zoo(tmp_path), tmp_path / "plugin.py"
    plugin.write_text((ROOT / "examples/plugins/leaky_relu.py").read_text())
    defaults = {
        "model": str(DEMO / "models/detector.onnx"),
        "preprocess": {"channel_order": "rgb", "raw_scale": 1},
        "calibration": {"data": str(DEMO / "data/calibration"), "samples": 2, "method": "minmax"},
        "targets": ["cv18xx"],
    }
    models = {"plain": {}, "custom": {"plugins": ["plugin.py"]}}
    assert zoo.run({"defaults": defaults, "models": models}).returncode == 0
    written = tmp_path / "results/models/plain/cv18xx"
    assert '"top.LeakyRelu"' in (written / "cvitek/model.mlir").read_text()
    assert (written / "cvitek/frame.bin").stat().st_size == 48 * 48 * 3

    plugin.write_text(plugin.read_text().replace("x * negative_slope", "x * slope"))
    dump, head = dict(np.load(written / "golden.npz")), np.load(written.parent / "float/golden.npz")["head"]
    dump["leaky_relu_1"].flat[0] ^= 1
    np.savez(tmp_path / "board.npz", **dump)
    (tmp_path / "head.ms.out").write_text(f"head 4 1 9 6 6\n{' '.join(map(str, head.flat))}\n")
    models["plain"] = {"dumps": {"cv18xx": "board.npz"}, "expected": "head.ms.out"}
    run, rows = zoo.run({"defaults": defaults, "models": models}), zoo.read_accuracy().droplevel("target")
    assert {job for job in run.jobs if job.startswith("plain/")} == {"plain/cv18xx/compare"}
    assert rows.status["custom"] == "error" and "plugin.py, line 10: NameError" in rows.message["custom"]
    assert rows.status["plain"] == "fail" and "'leaky_relu_1' differs in 1 of" in rows.message["plain"]
    assert rows.mean_bias["plain"] > 0.5


def test_mask_values_are_clipped_before_softmax(tmp_path):
    graph = convert_onnx_text("(float[1,3] x) => (y) { m = Add(x, mask) y = Softmax(m) }", mask=[[0, 0, -np.inf]])
    simulator = create_simulator(graph, "cv18xx-bf16", [make_random_feeds(graph)])
    write_cvitek(simulator.model, tmp_path)
    lines, (mask,) = (tmp_path / "model.mlir").read_text().splitlines(), np.load(tmp_path / "weights.npz").values()
    assert '"top.Clip"' in lines[-5] and "min = -8.192" in lines[-5] and '"top.Softmax"' in lines[-4]
    assert np.isfinite(mask).all() and simulator(make_random_feeds(graph))["y"][0, 2] == 0


def test_the_written_files_alone_give_the_simulated_integers(tmp_path):
    """The compiler sees only float weights and thresholds, including those from reconstruction."""
    graph = frontends.convert_model(ModelSource(model=str(DEMO / "models/classifier.onnx"))).graph
    feeds = [make_random_feeds(graph, seed) for seed in range(32)]
    simulator = create_simulator(graph, "cv18xx", feeds, "auto")
    write_cvitek(simulator.model, tmp_path)
    samples, method = write_samples(feeds[:1], tmp_path), QuantizationSettings(table=f"{tmp_path}/calibration_table")
    compiled = quantize_graph(
        simulator.graph, collect_statistics(simulator.graph, samples.iter_batches()), samples, method, simulator.target
    ).table
    assert compiled.activations == simulator.table.activations
    for key, constant in simulator.table.constants.items():
        np.testing.assert_array_equal(compiled.constants[key].values, constant.values)


def test_a_table_line_gets_its_expected_outputs_and_limit():
    keys = tables.parse_model_keys(tables.ModelTable(file="models.cfg", expected="output"), "net.onnx;1 12.5")
    assert (keys["expected"], keys["limits"]) == ("output/net.onnx.ms.out", {"max_mean_bias": 12.5})
