import numpy as np
import pytest
from helpers.vmd_cases import generate_noise
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from chirpmark import Batch, ChirpmarkError, Radio, Stage, vmd_residual
from chirpmark.core.timing import record_timings
from chirpmark.stages.mode_selection import (
    compute_loo_ridge_error,
    sample_bursts,
    select_mode_count,
)
from chirpmark.stages.selector import LbpSelector
from chirpmark.stages.spec import GraySpectrogram


def test_loo_error_matches_explicit_refitting():
    labels = np.arange(30) % 3
    features = np.random.default_rng(0).normal(size=(30, 50)) + 0.5 * labels[:, None]
    scaled, targets = (features - features.mean(0)) / features.std(0), np.eye(3)[labels]
    errors = [
        np.mean(
            (cross_val_predict(Ridge(50 * r), scaled, targets, cv=LeaveOneOut()) - targets) ** 2
        )
        for r in (0.01, 0.1, 1, 10, 100)
    ]
    expected = min(errors) / targets.var(axis=0).mean()
    assert compute_loo_ridge_error(features, labels) == pytest.approx(expected, rel=1e-3)


def create_batch(data, labels):
    return Batch(data, Radio(), {"label": labels, "source": np.arange(len(labels))})


@pytest.mark.parametrize("carriers", [2, 4])
def test_selected_count_equals_number_of_common_carriers(carriers):
    """Strong carriers are common to both devices. Only one device has a weak spur."""
    rng, n = np.random.default_rng(0), 2048
    labels, time = np.arange(40) % 2, np.arange(n)

    def generate_burst(label):
        frequency = np.array([0.06, 0.16, 0.26, 0.36][:carriers])[:, None]
        strong = np.cos(np.pi * np.round(2 * n * frequency) * (time + 0.5) / n).sum(axis=0)
        spur = 0.01 * np.exp(2j * np.pi * (0.45 * time + rng.random()))
        return strong + label * spur + 0.01 * generate_noise(rng, n)

    batch = create_batch(
        np.array([generate_burst(label) for label in labels], np.complex64), labels
    )
    assert select_mode_count(batch, vmd_residual, [GraySpectrogram(scale="db")]) == carriers


@pytest.mark.parametrize("expected", [2, 3, 4, 5])
def test_selection_scores_the_output_of_downstream_stages(expected):
    """With n modes only column n is informative, and the downstream stage keeps one column."""
    labels = np.arange(40) % 2

    class SelectColumn(Stage):
        def transform(self, batch):
            return batch.with_data(batch.data[:, [expected]])

    batch = create_batch(np.random.default_rng(0).normal(size=(40, 6)), labels)

    def decompose(x, n_modes):
        return x + 5 * np.outer(labels, np.eye(6)[n_modes])

    assert select_mode_count(batch, decompose, [SelectColumn()]) == expected


def test_selection_leaves_downstream_stages_unfitted_and_untimed():
    images = np.random.default_rng(0).integers(0, 256, (12, 16, 32), np.uint8)
    selector = LbpSelector(folds=2)
    with record_timings() as seconds:
        select_mode_count(create_batch(images, np.arange(12) % 2), lambda x, _: x, [selector])
    assert not selector.state and not seconds


def test_sample_is_balanced_over_devices():
    labels = np.repeat(["a", "b"], [5000, 200])
    sample = sample_bursts(create_batch(np.zeros((5200, 1)), labels))
    assert np.unique(sample.columns["label"], return_counts=True)[1].tolist() == [150, 150]


def test_single_device_raises():
    batch = create_batch(np.ones((4, 512), np.complex64), np.zeros(4, int))
    with pytest.raises(ChirpmarkError, match=r"preproc\.nm"):
        select_mode_count(batch, vmd_residual, [])
