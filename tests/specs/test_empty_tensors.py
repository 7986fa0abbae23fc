"""Data-dependent shapes, including zero rows, through calibration and every integer kernel."""

import numpy as np
import pytest

from support import convert_onnx_text, create_simulator, make_normal, run_dequantized, write_samples
from zooquant.config.evaluation import Scoring
from zooquant.config.limits import Limits
from zooquant.data.signature import Signature
from zooquant.errors import ZooError
from zooquant.evaluation.outputs import compare_outputs
from zooquant.ir.runner import FloatRunner
from zooquant.metrics.limits import find_violations
from zooquant.metrics.tensors import Difference

CONSTANTS = {
    "zero": np.float32(0), "w": make_normal(4, 4, 3, 3), "depthwise": make_normal(4, 1, 3, 3), "matrix": make_normal(5, 64),
    "bias": make_normal(5), "square": make_normal(4, 4), "slope": make_normal(4, 1, 1), "rows": [-1, 64], "one": [1], "three": [3],
    "inner": [2, 3], "first": [0], "pads": [0, 0, 1, 1, 0, 0, 1, 1], "repeats": [1, 1, 2, 1],
    "doubled": [1.0, 1, 2, 2], "ones": np.ones(4), "wider": [1, 1, 1, 1, 1],
}  # fmt: skip
BODIES = [
    "y = Conv<pads = [1, 1, 1, 1]>(r, w)",
    "c = Conv<group = 4>(r, depthwise) y = Relu(c)",
    "y = ConvTranspose<strides = [2, 2]>(r, w)",
    "f = Reshape(r, rows) y = Gemm<transB = 1>(f, matrix, bias)",
    "y = MatMul(r, square)",
    "y = MatMul(r, r)",
    "s = Sigmoid(r) a = Add(r, s) b = Sub(a, slope) y = Mul(b, r)",
    "s = Tanh(r) a = Max(r, s) y = Min(a, r)",
    "y = PRelu(r, slope)",
    "y = MaxPool<kernel_shape = [2, 2]>(r)",
    "y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(r)",
    "a = GlobalAveragePool(r) m = GlobalMaxPool(r) y = Concat<axis = 1>(a, m)",
    "a = ReduceMean(r, inner) b = ReduceSum(r, inner) c = ReduceMax(r, inner) y = Concat<axis = 0>(a, b, c)",
    "y = ReduceSum(r, first)",
    "y = Softmax<axis = 1>(r)",
    "y = Softmax<axis = 0>(r)",
    "y = LayerNormalization(r, ones)",
    'y = Resize<mode = "linear">(r, , doubled)',
    "y = Resize(r, , doubled)",
    "p = Pad(r, pads) t = Tile(p, repeats) s = Slice(t, one, three, three) y = Transpose<perm = [3, 0, 2, 1]>(s)",
    "d = DepthToSpace<blocksize = 2>(r) s = SpaceToDepth<blocksize = 2>(d) y = Flatten(s)",
    "a, b = Split<axis = 1, num_outputs = 2>(r) g = Gather<axis = 1>(a, one) e = Expand(g, wider) y = Add(e, b)",
    "y = Concat<axis = 0>(r, x)",
]


def make_feeds(row_count, seed=0):
    return {"x": make_normal(3, 4, 4, 4, seed=seed), "k": np.where(np.arange(3) < row_count, 1, -1).astype(np.float32)}


def build_compress_graph(body):
    header = "(float[3,4,4,4] x, float[3] k) => (y)"
    return convert_onnx_text(
        f"{header} {{ keep = Greater(k, zero) r = Compress<axis = 0>(x, keep) {body} }}", **CONSTANTS
    )


@pytest.mark.parametrize("target", ["nnapi", "onnx", "cv18xx"])
@pytest.mark.parametrize("body", BODIES)
def test_kernels_support_any_row_count(body, target):
    graph = build_compress_graph(body)
    simulator = create_simulator(graph, target, [make_feeds(row_count) for row_count in (0, 3, 1, 0)])
    for row_count in range(4):
        expected = FloatRunner(graph)(make_feeds(row_count))["y"]
        actual = run_dequantized(simulator, make_feeds(row_count))["y"]
        assert actual.shape == expected.shape
        assert Difference.between(expected, actual).sqnr_db > 18


@pytest.mark.parametrize("method", ["auto", "minmax", "percentile", "mse", "kl"])
def test_tensor_empty_during_calibration_gets_a_finite_scale(method):
    graph = build_compress_graph(BODIES[0])
    simulator = create_simulator(graph, "nnapi", [make_feeds(0, seed) for seed in range(9)], method)
    assert all(0 < quant.scale < np.inf for quant in simulator.table.activations.values())
    assert run_dequantized(simulator, make_feeds(0))["y"].shape == (0, 4, 4, 4)
    assert np.isfinite(run_dequantized(simulator, make_feeds(2))["y"]).all()


def test_an_output_that_matches_float_only_when_empty_fails(tmp_path):
    samples = write_samples([make_feeds(0), make_feeds(2)], tmp_path)
    signature = Signature(inputs=samples.index.inputs, outputs=("same", "boxes"))
    float_outputs, empty_outputs = (
        [{"same": make_normal(3), "boxes": make_normal(rows, 4)} for rows in (0, count)] for count in (2, 0)
    )
    row = compare_outputs(float_outputs, empty_outputs, samples, signature, Scoring())
    assert (row["shape_mismatches"], row["worst_output"]) == (1, "same")
    assert "output 'boxes' never has the same shape" in find_violations(row, Limits())[0].message
    assert not find_violations(compare_outputs(empty_outputs, empty_outputs, samples, signature, Scoring()), Limits())


@pytest.mark.parametrize("task", [None, "classification", "segmentation", "restoration", "embedding", "detection"])
def test_empty_outputs_have_no_task_score(tmp_path, task):
    samples = write_samples([make_feeds(0), make_feeds(2)], tmp_path)
    scoring = Scoring(task=task, detection={"head": "boxes"} if task == "detection" else None)
    runs = [{"y": np.zeros((0, 6) if task == "detection" else (0, 3, 4, 4), np.float32)}] * 2
    try:
        row = compare_outputs(runs, runs, samples, Signature(inputs=samples.index.inputs, outputs=("y",)), scoring)
    except ZooError as error:
        assert task and "'y'" in str(error)
    else:
        assert (row.get("metric"), row["top1_agreement"], row["cosine"]) == (None, None, 1)
