"""Removal of a direct-conversion receiver's DC spike and DC-blocking notch.

The notch rings as each chirp crosses it, and its position in the chirp reveals the CFO. It is
searched for in each burst, since the samples may have been shifted in frequency after recording.
"""

from functools import lru_cache

import numpy as np
from scipy import fft, ndimage

from chirpmark.core.arrays import Array

_NOTCH_WIDTHS_RAD_PER_CHIP = (0.0125, 0.025, 0.05)
_SEARCH_RADIUS_CYCLES_PER_CHIP = 0.35  # Further out, a filter's edge would be taken for a notch.
_SPIKE_RADIUS_BINS = 2
_MIN_PROMINENCE = 6.0
_SMOOTHING_WINDOW = np.array([1, 2, 3, 2, 1]) / 9


def compute_residuals(bursts: Array, template: Array, rate: int) -> Array:
    """Subtract `template` from each burst, and project out the DC spike and notch.

    Parameters
    ----------
    bursts : complex64, shape (burst, sample)
        Corrected bursts. Each is first scaled to the complex gain of `template`.
    template : complex64, shape (sample,)
    rate : int
        Samples per chip.

    Returns
    -------
    complex64, shape (burst, sample)
    """
    reference = fft.fft(template, norm="ortho")
    spectra = fft.fft(bursts, norm="ortho")
    spectra *= (np.vdot(reference, reference) / (spectra @ reference.conj()))[:, None]
    spectra -= reference

    radius = int(_SEARCH_RADIUS_CYCLES_PER_CHIP * len(template) / rate)
    bins = np.arange(-radius, radius + 1)
    power = np.abs(spectra[:, bins]) ** 2
    noise_power = np.partition(power, radius, axis=1)[:, radius, None] / np.float32(np.log(2))
    reference_power = ndimage.correlate1d(np.abs(reference[bins]) ** 2, _SMOOTHING_WINDOW)
    background = noise_power + 0.01 * reference_power + 1e-9
    prominence = ndimage.correlate1d(power, _SMOOTHING_WINDOW) / background
    has_notch, peaks = prominence.max(axis=1) > _MIN_PROMINENCE, bins[prominence.argmax(axis=1)]

    spike_mask, pole_responses = _build_pole_basis(len(template), rate)
    for peak in np.unique(peaks[has_notch]):
        rows = has_notch & (peaks == peak)
        # The notch's ringing at any width, then the skirts of the spike and of earlier ringing.
        basis = np.roll(pole_responses, peak, axis=1)
        basis = np.vstack([basis[: len(_NOTCH_WIDTHS_RAD_PER_CHIP)] * reference, basis])
        adjoint = basis.conj().T
        inverse = np.linalg.inv(basis @ adjoint + 1e-4 * np.eye(len(basis))).astype(np.complex64)
        masked = spectra[rows] * np.roll(spike_mask, peak)
        spectra[rows] = masked - masked @ adjoint @ inverse @ basis
    return np.asarray(fft.ifft(spectra, norm="ortho", overwrite_x=True))


@lru_cache(maxsize=4)
def _build_pole_basis(length: int, rate: int) -> tuple[Array, Array]:
    """Return a mask of the bins outside a DC spike, and orthonormal responses of poles at DC."""
    mask = np.abs(fft.fftfreq(length, 1 / length)) > _SPIKE_RADIUS_BINS
    unit_delay = np.exp(-2j * np.pi * np.arange(length) / length)
    poles = np.exp(-np.array([*_NOTCH_WIDTHS_RAD_PER_CHIP, 0.0]) / rate)
    responses = mask / np.where(mask, 1 - poles[:, None] * unit_delay, 1)
    responses = np.vstack([responses, responses[-1] ** 2])
    return mask, np.linalg.qr(responses.T)[0].T.astype(np.complex64, order="C")
