import numpy as np
import pytest

from zooquant.metrics import paired
from zooquant.metrics.tensors import Difference


def estimate_mean_change(before, after):
    """Of the mean, between two runs of the form {sample position: value}."""
    folds = [paired.assign_folds([("data.npy", position) for position in run]) for run in (before, after)]
    values = [list(run.values()) for run in (before, after)]
    jackknife_scores = [
        paired.compute_jackknife_scores(lambda rest: sum(rest) / len(rest), *pair)
        for pair in zip(values, folds, strict=True)
    ]
    return paired.estimate_change(*map(np.mean, values), *jackknife_scores)


def test_interval_matches_paired_t_test():
    """Student's sleep data, for which R's t.test gives 0.7001 to 2.4599."""
    before = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    after = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    assert estimate_mean_change(dict(enumerate(before)), dict(enumerate(after))) == pytest.approx(
        (1.58, 0.7001, 2.4599), abs=1e-3
    )


@pytest.mark.parametrize("shift", [0, 100, 1000])
def test_interval_has_95_percent_coverage(shift):
    """With the same samples, with half of them replaced, and with all."""
    random, covered = np.random.default_rng(0), []
    for _ in range(300):
        difficulty = random.random(1200)
        before, after = (
            {
                position: float(difficulty[position] + noise < 0.7)
                for position, noise in enumerate(random.normal(0, 0.1, 200), start)
            }
            for start in (0, shift)
        )
        _, low, high = estimate_mean_change(before, after)
        covered.append(low <= 0 <= high)
    assert np.mean(covered) == pytest.approx(0.95, abs=0.03)


def test_one_sample_gives_no_interval():
    assert estimate_mean_change({0: 3}, {0: 1}) == (-2, None, None)


def test_folds_are_independent_of_directory_and_order():
    names, stored = ["cats/1.png", "dogs/1.png", "dogs/2.png"], [47, 12, 28]  # history/ depends on these
    assert paired.assign_folds([(f"val/{name}", None) for name in names]) == stored
    assert paired.assign_folds([(f"/moved/to/{name}", None) for name in names[::-1]]) == stored[::-1]


def test_correlation_and_euclidean_similarity_pool_over_samples():
    first, second = np.random.default_rng(0).normal(1, 1, (2, 20))
    second = first + 0.3 * second
    total = Difference.between(first[:5], second[:5]) + Difference.between(first[5:], second[5:])
    assert total.correlation == pytest.approx(np.corrcoef(first, second)[0, 1])
    assert total.euclidean == pytest.approx(1 - np.linalg.norm(first - second) / np.linalg.norm((first + second) / 2))
    assert Difference.between(first, 0 * first).euclidean == -1
