"""Known failure modes of other quantizers, tested on every built-in target."""

import tracemalloc
from itertools import pairwise

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from support import (
    compute_min_sqnr,
    convert_onnx_text,
    create_simulator,
    make_normal,
    make_random_feeds,
    parse_onnx_model,
    run_dequantized,
    write_samples,
)
from zooquant import frontends
from zooquant.backends.onnx.qdq import build_qdq_model
from zooquant.calibration.statistics import collect_statistics
from zooquant.config.dataset import Dataset
from zooquant.config.source import ModelSource
from zooquant.data.reader import DatasetReader
from zooquant.data.samples import Batch
from zooquant.data.transpose import transpose_dataset
from zooquant.evaluation.golden import write_golden
from zooquant.ir.files import load_graph, save_graph
from zooquant.ir.runner import FloatRunner
from zooquant.ir.session import open_session
from zooquant.targets import BUILT_IN, load_target

X = "(float[1,4,7,7] x) => (y) "
CONV = X + "{ y = Conv(x, w, b) }"


@pytest.fixture(params=sorted(path.stem for path in BUILT_IN.glob("*/*.yaml")))
def target(request):
    return load_target(request.param)


def run_both_models(graph, target, feeds=None, method="minmax"):
    """The float and the simulated outputs."""
    feeds = feeds or make_random_feeds(graph)
    simulator = create_simulator(graph, target, [feeds], method)
    assert all(0 < quant.scale < np.inf for quant in simulator.table.activations.values())
    return FloatRunner(graph)(feeds), run_dequantized(simulator, feeds)


def assert_near(graph, target, feeds=None):
    """Checks every element, since a whole-tensor metric would hide local errors."""
    expected, actual = run_both_models(graph, target, feeds)
    tolerance = 0.03 if target.weights.bits == 8 else 0.2
    for key in expected:
        np.testing.assert_allclose(
            actual[key], expected[key], rtol=0, atol=tolerance * np.abs(expected[key]).max(), strict=True
        )


@pytest.mark.parametrize("size", [0, 1e-7])
@pytest.mark.parametrize("layer", ["Conv", "ConvTranspose", "Gemm<transB=1>"])
def test_near_zero_weights_give_their_bias(target, layer, size):
    dims = [] if "Gemm" in layer else [3, 3]
    text = f"(float{[1, 2, *dims]} x) => (y) {{ y = {layer}(x, w, b) }}"
    for sizes in ([size, 1], [size, size]):
        w = make_normal(2, 2, *dims) * np.float32(sizes).reshape(2, 1, *[1] * len(dims))
        expected, actual = run_both_models(
            convert_onnx_text(text, w=w.swapaxes(0, 1) if "Transpose" in layer else w, b=[5.0, -5.0]), target
        )
        np.testing.assert_allclose(actual["y"][0, 0], 5, atol=np.abs(expected["y"]).max() / 100)


@pytest.mark.parametrize("method", ["minmax", "percentile", "mse", "kl"])
def test_an_activation_of_zeros(target, method):
    text = X + "{ a = Conv(x, w, low) r = Relu(a) s = Add(r, r) y = Conv(s, w, b) }"
    graph = convert_onnx_text(text, w=make_normal(4, 4, 1, 1), low=[-99.0] * 4, b=[0.001, -0.002, 0.003, 0.004])
    expected, actual = run_both_models(graph, target, method=method)
    np.testing.assert_allclose(actual["y"], expected["y"], atol=1e-4)


def test_shared_constants(target):
    text = "(float[1,4,7,7] x, float[1,4,7,7] big) => (y, z) { y = Conv(x, w, b) z = Conv(big, w, b) }"
    feeds = {"x": make_normal(1, 4, 7, 7), "big": 10 * make_normal(1, 4, 7, 7)}
    assert_near(convert_onnx_text(text, w=make_normal(2, 4, 3, 3), b=[19.0, -19.0]), target, feeds)


def test_values_that_are_not_finite_set_no_range_and_are_counted(target):
    graph = convert_onnx_text(
        X + "{ l = Log(x) padded = Less(x, zero) w = Where(padded, zero, l) y = Add(w, w) }", zero=0.0
    )
    feeds = {"x": np.linspace(-2, 2, 196, dtype="f").round().reshape(1, 4, 7, 7) + np.float32(0.5)}
    simulator = create_simulator(graph, target, [feeds])
    assert any(note.startswith(f"{(feeds['x'] < 0).sum()} NaN") for note in simulator.table.notes)
    assert compute_min_sqnr(graph, simulator, feeds) > 25


def test_an_outlier_sample_is_named_and_sets_no_range(target):
    graph = convert_onnx_text(CONV, w=make_normal(2, 4, 3, 3), b=[0.0, 0.0])
    feeds = [make_random_feeds(graph, seed) for seed in range(9)]
    simulator = create_simulator(graph, target, [*feeds[:4], {"x": np.abs(feeds[0]["x"]) * 80}, *feeds[4:]], "auto")
    assert any("samples.npz[4]" in note for note in simulator.table.notes)
    assert compute_min_sqnr(graph, simulator, feeds[1]) > (30 if target.weights.bits == 8 else 15)


@pytest.mark.parametrize("layer", ["Conv(x, w)", "ConvTranspose(x, w)", "Add(x, x)", "Mul(x, k)", "MatMul(x, m)", "AveragePool<kernel_shape=[2,2]>(x)"])  # fmt: skip
@pytest.mark.parametrize(("clamp", "high"), [("Relu(a)", np.inf), ("Clip(a, zero, one)", 1)])
def test_a_fused_clamp_is_preserved(target, layer, clamp, high):
    graph = convert_onnx_text(
        X + f"{{ a = {layer} y = {clamp} }}", w=make_normal(4, 4, 1, 1), m=make_normal(7, 7), k=-2.0, zero=0.0, one=1.0
    )
    actual = run_both_models(graph, target)[1]["y"]
    assert actual.min() == 0
    assert 0.5 < actual.max() <= high * 1.01


@pytest.mark.parametrize("group", [1, 2, 4])
def test_transposed_convolutions_scale_their_output_channels(target, group):
    """Tiny weights of one output channel must not be rounded away by another's large ones."""
    sizes = np.resize(np.float32([1, 0.001]), 8).reshape(group, 1, 8 // group, 1, 1)
    w = (make_normal(group, 4 // group, 8 // group, 3, 3) * sizes).reshape(4, 8 // group, 3, 3)
    graph = convert_onnx_text(X + f"{{ y = ConvTranspose<group={group}, strides=[2,2]>(x, w) }}", w=w)
    assert_near(graph, target)
    simulator = create_simulator(graph, target, [make_random_feeds(graph)])
    for (_, input_index), constant in simulator.table.constants.items():
        if input_index == 1 and constant.scale.size > 1:
            assert (constant.scale[::2] > 100 * constant.scale[1::2]).all()


@pytest.mark.parametrize("shape", [(), (1,), (5,), (1, 5), (3, 1), (3, 5)])
@pytest.mark.parametrize("settings", ["alpha=1.0", "alpha=0.25, beta=-3.0", "transA=1, transB=1, beta=0.0"])
def test_gemm_biases(target, shape, settings):
    text = f"(float[3,3] x) => (y) {{ y = Gemm<{settings}>(x, w, b) }}"
    assert_near(
        convert_onnx_text(
            text, w=make_normal(5, 3) if "transB" in settings else make_normal(3, 5), b=make_normal(*shape) + 2
        ),
        target,
    )


@pytest.mark.parametrize("operator", ["Softmax", "Sigmoid", "Tanh"])
def test_outputs_near_one_saturate(target, operator):
    graph = convert_onnx_text(f"(float[1,3] x) => (y) {{ y = {operator}(x) }}")
    simulator = create_simulator(graph, target, [{"x": np.float32([[7, -7, -7]])}])
    for size in (7, 30, 1e9):
        assert 0.98 < run_dequantized(simulator, {"x": np.float32([[size, -size, -size]])})["y"][0, 0] < 1.01


@pytest.mark.parametrize(
    ("pool", "expected"),
    [
        ("MaxPool<kernel_shape=[1,3], strides=[1,3], pads=[0,1,0,1], ceil_mode=1>", [-4, -1]),
        ("AveragePool<kernel_shape=[1,3], strides=[1,3], pads=[0,1,0,1], ceil_mode=1>", [-4.5, -2]),
        (
            "AveragePool<kernel_shape=[1,3], strides=[1,2], pads=[0,1,0,0], ceil_mode=1, count_include_pad=1>",
            [-3, -3, -1.5],
        ),
    ],
)
def test_pools_with_ceil_mode(target, pool, expected):
    graph = convert_onnx_text(f"(float[1,1,1,5] x) => (y) {{ y = {pool}(x) }}")
    actual = run_both_models(graph, target, {"x": np.arange(-5, 0, dtype="f").reshape(1, 1, 1, 5)})[1]["y"]
    np.testing.assert_allclose(actual.ravel(), expected, atol=0.06)


@pytest.mark.parametrize("padding", ["pads=[3,3,3,1]", 'auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"'])
@pytest.mark.parametrize("layer", ["Conv<{}>(x, w)", "Conv<group=4, {}>(x, d)", "MaxPool<{}>(x)", "AveragePool<count_include_pad=1, {}>(x)"])  # fmt: skip
def test_uneven_padding_is_real_zero(target, layer, padding):
    text = X + "{ y = " + layer.format(f"kernel_shape=[4,4], strides=[2,2], {padding}") + " }"
    graph = convert_onnx_text(text, w=make_normal(2, 4, 4, 4) + 1, d=make_normal(4, 1, 4, 4) + 1)
    assert_near(graph, target, {"x": make_normal(1, 4, 7, 7) - 5})


@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
def test_resizing_follows_its_modes(target, coordinates):
    nearest = (f'nearest_mode="{mode}"' for mode in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"))
    modes = ['mode="linear"', 'mode="cubic"', *nearest]
    nodes = (
        f'y{index} = Resize<{mode}, coordinate_transformation_mode="{coordinates}">(x, , , s)'
        for index, mode in enumerate(modes)
    )
    assert_near(
        convert_onnx_text(f"(float[1,2,4,7] x) => (y0,y1,y2,y3,y4,y5) {{ {' '.join(nodes)} }}", s=[1, 2, 10, 4]), target
    )


def test_weights_among_the_inputs_give_the_same_ir():
    weights = {"w": make_normal(2, 4, 3, 3), "b": [1.0, 2.0]}
    listed = convert_onnx_text(CONV.replace("x)", "x, float[2,4,3,3] w, float[2] b)", 1), **weights)
    assert ir.to_proto(listed) == ir.to_proto(convert_onnx_text(CONV, **weights))


@pytest.mark.parametrize(("batch", "size"), [("4", 4), ("N", 1)])
def test_a_fixed_batch_counts_each_sample_once(batch, size, tmp_path):
    text = f"(float[{batch},2,3] x) => (y) {{ y = Reshape(x, s) }}"
    onnx.save(parse_onnx_model(text, s=[size, 6]), tmp_path / "m.onnx")
    source = ModelSource(model=str(tmp_path / "m.onnx"))
    imported = frontends.convert_model(source)
    np.save(tmp_path / "x.npy", make_normal(7, 2, 3))
    reader = DatasetReader(Dataset(data=str(tmp_path / "x.npy")), None, frontends.get_signature(imported, source))
    statistics = collect_statistics(imported.graph, transpose_dataset(reader, tmp_path / "samples").iter_batches())
    assert (statistics.sample_count, statistics.histograms["y"].counts.sum()) == (7, 42)


def test_unusual_tensor_names_stay_distinct(target, tmp_path):
    names = [
        "block/conv:0",
        "..",
        "a b",
        "n" * 300,
        "Case",
        "case",
        "file",
        "/x/../y",
        "a\nb",
        "é",
        "w_quantized",
        "case.npy",
    ]
    model = parse_onnx_model("(float[1,2] t0) => (t1) { t1 = Neg(t0) }", w=make_normal(2, 2))
    del model.graph.node[:]
    model.graph.node.extend(onnx.helper.make_node("MatMul", [a, "w"], [b], "same") for a, b in pairwise(names))  # fmt: skip
    model.graph.input[0].name, model.graph.output[0].name = names[0], names[-1]
    onnx.save(model, tmp_path / "m.onnx")
    feeds = {names[0]: make_normal(1, 2)}
    save_graph(frontends.convert_model(ModelSource(model=str(tmp_path / "m.onnx")), feeds).graph, tmp_path / "ir.onnx")
    simulator = create_simulator(load_graph(tmp_path / "ir.onnx"), target, [feeds])
    stored = simulator(feeds, keep_all=True)
    write_golden(simulator.graph, lambda _: stored, write_samples([feeds], tmp_path), tmp_path / "golden.npz")
    with np.load(tmp_path / "golden.npz") as golden:
        assert set(golden) >= set(names)
        np.testing.assert_equal({key: golden[key] for key in names[:-1]}, {key: stored[key] for key in names[:-1]})
    session = open_session(ir.to_proto(build_qdq_model(simulator.model)).SerializeToString())
    assert session.run(names[-1:], feeds)[0].shape == (1, 2)


def test_calibration_memory_does_not_grow_with_the_samples(tmp_path):
    graph, peaks = convert_onnx_text("(float[1,4096] x) => (y) { y = Neg(x) }"), []
    for count in (2, 4, 400):  # the first run includes one-time allocations
        samples = write_samples([make_random_feeds(graph)] * count, tmp_path)
        tracemalloc.start()
        collect_statistics(graph, samples.iter_batches())
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 400 * 4096 * 4 / 20


def test_one_bin_counts_past_24_bits():
    graph = convert_onnx_text(f"(float[{2**20 + 1}] x) => (y) {{ y = Neg(x) }}")
    batches = [Batch({"x": np.ones(2**20 + 1, "f")}, [None], 1)] * 17
    assert collect_statistics(graph, batches).histograms["y"].counts.tolist() == [17 * (2**20 + 1)]
