"""Noise and interference measurements in a preamble's channel.

Powers are in-band, on the scale of `SymbolGrid.level ** 2`.
"""

import numpy as np
from numpy.typing import NDArray

from chirpmark.core.arrays import Array
from chirpmark.dsp.detect.synchronization import SymbolGrid
from chirpmark.dsp.detect.tones import OVERSAMPLING, compute_fft, compute_power, generate_upchirp
from chirpmark.dsp.jit import kernel

_FRAME_CHIPS = 32
_MAX_FRAMES = 128


def measure_residual_power(grid: SymbolGrid, rows: range) -> NDArray[np.float64]:
    """Return the power outside the up-chirp's guard bins, for each of `rows`."""
    spectra, bins = _compute_channel_spectra(grid.dechirped[rows.start : rows.stop], grid.chips)
    tones = np.array([grid.predict_tone_bins(row) for row in rows], np.float32)
    # Multipath and PLL settling keep a chirp's power within these guard bins of its tone.
    mask = np.abs(bins - tones[:, None]) > (5 if grid.chips > 128 else 3)
    return np.asarray((spectra * mask).sum(axis=1) / mask.sum(axis=1) * grid.chips, np.float64)


def estimate_noise_floor(grid: SymbolGrid, rows: Array) -> float:
    """Return the noise power in `rows` of samples, or infinity if they are all zero.

    A chirp or a carrier occupies few cells of a spectrogram, so the lower quartile excludes it.
    """
    frames = rows.reshape(-1, _FRAME_CHIPS * OVERSAMPLING)
    spectra, _ = _compute_channel_spectra(frames[:: len(frames) // _MAX_FRAMES + 1], _FRAME_CHIPS)
    cells = spectra[spectra > 1e-14 * grid.level**2 / grid.chips**2]
    if len(cells) < 2 * _FRAME_CHIPS:
        return np.inf
    quartile = float(np.partition(cells, len(cells) // 4)[len(cells) // 4])
    return float(quartile / np.log(4 / 3) * grid.chips**2 / _FRAME_CHIPS)


def measure_channel_power(grid: SymbolGrid, row: int) -> float:
    """Return the total in-band power of `row`."""
    spectrum, half = compute_power(compute_fft(grid.rows[row])), grid.chips // 2
    return float(spectrum[:half].sum() + spectrum[-half:].sum())


def find_strongest_chirp(grid: SymbolGrid, row: int) -> tuple[float, float]:
    """Return the amplitude and bin of the strongest up- or down-chirp in `row`, at any timing."""
    dechirped = np.array([grid.dechirped[row], grid.rows[row] * generate_upchirp(grid.chips)])
    spectra = np.abs(compute_fft(dechirped, 2 * dechirped.shape[1]))
    # A misaligned row contains parts of two chirps, whose tones are one bandwidth apart.
    folded = (spectra[:, : 2 * grid.chips] + spectra[:, -2 * grid.chips :]).max(axis=0)
    return float(folded.max()), float(folded.argmax() / 2)


def measure_downchirp_power(grid: SymbolGrid, rows: list[int]) -> float:
    """Return the power of the strongest in-band down-chirp that persists through `rows`."""
    dechirped = grid.rows[rows[:8]] * generate_upchirp(grid.chips)
    in_band = compute_fft(dechirped).take(np.arange(-grid.chips // 2, grid.chips // 2), axis=1)
    # The median, since another packet's SFD may occupy two of the rows.
    powers = np.sort(compute_power(in_band), axis=0)
    return float((powers[(len(powers) - 1) // 2] + powers[len(powers) // 2]).max() / 2)


def _compute_channel_spectra(rows: Array, chips: int) -> tuple[Array, Array]:
    """Return Hann-windowed power in the `chips` bins around 0 Hz, and those bins' indices."""
    bins = np.arange(-chips // 2, chips // 2, dtype=np.float32)
    return _compute_hann_power(compute_fft(rows), chips), bins


@kernel
def _compute_hann_power(spectra: Array, chips: int) -> Array:
    """Apply the Hann window as a three-point convolution of the spectra."""
    powers = np.empty((len(spectra), chips), np.float32)
    for row in range(len(spectra)):
        for i in range(chips):
            k = i - chips // 2
            value = spectra[row, k] - (spectra[row, k - 1] + spectra[row, k + 1]) * np.float32(0.5)
            powers[row, i] = (value.real**2 + value.imag**2) / np.float32(1.5)
    return powers
