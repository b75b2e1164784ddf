"""The search for each burst's CFO and delay. Times are in chips, and tones in cycles per chip."""

import math
from functools import lru_cache

import numpy as np
from scipy import fft

from chirpmark.core.arrays import Array, compute_chunk_size
from chirpmark.core.types import Radio
from chirpmark.dsp.alignment import kernels
from chirpmark.dsp.alignment.quality import build_frame_transform, measure_noise_and_interference
from chirpmark.dsp.chirps import compute_chirp_segments, synthesize_ideal_burst
from chirpmark.dsp.jit import kernel

type _Grid = tuple[Array, Array, Array, Array, Array]


def measure_bursts(
    bursts: Array, radio: Radio, max_cfo: Array
) -> tuple[Array, Array, Array, Array, Array]:
    """Align each burst, and measure it after dechirping at unit power.

    `max_cfo`, of shape (burst,), bounds the coarse search.

    Returns
    -------
    power : float64, shape (burst,)
        The other results are zero where it is zero or not finite.
    estimates : float64, shape (burst, 2)
        CFO and delay.
    symbol_means, symbol_powers : shape (burst, symbol)
    levels : float64, shape (burst, 5)
        The results of `measure_noise_and_interference`, then those of `measure_symbols`.
    """
    segments, conjugate, grid = _build_search_tables(radio)
    count, rate = len(bursts), radio.samples_per_chip
    transform = build_frame_transform(rate)
    symbol_shape = (radio.symbol_count, radio.burst_samples // radio.symbol_count)
    power, estimates, levels = np.zeros(count), np.zeros((count, 2)), np.zeros((count, 5))
    means, powers = (np.zeros((count, radio.symbol_count), dtype) for dtype in (complex, float))
    chunk_size = compute_chunk_size(64 * radio.burst_samples)  # Small chunks stay in the CPU cache.
    for start in range(0, count, chunk_size):
        rows = slice(start, start + chunk_size)
        with np.errstate(over="ignore"):
            chunk = np.array(bursts[rows], np.complex64, order="C")
        iq = np.empty((len(chunk), 2, radio.burst_samples), np.float32)
        _prepare_rows(chunk, conjugate, iq, power[rows])
        tones = chunk[:, : math.prod(symbol_shape)].reshape(-1, *symbol_shape)
        spectra = fft.fft(tones, fft.next_fast_len(symbol_shape[1]), overwrite_x=True)
        spectra = np.ascontiguousarray(spectra)
        bounds = np.where(np.isfinite(power[rows]) & (power[rows] > 0), max_cfo[rows], 0)
        outputs = estimates[rows], means[rows], powers[rows], levels[rows]
        _align_rows(iq, spectra, bounds, segments, radio.chips, rate, grid, transform, *outputs)
    return power, estimates, means, powers, levels


@lru_cache(maxsize=8)
def _build_search_tables(radio: Radio) -> tuple[Array, Array, _Grid]:
    """Return the chirp segments, the ideal burst's conjugate, and the grid of tones and delays."""
    chips, rate, length = radio.chips, radio.samples_per_chip, radio.burst_samples
    symbol_count, segments = radio.symbol_count, compute_chirp_segments(radio)
    tones = np.arange(-6 * symbol_count, 6 * symbol_count) / (4 * symbol_count * chips)
    delays = np.arange(-4 * kernels.MAX_DELAY_CHIPS, 4 * kernels.MAX_DELAY_CHIPS + 1) / 4

    # Blocks of at most an eighth of a symbol, each within one segment.
    starts = np.ceil(segments[:, 0] * rate).clip(0, length)
    edges = np.union1d(starts, np.linspace(0, length, 8 * symbol_count + 1).round()).astype(int)
    segment_indices = np.searchsorted(starts, edges[:-1], side="right") - 1
    blocks = np.column_stack([edges[:-1], edges[1:], segment_indices])
    angles = -np.pi * np.outer((edges[:-1] + edges[1:] - 1) / rate, tones)
    tone_phasors = np.array([np.cos(angles), np.sin(angles)], np.float32)
    cycles = np.outer(delays, segments[:, 2] - segments[:, 0] / chips)
    grid = tones, delays, blocks, tone_phasors, np.exp(2j * np.pi * cycles).astype(np.complex64)
    return segments, synthesize_ideal_burst(radio).conj().astype(np.complex64), grid


@kernel
def _prepare_rows(bursts: Array, conjugate: Array, iq: Array, power: Array) -> None:
    """Fill in `iq` and `power`, and multiply `bursts` by `conjugate`, at unit power."""
    factors = conjugate.view(np.float32)
    for row in range(len(bursts)):
        values, re, im = bursts[row].view(np.float32), iq[row, 0], iq[row, 1]
        power[row] = kernels.deinterleave_iq(values, iq[row])
        for n in range(len(re)):
            cos, sin = factors[2 * n], factors[2 * n + 1]
            values[2 * n], values[2 * n + 1] = re[n] * cos - im[n] * sin, re[n] * sin + im[n] * cos


@kernel
def _align_rows(
    iq: Array,
    spectra: Array,
    max_cfo: Array,
    segments: Array,
    chips: int,
    rate: float,
    grid: _Grid,
    frame_transform: Array,
    estimates: Array,
    symbol_means: Array,
    symbol_powers: Array,
    levels: Array,
) -> None:
    """Fill in the last four arguments, except in rows whose `max_cfo` is 0."""
    tones, delays, blocks, tone_phasors, delay_phasors = grid
    dechirped, scratch = np.empty_like(iq[0]), np.empty_like(iq[0])
    for row in range(len(iq)):
        if not max_cfo[row]:
            continue
        burst, estimate = iq[row], estimates[row]
        max_bin = max_cfo[row] * spectra.shape[2] / rate
        estimate[0] = kernels.find_peak_bin(spectra[row], max_bin) * rate / spectra.shape[2]
        kernels.dechirp_burst(burst, segments, chips, rate, estimate, dechirped)
        tone, delay = kernels.search_grid(dechirped, blocks, tone_phasors, delay_phasors)
        estimate[0] += tones[tone] + delays[delay] / chips
        estimate[1] = delays[delay]
        is_converged = kernels.refine_estimate(burst, segments, chips, rate, estimate, dechirped)
        shift = kernels.find_chip_shift(burst, segments, chips, rate, estimate, dechirped, scratch)
        if shift or not is_converged:
            estimate[0] += shift / chips
            estimate[1] += shift
            kernels.refine_estimate(burst, segments, chips, rate, estimate, dechirped)
        level, means, powers = levels[row], symbol_means[row], symbol_powers[row]
        level[3], level[4] = kernels.measure_symbols(dechirped, rate, means, powers)
        level[0], level[1], level[2] = measure_noise_and_interference(
            dechirped, segments, chips, rate, estimate[1], frame_transform
        )
