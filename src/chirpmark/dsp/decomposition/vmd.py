"""Variational mode decomposition (Dragomiretskiy and Zosso, 2014), batched, real or complex."""

from dataclasses import dataclass
from math import sqrt
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.fft import dct, idct

from chirpmark.core import limits
from chirpmark.core.arrays import Array
from chirpmark.core.threads import parallel_map
from chirpmark.core.validation import require_choice, require_int, require_number
from chirpmark.dsp.decomposition.signals import compute_scales, validate_signals
from chirpmark.dsp.decomposition.vmd_admm import AdmmSettings
from chirpmark.dsp.decomposition.vmd_mesh import build_panel_tree
from chirpmark.dsp.decomposition.vmd_solver import decompose_spectra

ABSOLUTE_TOL = 5e-6
"""MATLAB's absolute tolerance. It applies to the signal scaled to unit RMS."""

MAX_SWEEPS = 100_000
_CHUNK_SAMPLES = 1 << 16


@dataclass(frozen=True)
class Decomposition:
    """The result of `vmd`.

    Attributes
    ----------
    modes : ndarray, shape (..., mode, sample)
        In descending order of center frequency.
    residual : ndarray, shape (..., sample)
        The signal minus the sum of its modes.
    frequencies : ndarray, shape (..., mode)
        Center frequencies, from 0 to 0.5 cycles per sample.
    """

    modes: Array
    residual: Array
    frequencies: Array


def vmd(
    x: ArrayLike,
    n_modes: int,
    alpha: float = 2000,
    tau: float = 0.01,
    max_sweeps: int = 500,
    tol: float = 5e-3,
    init: str = "peaks",
    exact: bool = False,
) -> Decomposition:
    """Decompose each signal into narrowband modes and a residual.

    Each ADMM iteration updates, for every mode k in turn, with spectrum X and multiplier L::

        U_k(f) = (X(f) - sum_{i != k} U_i(f) + L(f) / 2) / (1 + alpha (f - f_k)^2)
        f_k = sum f |U_k(f)|^2 / sum |U_k(f)|^2

    and then L += tau (X - sum U_k).

    Parameters
    ----------
    x : real or complex, shape (..., sample)
        I and Q are two channels that share their center frequencies. Results are in single
        precision if `x` is, and otherwise in double.
    n_modes : int
        Number of modes, 1 to 64.
    alpha : float
        Bandwidth penalty, for f in cycles per sample.
    tau : float
        Dual ascent step size. At 0, exact reconstruction is not enforced.
    max_sweeps, tol : int, float
        Stop after `max_sweeps` iterations, or when the modes' relative change is below `tol` and
        their absolute change is below `ABSOLUTE_TOL`. `tol=0` runs all iterations.
    init : "peaks" or "uniform"
        Initial center frequencies: the highest spectral peaks, or evenly spaced from 0.
    exact : bool
        Iterate at every frequency bin. The default iterates on an adaptive mesh, and keeps the
        residual within a relative error of 1e-3.

    Returns
    -------
    Decomposition

    References
    ----------
    K. Dragomiretskiy and D. Zosso, "Variational Mode Decomposition", IEEE Transactions on Signal
    Processing 62(3), 2014.
    """
    options = n_modes, alpha, tau, max_sweeps, tol, init, exact
    components, centers = _decompose_signals(x, *options, with_modes=True)
    return Decomposition(components[..., 1:, :], components[..., 0, :], centers)


def vmd_residual(
    x: ArrayLike,
    n_modes: int,
    alpha: float = 2000,
    tau: float = 0.01,
    max_sweeps: int = 500,
    tol: float = 5e-3,
    init: str = "peaks",
    exact: bool = False,
) -> Array:
    """Return the residual of `vmd`, shape (..., sample), without computing the modes."""
    options = n_modes, alpha, tau, max_sweeps, tol, init, exact
    return _decompose_signals(x, *options, with_modes=False)[0][..., 0, :]


def check_vmd_settings(
    n_modes: int, alpha: float, tau: float, max_sweeps: int, tol: float, init: str, exact: bool
) -> None:
    """Raise `ChirpmarkError` if an argument of `vmd` is out of range."""
    require_int("n_modes", n_modes, 1, limits.MAX_MODES)
    require_number("alpha", alpha, 1e-6, 1e12)
    require_number("tau", tau, 0, 1)
    require_int("max_sweeps", max_sweeps, 1, MAX_SWEEPS)
    require_number("tol", tol, 0, 1e6)
    require_choice("init", init, "peaks", "uniform")
    require_choice("exact", exact, False, True)


def _decompose_signals(x: ArrayLike, *options: Any, with_modes: bool) -> tuple[Array, Array]:
    """Return the residual and any modes, (..., component, sample), and centers, (..., mode)."""
    check_vmd_settings(*options)
    n_modes, alpha, tau, max_sweeps, tol, init, exact = options
    signals = validate_signals(x)
    batch_shape, n = signals.shape[:-1], signals.shape[-1]
    rows = signals.reshape(-1, n)
    # The DCT of a unit-RMS signal has a total power of 2 n^2, and MATLAB divides the change by n.
    absolute_tol = ABSOLUTE_TOL / 2 / n
    settings = AdmmSettings(sqrt(alpha), float(tau), int(max_sweeps), float(tol), absolute_tol)
    tree, at_peaks = build_panel_tree(n), init == "peaks"
    real_dtype: type[np.floating] = np.float32 if rows.dtype.char in "efF" else np.float64
    channels = 2 if rows.dtype.kind == "c" else 1
    components = np.empty((len(rows), 1 + int(n_modes) * with_modes, n, channels), real_dtype)
    centers = np.empty((len(rows), n_modes))
    chunk_size = max(1, _CHUNK_SAMPLES // (n * channels))

    def process_chunk(start: int) -> None:
        chunk = slice(start, start + chunk_size)
        samples = np.ascontiguousarray(rows[chunk], complex if channels == 2 else float).view(float)
        scales = compute_scales(samples, start, batch_shape)
        if scales is not None:
            samples = samples / scales[:, None]
        # The FFT of the mirrored signal is its DCT-II, up to a phase.
        spectra = dct(samples.reshape(-1, n, channels), axis=1, workers=1).reshape(samples.shape)
        out = components[chunk]
        flat_out = out.reshape(*out.shape[:2], -1)
        decompose_spectra(spectra, tree, settings, at_peaks, bool(exact), flat_out, centers[chunk])
        restored = idct(out, axis=2, overwrite_x=True, workers=1)
        if scales is not None:
            with np.errstate(over="ignore", under="ignore"):
                largest = np.finfo(real_dtype).max  # A mode can exceed the signal's peak.
                out[:] = np.clip(restored * scales[:, None, None, None], -largest, largest)
        elif not np.may_share_memory(restored, out):
            out[:] = restored

    starts = range(0, len(rows), chunk_size)
    list((parallel_map if len(starts) > 1 else map)(process_chunk, starts))
    if channels == 2:
        components = components.view(np.result_type(real_dtype, np.complex64))
    shape = *batch_shape, *components.shape[1:3]
    return components.reshape(shape), centers.reshape(*batch_shape, n_modes)
