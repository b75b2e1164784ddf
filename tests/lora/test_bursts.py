"""Demodulation of stored bursts."""

import numpy as np
import pytest
from helpers.lora_packets import encode_reference

from chirpmark.core.types import Radio
from chirpmark.dsp.chirps import synthesize_ideal_burst
from chirpmark.dsp.simulator import draw_impairments, simulate_bursts
from chirpmark.lora.bursts import demodulate_bursts


@pytest.mark.parametrize(("sf", "rate_hz"), [(5, 1e6), (7, 200e3), (7, 1e6), (9, 250e3)])
@pytest.mark.parametrize("is_preamble", [False, True])
def test_any_symbols_are_recovered_despite_cfo_and_delay(sf, rate_hz, is_preamble):
    rng = np.random.default_rng(sf)
    radio = Radio(sf, 125e3, rate_hz, (rng.integers(0, 2**sf, 8) * (not is_preamble)).tolist())
    bursts = simulate_bursts(draw_impairments(rng), radio, np.arange(20), snr_db=10, rng=rng)
    result = demodulate_bursts(bursts, Radio(sf, 125e3, rate_hz))
    assert result.is_valid.all() and not any(result.frames)
    assert (result.symbols == radio.symbols).all()


@pytest.mark.parametrize("cfo_bins", [-9.3, 0.5, 17.0])
def test_header_resolves_the_cfo_at_one_sample_per_chip(cfo_bins):
    payload = b"stored"
    radio = Radio(8, 125e3, 125e3, encode_reference(payload, 8))
    carrier = np.exp(2j * np.pi * cfo_bins / 256 * np.arange(radio.burst_samples))
    result = demodulate_bursts((synthesize_ideal_burst(radio, -1.1) * carrier)[None], radio)
    assert tuple(result.symbols[0]) == radio.symbols
    assert (result.frames[0].payload, result.frames[0].crc_ok) == (payload, True)


def test_noise_zeros_and_nan_are_not_valid():
    bursts = np.random.default_rng(0).standard_normal((12, 2 * 8192)).view(complex)
    bursts[0], bursts[1] = 0, np.nan
    result = demodulate_bursts(bursts, Radio())
    assert not result.is_valid.any() and not any(result.frames)
