"""The VMD solver: iterate on successively finer meshes until two consecutive solutions agree."""

from typing import NamedTuple

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.dsp.decomposition import vmd_mesh
from chirpmark.dsp.decomposition.vmd_admm import AdmmSettings, initialize_at_peaks, run_iterations
from chirpmark.dsp.decomposition.vmd_mesh import PanelTree, allocate_aligned, interpolate_gain
from chirpmark.dsp.decomposition.vmd_vector import GAINS, HALF_MULTIPLIER, NODES, SLACK
from chirpmark.dsp.jit import kernel, subkernel

_TOLERANCES = (7e-3, 1e-5, 1e-8, 1e-11, 0.0)
"""The panel error tolerance of each run. The first is in float32; the last is exact."""
_RESIDUAL_TOL = 2e-3
"""The maximum relative difference between the residuals of consecutive runs."""
_TRAJECTORY_TOL, _FINAL_CENTER_TOL = 0.3, 0.02
"""The maximum difference of their intermediate and final centers, in filter half-widths."""
_MIN_RESIDUAL_POWER = 1e-18
"""A residual with a smaller fraction of the power is below the mesh's rounding error."""
_MIN_BINS_PER_NODE = 2
"""With fewer bins per node, the exact iteration is faster than the mesh."""
_SINGLE_ROUNDING, _DOUBLE_ROUNDING = 2e-6, 4e-15
_MIN_MESH_BINS = 400
_RESIDUAL = SLACK
"""The state row that contains the residual's gain after a run."""
_MAX_STAGE_ITERATIONS = 64
_MAX_RETRIES = 64
_MAX_SHIFT = 1.5
"""The mesh is checked whenever a center has shifted by this many filter half-widths."""


class _Problem(NamedTuple):
    """One signal: its power at the tree's nodes, their total, and the initial centers."""

    tree: PanelTree
    power: Array
    total: float
    start: Array
    settings: AdmmSettings


@kernel
def decompose_spectra(
    spectra: Array,
    tree: PanelTree,
    settings: AdmmSettings,
    start_at_peaks: bool,
    exact: bool,
    components: Array,
    centers: Array,
) -> None:
    """Decompose DCTs (signal, value) into `components` (signal, component, value).

    The values are the bins, with I and Q interleaved if there are two channels. Component 0 is the
    residual, and any others are the modes, in descending order of `centers`.
    """
    n_modes = centers.shape[1]
    power, gain = np.zeros(tree.offsets[-1]), np.empty(tree.offsets[-1])
    start = np.empty(n_modes)
    for signal in range(len(spectra)):
        total = _compute_power(spectra[signal], tree.bin_count, power)
        for k in range(n_modes):
            start[k] = k / (2 * n_modes)
        if start_at_peaks:
            initialize_at_peaks(power, tree.bin_count, start)
        problem = _Problem(tree, power, total, start, settings)
        mesh, state, final = _solve_adaptively(problem, exact, gain)
        interpolate_gain(tree, mesh, state, _RESIDUAL, 0, gain)
        _apply_gain(spectra[signal], tree.bin_count, gain, components[signal, 0])
        for k in range(n_modes):
            rank = 0
            for i in range(n_modes):
                rank += final[i] > final[k] or (final[i] == final[k] and i < k)
            centers[signal, rank] = min(final[k] / settings.frequency_scale, 0.5)
            if components.shape[1] > 1:
                interpolate_gain(tree, mesh, state, GAINS + k, 0, gain)
                _apply_gain(spectra[signal], tree.bin_count, gain, components[signal, 1 + rank])


@subkernel
def _solve_adaptively(problem: _Problem, exact: bool, gain: Array) -> tuple[Array, Array, Array]:
    """Return the accepted mesh, its state and its center frequencies.

    Each run has a far smaller tolerance than the previous one. If the two agree, the iteration did
    not amplify even the larger error.
    """
    final = len(_TOLERANCES) - 1
    run = final if exact or problem.tree.bin_count < _MIN_MESH_BINS else 0
    if run < final:
        vmd_mesh.restrict_power(problem.tree, problem.power)
    last_mesh, last_state = np.empty((0, 2), np.int64), np.empty((0, 0, 0))
    last_trajectory = np.empty((0, 0))
    while True:
        mesh, state, trajectory = _solve_at_tolerance(problem, run)
        if len(trajectory) == 0:
            run = final
            continue
        for panel in range(len(state)):
            for node in range(NODES):
                state[panel, _RESIDUAL, node] -= state[panel, HALF_MULTIPLIER, node]
        if run == final:
            return mesh, state, trajectory[-1]
        if _are_trajectories_close(trajectory, last_trajectory):
            energy, error = _compare_residuals(problem, mesh, state, last_mesh, last_state, gain)
            if energy > _MIN_RESIDUAL_POWER * problem.total and error <= _RESIDUAL_TOL**2 * energy:
                return mesh, state, trajectory[-1]
        last_mesh, last_state, last_trajectory = mesh, state, trajectory
        run += 1


@subkernel
def _solve_at_tolerance(problem: _Problem, run: int) -> tuple[Array, Array, Array]:
    """Return the final mesh, its state and the centers' trajectory, which is empty on failure.

    Iterations run in stages. After each, inaccurate panels are bisected, and the stage is repeated
    if its error exceeded `_TOLERANCES[run]`.
    """
    tree, power, total, start, settings = problem
    tolerance = _TOLERANCES[run]
    level = tree.counts.size - 2 if tolerance else 0
    mesh, state = vmd_mesh.create_uniform_mesh(tree, level, start.size)
    vmd_mesh.initialize_nodes(tree, mesh, state, power, total, settings.frequency_scale)
    max_iterations = settings.max_iterations
    history = np.empty((2, 1 + max_iterations, start.size))
    trajectory, energies = history[0], history[1]
    for k in range(start.size):
        trajectory[0, k], energies[0, k] = start[k] * settings.frequency_scale, 0.0
    completed = retries = 0
    # Two runs with the same panels have the same error. The perturbation exposes its growth.
    perturbation = 0.3 * tolerance * tolerance
    if tolerance == 0:
        end, _ = run_iterations(state, history, completed, max_iterations, 1e30, 0.0, settings)
        return mesh, state, trajectory[: end + 1]
    while len(mesh) * _MIN_BINS_PER_NODE <= tree.counts[0] and retries < _MAX_RETRIES:
        retries += 1
        stop = min(completed + min(3 + completed, _MAX_STAGE_ITERATIONS), max_iterations)
        trial = allocate_aligned(state.shape, np.float64)
        arguments = history, completed, stop, _MAX_SHIFT, perturbation, settings
        if run == 0:
            single_state = allocate_aligned(state.shape, np.float32)
            _copy_array(state, single_state)
            end, converged = run_iterations(single_state, *arguments)
            _copy_array(single_state, trial)
        else:
            _copy_array(state, trial)
            end, converged = run_iterations(trial, *arguments)
        rounding = _SINGLE_ROUNDING if run == 0 else _DOUBLE_ROUNDING
        errors, max_error = vmd_mesh.estimate_panel_errors(mesh, trial, rounding)
        if max_error <= tolerance:
            state, completed, retries = trial, end, 0
            if converged or completed == max_iterations:
                return mesh, state, trajectory[: completed + 1]
        if max_error > tolerance / 2:
            mesh, state = vmd_mesh.split_panels(tree, mesh, state, errors, tolerance / 2)
            vmd_mesh.initialize_nodes(tree, mesh, state, power, total, settings.frequency_scale)
    return mesh, state, trajectory[:0]


@subkernel
def _copy_array(source: Array, target: Array) -> None:
    for i in range(source.size):
        target.flat[i] = source.flat[i]


@subkernel
def _compare_residuals(
    problem: _Problem, mesh: Array, state: Array, other_mesh: Array, other_state: Array, gain: Array
) -> tuple[float, float]:
    """Return the energies of a residual and of its difference from another, on a finer level."""
    tree, level = problem.tree, problem.tree.counts.size
    for either_mesh in mesh, other_mesh:
        for panel in range(len(either_mesh)):
            level = min(level, max(either_mesh[panel, 0] - 1, 0))
    first, count = tree.offsets[level], NODES * tree.counts[level]
    nodes, weights, other_gain = gain[first:], problem.power[first:], np.empty(count)
    interpolate_gain(tree, other_mesh, other_state, _RESIDUAL, level, gain)
    for i in range(count):
        other_gain[i] = nodes[i]
    interpolate_gain(tree, mesh, state, _RESIDUAL, level, gain)
    energy = difference = 0.0
    for i in range(count):
        energy += nodes[i] * nodes[i] * weights[i]
        difference += (nodes[i] - other_gain[i]) * (nodes[i] - other_gain[i]) * abs(weights[i])
    return energy, difference


@subkernel
def _are_trajectories_close(trajectory: Array, previous: Array) -> bool:
    if len(trajectory) != len(previous):
        return False
    for iteration in range(len(trajectory)):
        tolerance = _TRAJECTORY_TOL if iteration < len(trajectory) - 1 else _FINAL_CENTER_TOL
        for k in range(trajectory.shape[1]):
            if abs(trajectory[iteration, k] - previous[iteration, k]) > tolerance:
                return False
    return True


@subkernel
def _compute_power(values: Array, bin_count: int, power: Array) -> float:
    """Write each bin's power, summed over the channels, and return their total."""
    total = 0.0
    if values.size == bin_count:
        for i in range(bin_count):
            power[i] = values[i] * values[i]
            total += power[i]
    else:
        for i in range(bin_count):
            power[i] = values[2 * i] * values[2 * i] + values[2 * i + 1] * values[2 * i + 1]
            total += power[i]
    return total


@subkernel
def _apply_gain(values: Array, bin_count: int, gain: Array, out: Array) -> None:
    if values.size == bin_count:
        for i in range(bin_count):
            out[i] = values[i] * gain[i]
    else:
        for i in range(bin_count):
            out[2 * i] = values[2 * i] * gain[i]
            out[2 * i + 1] = values[2 * i + 1] * gain[i]
