"""One pixel's 32 channels in vector registers, called a cell.

Cells are indexed flat, in C-contiguous float32 or int8 arrays, and are loaded as float32. Read as
complex, a cell is `PACKS` packs.
"""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types

from chirpmark.dsp import jit
from chirpmark.dsp.simd.intrinsics import define_intrinsic
from chirpmark.dsp.simd.packs import PACK, PACK_LANES
from chirpmark.dsp.simd.vectors import define_load, define_splat, define_store

CHANNELS = 32
PACKS = CHANNELS // (2 * PACK_LANES)

# Fastmath would let ReLU turn a NaN into zero, and cells are vectors already.
kernel: Any = partial(jit.kernel, fastmath=False)

load = define_load(CHANNELS, stride=CHANNELS, dtype=types.float32)
store = define_store(stride=CHANNELS)
splat = define_splat(CHANNELS, dtype=types.float32)


@define_intrinsic(types.intp, types.Array, types.intp)
def get_address(builder: Any, data: Any, index: Any) -> Any:
    """Return the address of a cell of the array."""
    element = builder.mul(index, index.type(CHANNELS))
    return builder.ptrtoint(builder.gep(data, [element]), index.type)


def get_pack_pointer(builder: Any, base: Any, cell: Any, pack: Any) -> Any:
    """Return the pointer to one pack of a cell, relative to the address `base`."""
    cells = builder.inttoptr(base, ir.ArrayType(PACK, PACKS).as_pointer())
    return builder.gep(cells, [cell, pack])
