from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import lognorm

from chirpmark.core.registry import build_component
from chirpmark.galleries.calibration import Calibration, compute_impostor_distances
from chirpmark.galleries.thresholds import compute_acceptance_thresholds, compute_thresholds


def create_calibration(impostor_ratio=10.0, device_count=10, burst_count=10**9):
    """Log-normal genuine distances whose median falls by a decade every 40 dB."""
    rng = np.random.default_rng(0)
    snr_db = rng.uniform(0, 40, 8000)
    genuine = rng.lognormal(0, 0.1, 8000) * 10 ** (-snr_db / 40)
    ones, empty = np.ones(device_count), np.empty(0)
    arrays = snr_db, genuine, impostor_ratio * genuine, empty, empty, np.array(device_count)
    return Calibration(*arrays, burst_count * ones, ones, 0 * ones)


def compute_default_thresholds(calibration, clean_distance=1e-6, **options):
    gallery = build_component("gallery", {"name": "gaussian", "elsewhere": False})
    gallery.state = {"calibration": np.full(10, clean_distance)}
    return compute_thresholds(gallery, calibration, 0.01, 0.01, **options)


def test_rejection_threshold_is_the_conditional_quantile_at_each_snr():
    thresholds = compute_default_thresholds(create_calibration())
    expected = lognorm(0.1, scale=10 ** (-thresholds.snr_db / 40)).isf(0.01)
    np.testing.assert_allclose(thresholds.reject[0, :-3], expected[:-3], rtol=0.05)
    assert thresholds.snr_db[[0, -1]] == pytest.approx([0.4, 45.6], abs=0.3)


@given(st.floats(1e-4, 0.2), st.floats(1.1, 30))
def test_acceptance_threshold_matches_the_closed_form(false_accept, impostor):
    genuine = np.append(np.ones(80), np.full(20, 1e3))[None]
    actual = compute_acceptance_thresholds(
        genuine,
        impostor * genuine,
        false_accept,
        limits=np.array([500.0]),
        confidence=np.ones((1, 1)),
    )
    fraction = (false_accept / 0.8) ** (1 / 2.75)
    assert actual.item() == pytest.approx(1 + fraction * (impostor - 1), rel=1e-3)


def test_with_channel_shift_nothing_closer_than_the_neighbors_is_rejected():
    calibration = create_calibration()
    shifted = replace(calibration, shifted_snr_db=calibration.snr_db, shifted=calibration.genuine)
    thresholds = compute_default_thresholds(shifted)
    expected = lognorm(0.1, scale=10 * 10 ** (-thresholds.snr_db / 40)).isf(0.1)
    np.testing.assert_allclose(thresholds.reject[0, :-3], expected[:-3], rtol=0.05)


def test_learned_features_accept_only_the_closest_third_of_genuine_bursts():
    thresholds = compute_default_thresholds(create_calibration(), 1.0, has_learned_features=True)
    expected = lognorm(0.1, scale=10 ** (-thresholds.snr_db / 40)).ppf(0.35)
    np.testing.assert_allclose(thresholds.accept[0, :-3], expected[:-3], rtol=0.03)


def test_nothing_is_accepted_if_impostors_are_as_close_as_genuine_bursts():
    assert not compute_default_thresholds(create_calibration(impostor_ratio=1)).accept.any()


def test_few_devices_or_bursts_widen_the_inconclusive_band():
    many, two, small = (
        compute_default_thresholds(create_calibration(**settings))
        for settings in ({}, {"device_count": 2}, {"burst_count": 20})
    )
    assert (two.accept[0] < many.accept[0]).all() and (small.accept[0] < many.accept[0]).all()
    assert (small.reject[0] > many.reject[0]).all()


def test_devices_enrolled_after_calibration_tighten_acceptance():
    calibration = create_calibration(impostor_ratio=1.8)
    before = compute_default_thresholds(calibration).accept[0]
    after = compute_default_thresholds(
        replace(calibration, device_count=np.array(10)).select_devices(np.arange(20) % 10)
    )
    assert (after.accept[0] < before).all()


def test_impostor_distances_predict_those_of_a_device_that_was_never_fitted():
    rng, classes = np.random.default_rng(0), np.repeat(np.arange(12), 200)
    points = 2 * rng.standard_normal((12, 30))[classes] + rng.standard_normal((2400, 30))
    whole, without = (
        build_component("gallery", {"name": "gaussian", "features": "inputs"}) for _ in range(2)
    )
    whole.fit(points, classes.astype(str))
    without.fit(points[200:], classes[200:].astype(str))
    actual = compute_impostor_distances(whole, points[:200], classes[:200])
    assert actual.mean() == pytest.approx(without.match_embeddings(points[:200])[1].mean(), 0.05)


@pytest.mark.parametrize("name", ["gaussian", "neighbours"])
def test_impostor_distance_is_that_of_the_nearest_other_device(name):
    positions = np.array([0.0, 100, 300])
    rng, classes = np.random.default_rng(0), np.repeat(np.arange(3), 400)
    points = positions[classes, None] + rng.standard_normal((1200, 1))
    gallery = build_component("gallery", {"name": name})
    gallery.fit(points, classes.astype(str))
    distances = compute_impostor_distances(gallery, points, classes).reshape(3, -1).mean(axis=1)
    assert distances / distances[0] == pytest.approx([1, 1, 2], rel=0.03)
