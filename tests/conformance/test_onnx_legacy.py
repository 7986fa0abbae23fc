"""Models that onnxruntime runs, but that ONNX's inliner or version converter would reject or change."""

import numpy as np
import onnx
import pytest

from support import make_normal, parse_onnx_model
from zooquant import frontends
from zooquant.config.source import ModelSource
from zooquant.errors import ZooError
from zooquant.ir.runner import FloatRunner
from zooquant.ir.session import open_session

X = make_normal(2, 4, 7, 9)
CONSTANTS = {
    "row": make_normal(9),
    "plane": make_normal(7, 9),
    "pair": [0.5, -2.0],
    "down": [1, 1, 0.6, 0.75],
    "mixed": [1, 1, 0.6, 1.7],
    "up": [1, 1, 1.5, 1.7],
    "starts": [1, 1],
    "ends": [2, -1],
}


def convert_model(model, directory):
    onnx.save(model, directory / "model.onnx")
    return frontends.convert_model(ModelSource(model=str(directory / "model.onnx")), {"x": X}).graph


def make_model(body, opset):
    return parse_onnx_model(f"(float[2,4,7,9] x) => (y) {{ {body} }}", opset, **CONSTANTS)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        *((opset, "y = SimplifiedLayerNormalization <epsilon = 0.1> (x, row)") for opset in (11, 17, 21, 23)),
        (14, "y = SimplifiedLayerNormalization <axis = 2> (x, plane)"),
        (14, "n, s = SimplifiedLayerNormalization <axis = -2, stash_type = 1> (x, plane) y = Add(n, s)"),
        (14, "y = LayerNormalization <epsilon = 0.1> (x, row, row)"),
        (11, "n = LayerNormalization <axis = 2> (x, plane) y = Softmax <axis = 2> (n)"),
        (18, "y = GroupNormalization <num_groups = 2, epsilon = 0.1> (x, pair, pair)"),
        *((10, f"y = Resize(x, {scales})") for scales in ("down", "mixed", "up")),
        (10, 'y = Resize <mode = "linear"> (x, mixed)'),
        (10, "s = Mul(mixed, up) y = Resize(x, s)"),
        (9, "y = Upsample(x, up)"),
        (9, "y = ThresholdedRelu <alpha = 0.3> (x)"),
        (9, "a = Affine <alpha = 2.0, beta = 1.0> (x) y = Scale <scale = 3.0> (a)"),
        (9, "a = ScaledTanh <alpha = 2.0, beta = 0.5> (x) y = ParametricSoftplus <alpha = 3.0, beta = 0.2> (a)"),
        (8, "y = ImageScaler <scale = 0.5, bias = [1.0, 2.0, 3.0, 4.0]> (x)"),
        (8, "y = Crop <border = [1, 2, 0, 1]> (x)"),
        (8, "y = Crop <border = [1, 2, 0, 0], scale = [3, 4]> (x)"),
        (9, "y = DynamicSlice(x, starts, ends)"),
        (8, "y = MeanVarianceNormalization(x)"),
        (8, "y = MeanVarianceNormalization <across_channels = 1, normalize_variance = 0> (x)"),
    ],
)
def test_legacy_operators_match_onnxruntime(opset, body, tmp_path):
    model = make_model(body, opset)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    (expected,) = open_session(model.SerializeToString(), optimize=False).run(None, {"x": X})
    graph = convert_model(model, tmp_path)
    np.testing.assert_allclose(FloatRunner(graph)({"x": X})["y"], expected, atol=2e-5)
    assert tuple(graph.outputs[0].shape) == expected.shape


def test_computed_scales_that_only_enlarge_give_one_resize(tmp_path):
    graph = convert_model(make_model("s = Mul(up, up) y = Resize(x, s)", 10), tmp_path)
    assert [node.op_type for node in graph] == ["Resize"]


def add_functions(model, opset, *definitions):
    header = f'<domain: "local", opset_import: ["": {opset}, "local": 1]>'
    model.functions.extend(onnx.parser.parse_function(header + text) for text in definitions)
    model.opset_import.add(domain="local", version=1)
    return model


@pytest.mark.parametrize("opset", [17, 21, 23])
@pytest.mark.parametrize(
    ("call", "slope"),
    [("Leaky", 0.5), ("Leaky <slope = 0.25>", 0.25), ("Forward", 0.5), ("Forward <s = 0.125>", 0.125), ("Own", 0.75)],
)
def test_local_functions_keep_their_default_attributes(opset, call, slope, tmp_path):
    model = add_functions(
        make_model(f"y = local.{call} (x)", opset),
        opset,
        "Leaky <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }",
        "Forward <s> (a) => (b) { b = local.Leaky <slope: float = @s> (a) }",
        "Own <s: float = 0.75> (a) => (b) { b = local.Forward <s: float = @s> (a) }",
    )
    np.testing.assert_allclose(FloatRunner(convert_model(model, tmp_path))({"x": X})["y"], np.maximum(X, X * slope))


def test_a_function_may_import_another_opset_if_its_operators_are_unchanged(tmp_path):
    model = add_functions(make_model("y = local.F(x)", 18), 17, "F (a) => (b) { b = Relu(a) }")
    np.testing.assert_equal(FloatRunner(convert_model(model, tmp_path))({"x": X})["y"], np.maximum(X, 0))
    model = add_functions(make_model("y = local.F(x)", 18), 11, "F (a) => (b) { b = Softmax(a) }")
    with pytest.raises(ZooError, match="opset 11, where Softmax is defined differently"):
        convert_model(model, tmp_path)


def test_recursive_functions_are_refused(tmp_path):
    model = add_functions(make_model("y = local.F(x)", 21), 21, "F (a) => (b) { b = local.F(a) }")
    with pytest.raises(ZooError, match="recursively"):
        convert_model(model, tmp_path)
