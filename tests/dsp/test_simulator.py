import numpy as np
import pytest
from scipy.signal import chirp

from chirpmark.core.types import Radio
from chirpmark.datasets.splitting import split_rows
from chirpmark.dsp.channel import add_multipath, add_noise
from chirpmark.dsp.chirps import synthesize_ideal_burst
from chirpmark.dsp.simulator import draw_impairments, simulate_bursts, synthesize_transmission


def test_ideal_preamble_matches_scipy_chirp():
    expected = chirp(np.arange(1024) / 1e6, -62_500, 1.024e-3, 62_500, complex=True)
    np.testing.assert_allclose(synthesize_ideal_burst(Radio()), np.tile(expected, 8), atol=1e-9)


def test_impairment_magnitudes_match_real_recordings():
    device = draw_impairments(np.random.default_rng(0))
    (burst,) = synthesize_transmission(device, Radio(), np.zeros(1), np.zeros(1))
    error = burst / synthesize_ideal_burst(Radio())
    phase_rad = np.abs(np.angle(error)).reshape(8, 1024)[1:]
    assert 0.05 < phase_rad[:, :40].max() < 0.25 and phase_rad[:, 200:].max() < 0.02
    assert 0.85 < abs(error[:100]).mean() < 0.95 < abs(error[-1000:]).mean() < 1.01


def test_simulated_bursts_have_the_device_cfo():
    rng = np.random.default_rng(1)
    device = draw_impairments(rng)
    bursts = simulate_bursts(device, Radio(), np.arange(5000, 5010), snr_db=40, rng=rng)
    autocorrelation = np.sum(bursts[:, 1024:] * bursts[:, :-1024].conj())
    error_rad = np.angle(autocorrelation * np.exp(-2j * np.pi * device.cfo_hz * 1.024e-3))
    assert error_rad == pytest.approx(0, abs=0.01)


def test_add_noise_sets_the_in_band_snr():
    carrier = np.ones((50, 4096), np.complex64)
    noise = add_noise(carrier, 10, samples_per_chip=8, rng=np.random.default_rng(0)) - carrier
    in_band = np.abs(np.fft.fftfreq(4096)) < 1 / 16
    power = np.mean(np.abs(np.fft.fft(noise)[:, in_band]) ** 2) * in_band.sum() / 4096**2
    assert power == pytest.approx(0.1, rel=0.02)


def test_multipath_has_rician_mean_and_variance():
    faded = add_multipath(
        np.ones((4000, 64), np.complex64),
        delay_spread_s=1e-7,
        k_factor=3.0,
        doppler_hz=0.0,
        sample_rate_hz=1e6,
        rng=np.random.default_rng(0),
    )[:, 32]
    assert abs(faded.mean()) ** 2 == pytest.approx(3 / 4, rel=0.05)
    assert faded.var() == pytest.approx(1 / 4, rel=0.05)


@pytest.mark.parametrize("shuffle", [False, True])
def test_split_rows_is_70_10_20_per_device_and_keeps_groups(shuffle):
    columns = {"label": np.repeat(["a", "b"], [200, 100]), "group": np.arange(300) // 2}
    splits = split_rows(columns, np.arange(300), shuffle=shuffle, seed=0, hold_test=True)
    assert [np.sum(rows < 200) for rows in splits.values()] == [140, 20, 40]
    assert sorted(np.concatenate([np.unique(rows // 2) for rows in splits.values()])) == [
        *range(150)
    ]
    assert (splits["test"].min() == 160) != shuffle
