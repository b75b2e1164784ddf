import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.types import Radio
from chirpmark.dsp.alignment.estimation import (
    ALL_ZEROS,
    NOT_FINITE,
    SYMBOL_MISMATCH,
    apply_alignment,
    estimate_alignment,
)
from chirpmark.dsp.channel import add_indoor_multipath, add_noise
from chirpmark.dsp.simulator import draw_impairments, simulate_bursts

HEADER = Radio(7, 250e3, 250e3, (41, 9, 125, 13, 109, 97, 93, 41))
RADIOS = [
    Radio(),
    HEADER,
    Radio(8, 125e3, 300e3),
    Radio(9, 500e3, 2.4e6, (3, 100, 500, 7, 7, 300)),
    Radio(12, 125e3, 250e3),
]


def synthesize_reference(radio, delay_samples=0.0, cfo_hz=0.0, phase_rad=0.0):
    """Build each symbol as a cyclic shift of one compute_chirp, independently of the package."""
    n = np.arange(radio.burst_samples)
    index, chip_offset = np.divmod((n - delay_samples) / radio.samples_per_chip, radio.chips)
    shift = np.array(radio.symbols)[index.clip(0, len(radio.symbols) - 1).astype(int)]

    def compute_chirp(chip):
        return np.exp(1j * np.pi * chip * (chip / radio.chips - 1))

    carrier = np.exp(1j * (phase_rad + 2 * np.pi * cfo_hz * n / radio.sample_rate_hz))
    return (
        compute_chirp((chip_offset + shift) % radio.chips) / compute_chirp(shift) * carrier
    ).astype(np.complex64)


def simulate_reception(radio, count, snr_db, multipath=False):
    rng = np.random.default_rng(0)
    delays = rng.uniform(-3, 3, count) * radio.samples_per_chip
    cfos_hz = rng.uniform(-0.4, 0.4, count) * radio.bandwidth_hz
    bursts = np.array(
        [synthesize_reference(radio, d, f, 1.0) for d, f in zip(delays, cfos_hz, strict=True)]
    )
    if multipath:
        bursts = add_indoor_multipath(bursts, sample_rate_hz=radio.sample_rate_hz, rng=rng)
    noisy = add_noise(bursts, snr_db, samples_per_chip=radio.samples_per_chip, rng=rng)
    return noisy, delays, cfos_hz


@pytest.mark.parametrize("radio", RADIOS, ids=str)
def test_cfo_delay_phase_power_and_snr_are_estimated(radio):
    bursts, delays, cfos_hz = simulate_reception(radio, 20, 20)
    alignment = estimate_alignment(0.1 * bursts, radio)
    assert list(alignment.reason) == [""] * 20
    np.testing.assert_allclose(alignment.delay_samples, delays, atol=0.01 * radio.samples_per_chip)
    np.testing.assert_allclose(alignment.cfo_hz, cfos_hz, atol=1.5)
    np.testing.assert_allclose(alignment.phase_rad, 1.0, atol=0.03)
    np.testing.assert_allclose(alignment.snr_db, 20, atol=1.5)
    np.testing.assert_allclose(alignment.power_db, -20, atol=0.5)


@pytest.mark.parametrize("radio", RADIOS, ids=str)
@pytest.mark.parametrize(("snr_db", "multipath"), [(3, False), (15, True)])
def test_noise_and_multipath_cause_no_chip_error_or_rejection(radio, snr_db, multipath):
    bursts, delays, _ = simulate_reception(radio, 30, snr_db, multipath)
    alignment = estimate_alignment(bursts, radio)
    assert list(alignment.reason) == [""] * 30
    np.testing.assert_allclose(alignment.delay_samples, delays, atol=0.7 * radio.samples_per_chip)


@given(
    sf=st.integers(7, 9),
    rate=st.floats(1.5, 9),
    symbols=st.lists(st.integers(0, 127), min_size=4, max_size=10),
    delay_chips=st.floats(-5, 5),
    relative_cfo=st.floats(-0.45, 0.45),
)
def test_any_radio_aligns(sf, rate, symbols, delay_chips, relative_cfo):
    radio = Radio(sf, 125e3, 125e3 * rate, symbols)
    alignment = estimate_alignment(
        synthesize_reference(radio, delay_chips * rate, relative_cfo * 125e3)[None], radio
    )
    assert alignment.reason[0] == ""
    assert alignment.delay_samples[0] == pytest.approx(delay_chips * rate, abs=0.01)
    assert alignment.cfo_hz[0] == pytest.approx(relative_cfo * 125e3, abs=0.1)


@pytest.mark.parametrize("radio", RADIOS, ids=str)
def test_invalid_bursts_are_rejected_with_a_reason(radio):
    rng = np.random.default_rng(1)
    valid = synthesize_reference(radio)
    nan, infinite, truncated = valid.copy(), valid.copy(), valid.copy()
    nan[5], infinite[7], truncated[len(truncated) // 2 :] = np.nan, np.inf, 0
    symbols = np.array(radio.symbols)
    symbols[3] += 4
    one_wrong = synthesize_reference(
        Radio(radio.sf, radio.bandwidth_hz, radio.sample_rate_hz, list(symbols))
    )
    noise = rng.standard_normal(2 * len(valid)).view(complex)
    mismatched = [one_wrong, truncated, noise, np.ones_like(valid), valid.conj()]
    alignment = estimate_alignment(
        np.array([valid, 1e30 * valid, nan, infinite, 0 * valid, *mismatched]), radio
    )
    assert (
        list(alignment.reason)
        == ["", "", NOT_FINITE, NOT_FINITE, ALL_ZEROS] + [SYMBOL_MISMATCH] * 5
    )
    assert np.isfinite(
        [alignment.cfo_hz, alignment.delay_samples, alignment.power_db, alignment.snr_db]
    ).all()


def test_wrong_burst_length_raises():
    with pytest.raises(ChirpmarkError, match="8192"):
        estimate_alignment(np.ones((2, 1000), np.complex64), Radio())


@pytest.mark.parametrize("radio", RADIOS[:4], ids=str)
def test_result_is_independent_of_batch_size(radio):
    def align_bursts(bursts):
        alignment = estimate_alignment(bursts, radio)
        estimates = alignment.cfo_hz, alignment.delay_samples, alignment.phase_rad
        return (
            *estimates,
            alignment.snr_db,
            apply_alignment(bursts, radio, radio.at_samples_per_chip(8), *estimates),
        )

    bursts = simulate_reception(radio, 9, 10)[0]
    original = bursts.copy()
    for batched, single in zip(align_bursts(bursts), align_bursts(bursts[5:6]), strict=True):
        # SciPy's single-precision FFT may round a batch differently.
        np.testing.assert_allclose(batched[5], single[0], rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(bursts, original)


@pytest.mark.parametrize("rate_hz", [300e3, 1e6, 1.024e6, 2.4e6])
def test_correction_restores_the_ideal_burst_at_any_gain_and_cfo(rate_hz):
    radio, target = Radio(sample_rate_hz=rate_hz), Radio()
    delays, cfos_hz, phases = np.array([[-2.3, 0.0, 1.6], [-36e3, 0.0, 20e3], [2.0, 0.0, -1.0]])
    bursts = np.array(
        [
            synthesize_reference(radio, *estimates)
            for estimates in zip(delays, cfos_hz, phases, strict=True)
        ]
    )
    aligned = apply_alignment(
        bursts * [[1e-20], [1], [1e20]], radio, target, cfos_hz, delays, phases
    )
    np.testing.assert_allclose(np.mean(np.abs(aligned) ** 2, axis=1), 1, rtol=1e-5)
    assert (
        np.sqrt(
            np.mean(np.abs(aligned - synthesize_reference(target))[:, 64:-64] ** 2, axis=1)
        ).max()
        < 0.02
    )


@pytest.mark.parametrize("radio", RADIOS[:3], ids=str)
@pytest.mark.parametrize("snr_db", [0, 25, 50])
def test_snr_excludes_pll_distortion_and_multipath(radio, snr_db):
    rng = np.random.default_rng(0)
    device = draw_impairments(rng)
    bursts = simulate_bursts(device, radio, np.arange(20), snr_db=snr_db, rng=rng, multipath=True)
    alignment = estimate_alignment(bursts, radio)
    assert np.median(alignment.snr_db) == pytest.approx(snr_db, abs=1.5)
    assert alignment.is_overlapped.mean() <= 0.05


def test_snr_excludes_the_receiver_notch_and_dc_spike():
    bursts = lfilter([1, -1], [1, -0.987], [synthesize_reference(HEADER, 0, -2e3)] * 20)
    noisy = add_noise(bursts, 25, samples_per_chip=1, rng=np.random.default_rng(0)) + 0.1
    alignment = estimate_alignment(noisy, HEADER)
    assert np.median(alignment.snr_db) == pytest.approx(25, abs=1.5)
    assert not alignment.is_overlapped.any()


@pytest.mark.parametrize(
    "interferer",
    [
        synthesize_reference(Radio(), 300, 9e3),
        synthesize_reference(Radio(9, symbols=(7, 300))),
        synthesize_reference(Radio(8, symbols=(7, 30, 99, 0))) * (np.arange(8192) > 4000) * 1.4,
    ],
    ids=["preamble", "another spreading factor", "second half"],
)
def test_second_signal_is_reported_as_interference(interferer):
    alignment = estimate_alignment(
        simulate_reception(Radio(), 20, 30)[0] + 0.1**0.5 * interferer, Radio()
    )
    assert alignment.is_overlapped.mean() >= 0.9
    assert np.median(alignment.sir_db) == pytest.approx(10, abs=2.5)
    assert np.median(alignment.snr_db) == pytest.approx(30, abs=1.5)
