"""Noncoherent preamble search: a streaming Hough transform of a CFAR spectrogram.

A chirp is a line in the spectrogram, and a preamble repeats it once per symbol. Cells are summed
cumulatively along the diagonals of each slope, so the sum over one symbol is a difference, and
hypotheses of equal slope share the work. Each symbol's sum is capped, so that a few strong payload
symbols cause no trigger, and `WINDOW_COUNT` consecutive symbols are added.

Rows are indexed by *track bin*: the diagonal, shifted by one bandwidth per symbol, which is
constant during a preamble. A row is computed at each of `_PHASE_COUNT` timings per symbol.
"""

from typing import Any

import numpy as np
import scipy

from chirpmark.core.arrays import Array
from chirpmark.dsp.detect.settings import SearchHypothesis
from chirpmark.dsp.detect.spectrogram import CELL_MEAN, CELL_RELATIVE_VARIANCE
from chirpmark.dsp.jit import kernel, subkernel
from chirpmark.dsp.simd.vectors import LANES, load, max_lanes, maximum, minimum, splat, store

WINDOW_COUNT = 7
"""Symbols that are integrated for one trigger."""

_PHASE_COUNT = 3
_RING_ROWS = (WINDOW_COUNT + 1) * _PHASE_COUNT
_CAP_SIGMAS = 3.3
_CHIRP_SIGMAS = 4.5
_MIN_CONTRAST = 0.6
_MAX_ROW_TRIGGERS = 32

_STATE_DTYPE = np.dtype(
    [
        ("slope_index", np.int64),
        ("symbol_frames", np.float64),
        ("sweep_bins", np.float64),
        ("cap", np.uint16),
        ("threshold", np.int64),
        ("step", np.int64),
        ("step_frame", np.int64),
        ("has_trigger", np.int64),
    ],
    align=True,
)


class LineSearch:
    """The state of the search over one spectrogram.

    Parameters
    ----------
    hypotheses : list of SearchHypothesis
    size, hop : int
        The spectrogram's frame length and spacing, in samples.
    false_alarm_rates : float64, shape (hypothesis,)
        Target number of noise triggers per symbol.
    """

    def __init__(
        self, hypotheses: list[SearchHypothesis], size: int, hop: int, false_alarm_rates: Array
    ) -> None:
        self._size, self._hop, self._frame_count = size, hop, 0
        slopes = np.array([hypothesis.slope for hypothesis in hypotheses]) * size * hop
        self._slopes, slope_indices = np.unique(slopes, return_inverse=True)
        frames = np.array([hypothesis.symbol_samples for hypothesis in hypotheses]) / hop
        sigmas = -scipy.special.ndtri(false_alarm_rates / (_PHASE_COUNT * size))
        self._states = states = np.zeros(len(hypotheses), _STATE_DTYPE)
        states["slope_index"], states["symbol_frames"] = slope_indices, frames
        states["sweep_bins"] = slopes * frames
        states["cap"] = _compute_threshold(frames, _CAP_SIGMAS)
        states["threshold"] = _compute_threshold(WINDOW_COUNT * frames, sigmas)
        # Differences of these cumulative sums are exact despite overflow.
        self._cumulative = np.zeros((len(self._slopes), size + LANES), np.uint16)
        self._snapshots = np.zeros((len(hypotheses), _PHASE_COUNT, size), np.uint16)
        means = (CELL_MEAN * frames).astype(np.uint16)[:, None, None]
        self._sums = np.tile(means, (1, _RING_ROWS, size))
        self._votes = np.tile(WINDOW_COUNT * means, (1, _PHASE_COUNT, size))

    def find_triggers(self, cells: Array) -> Array:
        """Process the next frames, and return one row per trigger.

        The columns are the hypothesis index, the sample at which the last symbol ends, and the
        carrier frequency in cycles per sample.
        """
        arrays = self._cumulative, self._snapshots, self._sums, self._votes
        triggers = _search_frames(cells, self._frame_count, self._slopes, self._states, *arrays)
        self._frame_count += len(cells)
        triggers[:, 1] = triggers[:, 1] * self._hop + (self._size - self._hop) / 2
        return triggers

    def detects_chirp(self, indices: Array, since_sample: float) -> bool:
        """Return whether the latest frames contain a chirp of a slope of hypotheses `indices`.

        They span at most one symbol, and begin near `since_sample` if that is later.
        """
        frames = since_sample / self._hop, self._frame_count
        return _detect_chirp(self._states, indices, *frames, self._cumulative, self._snapshots)


@kernel
def _detect_chirp(
    states: Array,
    indices: Array,
    since_frame: float,
    frame_count: int,
    cumulative: Array,
    snapshots: Array,
) -> bool:
    size = snapshots.shape[2]
    for index in indices:
        state, step_frames = states[index], states[index].symbol_frames / _PHASE_COUNT
        first_step = round(since_frame / step_frames)
        first_step = max(min(first_step, state.step - 2), state.step - _PHASE_COUNT, 0)
        shift = _wrap_index(-(first_step // _PHASE_COUNT + 1) * state.sweep_bins, size)
        snapshot = (index * _PHASE_COUNT + first_step % _PHASE_COUNT) * size
        peak = splat(np.uint16(0))
        for i in range(snapshot, snapshot + size, LANES):
            total = load(cumulative, state.slope_index * (size + LANES) + shift) - load(
                snapshots, i
            )
            peak, shift = maximum(peak, total), _advance_index(shift, size)
        cell_count = max(frame_count - round(first_step * step_frames), 1)
        if max_lanes(peak) > _compute_threshold(cell_count, _CHIRP_SIGMAS):
            return True
    return False


@subkernel
def _compute_threshold(cell_count: Any, sigmas: Any) -> Any:
    """A quantile of the sum of exponential cells: the Wilson-Hilferty approximation."""
    variance = CELL_RELATIVE_VARIANCE / (9 * cell_count)
    return CELL_MEAN * cell_count * (1 - variance + sigmas * np.sqrt(variance)) ** 3


@kernel
def _search_frames(
    cells: Array,
    first_frame: int,
    slopes: Array,
    states: Array,
    cumulative: Array,
    snapshots: Array,
    sums: Array,
    votes: Array,
) -> Array:
    """Return rows of (hypothesis index, end of the last symbol in frames, cycles per sample)."""
    size = snapshots.shape[2]
    triggers, count = np.empty((4 * _MAX_ROW_TRIGGERS, 3)), 0
    for row in range(len(cells)):
        frame = first_frame + row
        for index in range(len(states)):
            state = states[index]
            while state.step_frame <= frame:
                step, cap, diagonals = state.step, state.cap, state.slope_index * (size + LANES)
                symbol, phase = step // _PHASE_COUNT, step % _PHASE_COUNT
                ending = _wrap_index(-symbol * state.sweep_bins, size)
                starting = _wrap_index(-(symbol + 1) * state.sweep_bins, size)
                current = (index * _PHASE_COUNT + phase) * size
                newest = (index * _RING_ROWS + step % _RING_ROWS) * size
                oldest = (index * _RING_ROWS + (step + _PHASE_COUNT) % _RING_ROWS) * size
                peak = splat(np.uint16(0))
                for i in range(0, size, LANES):
                    total = load(cumulative, diagonals + ending) - load(snapshots, current + i)
                    store(snapshots, current + i, load(cumulative, diagonals + starting))
                    change = minimum(total, cap) - minimum(load(sums, oldest + i), cap)
                    store(sums, newest + i, total)
                    vote = load(votes, current + i) + change
                    store(votes, current + i, vote)
                    peak = maximum(peak, vote)
                    ending, starting = _advance_index(ending, size), _advance_index(starting, size)
                # Non-maximum suppression needs the next row, so triggers lag by one step.
                if state.has_trigger:
                    if count + _MAX_ROW_TRIGGERS > len(triggers):
                        triggers = np.concatenate((triggers, triggers))
                    count = _pick_maxima(state, index, sums, votes, triggers, count)
                state.has_trigger = max_lanes(peak) > state.threshold
                state.step = step + 1
                state.step_frame = np.rint((step + 1) * state.symbol_frames / _PHASE_COUNT)
        for index in range(len(slopes)):
            shift, diagonals = _wrap_index(frame * slopes[index], size), index * (size + LANES)
            for i in range(diagonals, diagonals + size, LANES):
                store(
                    cumulative, i, load(cumulative, i) + load(cells, row * (size + LANES) + shift)
                )
                shift = _advance_index(shift, size)
            store(cumulative, diagonals + size, load(cumulative, diagonals))
    return triggers[:count]


@subkernel
def _wrap_index(position: float, size: int) -> int:
    """Return round(position) mod `size`, without an integer division."""
    rounded = np.rint(position)
    return int(rounded - size * np.floor((rounded + 0.5) * (1 / size)))


@subkernel
def _advance_index(index: int, size: int) -> int:
    return index + LANES - size if index + LANES >= size else index + LANES


@subkernel
def _pick_maxima(
    state: Any, index: int, sums: Array, votes: Array, triggers: Array, count: int
) -> int:
    """Append the previous step's triggers that are local maxima in frequency and in timing."""
    step, size, limit = state.step - 1, votes.shape[2], count + _MAX_ROW_TRIGGERS
    symbol, phase = step // _PHASE_COUNT, step % _PHASE_COUNT
    # Near one sample per chip, aliasing joins the chirps into one line, which fits any timing.
    is_ambiguous = abs(state.sweep_bins) > 0.85 * size
    noise_mean = WINDOW_COUNT * CELL_MEAN * state.symbol_frames
    for track_bin in range(size):
        if votes[index, phase, track_bin] <= state.threshold or count == limit:
            continue
        strength, is_maximum = _sum_uncapped(sums, index, step, track_bin), True
        # Tones, FSK and slower chirps raise the sum at every timing of one carrier.
        contrast = 2 * strength
        for lag in (-1, 1):
            sweeps = (step + lag) // _PHASE_COUNT - symbol - lag / _PHASE_COUNT
            other_bin = _wrap_index(track_bin + sweeps * state.sweep_bins, size)
            contrast -= _sum_uncapped(sums, index, step + lag, other_bin)
        if contrast < 2 * _MIN_CONTRAST * (state.threshold - noise_mean):
            continue
        for neighbor in range(3, 6) if is_ambiguous else range(9):
            other_step, offset = step + neighbor // 3 - 1, neighbor % 3 - 1
            shift = (other_step // _PHASE_COUNT - symbol) * state.sweep_bins
            other_bin = _wrap_index(track_bin + offset + shift, size)
            if votes[index, other_step % _PHASE_COUNT, other_bin] <= state.threshold:
                continue
            # Ties go to the first neighbor.
            if _sum_uncapped(sums, index, other_step, other_bin) + (neighbor < 4) > strength:
                is_maximum = False
                break
        if is_maximum:
            sweeps = phase / _PHASE_COUNT - 0.5 - 0.5 / state.symbol_frames
            triggers[count, 0] = index
            triggers[count, 1] = step * state.symbol_frames / _PHASE_COUNT
            triggers[count, 2] = (track_bin + sweeps * state.sweep_bins) / size
            count += 1
    return count


@subkernel
def _sum_uncapped(sums: Array, index: int, step: int, track_bin: int) -> int:
    total = 0
    for lag in range(WINDOW_COUNT):
        total += sums[index, (step - lag * _PHASE_COUNT) % _RING_ROWS, track_bin]
    return total
