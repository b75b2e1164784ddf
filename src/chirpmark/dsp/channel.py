"""Channel models: additive white Gaussian noise (AWGN) and Rician multipath fading."""

import numpy as np
from scipy import fft

from chirpmark.core.arrays import Array
from chirpmark.dsp.alignment.kernels import derotate_rows

_SCATTERED_PATHS = 5


def compute_phasor(cycles: Array) -> Array:
    """Return exp(2j pi cycles) as complex64, reducing `cycles` modulo 1 before the cast."""
    angle_rad = np.float32(2 * np.pi) * (cycles - np.rint(cycles)).astype(np.float32)
    phasor = np.empty(cycles.shape, np.complex64)
    phasor.real, phasor.imag = np.cos(angle_rad), np.sin(angle_rad)
    return phasor


def rotate_rows(rows: Array, slopes: Array, axis: Array, offsets: Array | float = 0.0) -> None:
    """Multiply complex64 `rows[i, j]` by exp(2j pi (slopes[i] axis[j] + offsets[i])) in place.

    It works on one row at a time, so that the intermediate arrays stay in the CPU's cache.
    `derotate_rows` is faster, but rounds differently: stored runs and bundles identify the
    simulated bursts by their digests.
    """
    cycles, integers = np.empty((2, len(axis)))
    angle_rad, part = np.empty((2, len(axis)), np.float32)
    phasor = np.empty(len(axis), np.complex64)
    for row, slope, offset in zip(rows, slopes, np.broadcast_to(offsets, len(rows)), strict=True):
        np.multiply(slope, axis, out=cycles)
        cycles += offset
        cycles -= np.rint(cycles, out=integers)
        angle_rad[:] = cycles
        angle_rad *= np.float32(2 * np.pi)
        phasor.real = np.cos(angle_rad, out=part)
        phasor.imag = np.sin(angle_rad, out=part)
        row *= phasor


def add_noise(
    bursts: Array, snr_db: float | Array, *, samples_per_chip: float, rng: np.random.Generator
) -> Array:
    """Add AWGN to complex64 `bursts` of shape (burst, sample).

    `snr_db`, a scalar or one value per burst, is the in-band SNR: it counts only the noise within
    the LoRa bandwidth, which is 1 / `samples_per_chip` of the total.
    """
    power = np.array([np.mean(burst.real**2 + burst.imag**2) for burst in bursts])
    sigma = np.sqrt(power * samples_per_chip / 2 * 10 ** (-np.asarray(snr_db) / 10))
    noise = rng.standard_normal((len(bursts), 2 * bursts.shape[1]), dtype=np.float32)
    noise *= sigma.astype(np.float32)[:, None]
    noisy = noise.view(np.complex64).astype(np.result_type(bursts, np.complex64), copy=False)
    return np.asarray(np.add(noisy, bursts, out=noisy))


def add_multipath(
    bursts: Array,
    *,
    delay_spread_s: float | Array,
    k_factor: float | Array,
    doppler_hz: float | Array,
    sample_rate_hz: float,
    rng: np.random.Generator,
) -> Array:
    """Apply an independent Rician channel of unit mean power to each burst.

    Parameters
    ----------
    bursts : complex64 ndarray, shape (burst, sample)
    delay_spread_s : float or ndarray of shape (burst,)
        Mean of the exponentially distributed delays of the five scattered paths.
    k_factor : float or ndarray of shape (burst,)
        Linear power ratio of the line-of-sight path to the scattered paths.
    doppler_hz : float or ndarray of shape (burst,)
        Maximum Doppler shift. Angles of arrival are uniform (Clarke's model).
    sample_rate_hz : float
    rng : numpy.random.Generator

    Returns
    -------
    complex64 ndarray, shape (burst, sample)
    """
    count, length = bursts.shape
    size = fft.next_fast_len(length + 64, real=True)
    # Edge padding suppresses the ringing of the circular fractional delay.
    padding, center = (size - length) // 2, size // 2
    padded = np.pad(bursts, ((0, 0), (padding, size - length - padding)), mode="edge")
    # In ascending order, a delay is a linear phase. This shift is undone with the Doppler shift.
    spectra = fft.fft(padded.astype(np.complex64, copy=False), overwrite_x=True)
    spectra = fft.fftshift(spectra, axes=1)
    k_factor = np.broadcast_to(k_factor, count)

    faded = bursts * np.sqrt(k_factor / (k_factor + 1)).astype(np.float32)[:, None]
    for _ in range(_SCATTERED_PATHS):
        gain = rng.standard_normal(2 * count).view(np.complex128)
        gain /= np.sqrt(2 * _SCATTERED_PATHS * (k_factor + 1))
        delay_s = np.asarray(rng.exponential(size=count) * delay_spread_s)
        shift_hz = np.cos(rng.uniform(0, np.pi, count)) * doppler_hz
        path = spectra * gain.astype(np.complex64)[:, None]
        derotate_rows(path, np.zeros(count), delay_s * sample_rate_hz / size, -center)
        path = fft.ifft(path, overwrite_x=True)
        doppler_cycles = shift_hz / sample_rate_hz
        derotate_rows(path, padding * doppler_cycles, center / size - doppler_cycles, 0)
        faded += path[:, padding : padding + length]
    return np.asarray(faded)


def add_indoor_multipath(
    bursts: Array, *, sample_rate_hz: float, rng: np.random.Generator
) -> Array:
    """Apply `add_multipath` with parameters drawn uniformly from the ranges of Shen et al."""
    return add_multipath(
        bursts,
        delay_spread_s=rng.uniform(10e-9, 300e-9, len(bursts)),
        k_factor=rng.uniform(0, 10, len(bursts)),
        doppler_hz=rng.uniform(0, 10, len(bursts)),
        sample_rate_hz=sample_rate_hz,
        rng=rng,
    )
