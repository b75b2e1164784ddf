import numpy as np
import pytest
from scipy import signal, stats

from chirpmark import ChirpmarkError
from chirpmark.report.results import RunGroup
from chirpmark.report.significance import adjust_holm, compare_groups, compute_paired_test

TRIAL_COUNT, BURST_COUNT = 1000, 60


def simulate_recalls(rng, shape, *, correlation=0.0, spreads=(0, 0, 0), level=1.0):
    """Return (trial, device, fold, seed) recalls from a latent score that is AR(1) over bursts.

    `spreads` are the standard deviations of a device's, a fold's and a seed's effect on it.
    """
    noise = rng.standard_normal((TRIAL_COUNT, *shape, BURST_COUNT), np.float32)
    noise[..., 1:] *= np.sqrt(1 - correlation**2)
    latent = signal.lfilter([1], [1, -correlation], noise)
    for axis, spread in enumerate(spreads):
        sizes = [size if index == axis else 1 for index, size in enumerate(shape)]
        latent += spread * rng.standard_normal((TRIAL_COUNT, *sizes, 1))
    return np.mean(latent < level, axis=-1)


def compute_p_values(recalls, reference_recalls):
    counts = np.full(recalls.shape[1], BURST_COUNT * recalls.shape[2])
    pairs = zip(recalls, reference_recalls, strict=True)
    return np.array([compute_paired_test(*pair, counts)[1] for pair in pairs])


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((10, 1, 1), {}),
        ((6, 1, 1), {"correlation": 0.95}),
        ((20, 1, 1), {"correlation": 0.9, "spreads": (0.5, 0, 0)}),
        ((6, 5, 1), {"correlation": 0.9, "spreads": (0.2, 0.3, 0)}),
        ((6, 1, 3), {"correlation": 0.9, "spreads": (0.2, 0, 0.3)}),
    ],
    ids=["independent", "serial", "device", "fold", "seed"],
)
def test_equal_methods_are_rejected_at_nominal_rate(shape, options):
    rng = np.random.default_rng(0)
    p_values = compute_p_values(*(simulate_recalls(rng, shape, **options) for _ in range(2)))
    assert 0.025 <= np.mean(p_values < 0.05) <= 0.075


def test_simulated_correlation_invalidates_test_over_bursts():
    rng = np.random.default_rng(0)
    first, second = (
        simulate_recalls(rng, (6, 1, 1), correlation=0.95).mean((1, 2, 3)) for _ in range(2)
    )
    standard_errors = np.sqrt((first * (1 - first) + second * (1 - second)) / (6 * BURST_COUNT))
    assert np.mean(np.abs(first - second) > 1.96 * standard_errors) > 0.4


def test_better_method_is_detected():
    rng = np.random.default_rng(0)
    better, worse = (
        simulate_recalls(rng, (10, 1, 1), correlation=0.5, level=stats.norm.ppf(accuracy))[:200]
        for accuracy in (0.9, 0.8)
    )
    assert np.mean(compute_p_values(better, worse) < 0.05) > 0.75


def test_one_seed_and_fold_give_scipy_paired_t_test():
    first, second = np.random.default_rng(0).uniform(0.5, 1, (2, 8))
    difference, p_value = compute_paired_test(
        first[:, None, None], second[:, None, None], np.full(8, 100)
    )
    expected = stats.ttest_rel(first, second)
    assert (p_value, *difference[1:]) == pytest.approx(
        (expected.pvalue, *expected.confidence_interval())
    )


@pytest.mark.parametrize("recall", [1.0, 0.99])
def test_at_most_one_discordant_burst_per_device_is_not_significant(recall):
    recalls = np.full((3, 1, 1), recall)
    assert compute_paired_test(np.ones((3, 1, 1)), recalls, np.full(3, 100))[1] > 0.2


def test_holm_adjustment_matches_closed_form_and_nominal_rate():
    assert adjust_holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    families = np.random.default_rng(0).random((2000, 10))
    assert np.mean([adjust_holm(p).min() < 0.05 for p in families]) == pytest.approx(
        0.05, abs=0.015
    )


def test_groups_with_different_seeds_are_compared(create_run):
    reference = RunGroup("reference", [create_run(f"seed={s}", accuracy=0.4) for s in range(3)])
    better = RunGroup("better", [create_run("seed=7", accuracy=0.99)])
    equal = RunGroup("equal", [create_run("seed=8", accuracy=0.4)])
    first, second = compare_groups([better, equal], reference)

    expected = better.get_mean("test/accuracy") - reference.get_mean("test/accuracy")
    assert first.difference.mean == pytest.approx(expected)
    assert first.adjusted_p_value == 2 * first.p_value < 0.05 < second.p_value


def test_device_missing_from_one_session_is_compared_on_the_other(create_run):
    def create_group(accuracy):
        sessions = enumerate([("a", "b", "c"), ("b", "c", "d")])
        runs = [create_run(f"dataset.fold={n}", devices=d, accuracy=accuracy) for n, d in sessions]
        return RunGroup("", runs)

    (comparison,) = compare_groups([create_group(1.0)], create_group(0.0))
    assert comparison.difference.mean == 1 and comparison.p_value < 0.001


def test_groups_without_common_fold_are_rejected(create_run):
    first, second = (RunGroup(f"g{n}", [create_run(f"dataset.fold={n}")]) for n in range(2))
    with pytest.raises(ChirpmarkError, match="g0"):
        compare_groups([first], second)
