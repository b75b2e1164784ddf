import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu, norm
from sklearn import metrics as oracle

from chirpmark.evaluation import metrics
from chirpmark.evaluation.robustness import evaluate_score_fusion


def test_classification_metrics_exclude_unknown_devices():
    y_true, y_pred = np.array([[0, 0, 0, 1, -1], [0, 0, 2, 1, 0]])
    # Class 2 is only predicted: it counts toward macro F1, but has no recall.
    expected = {
        "accuracy": 3 / 4,
        "balanced_accuracy": (2 / 3 + 1) / 2,
        "f_score": (4 / 5 + 1 + 0) / 3,
        "bursts": 4,
    }
    assert metrics.compute_classification_metrics(y_true, y_pred) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@given(st.integers(0, 999), st.integers(8, 60))
def test_classification_metrics_match_scikit_learn(seed, count):
    y_true, y_pred = np.random.default_rng(seed).integers(0, 6, (2, count))
    actual = metrics.compute_classification_metrics(y_true, y_pred)
    assert actual["balanced_accuracy"] == pytest.approx(
        oracle.balanced_accuracy_score(y_true, y_pred)
    )
    assert actual["f_score"] == pytest.approx(oracle.f1_score(y_true, y_pred, average="macro"))
    expected = oracle.confusion_matrix(y_true, y_pred, labels=range(6))
    np.testing.assert_array_equal(metrics.compute_confusion_matrix(y_true, y_pred, 6), expected)


def test_decision_rates_separate_enrolled_and_unknown_devices():
    y_true, y_pred = np.array([[0, 0, 0, 1, 1, -1, -1, -1, -1], [0, 0, 1, 1, 1, 0, 0, 0, 0]])
    decisions = np.array(["accept", "inconclusive", "reject"])[[0, 0, 0, 1, 2, 0, 1, 2, 2]]
    assert metrics.compute_decision_rates(y_true, y_pred, decisions) == {
        "true_accept_rate": 2 / 5,
        "misidentification_rate": 1 / 5,
        "inconclusive_rate": 1 / 5,
        "false_alarms": 1 / 5,
        "misses": 1 / 4,
        "true_reject_rate": 2 / 4,
    }


@given(st.integers(0, 999), st.integers(2, 60))
def test_auc_equals_normalized_mann_whitney_u_with_ties(seed, count):
    distances = np.random.default_rng(seed).integers(0, 8, count).astype(float)
    is_unknown = np.arange(count) % 3 == 0
    unknown, known = distances[is_unknown], distances[~is_unknown]
    expected = mannwhitneyu(unknown, known).statistic / len(unknown) / len(known)
    assert metrics.compute_open_set_metrics(distances, is_unknown)["auc"] == pytest.approx(expected)


def test_equal_error_rate_of_two_gaussians():
    is_unknown = np.arange(60_000) % 3 == 0
    distances = np.random.default_rng(0).normal(2.0 * is_unknown)
    actual = metrics.compute_open_set_metrics(distances, is_unknown)["eer"]
    assert actual == pytest.approx(norm.cdf(-1), abs=0.005)


def test_score_fusion_gain_is_square_root_of_packet_count():
    y_true = np.repeat([0, 1], 20_000)
    scores = np.random.default_rng(0).normal(0.5 * np.eye(2)[y_true])
    curve = evaluate_score_fusion(scores, y_true)
    expected = norm.cdf(0.5 * np.sqrt(np.array([1, 2, 5, 10, 20]) / 2))
    assert [point["accuracy"] for point in curve] == pytest.approx(expected, abs=0.015)
