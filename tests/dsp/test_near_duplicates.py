import numpy as np
import pytest
from helpers.heltec import read_heltec
from helpers.training import simulate_batch
from scipy.spatial.distance import cdist

from chirpmark import Batch
from chirpmark.dsp.near_duplicates import compute_signatures, find_near_duplicates
from chirpmark.stages.align import Align


def find_originals(batch):
    snr_db = Align().transform(batch).columns["snr_db"]
    return find_near_duplicates(compute_signatures(batch.data), snr_db, burst_chips=1024)


@pytest.mark.parametrize("path", ["first_day", "another_room"])
@pytest.mark.parametrize("snr_db", [-5, 10, 30, 48, 54, 70, 200])
def test_distinct_simulated_bursts_are_kept(snr_db, path):
    assert (find_originals(simulate_batch(2, 60, path, snr_db)) == -1).all()


def test_distinct_heltec_bursts_are_kept(real_data):
    for name in "wired", "room":
        assert (find_originals(read_heltec(real_data / "heltec" / name)) == -1).all()


@pytest.mark.parametrize("snr_db", [0, 20, 45])
def test_scaled_shifted_and_requantized_copies_are_found(snr_db):
    batch = simulate_batch(2, 20, snr_db=snr_db)
    copies = batch.data * np.exp(0.01j * np.arange(8192))
    copies = np.round(copies / np.abs(copies).max() * 2000).astype(np.complex64)
    originals = find_originals(Batch(np.vstack([batch.data, copies]), batch.radio))
    assert originals.tolist() == [-1] * 40 + list(range(40))


def test_search_agrees_with_scipy_across_chunks():
    rng = np.random.default_rng(0)
    signatures = rng.normal(size=(150, 128))[rng.integers(0, 150, 300)]
    signatures += rng.normal(scale=0.02, size=signatures.shape)
    is_close = np.tril(cdist(signatures, signatures) < 1, -1)[100:]
    originals = find_near_duplicates(signatures, np.full(200, -20.0), burst_chips=1024)
    assert np.array_equal(originals >= 0, is_close.any(axis=1))
    assert is_close[originals >= 0, originals[originals >= 0]].all()
