"""The empirical wavelet transform (Gilles, 2013)."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.fft import dct, idct, rfft

from chirpmark.core import limits
from chirpmark.core.arrays import Array
from chirpmark.core.validation import require_int
from chirpmark.dsp.decomposition.signals import map_signals

MAX_BANDS = 2 * limits.MAX_MODES
_SMOOTHING_BINS = 10


def compute_ewt_residual(x: ArrayLike, n_modes: int, n_bands: int = 8) -> Array:
    """Subtract each signal's `n_modes` strongest empirical wavelet modes.

    The spectrum is divided into `n_bands` bands by `detect_boundaries`. Their Meyer wavelets psi_k
    form a tight frame, so the modes psi_k(f)^2 X(f) sum to the signal.

    Parameters
    ----------
    x : real or complex, shape (..., sample)
        I and Q are two channels that share their bands. Each is mirrored at both ends.
    n_modes : int
        Number of modes to subtract, in descending order of energy. At least one band remains.
    n_bands : int
        Number of bands, greater than `n_modes`. A spectrum with few maxima has fewer.

    Returns
    -------
    ndarray, shape (..., sample)

    References
    ----------
    J. Gilles, "Empirical Wavelet Transform", IEEE Transactions on Signal Processing 61(16), 2013.
    """
    require_int("n_modes", n_modes, 1, limits.MAX_MODES)
    require_int("n_bands", n_bands, n_modes + 1, MAX_BANDS)

    def subtract_modes(channels: Array) -> Array:
        boundaries = detect_boundaries(channels, n_bands)
        if not len(boundaries):
            return channels
        spectra = dct(channels, norm="ortho", workers=1)
        bands, lower_gain = _compute_transitions(boundaries, spectra.shape[1])
        upper_gain, power = 1 - lower_gain, np.square(spectra).sum(axis=0)
        energies = np.bincount(bands, power * lower_gain**2, len(boundaries) + 1)
        energies += np.bincount(bands + 1, power * upper_gain**2, len(energies))
        is_kept = np.ones(len(energies))
        is_kept[np.argsort(-energies)[: min(n_modes, len(boundaries))]] = 0
        spectra *= is_kept[bands] * lower_gain + is_kept[bands + 1] * upper_gain
        return np.asarray(idct(spectra, norm="ortho", overwrite_x=True, workers=1))

    return map_signals(subtract_modes, x)


def detect_boundaries(channels: Array, n_bands: int) -> Array:
    """Return at most `n_bands - 1` ascending band boundaries, as fractions of the Nyquist rate.

    They are the midpoints between zero frequency and the highest local maxima of the smoothed
    magnitude spectrum of `channels` (channel, sample).
    """
    bin_count = (channels.shape[1] + 1) // 2
    magnitude = np.linalg.norm(rfft(channels, workers=1)[:, :bin_count], axis=0)
    smoothed = np.convolve(magnitude, np.ones(_SMOOTHING_BINS))[(_SMOOTHING_BINS - 1) // 2 :]
    left, center, right = (smoothed[start:bin_count][: max(bin_count - 2, 0)] for start in range(3))
    maxima = np.flatnonzero((center > left) & (center > right)) + 1
    peaks = np.sort(maxima[np.argsort(-smoothed[maxima])[: n_bands - 1]])
    return np.asarray((peaks - np.diff(peaks, prepend=0) / 2 + 1) / bin_count)


def _compute_transitions(boundaries: Array, bin_count: int) -> tuple[Array, Array]:
    """For each DCT bin, return the band k such that psi_k^2 + psi_{k+1}^2 = 1, and psi_k^2."""
    edges = np.append(boundaries, 1.0)
    # The largest relative half-width at which consecutive transitions do not overlap.
    gamma = (1 - 0.5 / bin_count) * np.min(np.diff(edges) / (edges[1:] + edges[:-1]))
    frequency = np.arange(bin_count) / bin_count
    bands = np.searchsorted((1 + gamma) * boundaries[:-1], frequency)
    position = (frequency / boundaries[bands] - 1 + gamma) / (2 * gamma)
    lower_gain = (position <= 0).astype(float)
    in_transition = (position > 0) & (position < 1)
    t = position[in_transition]
    beta = t**4 * (35 + t * (-84 + t * (70 - 20 * t)))
    lower_gain[in_transition] = np.cos(np.pi / 2 * beta) ** 2
    return bands, lower_gain
