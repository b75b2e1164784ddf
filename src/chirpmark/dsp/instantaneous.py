"""Features of the instantaneous amplitude, frequency and phase of complex baseband signals.

A complex baseband signal z is its own analytic representation. Its instantaneous amplitude is |z|,
its frequency is arg(z[n] conj(z[n - 1])) / (2 pi) cycles per sample, and its phase is unwrapped.
"""

import numpy as np
from numpy.typing import NDArray

from chirpmark.core.arrays import Array


def compute_instantaneous_statistics(x: Array) -> NDArray[np.float32]:
    """Compute higher-order statistics of the instantaneous amplitude, frequency and phase.

    Parameters
    ----------
    x : complex, shape (..., sample)

    Returns
    -------
    float32, shape (..., 3, 3)
        For amplitude, frequency and phase (in cycles): the variance, skewness and excess kurtosis.
        The last two are 0 for a constant sequence.
    """
    frequency = _compute_frequency(x)
    phase = np.zeros(x.shape, frequency.dtype)
    np.cumsum(frequency, axis=-1, out=phase[..., 1:])
    statistics = [_compute_moments(values) for values in (np.abs(x), frequency, phase)]
    return np.stack(statistics, axis=-2, dtype=np.float32)


def compute_hilbert_spectrum(
    modes: Array, shape: tuple[int, int], max_frequency: float
) -> NDArray[np.uint8]:
    """Accumulate the modes' instantaneous amplitudes in a time-frequency image.

    Parameters
    ----------
    modes : complex, shape (batch, mode, sample)
    shape : (int, int)
        Number of frequency bins and of time bins.
    max_frequency : float
        The rows span -`max_frequency` to `max_frequency` cycles per sample, ascending. Samples
        outside that range are ignored.

    Returns
    -------
    uint8, shape (batch, frequency, time)
        Linear in amplitude, with 255 at each image's peak.
    """
    rows, columns = shape
    sample_count = modes.shape[-1] - 1
    column = np.arange(sample_count) * columns // sample_count
    images = np.empty((len(modes), rows, columns), np.uint8)
    for image, signal in zip(images, modes, strict=True):
        position = (_compute_frequency(signal) / max_frequency + 1) * (rows / 2)
        # The first and last rows collect the samples that are out of range.
        row = np.clip(position + 1, 0, rows + 1).astype(np.intp)
        amplitude = np.abs(signal[:, 1:]).ravel()
        total = np.bincount((row * columns + column).ravel(), amplitude, (rows + 2) * columns)
        total = total.reshape(-1, columns)[1:-1]
        image[:] = np.rint(total * (255 / (total.max() or 1)))
    return images


def _compute_frequency(x: Array) -> Array:
    return np.asarray(np.angle(x[..., 1:] * x[..., :-1].conj()) / (2 * np.pi))


def _compute_moments(values: Array) -> Array:
    centered = values - values.mean(axis=-1, keepdims=True)
    variance = np.square(centered).mean(axis=-1, keepdims=True)
    centered /= np.sqrt(np.where(variance > 0, variance, 1))
    squares, variance = np.square(centered), variance[..., 0]
    skewness = np.vecdot(squares, centered) / values.shape[-1]
    kurtosis = np.vecdot(squares, squares) / values.shape[-1] - 3 * (variance > 0)
    return np.stack([variance, skewness, kurtosis], axis=-1)
