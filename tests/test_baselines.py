"""Each baseline, from training to the decisions of its reloaded bundle."""

import numpy as np
import pytest
from helpers.training import SMALL, read_csv_rows, read_metrics, run_training, simulate_batch

import chirpmark

SCHEDULE = "model.fit.min_steps=0 model.fit.epochs=12"


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "experiment=vmd_statistics",
        "experiment=hilbert_hog",
        f"experiment=fft_cnn {SCHEDULE}",
        f"experiment=iq_cnn preproc=ewt preproc.nm=auto {SCHEDULE}",
        f"experiment=transformer {SCHEDULE}",
    ],
)
def test_baseline_learns_and_reloads(project, overrides):
    options = ["robustness=false", "model.gallery.elsewhere=false"]
    run = run_training(project, *SMALL, *overrides.split(), *options)
    assert read_metrics(run)["test/accuracy"] > 0.8

    test_bursts = simulate_batch().data[np.arange(120) % 40 >= 32]
    actual = chirpmark.load_model(run).identify(test_bursts)
    expected = read_csv_rows(run / "predictions.csv")
    for key in "device", "distance":
        assert [str(row[key]) for row in actual] == [row[key] for row in expected]
