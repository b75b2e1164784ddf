import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SelectKBest, f_classif
from sklearn.neighbors import NearestNeighbors

from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.registry import build_component

GALLERIES = [("gaussian", 12), ("gaussian", 3000), ("neighbours", 12)]


def draw_embeddings(devices, count, dimension, seed):
    """Gaussian classes whose shared covariance has three dominant directions."""
    class_rng, rng = np.random.default_rng(0), np.random.default_rng(seed)
    means, directions = (
        5 * class_rng.standard_normal((10, dimension)),
        class_rng.standard_normal((3, dimension)),
    )
    classes = np.repeat(devices, count)
    noise = rng.standard_normal((len(classes), dimension))
    points = 50 + means[classes] + noise + rng.standard_normal((len(classes), 3)) @ directions
    return points.astype(np.float32), np.char.add("d", classes.astype(str))


def fit_gallery(name, dimension, **settings):
    gallery = build_component("gallery", {"name": name, **settings})
    gallery.fit(*draw_embeddings([2, 0, 1], 200, dimension, 1))
    gallery.calibrate(*draw_embeddings([0, 1, 2], 100, dimension, 2))
    return gallery


def predict_labels(gallery, points):
    return np.array(gallery.devices)[gallery.match_embeddings(points)[0].argmax(axis=1)]


@pytest.mark.parametrize(("name", "dimension"), GALLERIES)
def test_enrolled_devices_are_classified_and_unknown_devices_rejected(name, dimension):
    gallery = fit_gallery(name, dimension, margin=1)
    points, labels = draw_embeddings([0, 1, 2], 300, dimension, 3)
    assert gallery.devices == ["d2", "d0", "d1"]
    assert np.mean(predict_labels(gallery, points) == labels) > 0.99
    distance = gallery.match_embeddings(points)[1]
    assert np.mean(distance > gallery.compute_threshold(0.01)) < 0.03
    assert np.mean(distance > gallery.compute_threshold(0.2)) == pytest.approx(0.2, abs=0.06)
    assert (
        np.mean(
            gallery.match_embeddings(draw_embeddings([5], 100, dimension, 4)[0])[1]
            > gallery.compute_threshold(0.01)
        )
        > 0.8
    )


@pytest.mark.parametrize(("name", "dimension"), GALLERIES)
def test_a_device_enrolled_from_five_packets_is_classified(name, dimension):
    gallery = fit_gallery(name, dimension)
    threshold = gallery.compute_threshold(0.01)
    gallery.enroll(draw_embeddings([7], 5, dimension, 5)[0], "d7")
    gallery.enroll(draw_embeddings([0], 5, dimension, 6)[0], "d0")
    points, labels = draw_embeddings([0, 1, 2, 7], 50, dimension, 7)
    assert gallery.devices == ["d2", "d0", "d1", "d7"]
    assert np.mean(predict_labels(gallery, points) == labels) > 0.97
    assert gallery.compute_threshold(0.01) == threshold


@pytest.mark.parametrize(("name", "dimension"), GALLERIES)
def test_state_is_numeric_and_a_single_burst_matches_as_in_a_batch(name, dimension):
    gallery, copy = fit_gallery(name, dimension), build_component("gallery", {"name": name})
    assert all(array.dtype.kind in "fi" and array.ndim for array in gallery.state.values())
    copy.devices, copy.state = gallery.devices, gallery.state
    points = draw_embeddings([0, 4], 4, dimension, 8)[0]
    for batched, single in zip(
        gallery.match_embeddings(points), copy.match_embeddings(points[5:6]), strict=True
    ):
        np.testing.assert_allclose(single[0], batched[5], rtol=1e-3)


def test_gaussian_scores_match_scikit_learn_lda():
    points = draw_embeddings([0, 5], 20, 12, 9)[0]
    oracle = LinearDiscriminantAnalysis(solver="lsqr").fit(*draw_embeddings([2, 0, 1], 200, 12, 1))
    expected = oracle.decision_function(points.astype(float))[:, [2, 0, 1]]
    actual = fit_gallery("gaussian", 12, shrinkage=1e-6).match_embeddings(points)[0]
    np.testing.assert_allclose(np.diff(actual), np.diff(expected), rtol=0.01, atol=0.05)


def test_neighbor_distance_matches_scikit_learn():
    points = draw_embeddings([0, 5], 20, 12, 9)[0]
    oracle = NearestNeighbors(n_neighbors=15).fit(
        draw_embeddings([2, 0, 1], 200, 12, 1)[0].astype(float)
    )
    actual = fit_gallery("neighbours", 12, packets=200).match_embeddings(points)[1]
    np.testing.assert_allclose(actual, oracle.kneighbors(points)[0].mean(axis=1), rtol=1e-3)


def test_an_unknown_device_between_two_others_is_rejected_in_3000_dimensions():
    rng = np.random.default_rng(0)

    def draw_bursts(position, count):
        return rng.standard_normal((count, 3000)) + position * np.eye(1, 3000)

    gallery = build_component("gallery", {"name": "gaussian"})
    gallery.fit(np.vstack([draw_bursts(-8, 300), draw_bursts(8, 300)]), np.repeat(["a", "b"], 300))
    gallery.calibrate(draw_bursts(8, 300), np.repeat("b", 300))
    # The offset adds 64 to a squared distance of mean 3,000 and standard deviation 77.
    known, unknown = (
        gallery.match_embeddings(draw_bursts(position, 300))[1] for position in (-8, 0)
    )
    assert np.mean(known > gallery.compute_threshold(0.01)) < 0.03
    assert np.mean(unknown > gallery.compute_threshold(0.01)) > 0.95


def test_low_rank_covariance_whitens_the_dominant_noise_directions():
    class_rng = np.random.default_rng(0)
    means, directions = (
        5 * class_rng.standard_normal((10, 3000)),
        class_rng.standard_normal((3, 3000)),
    )
    point = 50 + means[:1]
    shifted = point + 2 * directions[0]
    unknown = point + 2 * class_rng.standard_normal(3000)
    assert cdist(point, shifted)[0, 0] == pytest.approx(cdist(point, unknown)[0, 0], rel=0.05)
    distance = fit_gallery("gaussian", 3000).match_embeddings(np.vstack([shifted, unknown]))[1]
    assert distance[0] < 0.2 * distance[1]


@pytest.mark.parametrize(("name", "dimension"), GALLERIES)
def test_zero_within_class_variance_gives_finite_distances(name, dimension):
    points, labels = np.repeat(np.eye(2, dimension), 5, axis=0), np.repeat(["a", "b"], 5)
    gallery = build_component("gallery", {"name": name})
    gallery.fit(points, labels)
    gallery.calibrate(points, labels)
    assert list(predict_labels(gallery, points)) == list(labels)
    assert (gallery.match_embeddings(points)[1] <= gallery.compute_threshold(0.01)).all()


def test_invalid_input_raises():
    gallery = fit_gallery("gaussian", 12)
    with pytest.raises(ChirpmarkError, match=r"model\.fit\.lr"):
        gallery.match_embeddings(np.full((1, 12), np.nan))
    with pytest.raises(ChirpmarkError, match="enrollment bursts"):
        gallery.enroll(np.empty((0, 12)), "new")
    with pytest.raises(ChirpmarkError, match="false_alarm"):
        gallery.compute_threshold(0)
    with pytest.raises(ChirpmarkError, match="validation"):
        gallery.calibrate(*draw_embeddings([8], 3, 12, 0))
    with pytest.raises(ChirpmarkError, match="shrinkage"):
        build_component("gallery", {"name": "gaussian", "shrinkage": 2})


def test_max_features_selects_the_features_of_scikit_learn_anova():
    points, labels = draw_embeddings([0, 1, 2], 50, 200, 0)
    gallery = build_component("gallery", {"name": "gaussian", "max_features": 20})
    gallery.fit(points, labels)
    expected = SelectKBest(f_classif, k=20).fit(points, labels).get_support(indices=True)
    assert len(np.intersect1d(gallery.state["columns"], expected)) >= 19
    assert list(predict_labels(gallery, points)) == list(labels)
