import numba
import numpy as np
import pytest
import scipy.fft

from chirpmark.dsp.simd.batch_fft import allocate_aligned, compute_frame_powers, plan_fft
from chirpmark.dsp.simd.packs import PACK_LANES


@numba.njit
def compute_powers(iq, frames, window, corrections, plan):
    workspace = allocate_aligned(PACK_LANES * (2 * len(window) + PACK_LANES))
    powers = np.empty((PACK_LANES, len(window)), np.float32)
    compute_frame_powers(iq, frames, window, corrections, plan, workspace, powers)
    return powers


@pytest.mark.parametrize("size", [16, 32, 48, 80, 96, 160, 256, 2560, 6144])
@pytest.mark.parametrize("frame_count", [1, 3, PACK_LANES])
def test_frame_powers_match_scipy(size, frame_count):
    rng, start, hop = np.random.default_rng(size), 5, 3 * size // 4 + 1
    iq = rng.standard_normal(2 * (start + (frame_count - 1) * hop + size), np.float32)
    window, corrections = rng.random(size, np.float32), rng.random((3, PACK_LANES), np.float32)
    actual = compute_powers(iq, (start, hop, frame_count), window, corrections, plan_fft(size))
    frames = np.lib.stride_tricks.sliding_window_view(iq.view(np.complex64), size)[start::hop]
    real, imag, gain = corrections[:, :frame_count, None].astype(float)
    expected = np.abs(scipy.fft.fft((frames - real - 1j * imag) * gain * window)) ** 2
    np.testing.assert_allclose(actual[:frame_count], expected, 1e-4, 1e-5 * expected.mean())
