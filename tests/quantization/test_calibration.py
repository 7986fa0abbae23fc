import numpy as np
import pytest

from support import convert_onnx_text, make_normal
from zooquant.calibration.ranges import choose_range
from zooquant.calibration.statistics import Statistics, collect_statistics
from zooquant.data.samples import Batch


def collect_tensor_statistics(*tensors):
    graph = convert_onnx_text(f"(float[{len(tensors[0])}] x) => (y) {{ y = Neg(x) }}")
    return collect_statistics(graph, [Batch({"x": np.float32(tensor)}, [None], 1) for tensor in tensors])


def choose_tensor_range(tensor, method, symmetric=False, percentile=99):
    return choose_range(
        collect_tensor_statistics(tensor).histograms["x"], method, bits=8, symmetric=symmetric, percentile=percentile
    )


@pytest.mark.parametrize("length", [3, 16, 1003])
def test_counts_and_extremes_are_exact(length):
    x = make_normal(length)
    x[:2] = np.inf, np.nan
    histogram = collect_tensor_statistics(x).histograms["x"]
    np.testing.assert_equal((histogram.bins, histogram.counts), np.unique(x.view(np.uint32) >> 16, return_counts=True))
    assert (histogram.low, histogram.high, histogram.non_finite_count) == (
        x[2:].min(initial=0),
        x[2:].max(initial=0),
        2,
    )


def test_statistics_merge_and_round_trip(tmp_path):
    first, second = make_normal(500), 3 * make_normal(500, seed=1)
    (collect_tensor_statistics(first) + collect_tensor_statistics(second)).save(tmp_path / "s.npz")
    np.testing.assert_equal(
        vars(Statistics.load(tmp_path / "s.npz").histograms["y"]),
        vars(collect_tensor_statistics(first, second).histograms["y"]),
    )


def test_counts_exceed_32_bits():
    total = collect_tensor_statistics(np.ones(4))
    for _ in range(33):
        total += total
    assert total.histograms["x"].counts.tolist() == [2**35]


def test_percentile_agrees_with_numpy():
    x = make_normal(100_000) + 1
    np.testing.assert_allclose(choose_tensor_range(x, "percentile"), np.percentile(x, [1, 99]), rtol=0.01)


def test_mse_is_near_the_best_range_by_brute_force():
    x = np.random.default_rng(0).laplace(size=200_000)

    def compute_mse(threshold):
        return np.mean((np.round(x * 127.5 / threshold).clip(-127.5, 127.5) * threshold / 127.5 - x) ** 2)

    assert compute_mse(max(map(abs, choose_tensor_range(x, "mse", symmetric=True)))) < 1.03 * min(
        map(compute_mse, np.linspace(4, 14, 50))
    )


def test_kl_clips_a_far_outlier_and_keeps_a_flat_distribution():
    assert 3 < choose_tensor_range(np.append(make_normal(100_000), 60), "kl")[1] < 12
    assert choose_tensor_range(np.linspace(-1, 1, 100_000), "kl") == (-1, 1)
