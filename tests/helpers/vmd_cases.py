"""Seeded signals and settings over the whole range in which VMD's accuracy is specified."""

import numpy as np

from chirpmark import Radio, vmd_residual
from chirpmark.dsp.chirps import synthesize_ideal_burst

KINDS = ("burst", "tones", "noise", "mixture")


def generate_noise(rng, n):
    return (rng.normal(size=n) + 1j * rng.normal(size=n)) / np.sqrt(2)


def generate_tones(rng, n):
    count = rng.integers(1, 7)
    cycles = np.outer(rng.uniform(-0.5, 0.5, count), np.arange(n)) + rng.random((count, 1))
    return 10 ** rng.uniform(-2, 0, count) @ np.exp(2j * np.pi * cycles)


def generate_burst(rng, n):
    symbols = rng.integers(0, 128, 8) * rng.integers(2)
    radio = Radio(7, 125e3, 125e3 * rng.choice([1, 2, 4, 8, 8]), tuple(map(int, symbols)))
    carrier = np.exp(2j * np.pi * (rng.uniform(-0.01, 0.01) * np.arange(n) + rng.random()))
    return np.resize(synthesize_ideal_burst(radio, rng.random()), n) * carrier


def generate_colored_noise(rng, n):
    slope = (np.abs(np.fft.fftfreq(n)) + 1 / n) ** -rng.choice([0, 0, 0.5, 1])
    return np.fft.ifft(np.fft.fft(generate_noise(rng, n)) * slope / np.sqrt(np.mean(slope**2)))


def draw_case(seed):
    """Return the kind of signal, the signal, and arguments for `vmd`."""
    rng = np.random.default_rng(seed)
    kind = KINDS[seed % len(KINDS)]
    n = int(rng.choice([8192, 4096, 2 ** rng.uniform(8, 14)]))
    generators = {
        "burst": [generate_burst],
        "tones": [generate_tones],
        "noise": [generate_colored_noise],
    }
    x = sum(
        10 ** rng.uniform(-1.5, 0) * generate(rng, n)
        for generate in generators.get(
            kind, [generate_burst, generate_tones, generate_colored_noise]
        )
    )
    if rng.random() < 0.7:
        x = x + np.std(x) * 10 ** rng.uniform(-4, 0) * generate_noise(rng, n)
    options = {
        "n_modes": int(rng.integers(2, 6)),
        "alpha": rng.choice([100, 2000, 20_000, *(100 * 200 ** rng.random(3))]),
        "tau": rng.choice([0, 0.01, 0.1, rng.uniform(0, 0.1)]),
        "init": str(rng.choice(["peaks", "uniform"])),
        "tol": 0,
    }
    return kind, x.real if rng.random() < 0.5 else x, options


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def is_stable(x, options, exact):
    """Whether the exact residual stays within 1e-4 when the signal is rounded differently."""
    jitter = 1 + 1e-15 * np.random.default_rng(0).normal(size=x.shape)
    return compute_relative_error(vmd_residual(x * jitter, **options, exact=True), exact) < 1e-4
