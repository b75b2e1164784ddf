import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

from chirpmark.dsp.phase import wraps

SYMBOLS = [0, 0, 41, 9, 125, 60, 60, 93, 41]


def compute_ringing_rad(elapsed_chips):
    return 0.2 * np.exp(-elapsed_chips.clip(0) / 3) * np.sin(elapsed_chips.clip(0))


def synthesize_symbols(symbols, sf, rate=2, clock_error=0.0):
    """Integrate the frequency, and add a ringing in proportion to each frequency step."""
    chips, fine = 1 << sf, 4 * rate
    time_chips = np.arange(len(symbols) * chips * fine) / fine
    midpoints = time_chips + 0.5 / fine
    frequency = (midpoints + np.repeat(symbols, chips * fine)) % chips / chips - 0.5
    phase_rad = 2 * np.pi * (np.cumsum(frequency) - frequency) / fine
    steps = np.diff(frequency, prepend=frequency[0]) - 1 / (chips * fine)
    ringing = compute_ringing_rad(np.arange(40 * fine) / fine)
    phase_rad -= np.convolve(steps, ringing)[: len(steps)]
    sampled = time_chips[::4] + clock_error * (time_chips[::4] - time_chips.mean())
    return np.exp(1j * np.interp(sampled, time_chips, phase_rad)).astype(np.complex64)


def measure_response(samples, symbols, sf):
    bursts = np.atleast_2d(samples).astype(np.complex64)
    return wraps.measure_wrap_response(bursts, np.tile(symbols, (len(bursts), 1)), sf)


@given(
    sf=st.integers(7, 10),
    rate=st.sampled_from([1, 2]),
    symbols=st.lists(st.integers(0, 127), min_size=3, max_size=12),
)
def test_window_is_the_step_response_for_any_payload_and_spreading_factor(sf, rate, symbols):
    symbols = [50, 50, *symbols]
    response = measure_response(3j * synthesize_symbols(symbols, sf, rate), symbols, sf)
    expected = np.exp(1j * compute_ringing_rad(wraps.get_lags_chips(rate)))
    assert response.wrap_count[0] >= 2
    np.testing.assert_allclose(
        response.window[0], expected / wraps.estimate_gains(expected), atol=2e-3
    )


def test_only_isolated_wraps_are_counted():
    # Symbol 0 before 41 and symbols 9 and 125 wrap next to a step between symbols.
    assert measure_response(synthesize_symbols(SYMBOLS, 7), SYMBOLS, 7).wrap_count[0] == 6
    response = measure_response(synthesize_symbols([1, 2, 3], 7), [1, 2, 3], 7)
    assert response.wrap_count[0] == 0
    assert np.isfinite(response.features).all()


def test_noise_is_the_variance_of_the_features():
    clean = synthesize_symbols(SYMBOLS, 7)
    noise = 0.1 * np.random.default_rng(0).standard_normal((300, 2 * len(clean))).view(complex)
    response = measure_response(clean + noise, SYMBOLS, 7)
    assert response.noise.mean() == pytest.approx(0.1**2 / 6, rel=0.1)
    assert response.features.var(axis=0).mean() == pytest.approx(0.1**2 / 6, rel=0.1)


@pytest.mark.parametrize("rate", [1, 2])
@pytest.mark.parametrize("cfo_cycles_per_chip", [-0.17, -0.01, 0.18])
def test_notch_and_dc_spike_do_not_reach_the_features(rate, cfo_cycles_per_chip):
    clean = synthesize_symbols([0] * 8, 7, rate)
    pole = np.exp(2j * np.pi * cfo_cycles_per_chip / rate)
    spike = 0.1 * pole ** np.arange(len(clean))
    notched = lfilter([1, -pole], [1, -pole * 0.987 ** (1 / rate)], clean) + spike
    before, after = (measure_response(samples, [0] * 8, 7) for samples in (clean, notched))
    assert np.linalg.norm(after.window - before.window) > 0.15
    assert np.linalg.norm(after.features - before.features) < 0.04


def test_overlapped_wraps_lose_their_weight():
    symbols = [0] * 12
    clean = synthesize_symbols(symbols, 7)
    noise = np.random.default_rng(0).standard_normal(2 * len(clean)).view(complex)
    overlapped = clean + noise * np.where(np.arange(len(clean)) < 900, 0.5, 0.01)
    error = (
        measure_response(overlapped, symbols, 7).features
        - measure_response(clean, symbols, 7).features
    )
    assert error.std() < 0.01


def test_clock_error_barely_changes_the_features():
    exact, drifting = (
        measure_response(synthesize_symbols([0] * 8, 11, clock_error=error), [0] * 8, 11)
        for error in (0, 20e-6)
    )
    assert np.linalg.norm(drifting.features - exact.features) < 0.1


def test_canonical_basis_depends_only_on_the_span():
    rng = np.random.default_rng(0)
    vectors = np.linalg.qr(rng.standard_normal((30, 22)).view(complex))[0]
    rotation = np.linalg.qr(rng.standard_normal((11, 22)).view(complex))[0]
    basis = wraps.select_canonical_basis(vectors)
    np.testing.assert_allclose(wraps.select_canonical_basis(vectors @ rotation), basis, atol=1e-9)
    np.testing.assert_allclose(basis.conj().T @ basis, np.eye(11), atol=1e-9)


@pytest.mark.parametrize(
    ("rate", "expected"), [(1, [0.9418, -0.3877, -1.2778]), (2, [0.3855, 1.6968, 0.2441])]
)
def test_feature_basis_is_that_of_stored_models(rate, expected):
    features = wraps.project_windows(np.exp(0.3j * wraps.get_lags_chips(rate)))
    np.testing.assert_allclose(features[[0, 5, -1]], expected, atol=1e-3)
