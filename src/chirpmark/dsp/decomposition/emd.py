"""Empirical mode decomposition (Huang et al., 1998), with a fixed number of sifting iterations."""

import numpy as np
from numpy.typing import ArrayLike

from chirpmark.core import limits
from chirpmark.core.arrays import Array
from chirpmark.core.validation import require_int
from chirpmark.dsp.decomposition.signals import map_signals
from chirpmark.dsp.decomposition.spline import add_cubic_spline
from chirpmark.dsp.jit import kernel, subkernel

MAX_SIFTS = 1000
_MIRRORED = 2
"""The number of extrema of each kind that are mirrored at each end."""


def compute_emd_residual(x: ArrayLike, n_modes: int, sifts: int = 10) -> Array:
    """Subtract each signal's `n_modes` strongest intrinsic mode functions (IMFs).

    Parameters
    ----------
    x : real or complex, shape (..., sample)
        I and Q are decomposed independently.
    n_modes : int
        Number of IMFs to subtract, in descending order of energy. The trend is not an IMF.
    sifts : int
        Sifting iterations per IMF. Each subtracts the mean of the cubic-spline envelopes.

    Returns
    -------
    ndarray, shape (..., sample)

    References
    ----------
    N. E. Huang et al., "The empirical mode decomposition and the Hilbert spectrum for nonlinear
    and non-stationary time series analysis", Proceedings of the Royal Society A 454, 1998.
    """
    require_int("n_modes", n_modes, 1, limits.MAX_MODES)
    require_int("sifts", sifts, 1, MAX_SIFTS)

    def subtract_modes(channels: Array) -> Array:
        for channel in channels:
            imfs = extract_imfs(channel, int(sifts))
            for index in np.argsort(-np.einsum("ij,ij->i", imfs, imfs))[:n_modes]:
                channel -= imfs[index]
        return channels

    return map_signals(subtract_modes, x)


@kernel
def extract_imfs(signal: Array, sifts: int) -> Array:
    """Return the IMFs (imf, sample) of a float64 signal: at most floor(log2(sample count)) + 1."""
    n = len(signal)
    imfs, remainder = np.empty((int(np.log2(n)) + 1, n)), signal.copy()
    flags = np.zeros((n + 7) // 8 * 8, np.uint8)
    extrema = np.empty(n, np.int64)
    knots = np.empty((2, 2, n // 2 + 2 * _MIRRORED + 1))
    workspace = np.empty((4, knots.shape[2]))
    counts = np.empty(2, np.int64)
    for index in range(len(imfs)):
        imf = imfs[index]
        for i in range(n):
            imf[i] = remainder[i]
        for _ in range(sifts):
            count = _find_extrema(imf, flags, extrema)
            if count < 3:
                return imfs[:index]
            _collect_knots(imf, extrema[:count], knots, counts)
            for kind in range(2):
                end = counts[kind]
                add_cubic_spline(knots[kind, 0, :end], knots[kind, 1, :end], -0.5, imf, workspace)
        for i in range(n):
            remainder[i] -= imf[i]
    return imfs


@subkernel
def _find_extrema(x: Array, flags: Array, extrema: Array) -> int:
    """Write the indices of the extrema, where maxima and minima alternate, and return their count.

    The extremum of a plateau is its middle.
    """
    n = len(x)
    # A vectorized pass marks candidates, so that the scalar pass can skip 8 samples at a time.
    for i in range(n - 2):
        before, value, after = x[i], x[i + 1], x[i + 2]
        flags[i + 1] = ((value > before) & (value >= after)) | ((value < before) & (value <= after))
    words, count = flags.view(np.uint64), 0
    for word in range(len(words)):
        if words[word]:
            for i in range(8 * word, 8 * word + 8):
                extrema[np.uint64(count)] = i
                count += flags[np.uint64(i)]
    kept = 0
    for candidate in range(count):
        start = end = extrema[candidate]
        while end < n - 1 and x[end + 1] == x[start]:
            end += 1
        if end < n - 1 and (x[start] > x[start - 1]) == (x[start] > x[end + 1]):
            extrema[kept] = (start + end) // 2
            kept += 1
    return kept


@subkernel
def _collect_knots(x: Array, extrema: Array, knots: Array, counts: Array) -> None:
    """Fill `knots` (envelope, position or value, knot) and their `counts`.

    Envelope 0 has the extrema of even rank, and envelope 1 the others.
    """
    last = len(extrema) - 1
    for kind in range(2):
        positions, values = knots[kind, 0], knots[kind, 1]
        count = _mirror_extrema(x, extrema, kind, False, positions, values)
        for rank in range(kind, last + 1, 2):
            positions[count], values[count] = extrema[rank], x[extrema[rank]]
            count += 1
        end_kind = (last - kind) & 1
        count += _mirror_extrema(x, extrema, end_kind, True, positions[count:], values[count:])
        counts[kind] = count


@subkernel
def _mirror_extrema(
    x: Array, extrema: Array, kind: int, at_end: bool, positions: Array, values: Array
) -> int:
    """Write an envelope's knots beyond one end in ascending order, and return their count.

    Ranks count from that end, and `kind` is their parity. The rule is that of Rilling, Flandrin and
    Goncalves (2003): mirror about the outermost extremum if the end sample lies between the two
    outermost extrema and the mirrored knots pass the end. Otherwise, mirror about the end sample.
    """
    ranked = extrema[::-1] if at_end else extrema[::1]
    edge, last = len(x) - 1 if at_end else 0, len(extrema) - 1
    is_inside = x[edge] > x[ranked[1]] if x[ranked[0]] > x[ranked[1]] else x[edge] < x[ranked[1]]
    # Of the two envelopes' farthest mirrored knots, the one of lower rank is nearer to the axis.
    limiting_rank = min(2 * _MIRRORED, last) - 1
    passes_edge = abs(ranked[limiting_rank] - ranked[0]) >= abs(ranked[0] - edge)
    axis, first_rank = edge, kind
    if is_inside and passes_edge:
        axis, first_rank = ranked[0], 2 - kind
    elif not is_inside and kind == 1:
        first_rank = -1  # The end sample is itself a knot.
    count = min(_MIRRORED, (last - first_rank) // 2 + 1)
    for i in range(count):
        rank, target = first_rank + 2 * i, i if at_end else count - 1 - i
        source = edge if rank < 0 else ranked[rank]
        positions[target], values[target] = 2 * axis - source, x[source]
    return count
