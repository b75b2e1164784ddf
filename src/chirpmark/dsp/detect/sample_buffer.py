"""A sliding buffer over a sample stream, and DC offset estimation."""

import numpy as np
from numpy.typing import NDArray

from chirpmark.core.arrays import Array
from chirpmark.dsp.jit import kernel, subkernel

# Above any valid sample, and low enough that the power of an FFT bin fits in float32.
_MAX_MAGNITUDE = np.float32(1e10)
_DC_BLOCK = 512


class SampleBuffer:
    """Samples [`begin`, `end`) of a stream, by absolute index. Non-finite samples become zeros."""

    def __init__(self) -> None:
        self.begin = self.end = self._origin = 0
        self._storage = np.empty(1 << 21, np.complex64)
        self._invalid_indices: list[NDArray[np.intp]] = []

    def has_capacity(self, sample_count: int) -> bool:
        """Return whether so many samples can be appended without moving the present ones."""
        return self.end + sample_count - self._origin <= len(self._storage)

    def append(self, chunk: Array) -> None:
        if not self.has_capacity(len(chunk)):
            retained = self.get_samples(self.begin, self.end)
            # Spare capacity amortizes the copy below.
            size = len(retained) + len(chunk)
            if 3 * size // 2 > len(self._storage):
                self._storage = np.empty(2 * size + min(size, 1 << 22), np.complex64)
            # For real dtypes, NumPy moves overlapping memory without a temporary copy.
            self._storage[: len(retained)].view(np.float32)[:] = retained.view(np.float32)
            self._origin = self.begin
        self.end += len(chunk)
        appended = self.get_samples(self.end - len(chunk), self.end)
        with np.errstate(over="ignore"):
            appended[:] = chunk
        if _find_max_magnitude_bits(appended.view(np.int32)) >= _MAX_MAGNITUDE.view(np.int32):
            invalid = np.flatnonzero(~(np.abs(appended.view(np.float32)) < _MAX_MAGNITUDE)) // 2
            appended[invalid] = 0
            self._invalid_indices.append(invalid + self.end - len(chunk))

    def discard_before(self, index: int) -> None:
        self.begin = min(max(self.begin, index), self.end)
        self._invalid_indices = [run for run in self._invalid_indices if run[-1] >= self.begin]

    def get_samples(self, begin: float, end: float) -> NDArray[np.complex64]:
        """Return a view of the buffered part of [`begin`, `end`), valid until samples move."""
        first, stop = (min(max(int(index), self.begin), self.end) for index in (begin, end))
        return self._storage[first - self._origin : stop - self._origin]

    def has_invalid_samples(self, begin: float, end: float) -> bool:
        """Return whether a sample in [`begin`, `end`) was replaced by zero."""
        return any(((run >= begin) & (run < end)).any() for run in self._invalid_indices)


def estimate_dc_offset(samples: NDArray[np.complex64]) -> complex:
    """Return the inverse-variance weighted mean of the means of 512-sample blocks.

    An unweighted mean would include a spectral line of the preamble, and so alter its fingerprint.
    """
    return complex(_compute_weighted_mean(samples.view(np.float32)))


@kernel
def _find_max_magnitude_bits(words: Array) -> int:
    """Without the sign bit, IEEE 754 floats sort as integers, with infinity and NaN last."""
    maximum = np.int32(0)
    for i in range(len(words)):
        maximum = max(maximum, np.int32(words[i] & 0x7FFFFFFF))
    return int(maximum)


@subkernel
def compute_block_moments(iq: Array, start: np.uint64, count: int) -> tuple[complex, float]:
    """Return the mean and variance of `count` interleaved samples, from `iq[start]` on."""
    block = iq[start:]
    real = imag = power = np.float32(0)
    for i in range(count):
        # Shifted by the first sample, so that a large DC offset causes no cancellation error.
        a, b = block[2 * i] - block[0], block[2 * i + 1] - block[1]
        real += a
        imag += b
        power += a * a + b * b
    mean = complex(real, imag) / count
    return mean + complex(block[0], block[1]), float(power) / count - mean.real**2 - mean.imag**2


@kernel
def _compute_weighted_mean(iq: Array) -> complex:
    total, weight_sum = 0j, 1e-300
    for start in range(0, len(iq) - 2 * _DC_BLOCK + 1, 2 * _DC_BLOCK):
        mean, variance = compute_block_moments(iq, np.uint64(start), _DC_BLOCK)
        weight = 1 / max(variance, 1e-40)
        total += weight * mean
        weight_sum += weight
    return total * (1 / weight_sum)
