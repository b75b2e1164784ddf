"""EMD, EWT and successive VMD against EMD-signal and PySDKit."""

import numpy as np
import pytest
from helpers.vmd_cases import compute_relative_error, generate_burst, generate_noise, generate_tones
from hypothesis import given
from hypothesis import strategies as st
from PyEMD import EMD
from pysdkit import EWT, SVMD
from pysdkit._ewt.ewt import EWT_Meyer_FilterBank

from chirpmark import ChirpmarkError, vmd_residual
from chirpmark.dsp.decomposition.emd import compute_emd_residual, extract_imfs
from chirpmark.dsp.decomposition.ewt import compute_ewt_residual, detect_boundaries
from chirpmark.dsp.decomposition.svmd import compute_svmd_residual

FUNCTIONS = [compute_emd_residual, compute_ewt_residual, compute_svmd_residual]


def generate_signal(seed, n):
    rng = np.random.default_rng(seed)
    generate = generate_tones if seed % 2 else generate_burst
    return generate(rng, n) + 0.03 * generate_noise(rng, n)


def compute_reference_imfs(x, sifts):
    emd = EMD(FIXE=sifts, range_thr=0, total_power_thr=0)
    emd.emd(x, max_imf=len(x).bit_length())
    return emd.get_imfs_and_residue()[0]


@given(
    st.integers(0, 999), st.one_of(st.integers(3, 40), st.integers(41, 1500)), st.integers(1, 10)
)
def test_imfs_match_emd_signal(seed, n, sifts):
    x = generate_signal(seed, n).real.copy()
    np.testing.assert_allclose(extract_imfs(x, sifts), compute_reference_imfs(x, sifts), atol=1e-8)


def test_emd_extremum_of_plateau_is_its_middle():
    x = np.repeat(generate_signal(1, 200).real, 3)[1:-1]
    x[[0, -1]] += 0.01
    np.testing.assert_allclose(extract_imfs(x, 1)[0], compute_reference_imfs(x, 1)[0], atol=1e-9)


def test_emd_residual_subtracts_strongest_imfs_of_each_channel():
    x = generate_signal(0, 2048)
    actual = compute_emd_residual(x, 3)
    for part in np.real, np.imag:
        imfs = sorted(compute_reference_imfs(part(x), 10), key=np.linalg.norm)
        np.testing.assert_allclose(part(actual), part(x) - sum(imfs[-3:]), atol=1e-8)


@given(st.integers(0, 999), st.integers(300, 1200), st.integers(1, 4), st.integers(5, 9))
def test_ewt_matches_pysdkit(seed, n, n_modes, n_bands):
    x = generate_signal(seed, n).real
    boundaries = EWT(K=n_bands).fit_transform(x, return_all=True)[2]
    np.testing.assert_allclose(np.pi * detect_boundaries(x[None], n_bands), boundaries)
    filters = EWT_Meyer_FilterBank(boundaries, 2 * n).T ** 2
    # PySDKit's last wavelet rolls off at the Nyquist rate, where the frame is then not tight.
    filters[-1] = 1 - filters[:-1].sum(axis=0)
    modes = np.fft.ifft(np.fft.fft(np.append(x, x[::-1])) * filters).real[:, :n]
    expected = x - sum(sorted(modes, key=np.linalg.norm)[-n_modes:])
    np.testing.assert_allclose(compute_ewt_residual(x, n_modes, n_bands), expected, atol=1e-9)


@pytest.mark.parametrize(("seed", "max_modes", "alpha"), [(0, 4, 2e4), (1, 8, 2e4), (3, 2, 1000)])
def test_svmd_matches_pysdkit(seed, max_modes, alpha):
    x = generate_signal(seed, 256).real
    modes = SVMD(max_alpha=alpha, max_modes=max_modes).fit_transform(x)
    error = compute_svmd_residual(x, max_modes, alpha, exact=True) - (x - modes.sum(axis=0))
    # PySDKit fills the mirrored signal's Nyquist bin, which adds an alternating constant.
    signs = (-1.0) ** np.arange(len(x))
    np.testing.assert_allclose(error, np.mean(error * signs) * signs, atol=1e-8)


def test_svmd_stops_before_its_cap():
    x = np.cos(0.4 * np.arange(512)) + 1e-3 * generate_noise(np.random.default_rng(0), 512).real
    mode_count = len(SVMD(max_alpha=2000).fit_transform(x))
    capped = [compute_svmd_residual(x, cap) for cap in (mode_count - 1, mode_count, 30)]
    assert mode_count < 30
    assert not np.array_equal(capped[0], capped[1])
    np.testing.assert_array_equal(capped[1], capped[2])


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("alpha", [2000, 20_000])
def test_svmd_mesh_matches_exact(seed, alpha):
    x = generate_signal(seed, 8192)
    expected = compute_svmd_residual(x, 4, alpha, exact=True)
    assert compute_relative_error(compute_svmd_residual(x, 4, alpha), expected) < 1e-3


@pytest.mark.parametrize("function", FUNCTIONS[1:])
def test_complex_residual_commutes_with_phase_rotation(function):
    x = generate_signal(2, 1024)
    np.testing.assert_allclose(function(x * np.exp(1j), 3), function(x, 3) * np.exp(1j), atol=1e-7)


@pytest.mark.parametrize("function", FUNCTIONS)
@given(st.integers(3, 300), st.sampled_from("fdFD"), st.integers(-100, 100))
def test_residual_keeps_dtype_and_is_independent_of_batch_and_scale(function, n, dtype, exponent):
    x = np.array([generate_signal(0, n), generate_signal(1, n), np.ones(n)])
    x = (x if dtype.isupper() else x.real).astype(dtype)
    original, actual = x.copy(), function(x, 2)
    assert actual.dtype == x.dtype and np.isfinite(actual).all()
    np.testing.assert_array_equal(x, original)
    np.testing.assert_array_equal(actual, [function(row, 2) for row in x])
    np.testing.assert_allclose(function(x * 2.0**exponent, 2) / 2.0**exponent, actual, atol=1e-6)


@pytest.mark.parametrize("function", [*FUNCTIONS, vmd_residual])
@pytest.mark.parametrize(
    ("x", "n_modes", "message"),
    [
        (np.ones((500, 1)), 2, "axis 1"),
        (np.ones((500, 2)), 2, "axis 1"),
        (np.ones((8192, 8)), 2, "axis 1"),
        (np.ones((4, 500, 1)), 2, "axis 2"),
        ([[1, 2, 3], [1, np.nan, 3]], 2, r"x\[1\]"),
        (np.ones(50), 0, "n_modes"),
    ],
)
def test_invalid_input_raises(function, x, n_modes, message):
    with pytest.raises(ChirpmarkError, match=message):
        function(x, n_modes)
