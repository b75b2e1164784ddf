import numpy as np
import pytest
from helpers.vmd_cases import (
    compute_relative_error,
    draw_case,
    generate_burst,
    generate_noise,
    generate_tones,
    is_stable,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import dct, idct
from scipy.signal import resample
from vmdpy import VMD

from chirpmark import ChirpmarkError, vmd, vmd_residual


def generate_three_tones(n, seed=0):
    time = np.arange(n)
    waves = [np.cos(2 * np.pi * f * time) * a for f, a in ((0.31, 0.3), (0.12, 0.5), (0.03, 1))]
    return sum(waves) + 0.05 * np.random.default_rng(seed).normal(size=n), np.array(waves)


def remove_nyquist(modes):
    """vmdpy fills the mirrored signal's Nyquist bin, which adds an alternating constant."""
    sign = (-1.0) ** np.arange(modes.shape[-1])
    return modes - np.mean(modes * sign, axis=-1, keepdims=True) * sign


def compute_reference_vmd(x, centers, alpha=2000, tau=0.01, max_sweeps=500, tol=5e-3):
    """Run the textbook iteration on spectra, with MATLAB's stopping rule, at unit RMS."""
    spectrum, n = dct(x), len(x)
    frequency, centers = np.arange(n) / (2 * n), np.array(centers, float)
    modes, multiplier = np.zeros((len(centers), n), spectrum.dtype), 0
    for iteration in range(1, max_sweeps + 1):  # noqa: B007
        before = modes.copy()
        for k in range(len(modes)):
            rest = spectrum - modes.sum(axis=0) + modes[k] + multiplier / 2
            modes[k] = rest / (1 + alpha * (frequency - centers[k]) ** 2)
            centers[k] = np.average(frequency, weights=abs(modes[k]) ** 2)
        multiplier = multiplier + tau * (spectrum - modes.sum(axis=0))
        change = np.sum(abs(modes - before) ** 2, axis=1)
        absolute = change.sum() / n / np.mean(abs(x) ** 2)
        if absolute < 5e-6 and np.sum(change / np.sum(abs(before) ** 2, axis=1)) < tol:
            break
    return idct(modes)[np.argsort(-centers)], iteration


@pytest.mark.parametrize(
    ("n", "n_modes", "alpha", "tau"), [(512, 3, 2000, 0.01), (300, 2, 100, 0), (1000, 5, 2e4, 0.1)]
)
def test_exact_matches_vmdpy(n, n_modes, alpha, tau):
    x, _ = generate_three_tones(n)
    expected, _, centers = VMD(x, alpha, tau, n_modes, 0, 1, 0)
    order = np.argsort(-centers[-1])
    actual = vmd(x, n_modes, alpha, tau, max_sweeps=498, tol=0, init="uniform", exact=True)
    np.testing.assert_allclose(actual.frequencies, centers[-1, order], rtol=0, atol=1e-9)
    np.testing.assert_allclose(remove_nyquist(actual.modes - expected[order]), 0, atol=1e-9)


@pytest.mark.parametrize("exact", [True, False])
def test_complex_peak_initialization_and_stopping_match_reference(exact):
    x = generate_three_tones(2001)[0] + 1j * generate_three_tones(2001, seed=1)[0][::-1]
    power = abs(dct(x)) ** 2
    peaks = np.flatnonzero((power > np.roll(power, 1)) & (power > np.roll(power, -1)))
    start = peaks[np.argsort(-power[peaks])[:3]] / (2 * len(x))
    modes, iteration_count = compute_reference_vmd(x, start, tau=0)
    assert iteration_count < 500
    actual = vmd(x, 3, tau=0, exact=exact).modes
    np.testing.assert_allclose(actual, modes, atol=1e-10 if exact else 1e-5)


def test_tones_are_recovered_in_descending_frequency():
    x, waves = generate_three_tones(4096)
    result = vmd(x, 3, init="uniform")
    np.testing.assert_allclose(result.frequencies, [0.31, 0.12, 0.03], atol=1e-3)
    assert np.std(result.modes - waves, axis=1).max() < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 240, 60))
def test_mesh_residual_matches_exact(first):
    unstable_seeds = []
    for seed in range(first, first + 60):
        kind, x, options = draw_case(seed)
        exact = vmd_residual(x, **options, exact=True)
        error = compute_relative_error(vmd_residual(x, **options), exact)
        if not error < 1e-3:
            assert not is_stable(x, options, exact), (seed, kind, error)
            unstable_seeds.append(seed)
    assert len(unstable_seeds) <= 1, unstable_seeds


def test_mesh_residual_matches_exact_on_real_bursts(real_data):
    files = sorted((real_data / "heltec" / "wired").rglob("*.*"))[::200]
    assert len(files) >= 10
    bursts = resample(np.array([np.fromfile(file, np.complex64) for file in files]), 8192, axis=1)
    actual, exact = vmd_residual(bursts, 4), vmd_residual(bursts, 4, exact=True)
    assert max(map(compute_relative_error, actual, exact, strict=True)) < 1e-3


@pytest.mark.parametrize("n", [1, 2, 3])
def test_shortest_signals_decompose(n):
    x = np.arange(1.0, n + 1)
    result = vmd(x, 2)
    np.testing.assert_allclose(result.modes.sum(axis=0) + result.residual, x)


def test_long_signal_modes_match_exact():
    rng = np.random.default_rng(1)
    x = generate_burst(rng, 100_003) + 0.1 * generate_noise(rng, 100_003)
    actual, exact = vmd(x, 3, max_sweeps=60), vmd(x, 3, max_sweeps=60, exact=True)
    assert compute_relative_error(actual.residual, exact.residual) < 1e-3
    assert max(map(compute_relative_error, actual.modes, exact.modes, strict=True)) < 1e-3


@st.composite
def draw_signals(draw):
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    n = draw(st.one_of(st.integers(4, 40), st.integers(41, 3000)))
    x = np.array(
        [
            generate(rng, n)
            for generate in (
                generate_noise,
                generate_tones,
                generate_burst,
                lambda _, n: np.ones(n),
            )
        ]
    )
    dtype = np.dtype(draw(st.sampled_from("fdFD")))
    return (x if dtype.kind == "c" else x.real + 1e-3).astype(dtype)


@given(draw_signals(), st.integers(1, 6), st.sampled_from(["peaks", "uniform"]))
def test_modes_and_residual_sum_to_signal(x, n_modes, init):
    before = x.copy()
    result = vmd(x, n_modes, init=init)
    assert result.modes.shape == (4, n_modes, x.shape[1])
    assert result.modes.dtype == result.residual.dtype == x.dtype
    atol = 1e-5 if x.dtype.char in "fF" else 1e-10
    np.testing.assert_allclose(result.modes.sum(axis=1) + result.residual, x, rtol=0, atol=atol)
    assert np.all(np.diff(result.frequencies) <= 0)
    assert np.all((result.frequencies >= 0) & (result.frequencies <= 0.5))
    np.testing.assert_array_equal(vmd_residual(x, n_modes, init=init), result.residual)
    np.testing.assert_array_equal(x, before)


@given(draw_signals(), st.permutations(range(4)))
def test_result_is_independent_of_batch(x, order):
    individual = np.array([vmd_residual(signal, 3) for signal in x])
    batched = vmd_residual(x[order].reshape(2, 2, -1), 3)
    np.testing.assert_array_equal(batched.reshape(x.shape), individual[order])


@given(draw_signals(), st.floats(-0.8, 0.9))
def test_result_is_scale_equivariant(x, exponent_fraction):
    scale = 2.0 ** round(exponent_fraction * np.finfo(x.dtype).maxexp)
    scaled, unscaled = vmd(x * scale, 2), vmd(x, 2)
    np.testing.assert_array_equal(scaled.frequencies, unscaled.frequencies)
    np.testing.assert_allclose(scaled.residual / scale, unscaled.residual, rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("edge", ["max", "smallest_subnormal"])
def test_extreme_amplitudes_give_finite_results(dtype, edge):
    x = np.sign(generate_three_tones(1000)[0]).astype(dtype) * getattr(np.finfo(dtype), edge)
    result = vmd(x, 3)
    assert np.isfinite(result.modes).all() and np.isfinite(result.residual).all()
    np.testing.assert_allclose(result.frequencies, vmd(np.sign(x), 3).frequencies, atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"alpha": 1e-6},
        {"alpha": 1e12},
        {"tau": 1},
        {"max_sweeps": 1},
        {"n_modes": 64},
        {"tol": 1e6},
    ],
)
def test_extreme_settings_match_exact(options):
    x, options = generate_three_tones(1500)[0], {"n_modes": 3, **options}
    exact = vmd_residual(x, **options, exact=True)
    assert compute_relative_error(vmd_residual(x, **options), exact) < 1e-3


def test_result_is_independent_of_threads_layout_and_dtype(monkeypatch):
    x = np.random.default_rng(0).integers(-99, 99, (5000, 30)).T
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    threaded = vmd_residual(x, 2, max_sweeps=20)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    np.testing.assert_array_equal(threaded, vmd_residual(x.astype(float, "C"), 2, max_sweeps=20))
    assert vmd(x[:0], 2).modes.shape == (0, 2, 5000)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ([[1, 2], [1, np.nan]], {}, r"x\[1\].*NaN"),
        ([1, complex(0, np.inf)], {}, "x, .*infinity"),
        ([[[1, 2]], [[0, 0]]], {}, r"x\[1\]\[0\].*zeros"),
        ([], {}, r"shape \(0,\)"),
        (3.0, {}, r"shape \(\)"),
        ([[1, 2], [3]], {}, "length"),
        (["a"], {}, "dtype"),
        ([1, 2], {"n_modes": 0}, "n_modes"),
        ([1, 2], {"n_modes": 65}, "n_modes"),
        ([1, 2], {"alpha": np.nan}, "alpha"),
        ([1, 2], {"tau": -1}, "tau"),
        ([1, 2], {"max_sweeps": 10**9}, "max_sweeps"),
        ([1, 2], {"init": "random"}, "init"),
    ],
)
def test_invalid_input_raises(x, options, message):
    with pytest.raises(ChirpmarkError, match=message):
        vmd(x, **{"n_modes": 2, **options})
