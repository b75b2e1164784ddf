"""Successive variational mode decomposition (Nazari and Sakhaei, 2020).

As in VMD, a mode is the spectrum times a smooth real gain, so the iteration runs on the Chebyshev
nodes of one level of `vmd_mesh`'s tree. Frequencies are in cycles per sample.
"""

from math import exp, log, log2, sqrt

import numpy as np
from numpy.typing import ArrayLike
from scipy.fft import dct, idct

from chirpmark.core import limits
from chirpmark.core.arrays import Array
from chirpmark.core.validation import require_choice, require_int, require_number
from chirpmark.dsp.decomposition import vmd_mesh
from chirpmark.dsp.decomposition.signals import map_signals
from chirpmark.dsp.decomposition.vmd_vector import GAINS, NODES, POSITION, POWER
from chirpmark.dsp.jit import kernel, subkernel

ALPHA_RANGE = 20, 1e9
_INITIAL_ALPHA = 10.0
_MAX_ITERATIONS = 299
_TOLERANCE = 1e-6
_STOPPING_TOLERANCE = 1e-3
_EPSILON = float(np.finfo(float).eps)


def compute_svmd_residual(
    x: ArrayLike, n_modes: int, alpha: float = 2000, exact: bool = False
) -> Array:
    """Subtract the modes that successive VMD extracts from each signal.

    Each mode U, with center frequency f_c and d = f - f_c, is iterated to convergence at a series
    of bandwidth penalties a that increases to `alpha`::

        U = (X + a^2 d^4 U) / (1 + a^2 d^4 (1 + 2 a d^2) + sum_i 1 / (alpha^2 (f - f_i)^4))

    The sum is over the previous modes. Extraction stops when the peak-weighted power of two
    consecutive modes differs by under 0.001 of the first mode's. There is no dual ascent.

    Parameters
    ----------
    x : real or complex, shape (..., sample)
        I and Q are two channels that share their center frequencies.
    n_modes : int
        Maximum number of modes.
    alpha : float
        Final bandwidth penalty.
    exact : bool
        Iterate at every frequency bin, in place of the mesh.

    Returns
    -------
    ndarray, shape (..., sample)

    References
    ----------
    M. Nazari and S. M. Sakhaei, "Successive variational mode decomposition", Signal Processing
    174, 2020.
    """
    require_int("n_modes", n_modes, 1, limits.MAX_MODES)
    require_number("alpha", alpha, *ALPHA_RANGE)
    require_choice("exact", exact, False, True)
    alphas = np.array([_INITIAL_ALPHA, *map(exp, range(1, int(log(alpha)) + 1)), alpha - 1])

    def subtract_modes(channels: Array) -> Array:
        spectra = dct(channels, workers=1)
        tree = vmd_mesh.build_panel_tree(spectra.shape[1])
        power = np.zeros(tree.offsets[-1])
        power[: tree.bin_count] = np.square(spectra).sum(axis=0)
        # A panel spans at most half of the narrowest filter's width, 1 / sqrt(alpha).
        level = 0 if exact else int(log2(max(1, tree.bin_count / sqrt(alpha) / NODES)))
        spectra *= _compute_residual_gain(tree, power, level, int(n_modes), alphas)
        return np.asarray(idct(spectra, overwrite_x=True, workers=1))

    return map_signals(subtract_modes, x)


@kernel
def _compute_residual_gain(
    tree: vmd_mesh.PanelTree, power: Array, level: int, max_modes: int, alphas: Array
) -> Array:
    """Return 1 minus the sum of the modes' gains, at each bin."""
    bin_count, final_alpha = tree.bin_count, alphas[-1] + 2
    total_power = power[:bin_count].sum()
    vmd_mesh.restrict_power(tree, power)
    mesh, state = vmd_mesh.create_uniform_mesh(tree, level, 1)
    vmd_mesh.initialize_nodes(tree, mesh, state, power, total_power, 1.0)
    # Rows: frequency, power, gain, and 1 plus the penalty for overlap with previous modes.
    nodes = np.ones((4, len(mesh) * NODES))
    for i in range(nodes.shape[1]):
        nodes[0, i] = state[i // NODES, POSITION, i % NODES]
        nodes[1, i] = state[i // NODES, POWER, i % NODES]
    gain, residual_gain = np.empty(len(power)), np.ones(bin_count)
    first_strength = previous_strength = 0.0
    for mode in range(max_modes):
        center = _extract_mode(nodes[0], nodes[1], nodes[2], nodes[3], alphas)
        for i in range(nodes.shape[1]):
            state[i // NODES, GAINS, i % NODES] = nodes[2, i]
            nodes[3, i] += 1 / (final_alpha**2 * (nodes[0, i] - center) ** 4 + _EPSILON)
        vmd_mesh.interpolate_gain(tree, mesh, state, GAINS, 0, gain)
        strength = 0.0
        for i in range(bin_count):
            residual_gain[i] -= gain[i]
            weight = 1 / (1 + 2 * final_alpha * (i / (2 * bin_count) - center) ** 2)
            strength += (weight * gain[i] ** 2 * power[i] / total_power) ** 2
        strength = sqrt(strength)
        if mode == 0:
            first_strength = strength
        elif abs(strength - previous_strength) < _STOPPING_TOLERANCE * first_strength:
            break
        previous_strength = strength
    return residual_gain


@subkernel
def _extract_mode(
    frequency: Array, power: Array, gain: Array, penalty: Array, alphas: Array
) -> float:
    """Fill `gain` with the next mode's, and return the center frequency of its last update."""
    for i in range(len(gain)):
        gain[i] = 0.0
    center = last_center = previous_energy = 0.0
    for alpha in alphas:
        for _ in range(_MAX_ITERATIONS):
            energy = moment = change = 0.0
            for i in range(len(gain)):
                offset = alpha * (frequency[i] - center) ** 2
                value = (1 + offset**2 * gain[i]) / (penalty[i] + offset**2 * (1 + 2 * offset))
                energy += value * value * power[i]
                moment += value * value * power[i] * frequency[i]
                change += (value - gain[i]) ** 2 * power[i]
                gain[i] = value
            has_converged = change <= _TOLERANCE * previous_energy
            last_center, previous_energy = center, energy
            if energy > 0:
                center = moment / energy
            if has_converged:
                break
    return last_center
