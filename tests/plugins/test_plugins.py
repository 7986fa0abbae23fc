from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from support import (
    DEMO,
    ROOT,
    assert_matches,
    compute_min_sqnr,
    create_simulator,
    list_op_types,
    load_reference,
    make_normal,
    make_random_feeds,
    parse_onnx_model,
)
from zooquant import frontends
from zooquant.config.source import ModelSource
from zooquant.errors import ZooError
from zooquant.ir import plugin_files
from zooquant.ir.files import load_graph, save_graph
from zooquant.ir.runner import FloatRunner

LEAKY = (ROOT / "examples/plugins/leaky_relu.py").read_text()
BETWEEN = "(float[1,2,6,6] x) => (y) { a = Conv(x, w) b = LeakyRelu<alpha=0.25>(a) y = Conv(b, w) }"
HEADER = "import numpy as np\nfrom zooquant.plugins import *\n"


def convert(directory, plugin, text=BETWEEN, opset=21):
    model = parse_onnx_model(text, opset, w=-np.abs(make_normal(2, 2, 1, 1)))
    model.opset_import.append(onnx.helper.make_opsetid("acme", 1))
    onnx.save(model, directory / "model.onnx")
    (directory / "plugin.py").write_text(plugin)
    return frontends.convert_model(
        ModelSource(model=f"{directory}/model.onnx", plugins=[f"{directory}/plugin.py"])
    ).graph


def build_program(graph, target="tflite"):
    return create_simulator(graph, target, [{"x": make_normal(1, 2, 6, 6) + 1}])


def test_the_example_equals_the_built_in_operator_and_stays_with_its_model():
    model = str(DEMO / "models/detector.onnx")
    custom = frontends.convert_model(
        ModelSource(model=model, plugins=str(ROOT / "examples/plugins/leaky_relu.py"))
    ).graph
    plain = frontends.convert_model(ModelSource(model=model)).graph
    assert (
        list_op_types(custom)
        == [op.replace("LeakyRelu", "Custom") for op in list_op_types(plain)]
        != list_op_types(plain)
    )
    feeds = make_random_feeds(plain)
    for key, expected in FloatRunner(plain)(feeds).items():
        np.testing.assert_allclose(FloatRunner(custom)(feeds)[key], expected, atol=1e-4)


def test_the_example_on_a_published_yolo(test_data):
    model = test_data / "zoo/onnx/yolo_fastest_xl/yolo-fastest-xl-heads.onnx"
    graph = frontends.convert_model(
        ModelSource(model=str(model), plugins=str(ROOT / "examples/plugins/leaky_relu.py"))
    ).graph
    feeds, expected = load_reference(model.with_suffix(".ref.npz"))
    assert list_op_types(graph).count("Custom") == 55
    assert_matches(FloatRunner(graph)(feeds), expected, 1e-5)


def test_unpooling_equals_the_built_in_operator():
    model, feeds = str(DEMO / "models/segnet.prototxt"), {"data": make_normal(1, 3, 48, 48).clip(0, 1)}
    custom = frontends.convert_model(
        ModelSource(model=model, plugins=str(ROOT / "examples/plugins/unpooling.py"))
    ).graph
    assert_matches(
        FloatRunner(custom)(feeds), FloatRunner(frontends.convert_model(ModelSource(model=model)).graph)(feeds)
    )
    simulator = create_simulator(custom, "tflite", [feeds])
    assert [step.bits for step in simulator.steps if step.layer.node.op_type == "Custom"] == [8, 8, 8]
    assert compute_min_sqnr(custom, simulator, feeds) > 15


@pytest.mark.parametrize("target", ["tflite", "cv18xx"])
def test_threshold_overwrite(tmp_path, target):
    none, forward, backward = (
        build_program(convert(tmp_path, LEAKY.replace("backward", mode)), target).table.activations
        for mode in ("none", "forward", "backward")
    )
    assert none["a"].scale != none["b"].scale
    assert forward == none | {"b": none["a"]}
    assert backward == none | {"a": none["b"]}


@pytest.mark.parametrize(
    "edit, bits",
    [(("", ""), 8), (("tpu=True", "tpu=False"), None), (("do_quant=True", "do_quant=False"), None)],
)
def test_an_elementwise_operator_is_a_table_if_quantized_on_the_npu(tmp_path, edit, bits):
    graph = convert(tmp_path, LEAKY.replace("backward", "none").replace(*edit))
    simulator = build_program(graph)
    assert [step.bits for step in simulator.steps] == [8, bits, 8]
    assert compute_min_sqnr(graph, simulator, {"x": make_normal(1, 2, 6, 6) + 1}) > 30


@pytest.mark.parametrize("op_type, opset", [("acme.Halves", 21), ("Halves", 11)])
def test_a_new_operator_with_two_outputs_and_an_integer_kernel(tmp_path, op_type, opset):
    plugin = f"""{HEADER}
@operator("halves", shape=lambda x, swap: [(*x[:3], x[3] // 2)] * 2)
def halves(x, swap):
    assert swap is True
    return tuple(np.split(x, 2, 3)[::-1])

@integer_kernel("halves")
def in_integers(context, x, swap):
    real = halves(context.inputs[0].dequantize(x), swap)
    return tuple(np.rint(part / y.scale).astype(int) + y.zero_point for part, y in zip(real, context.outputs))

@converter("onnx", "Halves")
def convert(builder, x, swap):
    return add_custom_op(builder, x, operation_name="halves", param={{"swap": bool(swap)}}, do_quant=True)
"""
    text = f"(float[1,2,6,6] x) => (y, z) {{ y, h = {op_type}<swap=1>(x) z = Relu(h) }}"
    graph, feeds = convert(tmp_path, plugin, text, opset), {"x": make_normal(1, 2, 6, 6) + 1}
    np.testing.assert_array_equal(FloatRunner(graph)(feeds)["y"], feeds["x"][..., 3:])
    simulator = build_program(graph)
    assert simulator.steps[0].bits == 8 and compute_min_sqnr(graph, simulator, feeds) > 35


def test_two_models_with_one_operator_name_run_interleaved(tmp_path):
    text, feeds = "(float[2] x) => (y) { y = LeakyRelu<alpha=0.5>(x) }", {"x": np.float32([-2, 2])}
    plugins = [LEAKY.replace("backward", "none").replace("x < 0", condition) for condition in ("x < 0", "x > 0")]
    graphs = [convert(tmp_path, plugin, text) for plugin in plugins]
    programs = [create_simulator(graph, "tflite", [feeds]) for graph in graphs]
    for graph, simulator, expected in [*zip(graphs, programs, ([-1, 2], [-2, 1]), strict=True)] * 2:
        assert FloatRunner(graph)(feeds)["y"].tolist() == expected
        assert simulator.steps[0].bits == 8 and compute_min_sqnr(graph, simulator, feeds) > 35


def test_active_plugins_do_not_apply_to_another_thread(tmp_path):
    assert "Custom" in list_op_types(convert(tmp_path, LEAKY))
    with plugin_files.use_plugins([f"{tmp_path}/plugin.py"]), ThreadPoolExecutor(1) as executor:
        graph = executor.submit(frontends.convert_model, ModelSource(model=f"{tmp_path}/model.onnx")).result().graph
    assert list_op_types(graph) == ["Conv", "LeakyRelu", "Conv"]


def test_a_saved_graph_finds_its_plugin_but_a_model_file_runs_none(tmp_path):
    save_graph(convert(tmp_path, LEAKY), tmp_path / "saved.onnx")
    plugin_files.LOADED.clear()
    with pytest.raises(ZooError, match="needs the plugin"):
        frontends.read_model(ModelSource(model=f"{tmp_path}/saved.onnx"))
    graph = load_graph(tmp_path / "saved.onnx")
    assert FloatRunner(graph)(make_random_feeds(graph))["y"].any()


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("import numpy as np", "import numpy as", "line 3: SyntaxError"),
        ("import numpy as np", "import nonesuch", "line 3: ModuleNotFoundError"),
        ("import numpy as np", "raise SystemExit(0)", "line 3: SystemExit"),
        ("x * negative_slope", "x * slope", "line 10: NameError"),
        ("x, negative_slope)", "x, slope)", "line 8: TypeError"),
        ('"onnx"', '"onxx"', "line 13: unknown format"),
        ('"backward"', '"both"', "line 15: threshold_overwrite must be"),
        ('name="leaky_relu"', 'name="leaky"', "line 15: no plugin of this model defines 'leaky'"),
        ("negative_slope, x)", "negative_slope, x)[0]", "returned shapes"),
    ],
)
def test_an_error_names_the_plugin_and_its_line(tmp_path, old, new, message):
    with pytest.raises(ZooError, match=f"plugin.py.*{message}"):
        graph = convert(tmp_path, LEAKY.replace(old, new))
        FloatRunner(graph)(make_random_feeds(graph))


@pytest.mark.parametrize(
    "model, op_type",
    [
        ("tflite/resnet8_cifar10/pretrainedResnet.tflite", "SOFTMAX"),
        ("tflite/resnet8_cifar10/pretrainedResnet_quant.tflite", "SOFTMAX"),
        ("tensorflow/mobilenet_v1_025_224/frozen_graph.pb", "Softmax"),
        ("paddle/mtcnn_rnet/RNet.pdmodel", "scale"),
    ],
)
def test_every_front_end_supports_plugins(test_data, tmp_path, model, op_type):
    (tmp_path / "plugin.py").write_text(f"""{HEADER}
operator("seven")(lambda x: np.full_like(x, 7))
converter("{model.split("/")[0]}", "{op_type}")(lambda builder, x, *rest, **_: add_custom_op(builder, x, operation_name="seven"))
""")
    graph = frontends.convert_model(
        ModelSource(model=f"{test_data}/zoo/{model}", plugins=f"{tmp_path}/plugin.py")
    ).graph
    assert any((y == 7).all() for y in FloatRunner(graph)(make_random_feeds(graph)).values())
    assert "Custom" not in list_op_types(frontends.convert_model(ModelSource(model=f"{test_data}/zoo/{model}")).graph)
