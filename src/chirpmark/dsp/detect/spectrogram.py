"""A streaming spectrogram, normalized for a constant false alarm rate (CFAR) and quantized."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from chirpmark.core.arrays import Array
from chirpmark.dsp.detect.sample_buffer import SampleBuffer, compute_block_moments
from chirpmark.dsp.jit import kernel, subkernel
from chirpmark.dsp.simd.batch_fft import FftPlan, allocate_aligned, compute_frame_powers, plan_fft
from chirpmark.dsp.simd.packs import PACK_LANES
from chirpmark.dsp.simd.vectors import (
    LANES,
    load,
    maximum,
    minimum,
    select_less,
    splat,
    store,
    sum_lanes,
)

_CELL_SCALE = 16
CELL_MEAN = 15.75
"""The mean of a cell that contains only noise. Clipping lowers it from `_CELL_SCALE`."""
CELL_RELATIVE_VARIANCE = 0.9

_NEIGHBOR_RADIUS = 7
_FLOOR_FRAMES = 128
_DC_INTERVAL_FRAMES = 16
_DC_UPDATES = 32


class CfarSpectrogram:
    """Short-time power spectra in which noise and interference have a mean of `CELL_MEAN`.

    Each bin is divided by its noise floor, tracked over time, which whitens the receiver's
    response and steady tones. Where the 15 surrounding bins of a frame are well above that floor,
    it is divided by their mean as well, so that a strong signal leaves only its ridge.

    Frame i covers samples [i * hop, i * hop + size), with a sine window.
    `size` is a multiple of `LANES`.
    """

    def __init__(self, size: int, hop: int) -> None:
        self.size, self.hop, self.frame_count = size, hop, 0
        self._window = np.sin(np.pi * (np.arange(size) + 0.5) / size).astype(np.float32)
        self._floor, self._recent_mean = np.zeros(size, np.float32), np.ones(size, np.float32)
        self._dc = np.zeros(3)
        self._update_count = 0

    def count_pending_frames(self, buffer: SampleBuffer) -> int:
        return max(0, (buffer.end - self.size) // self.hop + 1 - self.frame_count)

    def compute_cells(self, buffer: SampleBuffer) -> NDArray[np.uint8]:
        """Return the pending frames, shape (frame, size + LANES), each extended circularly."""
        cells = np.empty((self.count_pending_frames(buffer), self.size + LANES), np.uint8)
        iq = buffer.get_samples(self.frame_count * self.hop, buffer.end).view(np.float32)
        plan, state = plan_fft(self.size), (self._dc, self._floor, self._recent_mean)
        self._update_count = _compute_cells(
            iq, self.frame_count, self.hop, self._window, plan, *state, self._update_count, cells
        )
        self.frame_count += len(cells)
        return cells


@kernel
def _compute_cells(
    iq: Array,
    first_frame: int,
    hop: int,
    window: Array,
    plan: FftPlan,
    dc: Array,
    floor: Array,
    recent_mean: Array,
    update_count: int,
    cells: Array,
) -> int:
    """Fill `cells`, update the other arrays, and return the count of nonzero frames so far."""
    size = len(window)
    workspace = allocate_aligned(PACK_LANES * (2 * size + PACK_LANES))
    powers = allocate_aligned(PACK_LANES * size)
    ratios, triples = allocate_aligned(size + 3 * LANES), allocate_aligned(size + LANES)
    corrections = np.zeros((3, PACK_LANES), np.float32)
    for first in range(0, len(cells), PACK_LANES):
        count = min(PACK_LANES, len(cells) - first)
        for lane in range(count):
            start = np.uint64(2 * (first + lane) * hop)
            if (first_frame + first + lane) % _DC_INTERVAL_FRAMES == 0:
                _update_dc_offset(iq, start, size, dc)
            corrections[0, lane], corrections[1, lane] = dc[0], dc[1]
            # A constant frame is zero fill or squelch, and becomes exactly zero.
            corrections[2, lane] = 0
            for i in range(start, start + np.uint64(2 * size - 2)):
                if iq[i] != iq[i + np.uint64(2)]:
                    corrections[2, lane] = 1
                    break
        frames = first * hop, hop, count
        compute_frame_powers(iq, frames, window, corrections, plan, workspace, powers)
        update_count = _normalize_frames(
            powers, floor, recent_mean, update_count, ratios, triples, cells[first : first + count]
        )
    return update_count


@subkernel
def _update_dc_offset(iq: Array, start: np.uint64, size: int, dc: Array) -> None:
    """Track the DC offset, whose leakage would mask a channel.

    `dc` holds the offset's real part, imaginary part and weight: an inverse-variance weighted
    exponential mean, which strong signals hardly disturb.
    """
    mean, variance = compute_block_moments(iq, start, size)
    weight = 1 / variance if variance > 0 else 0.0
    dc[2] = dc[2] * (1 - 1 / _DC_UPDATES) + weight + 1e-300
    dc[0] += (mean.real - dc[0]) * weight / dc[2]
    dc[1] += (mean.imag - dc[1]) * weight / dc[2]


@subkernel
def _sum_triples(ratios: Array, triples: Array, size: int) -> None:
    """Extend `ratios[LANES : LANES + size]` circularly, and sum it over each three bins."""
    store(ratios, 0, load(ratios, size))
    store(ratios, LANES + size, load(ratios, LANES))
    for i in range(0, size + LANES, LANES):
        first = i + LANES - _NEIGHBOR_RADIUS
        store(triples, i, load(ratios, first) + load(ratios, first + 1) + load(ratios, first + 2))


@subkernel
def _average_neighbors(triples: Array, i: int) -> Any:
    """Return the mean of the 15 bins around each of the `LANES` bins from `i` on."""
    total = load(triples, i) + load(triples, i + 3) + (load(triples, i + 6) + load(triples, i + 9))
    return (total + load(triples, i + 12)) * (1 / 15)


@subkernel
def _normalize_frames(
    powers: Array,
    floor: Array,
    recent_mean: Array,
    update_count: int,
    ratios: Array,
    triples: Array,
    cells: Array,
) -> int:
    """Write `cells` and update `floor` and `recent_mean`. `ratios` and `triples` are workspace."""
    size = len(floor)
    for frame in range(len(cells)):
        totals = splat(np.float32(0))
        for i in range(0, size, LANES):
            totals += load(powers, frame * size + i)
        total = sum_lanes(totals)
        if update_count == 0:
            for i in range(0, size, LANES):
                store(ratios, LANES + i, load(powers, frame * size + i))
            _sum_triples(ratios, triples, size)
            for i in range(0, size, LANES):
                store(
                    floor, i, maximum(_average_neighbors(triples, i), load(ratios, LANES + i) * 0.5)
                )
        # Digital silence says nothing about the noise floor.
        gain = max(1 / _FLOOR_FRAMES, 2 / (update_count + 4)) if total > 0 else 0.0
        smoothing = 0.125 if total > 0 else 0.0
        update_count += total > 0

        for i in range(0, size, LANES):
            level = maximum(load(floor, i), total * 1e-11 + 1e-36)
            ratio = load(powers, frame * size + i) / level
            store(ratios, LANES + i, ratio)
            # E[min(x, 2)] = 0.865 for unit exponential x. Outliers raise the floor only slowly.
            error = select_less(ratio, 10.0, minimum(ratio, 2.0) - 0.865, 0.2)
            store(floor, i, level + level * gain * error)
        _sum_triples(ratios, triples, size)
        row = frame * (size + LANES)
        for i in range(0, size, LANES):
            mean = _average_neighbors(triples, i)
            scale = minimum(maximum(mean - 0.8, 1.0), mean * 2.0 + 1e-20)
            # A strong signal is limited harder, so that it adds little to the lines that cross it.
            limit = minimum(maximum(7.0 - mean * 2.0, 2.6), 5.0)
            value = minimum(load(ratios, LANES + i) / scale, limit)
            store(cells, row + i, value * _CELL_SCALE + 0.5)
            # After a strong signal or a drop in gain, the floor must fall quickly.
            recent = load(recent_mean, i)
            recent = recent + (minimum(mean, 2.0) - recent) * smoothing
            store(recent_mean, i, recent)
            store(floor, i, load(floor, i) * (1.0 - maximum(0.8 - recent, 0.0) * (2 * smoothing)))
        store(cells, row + size, load(cells, row))
    return update_count
