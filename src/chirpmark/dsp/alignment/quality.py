"""Noise and interference in an aligned burst, measured apart from its distortion.

Distortion is confined to three regions of the time-frequency plane: the PLL's settling after each
frequency step, the chirp's own frequency (fading, phase noise), and one constant frequency (the
receiver's DC spike and notch). Noise is the floor of the remaining cells of a spectrogram, and
interference is their power above that floor. Parameters are as in `kernels`.
"""

from functools import lru_cache

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.dsp.alignment.kernels import dechirp_range
from chirpmark.dsp.jit import subkernel

_FRAME_CHIPS = 16  # Also the number of bins across the bandwidth.
_MAX_FRAMES = 48
_SETTLING_CHIPS = 11
_GUARD_CHIPS = 2
_MAIN_LOBE_BINS = 2.5
_TRIM_RATIO = 4.0
_TRIMMED_MEAN = 0.898  # The fixed point m of E[x | x < _TRIM_RATIO m] for a unit exponential x.
_EXCESS_SIGMAS = 4.0  # The power above the floor that noise alone reaches, times sqrt(cell count).
_MAX_DC_POWER = 0.15  # Relative to the signal. Any more at one frequency is interference.


@lru_cache(maxsize=8)
def build_frame_transform(rate: float) -> Array:
    """Return the Hann-windowed DFT of a frame: float32, (cos and sin, bin, sample).

    White noise of unit power within the LoRa bandwidth gives each bin unit power. Bin 0 is at 0 Hz,
    and the negative bins are omitted.
    """
    size = round(_FRAME_CHIPS * rate)
    window = np.hanning(size + 2)[1:-1]
    angles = 2 * np.pi * np.outer(np.fft.rfftfreq(_FRAME_CHIPS), np.arange(size) / rate)
    window /= np.sqrt(rate * window @ window)
    return (np.array([np.cos(angles), np.sin(angles)]) * window).astype(np.float32)


@subkernel
def _select_frames(segments: Array, rate: float, delay: float, size: int, length: int) -> Array:
    """Return the (start index, segment) of up to `_MAX_FRAMES` frames between frequency steps."""
    frames = np.empty((length // size + 1, 2), np.int64)
    count = 0
    for k in range(len(segments) - 1):
        lo = int(max(segments[k, 0] + delay, 0) * rate + _SETTLING_CHIPS * rate)
        hi = min(int((segments[k + 1, 0] + delay) * rate), length) - int(_GUARD_CHIPS * rate)
        for start in range(hi - size, lo - 1, -size):
            frames[count, 0], frames[count, 1] = start, k
            count += 1
    kept_count = min(count, _MAX_FRAMES)
    for index in range(kept_count):
        frames[index] = frames[index * count // kept_count]
    return frames[:kept_count]


@subkernel
def _get_bin_distance(first: float, second: float) -> float:
    difference = first - second
    return float(abs(difference - _FRAME_CHIPS * np.rint(difference / _FRAME_CHIPS)))


@subkernel
def measure_noise_and_interference(
    dechirped: Array, segments: Array, chips: int, rate: float, delay: float, transform: Array
) -> tuple[float, float, float]:
    """Return the signal, noise and interference power in the band. Overwrites `dechirped`.

    Interference is 0 unless it is statistically significant. All three are 0 if no frame fits
    between the frequency steps.
    """
    size, window = transform.shape[2], transform[0, 0] / transform[0, 0].sum()
    frames = _select_frames(segments, rate, delay, size, dechirped.shape[1])
    if not len(frames):
        return 0.0, 0.0, 0.0
    cells = np.empty((len(frames), _FRAME_CHIPS))
    chirp_bins = np.empty(len(frames))
    estimate, signal_power = np.array([0.0, delay]), 0.0
    for f in range(len(frames)):
        start, segment = frames[f, 0], segments[frames[f, 1]]
        re, im = dechirped[0, start : start + size], dechirped[1, start : start + size]
        gain_re = gain_im = np.float32(0)
        for n in range(size):
            gain_re += window[n] * re[n]
            gain_im += window[n] * im[n]
        signal_power += float(gain_re**2 + gain_im**2) / len(frames)
        # Dechirping the residual's conjugate gives the conjugate of the residual before dechirping.
        for n in range(size):
            re[n], im[n] = re[n] - gain_re, gain_im - im[n]
        dechirp_range(dechirped, segment, chips, rate, estimate, start, start + size, dechirped)
        # Bins b and -b share their four products.
        for b in range(_FRAME_CHIPS // 2 + 1):
            cos, sin = transform[0, b], transform[1, b]
            re_cos = re_sin = im_cos = im_sin = np.float32(0)
            for n in range(size):
                re_cos += re[n] * cos[n]
                re_sin += re[n] * sin[n]
                im_cos += im[n] * cos[n]
                im_sin += im[n] * sin[n]
            cells[f, b] = (re_cos - im_sin) ** 2 + (im_cos + re_sin) ** 2
            cells[f, -b] = (re_cos + im_sin) ** 2 + (im_cos - re_sin) ** 2
        elapsed = (start + size / 2) / rate - delay - segment[0]
        chirp_bins[f] = (segment[2] + elapsed / chips) * _FRAME_CHIPS

    dc_bin = int(np.argmax(cells.sum(axis=0)))
    clean = np.empty(cells.size)
    count, dc_power, chirp_power = 0, 0.0, 0.0
    for f in range(len(frames)):
        for b in range(_FRAME_CHIPS):
            if _get_bin_distance(b, dc_bin) < _MAIN_LOBE_BINS:
                dc_power += cells[f, b] / cells.size
            elif _get_bin_distance(b, chirp_bins[f]) < _MAIN_LOBE_BINS:
                chirp_power += cells[f, b] / cells.size
            else:
                clean[count] = cells[f, b]
                count += 1
    clean = clean[:count]
    trimmed_mean = float(clean.mean())
    for _ in range(12):
        total, kept_count = 0.0, 0.0
        for n in range(count):
            weight = 1.0 if clean[n] <= _TRIM_RATIO * trimmed_mean else 0.0
            total, kept_count = total + weight * clean[n], kept_count + weight
        trimmed_mean = total / kept_count
    noise_power = trimmed_mean / _TRIMMED_MEAN

    signal_power -= noise_power * 1.5 / _FRAME_CHIPS
    excess_power = max(float(clean.mean()), chirp_power * _FRAME_CHIPS / 3) - noise_power
    if excess_power < _EXCESS_SIGMAS / np.sqrt(count) * noise_power:
        excess_power = 0.0
    tone_power = max(dc_power - noise_power / 2 - _MAX_DC_POWER * signal_power, 0.0)
    return signal_power, noise_power, excess_power + tone_power
