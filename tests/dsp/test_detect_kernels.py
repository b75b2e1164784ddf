"""The detector's kernels against NumPy and SciPy."""

import numpy as np
import pytest
from scipy.signal import ShortTimeFFT
from scipy.signal.windows import cosine

from chirpmark.dsp.detect.downconversion import design_lowpass, downconvert_and_resample
from chirpmark.dsp.detect.sample_buffer import SampleBuffer
from chirpmark.dsp.detect.spectrogram import CELL_MEAN, CELL_RELATIVE_VARIANCE, CfarSpectrogram


def generate_noise(count):
    return np.random.default_rng(0).standard_normal(2 * count, np.float32).view(np.complex64)


def compute_cells(samples, size, hop):
    buffer = SampleBuffer()
    buffer.append(samples)
    return CfarSpectrogram(size, hop).compute_cells(buffer)[:, :size].astype(float)


@pytest.mark.parametrize("size", [16, 48, 320])
def test_cells_follow_scipy_spectrogram(size):
    samples, hop = generate_noise(600 * size), 3 * size // 4
    actual = compute_cells(samples, size, hop)
    transform = ShortTimeFFT(cosine(size), hop, 1.0, fft_mode="twosided")
    power = transform.spectrogram(samples, p0=0, p1=len(actual), k_offset=size // 2).T
    expected = np.minimum(power / power.mean(), 5)
    assert np.corrcoef(actual[200:].ravel(), expected[200:].ravel())[0, 1] > 0.97


def test_cell_statistics_hold_in_colored_noise_with_tone_and_dc_offset():
    noise = generate_noise(1 << 19)
    tone = 0.5 * np.exp(0.7j * np.arange(len(noise)))
    cells = compute_cells(noise + 0.7 * np.roll(noise, 1) + tone + 30, 128, 102)[1000:]
    np.testing.assert_allclose(cells.mean(axis=0), CELL_MEAN, rtol=0.15)
    assert cells.mean() == pytest.approx(CELL_MEAN, rel=0.01)
    assert cells.var() / CELL_MEAN**2 == pytest.approx(CELL_RELATIVE_VARIANCE, rel=0.07)


@pytest.mark.parametrize("step", [0.4, 1.0, 2.7, 19.2])
def test_resampled_tone_matches_closed_form(step):
    mixer, residual, start, count = 0.21, 0.2 / max(step, 1), 700.37, 1500
    samples = np.exp(2j * np.pi * (mixer + residual) * np.arange(40_000)) + (2 - 1j)
    actual = downconvert_and_resample(
        samples.astype(np.complex64),
        dc=2 - 1j,
        cycles_per_sample=mixer,
        start=start,
        step=step,
        count=count,
        table=design_lowpass(max(step, 1.0), 30, 9.0),
    )
    expected = np.exp(2j * np.pi * (mixer * start + residual * (start + step * np.arange(count))))
    np.testing.assert_allclose(actual, expected, atol=2e-4)
