"""A power-of-two FFT for use inside kernels, where SciPy's cannot be called."""

from functools import cache

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.dsp.jit import subkernel


@cache
def build_twiddle_table(size: int) -> Array:
    """Return float32 (real and imaginary, 2 * size): column h + k is exp(-j pi k / h), for k < h.

    Each stage's half-length h is a power of two, up to `size`.
    """
    columns = np.arange(2 * size).clip(1)
    half_lengths = 2 ** np.floor(np.log2(columns))
    twiddles = np.exp(-1j * np.pi * (columns / half_lengths - 1))
    return np.array([twiddles.real, twiddles.imag], np.float32)


@cache
def build_bit_reversal_table(size: int) -> Array:
    """Return the index at which `transform_in_place` leaves each frequency bin."""
    return np.arange(size).reshape([2] * (size.bit_length() - 1)).T.ravel()


@subkernel
def transform_in_place(real: Array, imag: Array, twiddles: Array) -> None:
    """Compute the DFT by radix-2 decimation in frequency. The output is in bit-reversed order."""
    half = len(real) // 2
    while half >= 4:
        cos, sin = twiddles[0, half:], twiddles[1, half:]
        for start in range(0, len(real), 2 * half):
            # Unsigned indices let the compiler omit the test for negative ones, and vectorize.
            for k in range(np.uint64(half)):
                low, high = np.uint64(start) + k, np.uint64(start + half) + k
                a, b = real[low] - real[high], imag[low] - imag[high]
                real[low] += real[high]
                imag[low] += imag[high]
                real[high], imag[high] = a * cos[k] - b * sin[k], a * sin[k] + b * cos[k]
        half //= 2
    # The last two stages have the twiddle factors 1 and -j.
    for i in range(0, len(real), 4):
        a, b = real[i] + real[i + 2], imag[i] + imag[i + 2]
        c, d = real[i + 1] + real[i + 3], imag[i + 1] + imag[i + 3]
        e, f = real[i] - real[i + 2], imag[i] - imag[i + 2]
        g, h = imag[i + 1] - imag[i + 3], real[i + 3] - real[i + 1]
        real[i], imag[i], real[i + 1], imag[i + 1] = a + c, b + d, a - c, b - d
        real[i + 2], imag[i + 2], real[i + 3], imag[i + 3] = e + g, f + h, e - g, f - h
