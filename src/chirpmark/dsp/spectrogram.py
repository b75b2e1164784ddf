"""Two-sided spectrograms, as power and as grayscale images."""

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from scipy.fft import fft, fftshift

from chirpmark.core import limits
from chirpmark.core.arrays import Array, subsample_evenly
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.validation import require_choice, require_int, require_number

_CHUNK_SAMPLES = 1 << 15
_REFERENCE_SIGNALS = 64


def create_gaussian_window(window_samples: int) -> NDArray[np.float64]:
    """Return a symmetric Gaussian window with sigma = (window_samples - 1) / 5."""
    return np.exp(-0.5 * (np.arange(window_samples) * (5 / (window_samples - 1)) - 2.5) ** 2)


def compute_stft_power(x: Array, window: Array, hop: int, pad: int = 0) -> Array:
    """Return the unscaled |STFT|^2 of `x` (batch, sample), as (batch, frequency, frame).

    Frequency ascends from minus half the sample rate. `pad` zeros are added at each end.
    """
    _require_signals(x, len(window))
    return fftshift(_compute_magnitude(x, window, hop, pad) ** 2, axes=2).swapaxes(1, 2)


def compute_gray_spectrogram(
    x: Array,
    window_samples: int,
    *,
    scale: str = "db",
    range_db: float = 80.0,
    reference: float = 1.0,
) -> NDArray[np.uint8]:
    """Compute the STFT magnitude of each signal as an 8-bit image.

    Parameters
    ----------
    x : real or complex, shape (batch, sample)
    window_samples : int
        Length of the Gaussian window. Frames overlap by half, and `window_samples // 4` zeros are
        added at each end of a signal.
    scale : {"db", "linear", "absolute"}
        With "db" and "linear", gray level 255 is the image's peak, and level 0 is `range_db` below
        it, or zero magnitude. "absolute" maps a magnitude m to `255 m / (m + reference)`, so that a
        signal keeps its gray level when noise sets the peak.
    range_db : float
        Dynamic range of the "db" scale.
    reference : float
        The magnitude of mid-gray on the "absolute" scale, such as `estimate_peak_magnitude`.

    Returns
    -------
    uint8, shape (batch, frequency, frame)
        Frequency ascends from minus half the sample rate.
    """
    require_int("window_samples", window_samples, 4, limits.MAX_BURST_SAMPLES)
    require_choice("scale", scale, "db", "linear", "absolute")
    require_number("range_db", range_db, 1, 300)
    _require_signals(x, window_samples)
    window = create_gaussian_window(window_samples)
    hop, pad = window_samples // 2, window_samples // 4
    frame_count = (x.shape[1] + 2 * pad - window_samples) // hop + 1
    images = np.empty((len(x), window_samples, frame_count), np.uint8)
    chunk_size = max(1, _CHUNK_SAMPLES // x.shape[1])
    for start in range(0, len(x), chunk_size):
        with np.errstate(invalid="ignore", over="ignore"):
            level = _compute_magnitude(x[start : start + chunk_size], window, hop, pad)
        peaks = level.max(axis=(1, 2), keepdims=True)
        if not np.isfinite(peaks).all():
            raise ChirpmarkError(
                f"x[{start + np.isfinite(peaks).argmin()}] has a non-finite spectrogram."
            )
        level /= level + reference if scale == "absolute" else np.where(peaks > 0, peaks, 1)
        if scale == "db":
            np.clip(level, 10 ** (-float(range_db) / 20), 1, out=level)
            np.log(level, out=level)  # NumPy's log10 is several times slower.
            level *= float(255 * 20 / np.log(10) / range_db)
            level += 255.5
        else:
            level *= 255
            level += 0.5
        gray = level.astype(np.uint8).swapaxes(1, 2)
        images[start : start + chunk_size, :hop] = gray[:, -hop:]
        images[start : start + chunk_size, hop:] = gray[:, :-hop]
    return images


def estimate_peak_magnitude(x: Array, window_samples: int) -> float:
    """Return the median peak STFT magnitude of some rows of `x` (batch, sample), or 1 for 0."""
    require_int("window_samples", window_samples, 4, limits.MAX_BURST_SAMPLES)
    _require_signals(x, window_samples)
    window = create_gaussian_window(window_samples)
    hop, pad = window_samples // 2, window_samples // 4
    rows = subsample_evenly(np.arange(len(x)), _REFERENCE_SIGNALS)
    return float(np.median([_compute_magnitude(x[[i]], window, hop, pad).max() for i in rows])) or 1


def _require_signals(x: Array, window_samples: int) -> None:
    if x.ndim != 2:
        raise ChirpmarkError(f"x must have shape (batch, sample); got {x.shape}.")
    if window_samples > x.shape[1]:
        raise ChirpmarkError(f"window_samples={window_samples} exceeds {x.shape[1]} samples.")


def _compute_magnitude(x: Array, window: Array, hop: int, pad: int) -> Array:
    """Return |STFT| as (batch, frame, frequency), in FFT bin order."""
    padded = np.zeros((len(x), x.shape[1] + 2 * pad), np.result_type(x, np.complex64))
    padded[:, pad : pad + x.shape[1]] = x
    shape = len(x), (padded.shape[1] - len(window)) // hop + 1, len(window)
    frames = as_strided(padded, shape, (padded.strides[0], hop * padded.itemsize, padded.itemsize))
    return np.asarray(np.abs(fft(frames * window.astype(padded.dtype), overwrite_x=True)))
