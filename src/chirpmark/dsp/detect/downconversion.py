"""Digital downconversion with fractional delay and arbitrary-rate resampling."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from chirpmark.core.arrays import Array
from chirpmark.dsp.jit import kernel
from chirpmark.dsp.simd.vectors import LANES, load, splat, sum_lanes

_MIXER_BLOCK = 256
_OUTPUT_BLOCK = 1024


@lru_cache(maxsize=128)
def design_lowpass(step: float, length: int, beta: float) -> NDArray[np.float32]:
    """Return a polyphase Kaiser-windowed sinc filter, shape (fractional delay, tap).

    The sinc spans `length` zero crossings that are `step` input samples apart, so its cutoff is
    0.5 / `step` cycles per sample. `beta` is the Kaiser window's shape parameter.
    """
    half_width = step * length / 2
    tap_count = LANES * int(np.ceil(2 * (half_width + 1) / LANES))
    delays = np.linspace(0, 1, int(np.ceil(256 / step)) + 1)
    time = np.arange(tap_count) - (tap_count // 2 - 1) - delays[:, None]
    support = np.maximum(1 - (time / half_width) ** 2, 0)
    window = np.i0(beta * np.sqrt(support)) / np.i0(beta) * (support > 0)
    return np.asarray(np.sinc(time / step) / step * window, np.float32)


def downconvert_and_resample(
    samples: NDArray[np.complex64],
    *,
    dc: complex,
    cycles_per_sample: float,
    start: float,
    step: float,
    count: int,
    table: NDArray[np.float32],
) -> NDArray[np.complex64]:
    """Mix `samples - dc` down, filter it, and evaluate it at `start + step * arange(count)`.

    Parameters
    ----------
    samples : complex64, shape (sample,)
        Contiguous IQ. It is zero-padded at both ends.
    dc : complex
        DC offset, subtracted before mixing.
    cycles_per_sample : float
        Frequency that is moved to 0 Hz. The mixer's phase is zero at `start`.
    start, step : float
        First output position and output spacing, in input samples.
    count : int
        Number of output samples.
    table : float32, shape (fractional delay, tap)
        Filter from `design_lowpass`. Adjacent rows are interpolated linearly.
    """
    output = np.empty(count, np.complex64)
    scalars = complex(dc), float(cycles_per_sample), float(start), float(step)
    _mix_and_filter(samples.view(np.float32), table, *scalars, output.view(np.float32))
    return output


@kernel
def _mix_and_filter(
    iq: Array,
    table: Array,
    dc: complex,
    cycles_per_sample: float,
    start: float,
    step: float,
    output: Array,
) -> None:
    delay_count, tap_count = table.shape
    span = int(min(_OUTPUT_BLOCK, len(output) // 2) * step) + tap_count + 2
    real, imag = np.empty(span, np.float32), np.empty(span, np.float32)
    dc_real, dc_imag = np.float32(dc.real), np.float32(dc.imag)
    mixer = np.empty((2, _MIXER_BLOCK), np.float32)
    phasor, rotation = 1 + 0j, np.exp(-2j * np.pi * cycles_per_sample)
    for i in range(_MIXER_BLOCK):
        mixer[0, i], mixer[1, i] = phasor.real, phasor.imag
        phasor *= rotation
    for block in range(0, len(output) // 2, _OUTPUT_BLOCK):
        origin = int(np.floor(start + block * step))
        low = origin - (tap_count // 2 - 1)
        high = min(low + span, len(iq) // 2)
        if low < 0 or high < low + span:
            for i in range(span):
                real[i] = imag[i] = 0
        for index in range(max(low, 0), high, _MIXER_BLOCK):
            angle = -2 * np.pi * cycles_per_sample * (index - start)
            cos, sin = np.float32(np.cos(angle)), np.float32(np.sin(angle))
            source, to_real, to_imag = iq[2 * index :], real[index - low :], imag[index - low :]
            for i in range(min(_MIXER_BLOCK, high - index)):
                c, s = cos * mixer[0, i] - sin * mixer[1, i], cos * mixer[1, i] + sin * mixer[0, i]
                a, b = source[2 * i] - dc_real, source[2 * i + 1] - dc_imag
                to_real[i], to_imag[i] = a * c - b * s, a * s + b * c
        for k in range(block, min(block + _OUTPUT_BLOCK, len(output) // 2)):
            position = max(start + k * step - origin, 0.0)
            delay = (position - int(position)) * (delay_count - 1)
            row = min(int(delay), delay_count - 2)
            first, lower, fraction = int(position), row * tap_count, np.float32(delay - row)
            real_sum = imag_sum = splat(np.float32(0))
            for j in range(0, tap_count, LANES):
                taps = load(table, lower + j)
                taps = taps + fraction * (load(table, lower + tap_count + j) - taps)
                real_sum = real_sum + taps * load(real, first + j)
                imag_sum = imag_sum + taps * load(imag, first + j)
            output[2 * k], output[2 * k + 1] = sum_lanes(real_sum), sum_lanes(imag_sum)
