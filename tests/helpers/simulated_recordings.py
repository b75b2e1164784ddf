"""Recordings of simulated devices."""

import numpy as np
from scipy.signal import resample_poly

from chirpmark import Radio
from chirpmark.dsp.simulator import draw_impairments, synthesize_transmission
from helpers.packets import PacketSpec, encode_samples, synthesize_waveform

RATE_HZ = 2.4e6
SNR_DB = 30
DEVICES = [draw_impairments(np.random.default_rng([0, 0, number])) for number in range(1, 6)]


def simulate_preambles(device, count, samples_per_chip):
    radio = Radio().at_samples_per_chip(samples_per_chip)
    return synthesize_transmission(device, radio, np.zeros(count), np.zeros(count))


def simulate_recording(device, count, seed):
    """Return cu8 bytes of `count` packets, each an impaired preamble and an ideal remainder."""
    rng = np.random.default_rng(seed)
    render_rate_hz, segments = 5 * RATE_HZ, []
    ideal = PacketSpec(start_sample=0, payload=2)
    packet = synthesize_waveform(ideal, np.arange(ideal.end_sample(render_rate_hz)), render_rate_hz)
    packet[: 8 * 128 * 96] = simulate_preambles(device, 1, 96)[0]
    for _ in range(count):
        # The gap length sets the delay, with a resolution of 0.2 samples.
        gap = np.zeros(rng.integers(40_000, 50_000))
        segments.append(resample_poly(np.concatenate([gap, packet, gap]), 1, 5))
    samples = np.concatenate(segments)
    samples = samples * np.exp(2j * np.pi * device.cfo_hz / RATE_HZ * np.arange(len(samples)))
    sigma = np.sqrt(RATE_HZ / 125e3 / 2) * 10 ** (-SNR_DB / 20)
    samples += sigma * rng.standard_normal(2 * len(samples)).view(complex)
    return encode_samples(0.4 * samples, "cu8").tobytes()
