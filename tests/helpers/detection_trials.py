"""Monte Carlo detection trials. Run as a module to print the figures in docs/detection.md."""

from itertools import product

import numpy as np

from chirpmark.dsp.detect import find_packets
from helpers.packets import (
    PacketSpec,
    generate_interference,
    quantize_samples,
    synthesize_recording,
)

RATES_HZ = (994_065.0, 1e6, 2.048e6, 2.4e6)
SETTINGS = list(product((62.5e3, 125e3, 250e3, 500e3), ("cu8", "cs8", "cs16", "cf32")))


def get_limit_db(sf):
    """Return the demodulation limit in the SX126x data sheet."""
    return -7.5 - 2.5 * (sf - 7)


def simulate_trial(sf, snr_db, seed, rates_hz=RATES_HZ):
    """Return a random packet, its recording and the sample rate. `seed` cycles through SETTINGS."""
    rng = np.random.default_rng([sf, seed])
    bandwidth_hz, sample_format = SETTINGS[5 * seed % len(SETTINGS)]
    rate_hz = rng.choice(rates_hz)
    spec = PacketSpec(
        rng.uniform(2, 6) * 2**sf * rate_hz / bandwidth_hz,
        sf,
        bandwidth_hz,
        offset_hz=rng.uniform(-0.45, 0.45) * (rate_hz - bandwidth_hz),
        snr_db=snr_db,
        n_upchirps=8 if sf >= 7 else 12,
        sync_word=int(rng.choice([0x00, 0x12, 0x34, rng.integers(256)])),
        payload=4,
        ppm=rng.uniform(-40, 40),
    )
    sample_count = spec.end_sample(rate_hz) + spec.symbol_samples(rate_hz)
    samples = synthesize_recording([spec], rate_hz, sample_count, seed=seed)
    return spec, quantize_samples(samples, sample_format), rate_hz


def is_synchronized(spec, samples, rate_hz, *, is_search):
    """Return whether the packet is detected once, with its SFD within one chip and one bin."""
    settings = {} if is_search else {"sf": spec.sf, "bandwidth_hz": spec.bandwidth_hz}
    detections = list(find_packets([samples], rate_hz, n_symbols=1, **settings))
    if [(p.sf, p.bandwidth_hz) for p in detections] != [(spec.sf, spec.bandwidth_hz)]:
        return False
    sfd_sample = spec.start_sample + (spec.n_upchirps + 2) * spec.symbol_samples(rate_hz)
    return bool(
        abs((detections[0].sfd_sample or np.inf) - sfd_sample) < rate_hz / spec.bandwidth_hz
        and abs(detections[0].offset_hz - spec.offset_hz) < spec.bandwidth_hz / 2**spec.sf
    )


def count_detections(sf, snr_db, count, rates_hz=RATES_HZ):
    """Return how many of `count` packets are synchronized with the settings given, and searched."""
    trials = (simulate_trial(sf, snr_db, seed, rates_hz) for seed in range(count))
    results = [[is_synchronized(*trial, is_search=s) for s in (False, True)] for trial in trials]
    return np.sum(results, axis=0).tolist()


def count_pair_errors(delay_symbols, offset_hz, snr_db, count):
    """Return in how many pairs of SF7 packets one is missed or mistimed.

    The first is 28.25 symbols long, at 30 dB. The second's delay and SNR are drawn from the ranges.
    """
    error_count = 0
    for seed in range(count):
        rng = np.random.default_rng(seed)
        start, cfos_hz = rng.uniform(5000, 6024), rng.uniform(-8e3, 8e3, 2)
        second_start = start + 1024 * rng.uniform(*delay_symbols)
        specs = [
            PacketSpec(start, offset_hz=cfos_hz[0], snr_db=30),
            PacketSpec(second_start, offset_hz=offset_hz + cfos_hz[1], snr_db=rng.uniform(*snr_db)),
        ]
        detections = find_packets([synthesize_recording(specs, 1e6, seed=seed)], 1e6)
        starts = np.array([packet.start_sample for packet in detections])
        error_count += not all((np.abs(starts - spec.start_sample) < 4).any() for spec in specs)
    return error_count


def find_false_alarms(sample_rate_hz, seconds):
    """Return the detections of a full search in noise, tones, FSK and on-off keying."""
    chunks = (
        generate_interference(sample_rate_hz, sample_rate_hz, seed=seed) for seed in range(seconds)
    )
    return list(find_packets(chunks, sample_rate_hz))


if __name__ == "__main__":
    print("Percent synchronized (settings given / searched) at 0, -1, -2 and -3 dB from the limit")
    for sf, count in zip(range(5, 13), (200, 200, 200, 100, 100, 50, 50, 50), strict=True):
        counts = (count_detections(sf, get_limit_db(sf) - db, count) for db in range(4))
        cells = (
            f"{given / count * 100:.0f} / {search / count * 100:.0f}" for given, search in counts
        )
        print(f"| SF{sf} | {get_limit_db(sf):g} dB | {count} |", " | ".join(cells), "|", flush=True)
    for name, ranges in {
        "Colliding preambles, within 3 dB": ((0, 8), 0, (27, 33)),
        "Adjacent channel, 15 to 30 dB weaker": ((0, 8), 200e3, (0, 15)),
        "Gap under one symbol, within 5 dB": ((28.25, 29.25), 0, (25, 35)),
    }.items():
        print(f"{name}: errors in {count_pair_errors(*ranges, 200)} of 200 pairs")
    print("False alarms in one minute at 2.4 MS/s:", len(find_false_alarms(2.4e6, 60)))
