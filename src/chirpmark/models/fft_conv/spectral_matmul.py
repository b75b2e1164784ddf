"""The product of spectra at one frequency, generated at compile time."""

from typing import Any

from numba import types

from chirpmark.dsp.jit import cgutils
from chirpmark.dsp.simd.intrinsics import define_intrinsic
from chirpmark.dsp.simd.packs import PACK, Pack
from chirpmark.models.fft_conv.cells import CHANNELS, PACKS, get_pack_pointer

_BLOCK_ROWS = 4  # 8 accumulators saturate the FMA units, and fit in 16 registers


@define_intrinsic(types.void, types.intp, types.intp, types.intp, types.float32, types.Array)
def separate_channels(
    builder: Any, current: Any, mirror: Any, items: Any, sign: Any, out: Any
) -> None:
    """Write twice each real channel's spectrum, from the cells at a frequency and at its opposite.

    An item becomes two cells of `out`: the real parts, then `sign` times the imaginary parts.
    """
    intp = items.type
    out = builder.ptrtoint(out, intp)
    with cgutils.for_range(builder, items) as item:
        first = builder.add(item.index, item.index)
        for pack in map(intp, range(PACKS)):
            a = Pack.emit_load(builder, get_pack_pointer(builder, current, item.index, pack))
            b = Pack.emit_load(builder, get_pack_pointer(builder, mirror, item.index, pack))
            (a + b).emit_store(get_pack_pointer(builder, out, first, pack))
            imaginary = (b - a).multiply_by_i() * sign
            imaginary.emit_store(get_pack_pointer(builder, out, builder.add(first, intp(1)), pack))


@define_intrinsic(types.void, types.Array, *[types.intp] * 6)
def multiply_matrix(
    builder: Any, x: Any, row_step: Any, depth_step: Any, b: Any, depth: Any, out: Any, rows: Any
) -> None:
    """out[r] = sum over d of x[r, d] b[d], for cells `b`, and `x` from `separate_channels`."""
    intp = rows.type

    def emit_block(first: Any, count: int, pack: Any) -> None:
        indices = [builder.add(first, intp(row)) for row in range(count)]
        sums = [cgutils.alloca_once(builder, PACK, zfill=True) for _ in indices]
        with cgutils.for_range(builder, depth) as d:
            factor = Pack.emit_load(builder, get_pack_pointer(builder, b, d.index, pack))
            column = builder.gep(x, [builder.mul(d.index, depth_step)])
            for row, total in zip(indices, sums, strict=True):
                element = builder.gep(column, [builder.mul(row, row_step)])
                real, imag = map(builder.load, (element, builder.gep(element, [intp(CHANNELS)])))
                partial_sum = Pack.emit_load(builder, total) + factor * real
                (partial_sum + factor.multiply_by_i() * imag).emit_store(total)
        for row, total in zip(indices, sums, strict=True):
            Pack.emit_load(builder, total).emit_store(get_pack_pointer(builder, out, row, pack))

    blocked_rows = builder.and_(rows, intp(-_BLOCK_ROWS))
    for start, stop, count in [(intp(0), blocked_rows, _BLOCK_ROWS), (blocked_rows, rows, 1)]:
        with (
            cgutils.for_range_slice(builder, start, stop, intp(count)) as (row, _),
            cgutils.for_range(builder, intp(PACKS)) as pack,
        ):
            emit_block(row, count, pack.index)
