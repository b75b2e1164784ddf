"""Generation, spectra and tracking of the tones that dechirping produces."""

from functools import lru_cache

import numpy as np
import scipy
from numpy.typing import NDArray

from chirpmark.core.arrays import Array
from chirpmark.dsp.jit import kernel

OVERSAMPLING = 3
"""Samples per chip. It leaves margin for the carrier's uncertainty and the filter's transition."""

ZOOM = 8
"""Points per bin in a zero-padded spectrum."""

_CLOCK_ERROR = 40e-6


def compute_fft(rows: Array, size: int | None = None) -> NDArray[np.complex64]:
    """SciPy's FFT, imported on first use. On complex64 rows it is several times NumPy's speed."""
    return np.asarray(scipy.fft.fft(rows, size))


def compute_power(values: Array) -> NDArray[np.float32]:
    return np.asarray(np.abs(values) ** 2)


@lru_cache(maxsize=32)
def generate_upchirp(chips: int, symbols: int = 1) -> NDArray[np.complex64]:
    """Return a linear chirp of `symbols` symbols that crosses 0 Hz at its center, with no wrap."""
    time = np.arange(symbols * chips * OVERSAMPLING) / OVERSAMPLING - symbols * chips / 2
    return np.asarray(np.exp(1j * np.pi * time**2 / chips), np.complex64)


@kernel
def generate_tone(cycles_per_sample: float, count: int) -> NDArray[np.complex64]:
    """Return a complex exponential with zero initial phase."""
    tone = np.empty(count, np.complex64)
    phasor, step = 1 + 0j, np.exp(2j * np.pi * cycles_per_sample)
    for i in range(count):
        tone[i] = phasor
        phasor *= step
    return tone


@kernel
def sum_blocks(rows: Array, block_count: int) -> NDArray[np.complex64]:
    """Decimate each row to `block_count` samples by integrate-and-dump."""
    sums, length = np.empty((len(rows), block_count), np.complex64), rows.shape[1] // block_count
    for row in range(len(rows)):
        for block in range(block_count):
            total = np.complex64(0)
            for i in range(np.uint64(block * length), np.uint64((block + 1) * length)):
                total += rows[row, i]
            sums[row, block] = total
    return sums


@kernel
def find_peak(values: Array, center: int, radius: int) -> tuple[float, float]:
    """Return the interpolated index and height of the circular maximum near `center`."""
    size, index = len(values), center - radius
    for i in range(center - radius + 1, center + radius + 1):
        if values[i % size] > values[index % size]:
            index = i
    left, right = np.float64(values[(index - 1) % size]), np.float64(values[(index + 1) % size])
    top = np.float64(values[index % size])
    curvature = 2 * top - left - right
    shift = (right - left) / (2 * curvature) if top >= max(left, right) and curvature > 0 else 0.0
    return index + shift, top


@kernel
def fit_tone_line(points: Array, error_bins: float, chips: int) -> tuple[float, float]:
    """Fit bins = intercept + drift * row to `points`, whose first columns are (row, bins).

    This is ridge regression, with a prior of 40 ppm on the chip clock error that causes the drift.
    """
    mean_row = mean_bins = spread = moment = 0.0
    for i in range(len(points)):
        mean_row += points[i, 0] / len(points)
        mean_bins += points[i, 1] / len(points)
    for i in range(len(points)):
        spread += (points[i, 0] - mean_row) ** 2
        moment += (points[i, 0] - mean_row) * points[i, 1]
    drift = moment / (spread + (error_bins / (_CLOCK_ERROR * chips)) ** 2)
    return mean_bins - drift * mean_row, drift


@kernel
def track_peaks(
    spectra: Array, begin: int, end: int, chips: int
) -> tuple[Array, tuple[float, float]]:
    """Follow the tone near 0 Hz outward from rows [`begin`, `end`), until two rows lack it.

    `spectra` are amplitudes, shape (row, ZOOM * bin). Returns a row of (row, bins, amplitude) for
    each peak, and their `fit_tone_line`.
    """
    totals = np.zeros(spectra.shape[1], np.float32)
    for row in range(begin, end):
        for i in range(len(totals)):
            totals[i] += spectra[row, i]
    position = find_peak(totals, 0, ZOOM)[0]
    column, seed, seed_level = round(position), begin, -1.0
    first = second = third = 0.0
    for row in range(begin, end):
        level: float = spectra[row, column]
        third = max(third, min(second, level))
        first, second = max(first, level), max(second, min(first, level))
        smoothed = spectra[row - 1, column] + 2 * level + spectra[row + 1, column]
        if smoothed > seed_level:
            seed, seed_level = row, smoothed
    threshold = 0.5 * (first + second + third) / 3

    peaks, count, line = np.empty((len(spectra), 3)), 0, (position / ZOOM, 0.0)
    for direction in (1, -1):
        row, misses = seed if direction > 0 else seed - 1, 0
        while 0 <= row < len(spectra) and misses < 2:
            expected = round((line[0] + line[1] * row) * ZOOM)
            position, level = find_peak(spectra[row], expected, 3)
            misses = 0 if level > threshold else misses + 1
            if misses == 0:
                peaks[count, 0], peaks[count, 1], peaks[count, 2] = row, position / ZOOM, level
                count += 1
                line = fit_tone_line(peaks[:count], 0.1, chips)
            row += direction
    return peaks[:count], line
