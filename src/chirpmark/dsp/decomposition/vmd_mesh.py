"""An adaptive Chebyshev mesh that approximates sums over a spectrum's bins.

The bins are covered by a binary tree of panels. A panel of level j spans NODES * 2^j bins and has
NODES nodes: at level 0 the bins themselves, above it Chebyshev points. Gains go down the tree by
polynomial interpolation, and power goes up by its transpose, so a sum over a panel's nodes equals
the sum over its bins for any polynomial of degree under NODES.

A mesh is an array (panel, 2) of levels and indices. A tree's values lie in one flat array, level
after level.
"""

from typing import NamedTuple

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.dsp.decomposition.vmd_vector import (
    GAINS,
    HALF_MULTIPLIER,
    NODES,
    POSITION,
    POWER,
    SLACK,
    multiply_matrix,
)
from chirpmark.dsp.jit import subkernel

_ROUNDING_POWER = 1e-28
_CENTER_WEIGHT = 20.0
"""Weight of errors in a mode's passband, which accumulate in its center frequency."""

# Node positions in a panel of width 1: row 0 for level 0, row 1 for the levels above.
_STEPS = (np.arange(NODES) + 0.5) / NODES
_NODE_POSITIONS = np.stack([_STEPS, (1 - np.cos(np.pi * _STEPS)) / 2])


def _build_interpolation_matrix(child_positions: Array) -> Array:
    """Return the matrix (2 NODES, NODES) from a panel's nodes to those of its two children."""
    basis = np.polynomial.chebyshev.chebvander
    children = basis(np.concatenate([child_positions - 1, child_positions]), NODES - 1)
    return np.asarray(children @ np.linalg.inv(basis(2 * _NODE_POSITIONS[1] - 1, NODES - 1)))


_RESTRICTION = np.stack([_build_interpolation_matrix(positions) for positions in _NODE_POSITIONS])
_INTERPOLATION = np.ascontiguousarray(_RESTRICTION.reshape(2, 2, NODES, NODES).swapaxes(2, 3))
_IDENTITY = np.eye(NODES)
_PAIR = 2 * NODES
# From a panel's values to its last two Chebyshev coefficients.
_TAIL_BASIS = 2 / NODES * np.cos(np.pi * np.outer([NODES - 2, NODES - 1], _STEPS))


class PanelTree(NamedTuple):
    """The layout of the panels that cover `bin_count` bins."""

    bin_count: int
    counts: Array
    """The number of panels in each level."""
    offsets: Array
    """The offset of each level in a flat array of values, followed by the array's size."""


def build_panel_tree(bin_count: int) -> PanelTree:
    levels = ((bin_count - 1) // NODES).bit_length() + 1
    counts = [(bin_count - 1) // (NODES << level) + 1 for level in range(levels)]
    # Each level is padded to an even panel count, so that every panel has two children.
    offsets = np.cumsum([0, *(NODES * (count + count % 2) for count in counts)])
    return PanelTree(bin_count, np.array(counts), offsets)


@subkernel
def restrict_power(tree: PanelTree, power: Array) -> None:
    """Fill the upper levels of `power` from its level 0."""
    for level in range(1, tree.counts.size):
        matrix = _RESTRICTION[min(level - 1, 1)]
        source, target = tree.offsets[level - 1], tree.offsets[level]
        for i in range(tree.counts[level]):
            multiply_matrix(power, source + _PAIR * i, matrix, _PAIR, power, target + NODES * i)


@subkernel
def interpolate_gain(
    tree: PanelTree, mesh: Array, state: Array, row: int, lowest: int, gain: Array
) -> None:
    """Interpolate a row of `state` from the mesh's nodes down to level `lowest` of `gain`."""
    for panel in range(len(mesh)):
        top, index = mesh[panel, 0], mesh[panel, 1]
        for node in range(NODES):
            gain[tree.offsets[top] + index * NODES + node] = state[panel, row, node]
        for level in range(top - 1, lowest - 1, -1):
            parent_offset, offset = tree.offsets[level + 1], tree.offsets[level]
            matrices = _INTERPOLATION[min(level, 1)]
            first = index << (top - level)
            for child in range(first, min(first + (1 << (top - level)), tree.counts[level])):
                parent, matrix = parent_offset + NODES * (child >> 1), matrices[child & 1]
                multiply_matrix(gain, parent, matrix, NODES, gain, offset + NODES * child)


@subkernel
def allocate_aligned(shape: tuple[int, int, int], dtype: type) -> Array:
    """Return an uninitialized array that starts on a cache line, so no vector crosses two."""
    size = shape[0] * shape[1] * shape[2]
    buffer: Array = np.empty(size + NODES, dtype)
    offset = -np.int64(buffer.ctypes.data) % 64 // buffer.itemsize
    return buffer[offset : offset + size].reshape(shape)


@subkernel
def create_uniform_mesh(tree: PanelTree, level: int, n_modes: int) -> tuple[Array, Array]:
    """Return the mesh of all panels of `level`, and its initial state."""
    mesh = np.empty((tree.counts[level], 2), np.int64)
    state = allocate_aligned((len(mesh), GAINS + n_modes, NODES), np.float64)
    for panel in range(len(mesh)):
        mesh[panel, 0], mesh[panel, 1] = level, panel
        for row in range(GAINS + n_modes):
            for node in range(NODES):
                state[panel, row, node] = row == SLACK
    return mesh, state


@subkernel
def initialize_nodes(
    tree: PanelTree, mesh: Array, state: Array, power: Array, total: float, frequency_scale: float
) -> None:
    """Write each node's position and its fraction of the power into `state`."""
    for panel in range(len(mesh)):
        level, index = mesh[panel, 0], mesh[panel, 1]
        for node in range(NODES):
            position = (index + _NODE_POSITIONS[min(level, 1), node]) * (NODES << level) - 0.5
            state[panel, POSITION, node] = position * frequency_scale / (2 * tree.bin_count)
            state[panel, POWER, node] = power[tree.offsets[level] + index * NODES + node] / total


@subkernel
def estimate_panel_errors(mesh: Array, state: Array, rounding: float) -> tuple[Array, float]:
    """Estimate each panel's interpolation error from its two highest Chebyshev coefficients.

    The error is the maximum relative RMS error over the residual and the modes. Coefficients below
    `rounding` are ignored, since refinement cannot reduce them. Also returns the maximum error.
    """
    scratch = np.zeros((3, len(mesh)))
    errors, terms, mode_energies = scratch[0], scratch[1], scratch[2]
    for row in range(HALF_MULTIPLIER, state.shape[1]):
        # The residual's gain is the slack minus the half multiplier.
        with_slack = 1.0 if row == HALF_MULTIPLIER else 0.0
        energy = 0.0
        for panel in range(len(mesh)):
            even = odd = panel_power = squared_norm = output = 0.0
            for node in range(NODES):
                value, power = state[panel, np.uint64(row), node], state[panel, POWER, node]
                gain = value - with_slack * state[panel, SLACK, node]
                even += _TAIL_BASIS[0, node] * gain
                odd += _TAIL_BASIS[1, node] * gain
                panel_power += power
                squared_norm += value * value
                output += gain * gain * power
            energy += output
            mode_energies[panel] = abs(panel_power) * squared_norm / NODES * (1 - with_slack)
            tail = even * even + odd * odd
            is_resolved = tail > rounding * rounding * squared_norm / NODES
            terms[panel] = tail * abs(panel_power) if is_resolved else 0.0
        scale = 1 / (max(energy, 0.0) + _ROUNDING_POWER)
        for panel in range(len(mesh)):
            weight = 1 + _CENTER_WEIGHT**2 * min(mode_energies[panel] * scale, 1.0)
            errors[panel] = max(errors[panel], terms[panel] * scale * weight)
    max_error = 0.0
    for panel in range(len(mesh)):
        errors[panel] = np.sqrt(errors[panel]) if mesh[panel, 0] > 0 else 0.0
        max_error = max(max_error, errors[panel])
    return errors, max_error


@subkernel
def split_panels(
    tree: PanelTree, mesh: Array, state: Array, errors: Array, max_error: float
) -> tuple[Array, Array]:
    """Bisect the panels whose `errors` exceed `max_error`. Call `initialize_nodes` afterwards."""
    new_mesh = np.empty((2 * len(mesh), 2), np.int64)
    new_state = np.empty((2 * len(mesh), state.shape[1], NODES))
    rows, count = state.shape[1], 0
    for panel in range(len(mesh)):
        split = errors[panel] > max_error
        level, first = mesh[panel, 0] - split, mesh[panel, 1] << split
        for index in range(first, min(first + 1 + split, tree.counts[level])):
            new_mesh[count, 0], new_mesh[count, 1] = level, index
            matrix = _INTERPOLATION[min(level, 1), index & 1] if split else _IDENTITY
            for row in range(SLACK, rows):
                source, target = (panel * rows + row) * NODES, (count * rows + row) * NODES
                multiply_matrix(state, source, matrix, NODES, new_state, target)
            count += 1
    return new_mesh[:count], new_state[:count]
