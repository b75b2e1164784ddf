"""Kernels that dechirp and demodulate symbols while a Kalman filter tracks timing and carrier.

With N = 2^sf, times are in chips and frequencies in bins of bandwidth / N. The state is the delay,
the carrier frequency offset (CFO), and the drift of each per symbol.

After a symbol is divided by its ideal waveform, errors d in the delay and f in the CFO leave the
phase ``2 pi (f (n / N - 1/2) - d v(n))`` at chip n, where v is the instantaneous frequency in
cycles per chip. An up-chirp measures only f - d, and a down-chirp only f + d. A modulated symbol
measures both, because v wraps inside it, so the clock is tracked without the center frequency.
"""

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.dsp.jit import kernel, subkernel
from chirpmark.lora.fft import transform_in_place

DELAY, DELAY_DRIFT, CFO, CFO_DRIFT, ENERGY, POSITION = range(6)
"""Indices into the state. ENERGY is the squared peak of a symbol, POSITION its start in chips."""
UP_CHIRP, DOWN_CHIRP, MODULATED = range(3)
"""Kinds of symbol."""

# Limits of a symbol's SNR (Es/N0). The upper ones allow for distortion and phase noise.
_MIN_SNR, _MAX_SNR, _MAX_TRACKING_SNR = 3.0, 1000.0, 300.0
_ENERGY_SMOOTHING = 0.1


@kernel
def dechirp_symbols(
    baseband: Array,
    oversampling: int,
    taps: Array,
    chirp: Array,
    positions: Array,
    kinds: Array,
    block_sums: Array,
) -> None:
    """Dechirp with no correction, and fill the complex `block_sums` (symbol, block)."""
    state, row = np.zeros(6), np.empty(chirp.shape, np.float32)
    block_chips = chirp.shape[1] // block_sums.shape[1]
    for index in range(len(positions)):
        state[POSITION] = positions[index]
        _dechirp_symbol(baseband, oversampling, taps, chirp, state, kinds[index], row)
        for block in range(block_sums.shape[1]):
            total = 0j
            for chip in range(block * block_chips, (block + 1) * block_chips):
                total += complex(row[0, chip], row[1, chip])
            block_sums[index, block] = total


@kernel
def demodulate_symbols(
    baseband: Array,
    oversampling: int,
    taps: Array,
    chirp: Array,
    positions: Array,
    kinds: Array,
    twiddles: Array,
    bit_reversal: Array,
    process_noise: Array,
    state: Array,
    covariance: Array,
    metrics: Array,
    track: Array,
) -> None:
    """Fill `metrics` (symbol, bin) and `track` (symbol, state), and update the filter in place."""
    chips = chirp.shape[1]
    row, spectrum = np.empty((2, chips), np.float32), np.empty((2, chips), np.float32)
    for index in range(len(positions)):
        _predict_state(state, covariance, process_noise, positions[index], chips)
        _dechirp_symbol(baseband, oversampling, taps, chirp, state, kinds[index], row)
        for chip in range(chips):
            spectrum[0, chip], spectrum[1, chip] = row[0, chip], row[1, chip]
        transform_in_place(spectrum[0], spectrum[1], twiddles)
        noise = _compute_metrics(spectrum, bit_reversal, state[ENERGY], metrics[index])

        shift, probability = 0, 1.0
        if kinds[index] == MODULATED:
            shift, probability = _decide_symbol(metrics[index])
        peak = complex(spectrum[0, bit_reversal[shift]], spectrum[1, bit_reversal[shift]])
        energy = peak.real**2 + peak.imag**2
        weight = probability / (noise / state[ENERGY] + 1 / _MAX_TRACKING_SNR)
        scale = 2 * weight / max(energy, state[ENERGY])
        time_moment, frequency_moment = _compute_phase_moments(row, shift, peak, twiddles)
        # The correlation of the instantaneous frequency with time.
        correlation = 1 - 6 * shift / chips * (1 - shift / chips)
        if kinds[index] == DOWN_CHIRP:
            frequency_moment, correlation = -frequency_moment, -1.0
        # f - d and f + d are independent measurements.
        difference_score = scale * np.pi * (time_moment + frequency_moment)
        sum_score = scale * np.pi * (time_moment - frequency_moment)
        information = scale * energy * np.pi**2 / 6
        prior_sum = state[CFO] + state[DELAY]
        _update_state(state, covariance, -1.0, difference_score, information * (1 + correlation))
        sum_information = information * (1 - correlation)
        sum_score -= sum_information * (state[CFO] + state[DELAY] - prior_sum)
        _update_state(state, covariance, 1.0, sum_score, sum_information)

        measured = min(max(energy - noise, 0.25 * state[ENERGY]), 4 * state[ENERGY] + noise)
        state[ENERGY] = max(state[ENERGY] + _ENERGY_SMOOTHING * (measured - state[ENERGY]), 1e-36)
        for column in range(len(state)):
            track[index, column] = state[column]


@subkernel
def _dechirp_symbol(
    baseband: Array,
    oversampling: int,
    taps: Array,
    chirp: Array,
    state: Array,
    kind: int,
    row: Array,
) -> None:
    """Filter to the bandwidth, sample once per chip, and remove the CFO and the base chirp.

    `baseband` has `oversampling` samples per chip, and is padded with zeros. `taps` has shape
    (fractional delay, tap), and `chirp` (real and imaginary, chip).
    """
    chips = chirp.shape[1]
    delay_count, tap_count = taps.shape[0] - 1, taps.shape[1]
    drift = min(max(state[DELAY_DRIFT], -1.0), 1.0)
    start = (state[POSITION] + state[DELAY] - drift / 2) * oversampling
    step = (1 + drift / chips) * oversampling
    origin = int(np.floor(start))
    window = np.zeros((2, (chips + 2) * oversampling + tap_count), np.float32)
    real, imag, offset = window[0], window[1], origin - (tap_count // 2 - 1)
    for i in range(max(-offset, 0), min(len(real), len(baseband) - offset)):
        real[i], imag[i] = baseband[offset + i].real, baseband[offset + i].imag

    rotation, increment = 1 + 0j, np.exp(-2j * np.pi * state[CFO] / chips)
    sign = 1 if kind == DOWN_CHIRP else -1
    for chip in range(chips):
        position = start - origin + chip * step
        first = np.uint64(position)
        delay = np.uint64((position - first) * delay_count + 0.5)
        a = b = np.float32(0)
        for tap in range(np.uint64(tap_count)):
            a += taps[delay, tap] * real[first + tap]
            b += taps[delay, tap] * imag[first + tap]
        value = complex(a, b) * rotation * complex(chirp[0, chip], sign * chirp[1, chip])
        row[0, chip], row[1, chip] = value.real, value.imag
        rotation *= increment


@subkernel
def _compute_metrics(spectrum: Array, bit_reversal: Array, energy: float, metrics: Array) -> float:
    """Write each bin's noncoherent log-likelihood ratio, and return the noise power per bin.

    For a magnitude r, amplitude A and noise power s, it is ln I0(2 A r / s) - A^2 / s, with the
    Bessel function linearized at r = A.
    """
    total, largest = 0.0, 0.0
    for index in range(len(metrics)):
        power = spectrum[0, bit_reversal[index]] ** 2 + spectrum[1, bit_reversal[index]] ** 2
        metrics[index] = power
        total += power
        largest = max(largest, power)
    noise = max((total - largest) / (len(metrics) - 1), energy / _MAX_SNR)
    snr = max(energy / noise, _MIN_SNR)
    gain = np.float32(2 * np.sqrt(snr / noise))
    bias = np.float32(snr + np.log(4 * np.pi * snr) / 2)
    for index in range(len(metrics)):
        metrics[index] = gain * np.sqrt(metrics[index]) - bias
    return noise


@subkernel
def _decide_symbol(metrics: Array) -> tuple[int, float]:
    """Return the most likely bin, and its posterior probability."""
    shift, largest = 0, metrics[0]
    for index in range(len(metrics)):
        if metrics[index] > largest:
            shift, largest = index, metrics[index]
    total = 0.0
    for metric in metrics:
        if metric > largest - 6:
            total += np.exp(metric - largest)
    return shift, 1 / total


@subkernel
def _compute_phase_moments(
    row: Array, shift: int, peak: complex, twiddles: Array
) -> tuple[float, float]:
    """Correlate the phase error with time and with frequency, both scaled to [-1/2, 1/2)."""
    chips = row.shape[1]
    half = chips // 2
    time_sum = frequency_sum = 0j
    for chip in range(chips):
        angle = chip * shift & chips - 1
        column = half + (angle & half - 1)
        tone = complex(twiddles[0, column], twiddles[1, column]) * (1 if angle < half else -1)
        value = complex(row[0, chip], row[1, chip]) * tone
        time_sum += value * (chip + 0.5 - half)
        # At the wrap itself, the mean frequency is zero.
        frequency = chip + shift & chips - 1
        frequency_sum += value * (frequency - half if frequency else 0)
    reference = peak.conjugate() / chips
    return (time_sum * reference).imag, (frequency_sum * reference).imag


@subkernel
def _predict_state(
    state: Array, covariance: Array, process_noise: Array, position: float, chips: int
) -> None:
    elapsed = (position - state[POSITION]) / chips
    state[POSITION] = position
    for value in (DELAY, CFO):
        state[value] += elapsed * state[value + 1]
        for other in range(4):
            covariance[value, other] += elapsed * covariance[value + 1, other]
        for other in range(4):
            covariance[other, value] += elapsed * covariance[other, value + 1]
    for index in range(4):
        covariance[index, index] += elapsed * process_noise[index]


@subkernel
def _update_state(
    state: Array, covariance: Array, sign: float, score: float, information: float
) -> None:
    """Apply a measurement of CFO + sign * delay, given its score and Fisher information."""
    gain = np.empty(4)
    for index in range(4):
        gain[index] = covariance[index, CFO] + sign * covariance[index, DELAY]
    scale = 1 / (1 + information * (gain[CFO] + sign * gain[DELAY]))
    # The phase model is linear only within half a bin.
    score = min(max(score, -0.5 * information), 0.5 * information)
    for index in range(4):
        state[index] += gain[index] * scale * score
        for other in range(4):
            covariance[index, other] -= gain[index] * gain[other] * scale * information
