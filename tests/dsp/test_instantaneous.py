import numpy as np
from helpers.vmd_cases import generate_burst, generate_noise
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from chirpmark.dsp.instantaneous import compute_hilbert_spectrum, compute_instantaneous_statistics


@given(st.integers(0, 999), st.integers(16, 2000))
def test_statistics_match_scipy(seed, n):
    rng = np.random.default_rng(seed)
    x = generate_burst(rng, n) + 0.2 * generate_noise(rng, n)
    phase = np.unwrap(np.angle(x)) / (2 * np.pi)
    expected = [
        [v.var(), stats.skew(v), stats.kurtosis(v)] for v in (abs(x), np.diff(phase), phase)
    ]
    np.testing.assert_allclose(compute_instantaneous_statistics(x), expected, rtol=1e-5, atol=1e-6)


def test_statistics_of_constant_signal_are_zero():
    assert not compute_instantaneous_statistics(np.ones((2, 64), np.complex64)).any()


def test_hilbert_spectrum_of_tones_has_their_rows_and_amplitudes():
    frequencies, amplitudes = np.array([[-0.075, 0.025, 0.3], [1.0, 0.2, 5.0]])[..., None]
    modes = amplitudes * np.exp(2j * np.pi * frequencies * np.arange(801))
    expected = np.zeros((4, 8))
    expected[0], expected[2] = 255, 51  # The third tone is out of range.
    np.testing.assert_array_equal(compute_hilbert_spectrum(modes[None], (4, 8), 0.1)[0], expected)


def test_hilbert_spectrum_of_linear_chirp_is_diagonal():
    time = np.arange(1601)
    chirp = np.exp(2j * np.pi * (-0.1 * time + 0.1 * time**2 / 1600))
    image = compute_hilbert_spectrum(chirp[None, None], (16, 16), 0.1)[0]
    np.testing.assert_array_equal(image, 255 * np.eye(16))
