"""Input validation and batching that the decompositions share."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.threads import parallel_map

_MAX_COLUMNS = 15
"""A last axis this short, beside a longer axis, has channels or I and Q, not samples."""


def validate_signals(x: ArrayLike) -> Array:
    """Return `x` as a numeric array (..., sample), or raise `ChirpmarkError`."""
    try:
        signals = np.asarray(x)
    except ValueError as error:
        raise ChirpmarkError("All signals in x must have the same length.") from error
    if signals.dtype.kind not in "biufc":
        raise ChirpmarkError(f"x must be real or complex; got dtype {signals.dtype}.")
    if signals.ndim == 0 or signals.shape[-1] == 0:
        raise ChirpmarkError(f"x must have samples along its last axis; got shape {signals.shape}.")
    if signals.shape[-1] <= _MAX_COLUMNS and signals.shape[-1] < max(signals.shape):
        raise ChirpmarkError(
            f"x has shape {signals.shape}, but samples must be along its last axis (axis "
            f"{signals.ndim - 1}). Transpose x or, for I and Q columns, pass I + 1j * Q."
        )
    return signals


def compute_scales(samples: Array, start: int, batch_shape: tuple[int, ...]) -> Array | None:
    """Return the power of two that scales each row's peak into [1, 2), without rounding.

    Returns None if no row of `samples` can overflow or underflow. `start` and `batch_shape` give
    the index of an invalid signal in the error message.
    """
    with np.errstate(all="ignore"):
        energies = np.einsum("ij,ij->i", samples, samples)
    if energies.min() > 1e-20 and energies.max() < 1e20:
        return None
    peaks = np.abs(samples).max(axis=1)
    is_valid = np.isfinite(peaks) & (peaks > 0)
    if not is_valid.all():
        bad_row = int(is_valid.argmin())
        index = "".join(f"[{i}]" for i in np.unravel_index(start + bad_row, batch_shape))
        reason = "is all zeros" if peaks[bad_row] == 0 else "contains NaN or infinity"
        raise ChirpmarkError(f"Cannot decompose x{index}, which {reason}.")
    return np.asarray(np.ldexp(0.5, np.frexp(peaks)[1]))


def map_signals(function: Callable[[Array], Array], x: ArrayLike) -> Array:
    """Apply a scale-equivariant `function` to each signal of `x` (..., sample).

    `function` maps float64 (channel, sample) to the same shape. A complex signal has the channels
    I and Q. The result is in single precision if `x` is, and otherwise in double.
    """
    signals = validate_signals(x)
    rows = signals.reshape(-1, signals.shape[-1])
    is_complex = rows.dtype.kind == "c"
    out = np.empty(rows.shape, np.result_type(rows, 0.0, np.float32))

    def process_row(index: int) -> None:
        row = rows[index]
        channels = np.array([row.real, row.imag] if is_complex else [row], float)
        scales = compute_scales(channels.reshape(1, -1), index, signals.shape[:-1])
        result = function(channels) if scales is None else function(channels / scales) * scales
        out[index].real = result[0]
        if is_complex:
            out[index].imag = result[1]

    list((parallel_map if len(rows) > 1 else map)(process_row, range(len(rows))))
    return out.reshape(signals.shape)
