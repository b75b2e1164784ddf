import numpy as np
import pytest
from helpers.vmd_cases import generate_burst, generate_noise
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import spectrogram
from scipy.signal.windows import gaussian

from chirpmark import ChirpmarkError
from chirpmark.dsp.spectrogram import (
    compute_gray_spectrogram,
    compute_stft_power,
    create_gaussian_window,
    estimate_peak_magnitude,
)


def generate_signals(n, count=3):
    rng = np.random.default_rng(n)
    return np.array([generate_burst(rng, n) + 0.01 * generate_noise(rng, n) for _ in range(count)])


def compute_scipy_power(x, ws):
    window, padded = gaussian(ws, (ws - 1) / 5), np.pad(x, ((0, 0), (ws // 4, ws // 4)))
    options = {"detrend": False, "return_onesided": False, "scaling": "spectrum"}
    power = spectrogram(padded, window=window, noverlap=ws - ws // 2, **options)[2]
    return np.fft.fftshift(power, axes=1) * window.sum() ** 2


@given(st.integers(4, 300), st.integers(0, 2000))
def test_power_matches_scipy(ws, extra):
    x = generate_signals(ws + extra)
    actual = compute_stft_power(x, create_gaussian_window(ws), ws // 2, ws // 4)
    np.testing.assert_allclose(actual, compute_scipy_power(x, ws), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(("ws", "frames"), [(128, 128), (256, 64)])
def test_power_matches_torchaudio(ws, frames):
    import torch
    import torchaudio

    x, window = generate_signals(8192), create_gaussian_window(ws)
    options = {"power": 2, "normalized": False, "center": False, "onesided": False}
    expected = torchaudio.functional.spectrogram(
        torch.from_numpy(x), ws // 4, torch.from_numpy(window), ws, ws // 2, ws, **options
    )
    assert expected.shape == (3, ws, frames)
    actual = compute_stft_power(x, window, ws // 2, ws // 4)
    np.testing.assert_allclose(actual, np.fft.fftshift(expected.numpy(), axes=1), rtol=1e-9)


@given(st.integers(4, 300), st.integers(0, 9000), st.integers(-30, 30), st.booleans())
def test_gray_levels_are_correctly_rounded_at_any_scale(ws, extra, decades, linear):
    x = generate_signals(ws + extra, count=5)
    power = compute_scipy_power(x, ws)
    power /= power.max(axis=(1, 2), keepdims=True)
    level = 255 * (np.sqrt(power) if linear else np.maximum(1 + np.log10(power) / 8, 0))
    scaled, scale = (x * 10.0**decades).astype(np.complex64), "linear" if linear else "db"
    images = compute_gray_spectrogram(scaled, ws, scale=scale)
    assert np.abs(images - level).max() < 0.55
    np.testing.assert_array_equal(
        images[3:4], compute_gray_spectrogram(scaled[3:4], ws, scale=scale)
    )


def test_absolute_scale_is_independent_of_each_image_peak():
    x = generate_signals(1000) * [[1], [0.1], [30]]
    magnitude = np.sqrt(compute_scipy_power(x, 64))
    reference = estimate_peak_magnitude(x, 64)
    assert reference == pytest.approx(magnitude[0].max())
    actual = compute_gray_spectrogram(x, 64, scale="absolute", reference=reference)
    assert np.abs(actual - 255 * magnitude / (magnitude + reference)).max() < 0.51


def test_tone_peaks_in_its_row_and_zero_signal_is_zero():
    tone = np.exp(-2j * np.pi * np.arange(1024) / 8)
    images = compute_gray_spectrogram(np.array([tone, 0 * tone]), 64)
    assert set(images[0].argmax(axis=0)) == {32 - 8}
    assert not images[1].any()


@pytest.mark.parametrize(
    ("x", "ws", "message"),
    [
        (np.ones((1, 100)), 128, "window_samples=128"),
        (np.ones(100), 16, "batch, sample"),
        (np.ones((1, 100)), 2, "window_samples"),
        (np.array([[1.0] * 32, [np.nan] * 32]), 16, r"x\[1\]"),
    ],
)
def test_invalid_input_raises(x, ws, message):
    with pytest.raises(ChirpmarkError, match=message):
        compute_gray_spectrogram(x, ws)
