"""Power spectra of `PACK_LANES` overlapping frames at once, with one frame in each lane.

SciPy's FFT can't be called from a kernel, and its wheels use only 128-bit registers.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import types

from chirpmark.core.arrays import Array
from chirpmark.dsp.jit import cgutils, subkernel
from chirpmark.dsp.simd.intrinsics import define_intrinsic, emit_shuffle, emit_vector_pointer
from chirpmark.dsp.simd.packs import PACK, PACK_LANES, Pack, emit_dft
from chirpmark.dsp.simd.vectors import define_load, store

type FftPlan = tuple[Array, Array, Array]
"""Each stage's radix, the twiddle factors as interleaved floats, and each bin's final index."""

_INNER_RADICES, _LAST_RADICES = (3, 4, 5), (4, 8)
_ALIGNMENT_BYTES = 64

_load = define_load(PACK_LANES)


@cache
def plan_fft(size: int) -> FftPlan:
    """Plan a decimation in frequency. `size` is 1, 3 or 5 times a power of two, at least 16."""
    power_of_two = size & -size
    stage_count, has_radix_8 = divmod(power_of_two.bit_length() - 1, 2)
    radices = [size // power_of_two] * (size > power_of_two) + [4] * stage_count
    radices[-1] <<= has_radix_8
    twiddles = np.exp(-2j * np.pi * np.arange(size) / size).astype(np.complex64)
    return np.array(radices), twiddles.view(np.float32), np.arange(size).reshape(radices).T.ravel()


@subkernel
def allocate_aligned(count: int) -> Array:
    """Return `count` float32 zeros that start at a cache line."""
    storage = np.zeros(count + _ALIGNMENT_BYTES // 4, np.float32)
    first = -np.intp(storage.ctypes.data) % _ALIGNMENT_BYTES // 4
    return storage[first : first + count]


@subkernel
def compute_frame_powers(
    iq: Array,
    frames: tuple[int, int, int],
    window: Array,
    corrections: Array,
    plan: FftPlan,
    workspace: Array,
    powers: Array,
) -> None:
    """Fill `powers`, (PACK_LANES, bin), with |DFT((frame - offset) * gain * window)|^2.

    Parameters
    ----------
    iq : float32, shape (2 * sample,)
        Interleaved samples.
    frames : (int, int, int)
        The first frame's first sample, the hop, and the frame count, at most `PACK_LANES`.
    window : float32, shape (bin,)
    corrections : float32, shape (3, PACK_LANES)
        Each frame's offset, real and imaginary, and its gain.
    plan : FftPlan
    workspace : float32, shape (PACK_LANES * (2 * bin + PACK_LANES),)
    powers : float32
    """
    (start, hop, count), (radices, twiddles, positions) = frames, plan
    size, width = len(window), PACK_LANES
    real, imag = _load(corrections, 0), _load(corrections, width)
    gain = _load(corrections, 2 * width)
    for first in range(0, 2 * size, width):
        _transpose_block(iq, 2 * start + first, 2 * hop, count, workspace, first * width, width)
        for pair in range(width // 2):
            index, weight = (first + 2 * pair) * width, gain * window[np.uint64(first // 2 + pair)]
            store(workspace, index, (_load(workspace, index) - real) * weight)
            store(workspace, index + width, (_load(workspace, index + width) - imag) * weight)
    length = size
    for stage in range(len(radices)):
        _run_stage(workspace, size, length, radices[stage], twiddles)
        length //= radices[stage]
    block = 2 * size * width
    for first in range(0, size, width):
        for row in range(width):
            index = 2 * width * positions[np.uint64(first + row)]
            a, b = _load(workspace, index), _load(workspace, index + width)
            store(workspace, block + row * width, a * a + b * b)
        _transpose_block(workspace, block, width, width, powers, first, size)


@define_intrinsic(types.void, types.Array, *[types.intp] * 3, types.Array, types.intp, types.intp)
def _transpose_block(
    builder: Any,
    source: Any,
    source_index: Any,
    source_stride: Any,
    row_count: Any,
    target: Any,
    target_index: Any,
    target_stride: Any,
) -> None:
    """Transpose a square of `PACK_LANES`. Rows from `row_count` on repeat the first."""
    intp, lanes = row_count.type, range(PACK_LANES)

    def get_row_pointer(data: Any, index: Any, stride: Any, row: Any) -> Any:
        first = builder.add(index, builder.mul(stride, row))
        return emit_vector_pointer(builder, data, first, PACK_LANES)

    rows = []
    for row in map(intp, lanes):
        row = builder.select(builder.icmp_signed("<", row, row_count), row, intp(0))
        rows.append(
            builder.load(get_row_pointer(source, source_index, source_stride, row), align=4)
        )
    # Each step swaps one bit of the row index with the same bit of the column index.
    step = PACK_LANES
    while step := step // 2:
        low = [lane - step + PACK_LANES if lane & step else lane for lane in lanes]
        high = [lane + PACK_LANES if lane & step else lane + step for lane in lanes]
        rows = [
            emit_shuffle(builder, rows[row & ~step], rows[row | step], high if row & step else low)
            for row in lanes
        ]
    for row, vector in zip(map(intp, lanes), rows, strict=True):
        builder.store(vector, get_row_pointer(target, target_index, target_stride, row), align=4)


@define_intrinsic(types.void, types.Array, types.intp, types.intp, types.intp, types.Array)
def _run_stage(builder: Any, data: Any, size: Any, length: Any, radix: Any, twiddles: Any) -> None:
    """Split each DFT of `length` packs into `radix` shorter ones, in place."""
    intp, packs = size.type, builder.bitcast(data, PACK.as_pointer())
    spacing = builder.udiv(length, radix)
    twiddle_step = builder.mul(builder.udiv(size, length), intp(2))

    def emit_butterfly(point_count: int, first: Any, twiddle_index: Any) -> None:
        indices = (builder.add(first, builder.mul(spacing, intp(k))) for k in range(point_count))
        pointers = [builder.gep(packs, [index]) for index in indices]
        bins = emit_dft([Pack.emit_load(builder, pointer) for pointer in pointers])
        for k, (pointer, pack) in enumerate(zip(pointers, bins, strict=True)):
            if k and twiddle_index is not None:
                twiddle = builder.gep(twiddles, [builder.mul(twiddle_index, intp(k))])
                real, imag = builder.load(twiddle), builder.load(builder.gep(twiddle, [intp(1)]))
                pack = pack * real + pack.multiply_by_i() * imag
            pack.emit_store(pointer)

    with builder.if_else(builder.icmp_signed("==", length, radix)) as (if_last, otherwise):
        with if_last:
            for point_count in _LAST_RADICES:
                with (
                    builder.if_then(builder.icmp_signed("==", radix, intp(point_count))),
                    cgutils.for_range_slice(builder, intp(0), size, length) as (first, _),
                ):
                    emit_butterfly(point_count, first, None)
        with otherwise:
            for point_count in _INNER_RADICES:
                with (
                    builder.if_then(builder.icmp_signed("==", radix, intp(point_count))),
                    cgutils.for_range_slice(builder, intp(0), size, length) as (first, _),
                    cgutils.for_range(builder, spacing) as loop,
                ):
                    twiddle_index = builder.mul(loop.index, twiddle_step)
                    emit_butterfly(point_count, builder.add(first, loop.index), twiddle_index)
