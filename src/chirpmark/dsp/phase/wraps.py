"""The PLL step response at a chirp's wrap, which is independent of payload and spreading factor.

Every symbol contains one wrap, a frequency step from the upper band edge to the lower one. A window
around each isolated wrap is divided by the ideal waveform and by its own gain, and the windows are
averaged. Features are the coordinates of that average in a passband basis, which is orthogonal to
every tone in the middle of the band, where a receiver's DC spike and notch lie.

`rate` is the number of samples per chip, 1 or 2.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import fft

from chirpmark.core.arrays import Array
from chirpmark.dsp.phase import nuisances

MIN_WRAPS = 2
TOO_FEW_WRAPS = f"has fewer than {MIN_WRAPS} frequency wraps that are clear of other steps"

_LEAD_CHIPS, _TAIL_CHIPS = 10, 20
# The least distance from a wrap to the previous frequency step, and to the next.
_CLEARANCE_BEFORE_CHIPS, _CLEARANCE_AFTER_CHIPS = 26, 22
# By rate, in cycles per chip from the carrier. Resampling filters differ above _MAX_FREQUENCY.
_STOPBAND_RADIUS, _MAX_FREQUENCY = {1: 0.2, 2: 0.25}, 0.9
_STOPBAND_LEAKAGE = 0.003
_MODELED_CHIPS = (128, 256, 4096)  # Symbol lengths that span the chirp slopes of SF7 to SF12.
_OUTLIER_RATIO = 2.0  # A window loses weight above this multiple of the median error power.
_PADDING_CHIPS = 48
_AMPLITUDE_SLOPE_PER_CHIP = 0.002
_DELAY_ERROR_CHIPS = 0.02


@dataclass(frozen=True)
class WrapResponse:
    """The mean response of each burst. It is valid where `wrap_count >= MIN_WRAPS`.

    Attributes
    ----------
    window : complex64, shape (burst, lag)
        The received waveform over the ideal one, at a gain of 1.
    features : float64, shape (burst, feature)
        The imaginary, then the real coordinates of `window` in the passband basis.
    noise : float64, shape (burst,)
        The variance of each feature, from the scatter between the wraps.
    wrap_count : int, shape (burst,)
    """

    window: Array
    features: Array
    noise: Array
    wrap_count: Array

    @property
    def rate(self) -> int:
        return self.window.shape[1] // (_LEAD_CHIPS + _TAIL_CHIPS)


def get_lags_chips(rate: int) -> Array:
    """Return the time of each sample of a window, relative to the wrap."""
    return np.arange(-_LEAD_CHIPS * rate, _TAIL_CHIPS * rate) / rate


def measure_wrap_response(bursts: Array, symbols: Array, sf: int) -> WrapResponse:
    """Average the windows around the isolated wraps of each burst.

    Windows are weighted by their power, which is maximum-ratio combining under fading, and lose
    weight where another signal overlaps them.

    Parameters
    ----------
    bursts : complex64, shape (burst, symbol * 2**sf * rate)
        Consecutive up-chirp symbols without CFO or delay, at any gain.
    symbols : int, shape (burst, symbol)
        The cyclic shift of each, in chips.
    sf : int

    Returns
    -------
    WrapResponse
    """
    chips, symbols = 1 << sf, symbols.astype(np.intp)
    rate = bursts.shape[1] // (symbols.shape[1] * chips)
    # Equal neighbors have no frequency step between them.
    padded = np.pad(symbols, ((0, 0), (1, 1)), constant_values=-1)
    is_isolated = (padded[:, :-2] == symbols) | (chips - symbols >= _CLEARANCE_BEFORE_CHIPS)
    is_isolated &= (padded[:, 2:] == symbols) | (symbols >= _CLEARANCE_AFTER_CHIPS)
    times = np.arange(1, symbols.shape[1] + 1) * chips - symbols
    is_isolated &= (times >= _CLEARANCE_BEFORE_CHIPS) & (
        times <= symbols.shape[1] * chips - _CLEARANCE_AFTER_CHIPS
    )
    wrap_count = is_isolated.sum(axis=1)

    indices = times[..., None] * rate + np.arange(-_LEAD_CHIPS * rate, _TAIL_CHIPS * rate)
    windows = bursts[np.arange(len(bursts))[:, None, None], indices % bursts.shape[1]]
    windows *= _synthesize_wrap(get_lags_chips(rate), chips).conj().astype(np.complex64)
    windows[~is_isolated] = 0
    _remove_clock_drift(windows, times, is_isolated, _LEAD_CHIPS * rate)
    gains = estimate_gains(windows)
    weights = np.abs(gains).astype(float) ** 2
    weights /= weights.sum(axis=1, keepdims=True) + 1e-300
    windows /= np.where(weights > 0, gains, 1)[..., None]

    features = project_windows(windows)
    for _ in range(2):
        errors = features - weights[:, None] @ features
        powers = np.mean(errors**2, axis=2) * weights
        # The lower median, since half of a short burst's windows may be overlapped.
        ranks = (symbols.shape[1] - wrap_count + (wrap_count - 1) // 2)[:, None]
        median = np.take_along_axis(np.sort(powers, axis=1), ranks, axis=1)
        weights /= np.maximum(powers / (_OUTLIER_RATIO * median + 1e-30), 1)
        weights /= weights.sum(axis=1, keepdims=True) + 1e-300
    mean = weights[:, None] @ features
    scatter = np.sum(weights * np.mean((features - mean) ** 2, axis=2), axis=1)
    window = (weights[:, None] @ windows)[:, 0].astype(np.complex64)
    return WrapResponse(window, mean[:, 0], scatter / np.maximum(wrap_count - 1, 1), wrap_count)


def project_windows(windows: Array) -> Array:
    """Return the features of complex (..., lag) windows."""
    coordinates = windows @ _build_passband_basis(windows.shape[-1] // (_LEAD_CHIPS + _TAIL_CHIPS))
    return np.concatenate([coordinates.imag, coordinates.real], axis=-1, dtype=float)


def estimate_gains(windows: Array) -> Array:
    """Return each window's least-squares gain in the passband. A mean would include the notch."""
    basis = _build_passband_basis(windows.shape[-1] // (_LEAD_CHIPS + _TAIL_CHIPS))
    constant = basis.sum(axis=0)
    return np.asarray(windows @ (basis @ constant.conj() / np.vdot(constant, constant)))


def project_changes(changes: Array, window: Array) -> Array:
    """Return the change of the features for each small change of the waveform `window`."""
    return project_windows(changes - estimate_gains(changes)[:, None] * window)


def compute_wrap_nuisances(window: Array, bandwidth_hz: float) -> tuple[Array, Array]:
    """Return the changes of the features of `window` that are not due to the transmitter.

    Returns
    -------
    channel : float64, shape (direction, feature)
        Multipath, compression and the receiver's filter, each at its expected size.
    aliasing : float64, shape (direction, feature)
        The aliasing at one sample per chip, which varies with the delay. Zero at two.
    """
    rate = len(window) // (_LEAD_CHIPS + _TAIL_CHIPS)
    padding, lags = _PADDING_CHIPS * rate, get_lags_chips(rate)
    extended = np.pad(window, padding, mode="mean", stat_length=2 * rate)
    extended = extended * np.minimum(2 * np.hanning(len(extended)), 1)
    frequency = fft.fftfreq(len(extended), 1 / rate)
    multipath = nuisances.compute_multipath_responses(frequency, bandwidth_hz)
    delay = -2j * np.pi * _DELAY_ERROR_CHIPS * frequency
    edges = nuisances.compute_filter_edge_responses(frequency)
    responses = np.vstack([multipath, 1j * multipath, delay, edges])

    # The filters act on the chirp, whose slope depends on the spreading factor.
    extended_lags = lags[0] + (np.arange(len(extended)) - padding) / rate
    wraps = np.array([_synthesize_wrap(extended_lags, _MODELED_CHIPS[k]) for k in (0, -1)])[:, None]
    filtered = fft.ifft(fft.fft(extended * wraps) * responses) * wraps.conj()
    filtered = filtered[..., padding:-padding] / np.sqrt(len(wraps))
    compression = nuisances.COMPRESSION * np.abs(window) ** 2 * window
    slope = _AMPLITUDE_SLOPE_PER_CHIP * lags * window
    channel = np.vstack([*filtered, compression, 1j * compression, slope])
    aliasing = np.vstack([filtered[0, -len(edges) :] * phasor for phasor in (1, 1j)]) * (rate == 1)
    return project_changes(channel, window), project_changes(aliasing, window)


def select_canonical_basis(vectors: Array) -> Array:
    """Return an orthonormal basis that depends only on the span of the orthonormal `vectors`.

    Eigenvectors vary between LAPACK builds, but stored models and profiles need one basis. This is
    the symmetric orthonormalization of fixed vectors, projected on the span.
    """
    fixed = np.cos(np.outer(1 + np.arange(len(vectors)) ** 2, 1 + np.arange(vectors.shape[1])))
    left, _, right = np.linalg.svd(vectors.conj().T @ fixed)
    return np.asarray(vectors @ left @ right)


def _synthesize_wrap(lags_chips: Array, chips: int) -> Array:
    return np.exp(1j * np.pi * (lags_chips**2 / chips - np.abs(lags_chips)))


def _remove_clock_drift(windows: Array, times: Array, is_isolated: Array, lead: int) -> None:
    """Remove, in place, the linear trend of the phase step across the wraps.

    A delay of d chips makes a step of 2 pi d, and a clock error makes the delay grow with time.
    """
    steps = windows[..., -lead:].sum(axis=2) * windows[..., :lead].sum(axis=2).conj()
    steps_rad = np.angle(steps * steps.sum(axis=1, keepdims=True).conj()) * is_isolated
    mean_time = np.sum(times * is_isolated, axis=1) / np.maximum(is_isolated.sum(axis=1), 1)
    elapsed = (times - mean_time[:, None]) * is_isolated
    slopes = np.sum(elapsed * steps_rad, axis=1) / (np.sum(elapsed**2, axis=1) + 1e-30)
    windows[..., lead:] *= np.exp(-1j * slopes[:, None] * elapsed)[..., None]


@lru_cache(maxsize=2)
def _build_passband_basis(rate: int) -> Array:
    """Return orthonormal (lag, function) vectors that reject dechirped tones in the stopbands."""
    lags = get_lags_chips(rate)
    frequencies = np.arange(-50 * rate, 50 * rate) / 100
    distances = np.abs(frequencies)
    frequencies = frequencies[(distances <= _STOPBAND_RADIUS[rate]) | (distances >= _MAX_FREQUENCY)]
    tones = np.exp(2j * np.pi * np.outer(frequencies, lags))
    dechirped = np.vstack(
        [tones * _synthesize_wrap(lags, chips).conj() for chips in _MODELED_CHIPS]
    )
    leakage, vectors = np.linalg.eigh(dechirped.conj().T @ dechirped / dechirped.size)
    return select_canonical_basis(vectors[:, leakage < _STOPBAND_LEAKAGE**2]).astype(np.complex64)
