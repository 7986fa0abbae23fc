"""`convert` checks each of these against onnxruntime on the source, so tests assert only the form."""

import numpy as np
import onnx
import pytest

from support import compute_min_sqnr, convert_onnx_text, create_simulator, list_op_types, make_normal, parse_onnx_model
from zooquant import frontends
from zooquant.config.source import ModelSource
from zooquant.errors import ZooError
from zooquant.passes import simplify
from zooquant.passes.rewrite import RewritePass

NUMBERS = {
    "zero": 0.0,
    "half": 0.5,
    "one": 1.0,
    "two": 2.0,
    "three": 3.0,
    "six": 6.0,
    "root": 2**0.5,
    "slope": make_normal(4, 1, 1),
}
DECOMPOSITIONS = [
    ("s = Sigmoid(x) y = Mul(s, x)", ["Swish"]),
    ("a = Add(x, three) c = Clip(a, zero, six) m = Mul(x, c) y = Div(m, six)", ["HardSwish"]),
    ("a = Add(x, three) c = Clip(a, zero, six) m = Div(c, six) y = Mul(m, x)", ["HardSwish"]),
    ("d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)", ["Gelu"]),
    ("h = Mul(x, half) d = Div(x, root) e = Erf(d) a = Add(e, one) y = Mul(h, a)", ["Gelu"]),
    ("r = Relu(x) a = Abs(x) d = Sub(x, a) s = Mul(slope, d) h = Mul(s, half) y = Add(r, h)", ["PRelu"]),
    ("h = Mul(x, half) y = Max(x, h)", ["LeakyRelu"]),
    ("a = Add(x, two) c = Clip(a, zero, six) y = Mul(x, c)", ["Add", "Clip", "Mul"]),
]


@pytest.mark.parametrize(("body", "expected"), DECOMPOSITIONS)
def test_decomposed_activations_are_fused(body, expected):
    assert list_op_types(convert_onnx_text(f"(float[1,4,5,5] x) => (y) {{ {body} }}", **NUMBERS)) == expected


def test_an_activation_with_an_intermediate_output_is_not_fused():
    assert list_op_types(convert_onnx_text("(float[4] x) => (y, s) { s = Sigmoid(x) y = Mul(s, x) }")) == [
        "Sigmoid",
        "Mul",
    ]


def test_decomposed_layer_norm_is_fused():
    text = """(float[1,3,8] x) => (y) { m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) p = Pow(d, two) v = ReduceMean<axes=[-1]>(p)
        e = Add(v, eps) s = Sqrt(e) n = Div(d, s) a = Mul(n, g) y = Add(a, g) }"""
    assert list_op_types(convert_onnx_text(text, 12, two=2.0, eps=1e-5, g=make_normal(8))) == ["LayerNormalization"]


@pytest.mark.parametrize("layer", ["Conv<group=2>", "ConvTranspose<group=2>"])
@pytest.mark.parametrize("opset", [7, 11, 21, 23])
def test_batch_norm_folding_preserves_the_output_name(layer, opset):
    text = f"(float[1,4,5,5] x) => (y) {{ c = {layer}(x, w) n = BatchNormalization(c, g, g, g, v) y = Mul(n, s) }}"
    graph = convert_onnx_text(
        text, opset, w=make_normal(4, 2, 3, 3), g=make_normal(4), v=np.arange(1.0, 5), s=make_normal(4, 1, 1)
    )
    assert [(node.op_type, node.outputs[0].name) for node in graph] == [(layer.split("<")[0], "y")]


def test_shape_arithmetic_folds_and_a_dynamic_batch_is_one():
    text = "(float[N,4,5] x) => (y) { s = Shape(x) n = Gather(s, i) t = Concat<axis=0>(n, rest) y = Reshape(x, t) }"
    graph = convert_onnx_text(text, i=[0], rest=[-1])
    assert (list_op_types(graph), graph.outputs[0].shape) == (["Reshape"], [1, 20])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_upsample_keeps_its_coordinates(mode):
    text = f'(float[1,1,3,3] x) => (y) {{ y = Upsample<mode="{mode}", scales=[1.0,1.0,2.5,3.0]>(x) }}'
    assert list_op_types(convert_onnx_text(text, 7)) == ["Resize"]


def test_no_pooling_window_starts_in_the_padding():
    text = "(float[1,1,5] x) => (y) { y = MaxPool<kernel_shape=[3], strides=[3], pads=[1,1], ceil_mode=1>(x) }"
    assert convert_onnx_text(text).outputs[0].shape == [1, 1, 2]


def test_initializers_are_not_inputs():
    graph = convert_onnx_text("(float[2] w, float[2] x) => (y) { y = Add(x, w) }", w=[1.0, 2.0])
    assert [value.name for value in graph.inputs] == ["x"]


def test_a_subgraph_captures_outer_values():
    text = """(float[3] x) => (y) { r = Relu(x) s = ReduceSum<keepdims=0>(x) c = Greater(s, k)
        y = If(c) <then_branch = a () => (float[3] p) { p = Add(r, k) }, else_branch = b () => (float[3] q) { q = Neg(r) }> }"""
    assert list_op_types(convert_onnx_text(text, k=0.5))[-4:-1] == ["Add", "Neg", "Where"]


def test_every_unsupported_node_is_named():
    with pytest.raises(ZooError, match=r"model.onnx: unsupported: node 'a' \(Foo\).*node 'y' \(Bar\)"):
        convert_onnx_text("(float[2] x) => (y) { a = Foo(x) y = acme.Bar(a) }")


def test_dynamic_dimensions_require_shapes(tmp_path):
    onnx.save(
        parse_onnx_model("(float[N,3,H,W] x) => (y) { r = Relu(x) y = Neg(r) }"), path := str(tmp_path / "m.onnx")
    )
    with pytest.raises(ZooError, match=r"input 'x' is \[\?, 3, \?, \?\]"):
        frontends.read_model(ModelSource(model=path))
    with pytest.raises(ZooError, match="a table's shapes are NHWC"):
        frontends.read_model(ModelSource(model=path, listed_shapes=[(1, 3, 4, 5)]))
    (output,) = frontends.convert_model(
        ModelSource(model=path, shapes={"x": (1, 3, 4, 5)}, outputs=["r"])
    ).graph.outputs
    assert (output.name, output.shape) == ("r", [1, 3, 4, 5])


def test_a_wrong_rewrite_is_caught(monkeypatch):
    def replace_relu_with_abs(builder, node):
        return builder.op("Abs", node.inputs[0]) if node.op_type == "Relu" else None

    monkeypatch.setattr(frontends, "simplify", lambda graph: simplify(graph, [RewritePass(replace_relu_with_abs)]))
    with pytest.raises(ZooError, match="output 'y' differs from the source's"):
        convert_onnx_text("(float[9] x) => (y) { y = Relu(x) }")


def test_external_data_is_loaded_and_listed(tmp_path):
    model = parse_onnx_model("(float[1,300] x) => (y) { y = MatMul(x, w) }", w=make_normal(300, 4))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.weights")
    source = ModelSource(model=str(tmp_path / "m.onnx"))
    assert source.list_files() == [source.model, str(tmp_path / "m.weights")]
    assert list_op_types(frontends.convert_model(source, {"x": make_normal(1, 300)}).graph) == ["Gemm"]


@pytest.mark.parametrize("location", ["../m.weights", "{outside}/m.weights", "link"])
def test_external_data_outside_the_model_directory_is_rejected(tmp_path, location):
    model = parse_onnx_model("(float[1,300] x) => (y) { y = MatMul(x, w) }", w=make_normal(300, 4))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.weights")
    model.graph.initializer[0].external_data[0].value = location.format(outside=tmp_path)
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/link").symlink_to(tmp_path / "m.weights")
    (path := tmp_path / "inner/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ZooError, match="is outside the model's directory"):
        frontends.read_model(ModelSource(model=str(path)))


def test_download_cache_symlinks_are_followed(tmp_path):
    model = parse_onnx_model("(float[1,300] x) => (y) { y = MatMul(x, w) }", w=make_normal(300, 400))
    for directory in ("blobs", "snapshot"):
        (tmp_path / directory).mkdir()
    onnx.save(model, tmp_path / "blobs/m.onnx", save_as_external_data=True, location="m.weights")
    for name in ("m.onnx", "m.weights"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    source = ModelSource(model=str(tmp_path / "snapshot/m.onnx"))
    assert list_op_types(frontends.convert_model(source, {"x": make_normal(1, 300)}).graph) == ["Gemm"]


def test_an_if_on_a_static_shape_is_folded():
    text = """(float[1,3] x) => (y) { n = Size(x) c = Equal(n, three)
        y = If(c) <then_branch = a () => (float[1,3] p) { p = Relu(x) }, else_branch = b () => (float[1,3] p) { p = Neg(x) }> }"""
    graph = convert_onnx_text(text, three=3)
    assert (list_op_types(graph), graph.outputs[0].shape) == (["Relu", "Identity"], [1, 3])


@pytest.mark.parametrize(("kind", "dtype"), [("float16", "float16"), ("double", "float64")])
def test_other_precisions_are_quantized_like_float32(kind, dtype, tmp_path):
    model = parse_onnx_model(f"({kind}[1,3,8,8] x) => (y) {{ c = Conv(x, w) y = Relu(c) }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(make_normal(4, 3, 3, 3).astype(dtype), "w"))
    model.graph.output[0].type.tensor_type.elem_type = model.graph.input[0].type.tensor_type.elem_type
    onnx.save(model, tmp_path / "m.onnx")
    feeds = {"x": make_normal(1, 3, 8, 8).astype(dtype)}
    graph = frontends.convert_model(ModelSource(model=str(tmp_path / "m.onnx")), feeds).graph
    simulator = create_simulator(graph, "tflite", [feeds])
    assert [(step.layer.node.op_type, step.bits) for step in simulator.steps] == [
        ("Cast", None),
        ("Conv", 8),
        ("Cast", None),
    ]
    assert simulator(feeds)["y"].dtype == dtype
    assert compute_min_sqnr(graph, simulator, feeds) > 30


def test_operators_from_newer_opsets_are_decomposed():
    graph = convert_onnx_text("(float[1,2,5,4] x) => (y) { a = Attention(x, x, x) y = Swish(a) }", 24)
    assert [op_type for op_type in list_op_types(graph) if op_type in ("MatMul", "Softmax", "Swish")] == [
        "MatMul",
        "Softmax",
        "MatMul",
        "Swish",
    ]


def test_a_tensor_over_the_limit_is_refused():
    with pytest.raises(ZooError, match=r"node 'y_Expand' \(Expand\) has shape \[100000, 100000\], over the limit"):
        convert_onnx_text("(float[1] x) => (y) { y = Expand(x, s) }", s=[10**5, 10**5])


@pytest.mark.parametrize(("shape", "axis", "expected"), [([1, 2, 3], 2, 1), ([2, 3, 1, 1], 1, 1), ([1, 2, 3], 1, 3)])
def test_an_old_softmax_is_flattened_only_where_it_must_be(shape, axis, expected):
    graph = convert_onnx_text(f"(float{shape} x) => (y) {{ y = Softmax<axis={axis}>(x) }}", 11)
    assert len(list_op_types(graph)) == expected


def test_no_op_nodes_are_removed():
    text = (
        "(float[2] x) => (y) { a = Add(zero, x) m = Mul(a, one) w = Where(no, zero, m) b = Add(w, wide) y = Relu(b) }"
    )
    assert list_op_types(convert_onnx_text(text, zero=0.0, one=[1.0, 1.0], no=False, wide=np.zeros((3, 1)))) == [
        "Add",
        "Relu",
    ]


def test_a_random_operator_is_seeded():
    graph = convert_onnx_text("(float[50] x) => (y) { n = RandomNormalLike(x) y = Add(x, n) }", 15)
    feeds = {"x": make_normal(50)}
    assert compute_min_sqnr(graph, create_simulator(graph, "tflite", [feeds]), feeds) > 30


def test_a_one_ulp_float16_difference_is_tolerated(tmp_path):
    model = parse_onnx_model("(float[99999] x) => (y) { d = Div(x, three) y = Cast<to=10>(d) }", three=3.0)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    onnx.save(model, tmp_path / "m.onnx")
    graph = frontends.convert_model(ModelSource(model=str(tmp_path / "m.onnx")), {"x": make_normal(99999) + 100}).graph
    assert list_op_types(graph)[0] == "Mul"


def test_an_error_in_a_pass_keeps_its_type_and_names_the_pass():
    def reject_node(builder, node):
        raise ZooError("invalid node")

    with pytest.raises(ZooError, match=r"(?s)^invalid node.*RewritePass\(reject_node\)"):
        simplify(convert_onnx_text("(float[9] x) => (y) { y = Relu(x) }"), [RewritePass(reject_node)])
