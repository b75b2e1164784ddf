"""The paper's preprocessing implemented with third-party libraries, as a baseline."""

import fast_vmdpy
import numpy as np
from skimage.feature import local_binary_pattern
from skimage.measure import shannon_entropy

from chirpmark.core.arrays import Array
from chirpmark.dsp.chirps import compute_ideal_phase_cycles
from chirpmark.dsp.texture import LBP_CODES, split_tiles


def compute_stock_residual(bursts: Array, n_modes: int) -> Array:
    """Return the VMD residual of complex bursts (burst, sample), on fast-vmdpy.

    It takes real signals only, so I and Q are decomposed separately. Its tolerance is MATLAB's
    absolute one, for bursts of unit RMS.
    """

    def compute_residual(x: Array) -> Array:
        modes = fast_vmdpy.VMD(x.astype(float), 2000, 0.01, n_modes, 0, 1, 5e-6)[0]
        return x - modes.sum(axis=0)

    return np.array(
        [compute_residual(x.real) + 1j * compute_residual(x.imag) for x in bursts], np.complex64
    )


def compute_stock_patterns(images: Array) -> Array:
    """Return each pixel's uniform pattern. One call per image is faster than one per tile."""
    return np.array([local_binary_pattern(image, 8, 1, "nri_uniform") for image in images])


def compute_stock_tile_features(images: Array) -> Array:
    """`chirpmark.tile_features`, on scikit-image."""
    interiors = split_tiles(compute_stock_patterns(images).astype(np.intp))[..., 1:-1, 1:-1]
    tiles = split_tiles(images)
    features = np.empty((*tiles.shape[:3], LBP_CODES + 1), np.float32)
    for tile in np.ndindex(tiles.shape[:3]):
        codes = interiors[tile].ravel()
        features[tile][:LBP_CODES] = np.bincount(codes, minlength=LBP_CODES) / codes.size
        features[tile][LBP_CODES] = shannon_entropy(tiles[tile])
    return features.reshape(len(images), -1, LBP_CODES + 1)


def generate_noisy_bursts(count: int, samples: int, seed: int, snr_db: float = 20.0) -> Array:
    """Return SF7 up-chirps at 8 samples per chip, with random phase and white noise."""
    rng = np.random.default_rng(seed)
    cycles = compute_ideal_phase_cycles(np.arange(samples) / 8, np.zeros(1), 7) + rng.random(
        (count, 1)
    )
    noise = rng.normal(0, 10 ** (-snr_db / 20) / np.sqrt(2), (count, 2 * samples)).view(complex)
    return (np.exp(2j * np.pi * cycles) + noise).astype(np.complex64)
