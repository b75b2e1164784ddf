from dataclasses import replace

import numpy as np
import pytest
from helpers.heltec import read_heltec

from chirpmark.core.types import Batch, Radio
from chirpmark.dsp.alignment.estimation import ALL_ZEROS
from chirpmark.dsp.channel import add_noise
from chirpmark.dsp.chirps import synthesize_ideal_burst
from chirpmark.stages.align import Align, corrected


def test_removed_cfo_is_reported_and_not_removed_twice():
    radio = Radio()
    burst = synthesize_ideal_burst(radio) * np.exp(2j * np.pi * 300e-6 * np.arange(8192))
    batch = Align().transform(Batch(burst[None], radio, {"removed_hz": np.array([-18e3])}))
    assert batch.columns["cfo_hz"][0] == pytest.approx(-17_700, abs=0.01)
    np.testing.assert_allclose(corrected(batch)[0], synthesize_ideal_burst(radio), atol=1e-3)


@pytest.mark.parametrize("symbols", [(0,) * 8, "auto"])
def test_stronger_packet_on_another_channel_is_ignored_in_an_extracted_burst(symbols):
    neighbor = synthesize_ideal_burst(Radio(), 300) * np.exp(2j * np.pi * 0.4 * np.arange(8192))
    burst = synthesize_ideal_burst(Radio()) + 10 * neighbor
    batch = Batch(burst[None], Radio(symbols=symbols), {"removed_hz": np.array([2e3])})
    columns = Align().transform(batch).columns
    assert columns["reason"][0] == ""
    assert columns["cfo_hz"][0] == pytest.approx(2e3, abs=5)


def test_auto_keeps_the_order_of_bursts_with_different_symbols():
    sequences = [(41, 9, 125, 13, 109, 97, 93, 41), (0,) * 8, (89, 13, 1, 61, 117, 17, 89, 85)] * 2
    bursts = [synthesize_ideal_burst(Radio(symbols=s), k / 2) for k, s in enumerate(sequences)]
    batch = Batch(np.array(bursts), Radio(symbols="auto"), {"removed_hz": np.repeat([0, 9.0], 3)})
    columns = Align().transform(batch).columns
    np.testing.assert_array_equal(columns["symbols"], sequences)
    np.testing.assert_allclose(columns["delay_samples"], np.arange(6) / 2, atol=0.01)


def test_earlier_rejection_reason_is_kept():
    batch = Batch(np.zeros((2, 8192), np.complex64), Radio(), {"reason": np.array(["cut", ""])})
    assert list(Align().transform(batch).columns["reason"]) == ["cut", ALL_ZEROS]


def test_real_bursts_have_their_reference_cfo_and_delay(real_data):
    columns = Align().transform(read_heltec(real_data / "heltec/wired")).columns
    assert set(columns["reason"]) == {""}
    labels, delays = columns["label"], columns["delay_samples"]
    medians = [np.median(columns["cfo_hz"][labels == label]) for label in np.unique(labels)]
    np.testing.assert_allclose(medians, [-2135, -2540, -2078, -2484, -2356, -2248], atol=20)
    assert np.minimum(np.abs(delays), np.abs(delays + 1)).max() < 0.16


@pytest.mark.parametrize("symbol_index", range(8))
def test_real_bursts_are_rejected_if_one_symbol_differs(real_data, symbol_index):
    batch = read_heltec(real_data / "heltec/wired")[::20]
    symbols = np.array(batch.radio.symbols)
    symbols[symbol_index] -= 4
    mismatched = batch.with_data(batch.data, replace(batch.radio, symbols=list(symbols)))
    assert "" not in Align().transform(mismatched).columns["reason"]


@pytest.mark.parametrize("snr_db", [10, 20])
def test_snr_of_real_bursts_follows_added_noise(real_data, snr_db):
    batch = read_heltec(real_data / "heltec/wired")[::20]
    noisy = add_noise(batch.data, snr_db, samples_per_chip=1, rng=np.random.default_rng(0))
    columns = Align().transform(batch.with_data(noisy)).columns
    assert np.median(columns["snr_db"]) == pytest.approx(snr_db, abs=1)
    assert not Align().transform(batch).columns["is_overlapped"].any()
