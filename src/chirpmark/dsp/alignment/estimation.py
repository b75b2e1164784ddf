"""Estimation and removal of carrier frequency offset (CFO), delay and phase.

The signal model is `exp(j (phase + 2 pi cfo t)) * ideal(t - delay)`, with t = 0 at sample 0.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from chirpmark.core.arrays import Array, compute_chunk_size
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.types import Radio
from chirpmark.dsp.alignment import kernels
from chirpmark.dsp.alignment.search import measure_bursts

NOT_FINITE = "has samples that are not finite"
ALL_ZEROS = "is all zeros"
SYMBOL_MISMATCH = "does not hold the expected symbols"

_DETECTION_THRESHOLD = 22.0  # Coherent energy over noise density. Noise alone stays below it.
_MIN_NOISE_POWER = 1e-10
_OVERLAP_SIR_DB = 20.0  # A clean burst's distortion leaks less than this into the interference.
_COHERENCE_TIME_S = 0.02  # Indoors, a longer burst may fade from one symbol to the next.


@dataclass(frozen=True)
class Alignment:
    """Estimates of shape (burst,). They are valid only where `reason` is empty."""

    cfo_hz: NDArray[np.float64]
    delay_samples: NDArray[np.float64]
    phase_rad: NDArray[np.float64]
    power_db: NDArray[np.float64]
    snr_db: NDArray[np.float64]
    sir_db: NDArray[np.float64]
    is_overlapped: NDArray[np.bool_]
    reason: NDArray[np.str_]


def estimate_alignment(bursts: Array, radio: Radio, is_centered: Array | bool = False) -> Alignment:
    """Estimate each burst's CFO, delay and phase by maximum likelihood.

    The estimate maximizes `|sum x(t) conj(ideal(t - delay)) exp(-2 pi j cfo t)|`, over any CFO and
    delays of up to six chips: an FFT peak, then a joint grid search, then Newton's method.

    Parameters
    ----------
    bursts : complex, shape (burst, radio.burst_samples)
    radio : Radio
        Its symbols define the ideal waveform.
    is_centered : bool, or of shape (burst,)
        Whether most of the CFO was already removed. The search then stays within half the
        bandwidth, and ignores a stronger packet on another channel.

    Returns
    -------
    Alignment
        A positive delay means that the burst starts late. `snr_db` and `sir_db` are the ratios of
        signal to noise and to interference within the LoRa bandwidth, without distortion, and at
        most 100 dB. `is_overlapped` marks a burst with another signal over it.
    """
    require_burst_length(bursts, radio)
    rate = radio.samples_per_chip
    max_cfo = np.where(np.broadcast_to(is_centered, len(bursts)), 0.5, rate)
    power, estimates, means, powers, levels = measure_bursts(bursts, radio, max_cfo)
    is_finite = np.isfinite(power)
    noise_power, clutter_power = levels[:, 3:].clip(_MIN_NOISE_POWER).T
    coherent_energy = np.abs(means.mean(axis=1)) ** 2 * radio.burst_samples / rate
    is_match = coherent_energy > _DETECTION_THRESHOLD * clutter_power
    is_match &= ~_detect_wrong_symbols(means, powers, noise_power / radio.chips, radio)
    signal_power = np.mean(np.abs(means) ** 2, axis=1) - noise_power / radio.chips
    # Where no frame fits between the steps, at SF5, the noise estimate includes distortion.
    signal_power = np.where(levels[:, 1] > 0, levels[:, 0], signal_power)
    noise_power = np.where(levels[:, 1] > 0, levels[:, 1], noise_power)
    ratios = signal_power / np.array([noise_power, levels[:, 2]]).clip(1e-20)
    snr_db, sir_db = 10 * np.log10(ratios.clip(1e-10, 1e10))
    conditions = [~is_finite, power == 0, ~is_match]
    return Alignment(
        cfo_hz=estimates[:, 0] * radio.bandwidth_hz,
        delay_samples=estimates[:, 1] * rate,
        phase_rad=np.angle(means.sum(axis=1)),
        power_db=10 * np.log10(np.where(is_finite, power, 0).clip(1e-100)),
        snr_db=snr_db,
        sir_db=sir_db,
        is_overlapped=sir_db < _OVERLAP_SIR_DB,
        reason=np.select(conditions, [NOT_FINITE, ALL_ZEROS, SYMBOL_MISMATCH], ""),
    )


def require_burst_length(bursts: Array, radio: Radio) -> None:
    """Raise `ChirpmarkError` unless `bursts` has shape (burst, radio.burst_samples)."""
    if bursts.ndim != 2 or bursts.shape[1] != radio.burst_samples:
        raise ChirpmarkError(
            f"Expected bursts of {radio.burst_samples} samples for {radio} at "
            f"sample_rate_hz={radio.sample_rate_hz:g}; got shape {bursts.shape}."
        )


def _detect_wrong_symbols(means: Array, powers: Array, variance: Array, radio: Radio) -> Array:
    """Return, for each burst, whether one dechirped symbol's mean is far weaker than the others.

    Every symbol covers the whole band, so static multipath attenuates them equally. In a burst
    longer than the coherence time, a faded symbol loses power, and a wrong one loses coherence.
    """
    burst_mean = means.mean(axis=1, keepdims=True)
    in_phase = (means * np.exp(-1j * np.angle(burst_mean))).real
    sigma, magnitudes = np.sqrt(variance[:, None] / 2), np.abs(means)
    level = np.maximum(np.abs(burst_mean), magnitudes.max(axis=1, keepdims=True) - 3 * sigma)
    is_wrong = (magnitudes < 0.5 * level) & (in_phase < level - 4 * sigma)
    if radio.burst_samples > _COHERENCE_TIME_S * radio.sample_rate_hz:
        incoherent_power = powers - magnitudes**2
        excess_power = incoherent_power - incoherent_power.min(axis=1, keepdims=True)
        is_silent = powers < 1e-3 * level**2
        is_wrong &= is_silent | (excess_power > np.maximum(0.1 * level**2, 3 * magnitudes**2))
    return np.asarray(is_wrong.any(axis=1))


def apply_alignment(
    bursts: Array,
    radio: Radio,
    target: Radio,
    cfo_hz: Array,
    delay_samples: Array,
    phase_rad: Array,
) -> NDArray[np.complex64]:
    """Remove CFO, delay and phase, resample, and normalize to unit RMS.

    The delay is circular, so that no gap at either end reveals it.

    Parameters
    ----------
    bursts : complex, shape (burst, radio.burst_samples)
    radio, target : Radio
        The input's and the output's, which differ only in sample rate.
    cfo_hz, delay_samples, phase_rad : float64, shape (burst,)
        As `estimate_alignment` returns them.

    Returns
    -------
    complex64, shape (burst, target.burst_samples)
    """
    input_size, output_size = _choose_fft_sizes(radio, target)
    bin_count = min(input_size, output_size)
    halves = (
        (np.s_[:, : (bin_count + 1) // 2], 0),
        (np.s_[:, -(bin_count // 2) :], -(bin_count // 2)),
    )
    start_cycles, step_cycles = phase_rad / (2 * np.pi), cfo_hz / radio.sample_rate_hz

    aligned = np.empty((len(bursts), target.burst_samples), np.complex64)
    chunk_size = compute_chunk_size(64 * max(input_size, output_size))
    for start in range(0, len(bursts), chunk_size):
        rows = slice(start, start + chunk_size)
        chunk = np.array(bursts[rows], np.complex64, order="C")
        kernels.normalize_rows(chunk)
        kernels.derotate_rows(chunk, start_cycles[rows], step_cycles[rows], 0)
        spectra = fft.fft(chunk, input_size, overwrite_x=True)
        shifted = np.zeros((len(chunk), output_size), np.complex64)
        cycles_per_bin = -delay_samples[rows] / input_size
        for bins, first_bin in halves:
            half = spectra[bins].copy()
            kernels.derotate_rows(half, np.zeros(len(chunk)), cycles_per_bin, first_bin)
            shifted[bins] = half
        aligned[rows] = fft.ifft(shifted, overwrite_x=True)[:, : target.burst_samples]
        kernels.normalize_rows(aligned[rows])
    return aligned


@lru_cache(maxsize=8)
def _choose_fft_sizes(radio: Radio, target: Radio) -> tuple[int, int]:
    """Return the shortest duration that is an integer number of samples at both rates."""
    input_sizes = radio.burst_samples + np.arange(1024)
    output_sizes = input_sizes * (target.sample_rate_hz / radio.sample_rate_hz)
    rounding_error = np.abs(output_sizes - np.rint(output_sizes))
    rounding_error[np.rint(output_sizes) < target.burst_samples] = np.inf
    best = np.argmin(rounding_error.clip(0.01))
    return int(input_sizes[best]), round(output_sizes[best])
