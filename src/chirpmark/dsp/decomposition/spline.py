"""Cubic spline interpolation at integer positions, for kernels."""

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.dsp.jit import subkernel


@subkernel
def add_cubic_spline(x: Array, y: Array, factor: float, out: Array, workspace: Array) -> None:
    """Add `factor` times the spline through the knots (`x`, `y`) to `out[i]`, at each position i.

    `x` holds at least 3 ascending integers that span `out`. The end condition is not-a-knot, or
    natural for 3 knots. `workspace` has the shape (4, len(x)) or larger.
    """
    _solve_slopes(x, y, workspace)
    slopes, secants, inverse_widths = workspace[0], workspace[1], workspace[2]
    for i in range(len(x) - 1):
        start = max(int(x[i]), 0)
        stop = len(out) if i == len(x) - 2 else min(int(x[i + 1]), len(out))
        curvature = (slopes[i] + slopes[i + 1] - 2 * secants[i]) * inverse_widths[i]
        c0, c1 = factor * y[i], factor * slopes[i]
        c2 = factor * ((secants[i] - slopes[i]) * inverse_widths[i] - curvature)
        c3 = factor * curvature * inverse_widths[i]
        offset = start - x[i]
        for j in range(stop - start):
            t = offset + np.int32(j)  # Before AVX-512, only 32-bit integers convert as vectors.
            out[np.uint64(start + j)] += c0 + t * (c1 + t * (c2 + t * c3))


@subkernel
def _solve_slopes(x: Array, y: Array, workspace: Array) -> None:
    """Fill `workspace` with the slopes at the knots, the secants, and the inverse interval widths.

    The slopes solve a tridiagonal system, by the Thomas algorithm.
    """
    slopes, secants, inverse_widths, upper = workspace[0], workspace[1], workspace[2], workspace[3]
    last = len(x) - 1
    for i in range(last):
        inverse_widths[i] = 1 / (x[i + 1] - x[i])
        secants[i] = (y[i + 1] - y[i]) * inverse_widths[i]
    upper[0], slopes[0] = _compute_end_row(x[1] - x[0], x[2] - x[1], secants[0], secants[1], last)
    for i in range(1, last):
        left, right = x[i] - x[i - 1], x[i + 1] - x[i]
        inverse_pivot = 1 / (2 * (left + right) - right * upper[i - 1])
        constant = 3 * (right * secants[i - 1] + left * secants[i])
        upper[i] = left * inverse_pivot
        slopes[i] = (constant - right * slopes[i - 1]) * inverse_pivot
    outer, inner = x[last] - x[last - 1], x[last - 1] - x[last - 2]
    lower, constant = _compute_end_row(outer, inner, secants[last - 1], secants[last - 2], last)
    slopes[last] = (constant - lower * slopes[last - 1]) / (1 - lower * upper[last - 1])
    for i in range(last - 1, -1, -1):
        slopes[i] -= upper[i] * slopes[i + 1]


@subkernel
def _compute_end_row(
    outer: float, inner: float, outer_secant: float, inner_secant: float, interval_count: int
) -> tuple[float, float]:
    """Return (a, b) of the end condition `end slope + a * next slope = b`, from interval widths."""
    if interval_count == 2:
        return 0.5, 1.5 * outer_secant
    span = outer + inner
    weighted = (outer + 2 * span) * inner * outer_secant + outer * outer * inner_secant
    return span / inner, weighted / (span * inner)
