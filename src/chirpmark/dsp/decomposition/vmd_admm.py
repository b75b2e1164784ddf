"""The ADMM iteration of VMD, on real filter gains.

Every update is linear at each frequency, so a mode is the spectrum times a real gain, and the
signal enters only through its power. The state is an array (panel, row, node), in single or double
precision. Frequencies are in half-widths of a mode's filter, and the power sums to 1.
"""

from typing import NamedTuple

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.dsp.decomposition.vmd_vector import update_mode
from chirpmark.dsp.jit import subkernel

_MIN_ENERGY = 1e-200
_CACHED_PANELS = 24


class AdmmSettings(NamedTuple):
    """Iteration parameters. Early stopping requires both tolerances to be met."""

    frequency_scale: float
    """sqrt(alpha): converts cycles per sample to filter half-widths."""
    tau: float
    max_iterations: int
    relative_tol: float
    absolute_tol: float


@subkernel
def run_iterations(
    state: Array,
    history: Array,
    start: int,
    stop: int,
    max_shift: float,
    perturbation: float,
    settings: AdmmSettings,
) -> tuple[int, bool]:
    """Run iterations `start` to `stop`, or until a center has shifted by more than `max_shift`.

    `history[0, i]` and `history[1, i]` are the modes' center frequencies and energies after i
    iterations. `perturbation` is added to each center update. Returns the number of completed
    iterations, and whether the modes have converged.
    """
    trajectory, energies, n_modes = history[0], history[1], history.shape[2]
    sums = np.zeros((3, n_modes))
    for iteration in range(start, stop):
        absolute = 0.0 if settings.relative_tol > 0 else settings.absolute_tol
        for first in range(0, len(state), _CACHED_PANELS):
            end = min(first + _CACHED_PANELS, len(state))
            for k in range(n_modes):
                dual_step = settings.tau / 2 if k == n_modes - 1 else 0.0
                track_change = absolute < settings.absolute_tol
                energy, moment, change = update_mode(
                    state, first, end, k, trajectory[iteration, k], dual_step, track_change
                )
                sums[0, k] += energy
                sums[1, k] += moment
                sums[2, k] += abs(change)
                absolute += abs(change)
        relative = shift = 0.0
        for k in range(n_modes):
            energy, moment, change = sums[0, k], sums[1, k], sums[2, k]
            sums[0, k] = sums[1, k] = sums[2, k] = 0.0
            center = trajectory[iteration, k]
            if energy > _MIN_ENERGY:
                center += moment / energy + perturbation * (k + 1) * (1 - 2 * (k & 1)) / n_modes
            trajectory[iteration + 1, k] = min(max(center, 0.0), settings.frequency_scale / 2)
            energies[iteration + 1, k] = energy
            shift = max(shift, abs(center - trajectory[start, k]))
            if absolute < settings.absolute_tol:
                relative += change / max(energies[iteration, k], _MIN_ENERGY)
        converged = absolute < settings.absolute_tol and relative < settings.relative_tol
        if converged or shift > max_shift:
            return iteration + 1, converged
    return stop, False


@subkernel
def initialize_at_peaks(power: Array, bin_count: int, centers: Array) -> None:
    """Set `centers` to the highest local maxima, highest first. Surplus centers are unchanged."""
    n_modes = centers.size
    heights, frequencies = np.zeros(n_modes), np.zeros(n_modes)
    lowest = 0.0
    for i in range(bin_count):
        height = power[i]
        if height <= lowest:
            continue
        if (i > 0 and height <= power[i - 1]) or (i + 1 < bin_count and height < power[i + 1]):
            continue
        k = n_modes - 1
        while k > 0 and heights[k - 1] < height:
            heights[k], frequencies[k] = heights[k - 1], frequencies[k - 1]
            k -= 1
        heights[k], frequencies[k] = height, i / (2 * bin_count)
        lowest = heights[n_modes - 1]
    for k in range(n_modes):
        if heights[k] > 0:
            centers[k] = frequencies[k]
