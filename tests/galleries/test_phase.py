import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multivariate_t

from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.registry import build_component


def make_embeddings(points, precision=1.0, cfo_hz=None):
    points = np.atleast_2d(points)
    cfos_hz = np.full(len(points), cfo_hz or 0.0)
    cfo_precision = np.full(len(points), cfo_hz is not None)
    return np.column_stack([points, cfos_hz, precision * np.ones_like(points), cfo_precision])


def fit_gallery(**devices):
    gallery = build_component("gallery", {"name": "phase"})
    labels = np.repeat(list(devices), [len(rows) for rows in devices.values()])
    gallery.fit(np.vstack(list(devices.values())), labels)
    return gallery


@given(st.lists(st.floats(-3, 3), min_size=10, max_size=10), st.floats(0.01, 1))
def test_without_drift_scores_match_scipy_multivariate_t(point, precision):
    gallery = fit_gallery(a=make_embeddings([np.ones(10)] * 20))
    expected = multivariate_t(np.ones(10), 1.05 / precision, 8).logpdf([point, np.ones(10)])
    actual = gallery.match_embeddings(make_embeddings([point, np.ones(10)], precision))[0][:, 0]
    assert np.diff(actual) == pytest.approx(np.diff(expected), abs=1e-4)


def make_drift(start, end):
    return make_embeddings(np.linspace(start, end, 50))


def test_distance_is_smaller_along_the_drift_direction():
    gallery = fit_gallery(warming=make_drift([-5, 0], [5, 0]), steady=make_drift([22, 8], [22, 8]))
    scores, distance = gallery.match_embeddings(make_embeddings([[20, 0], [0, 20]]))
    assert scores[0].argmax() == 0
    assert distance[0] ** 2 < distance[1] ** 2 / 2


@pytest.mark.parametrize("enrolled", [False, True])
def test_a_device_without_a_trend_borrows_the_nearest_drift_direction(enrolled):
    warm = make_drift([0, 0, 0], [0, 0, 0])
    others = {"near": make_drift([-5, 0, 9], [5, 0, 9]), "far": make_drift([0, -5, 60], [0, 5, 60])}
    gallery = fit_gallery(**others) if enrolled else fit_gallery(**others, warm=warm)
    if enrolled:
        gallery.enroll(warm, "warm")
    scores = gallery.match_embeddings(make_embeddings([[15, 0, 0], [0, 15, 0], [11, 11, 0]]))[0]
    assert scores[0].argmax() == 2
    assert scores[0, 2] > scores[1, 2] > scores[2, 2]


def test_enroll_pools_the_means_and_does_not_mutate_the_original():
    gallery = fit_gallery(
        a=make_embeddings([[0, 0]] * 30, cfo_hz=100), b=make_embeddings([[9, 9]] * 30, 1, 0)
    )
    updated = copy.copy(gallery)
    updated.enroll(make_embeddings([[4, 0]] * 10, cfo_hz=140), "a")
    updated.enroll(make_embeddings([-9, 9], cfo_hz=5000), "c")
    np.testing.assert_allclose(updated.state["means"], [[1, 0, 110], [9, 9, 0], [-9, 9, 5000]])
    np.testing.assert_allclose(gallery.state["means"], [[0, 0, 100], [9, 9, 0]])


@pytest.mark.parametrize("dimension", [6, 7])
def test_other_features_raise(dimension):
    with pytest.raises(ChirpmarkError, match="preproc=phase"):
        fit_gallery(a=np.random.default_rng(0).standard_normal((20, dimension)))


@pytest.mark.parametrize(("cfo_hz", "drift_hz"), [(None, 0), (100, 40)])
def test_acceptance_limit_allows_for_the_cfo_drift_between_recordings(cfo_hz, drift_hz):
    gallery = fit_gallery(a=make_embeddings([[0, 0]] * 30, cfo_hz=cfo_hz))
    genuine, drifted = (
        gallery.match_embeddings(make_embeddings([1, 1], cfo_hz=cfo_hz and cfo_hz + hz))[1]
        for hz in (0, drift_hz)
    )
    limits = gallery.compute_acceptance_limits(gallery.convert_to_squared_errors(genuine[None]))
    assert gallery.convert_to_distances(limits) == pytest.approx(drifted)


def test_without_channel_shift_margin_the_threshold_is_the_validation_quantile():
    rng = np.random.default_rng(0)
    train, val, test = (make_embeddings(rng.standard_normal((500, 10)), cfo_hz=0) for _ in range(3))
    rejection_rates = []
    for elsewhere in False, True:
        gallery = build_component("gallery", {"name": "phase", "elsewhere": elsewhere})
        gallery.fit(train, np.repeat("a", 500))
        gallery.calibrate(val, np.repeat("a", 500))
        rejection_rates.append(
            np.mean(gallery.match_embeddings(test)[1] > gallery.compute_threshold(0.2))
        )
    assert rejection_rates == [pytest.approx(0.2, abs=0.06), 0]
