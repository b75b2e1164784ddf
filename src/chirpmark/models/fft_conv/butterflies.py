"""Short DFTs of cells, generated as straight-line code at compile time."""

from typing import Any

from numba import types

from chirpmark.dsp.jit import cgutils
from chirpmark.dsp.simd.intrinsics import define_intrinsic
from chirpmark.dsp.simd.packs import Pack, emit_dft
from chirpmark.models.fft_conv.cells import PACKS, get_pack_pointer

RADICES = (3, 4, 5, 7, 8, 9, 11, 16, 17)


@define_intrinsic(types.void, types.intp, types.intp, types.Array, *[types.intp] * 11)
def run_butterflies(
    builder: Any, radix: Any, lines: Any, table: Any, padding: Any, *sides: Any
) -> None:
    """Compute one DFT of `radix` points on each of `lines` lines.

    `sides` is `address, point_stride, line_stride, first, entry` for the source, then the target.
    Point j of a line is the cell `table[entry + j] * point_stride + (first + line) * line_stride`.
    A negative table entry reads the zero cell at `padding`, or writes the cell after it.
    """
    intp = radix.type

    def locate_points(side: int, size: int) -> list[tuple[Any, Any]]:
        """Return each point's pointer on line 0, and an offset mask that is 0 for padding."""
        address, point_stride, line_stride, first, entry = sides[5 * side : 5 * side + 5]
        points = []
        for j in range(size):
            position = builder.load(builder.gep(table, [builder.add(entry, intp(j))]))
            absent = builder.icmp_signed("<", position, intp(0))
            cell = builder.add(builder.mul(position, point_stride), builder.mul(first, line_stride))
            present = get_pack_pointer(builder, address, cell, intp(0))
            padding_cell = get_pack_pointer(builder, padding, intp(side), intp(0))
            start = builder.select(absent, padding_cell, present)
            points.append((start, builder.sext(builder.not_(absent), intp)))
        return points

    def get_pointers(side: int, points: list[tuple[Any, Any]], step: Any) -> list[Any]:
        line, pack = builder.udiv(step, intp(PACKS)), builder.urem(step, intp(PACKS))
        cell = builder.mul(line, sides[5 * side + 2])
        offset = builder.add(builder.mul(cell, intp(PACKS)), pack)
        return [builder.gep(start, [builder.and_(offset, mask)]) for start, mask in points]

    for size in RADICES:
        with builder.if_then(builder.icmp_signed("==", radix, intp(size))):
            sources, targets = locate_points(0, size), locate_points(1, size)
            with cgutils.for_range(builder, builder.mul(lines, intp(PACKS))) as loop:
                pointers = get_pointers(0, sources, loop.index)
                bins = emit_dft([Pack.emit_load(builder, pointer) for pointer in pointers])
                for pointer, pack in zip(get_pointers(1, targets, loop.index), bins, strict=True):
                    pack.emit_store(pointer)
