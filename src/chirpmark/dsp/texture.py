"""Texture features of the tiles of a grayscale image: local binary patterns and entropy."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import ArrayLike, NDArray

from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.threads import parallel_map
from chirpmark.dsp.jit import intrinsic, kernel, subkernel, unpack_array

TILE_GRID = (4, 8)
"""Tile counts along frequency and time. Tiles are indexed in row-major order."""

TILE_COUNT = TILE_GRID[0] * TILE_GRID[1]
LBP_CODES = 59
_NEIGHBOR_OFFSETS = (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1), (1, 0), (1, 1)
_LANES = 16
_STRIDE = 256 + 8
_CHUNK_PIXELS = 1 << 22


def _build_uniform_patterns() -> NDArray[np.uint8]:
    """Return the bit pattern of each `nri_uniform` code except the last (non-uniform) one.

    Bit p of a pattern is neighbor p, counterclockwise from east.
    """
    runs = [((1 << ones) - 1) << (8 - rotation) for ones in range(1, 8) for rotation in range(8)]
    return np.array([0, *((run | run >> 8) & 255 for run in runs), 255], np.uint8)


_UNIFORM_PATTERNS = _build_uniform_patterns()


def split_tiles(images: Array) -> Array:
    """Return a view (batch, 4, 8, row, column) of `images` (batch, row, column).

    All tiles have the same size, so up to 3 trailing rows and 7 trailing columns are excluded.
    """
    grid_rows, grid_columns = TILE_GRID
    if images.ndim != 3:
        raise ChirpmarkError(f"images must have shape (batch, rows, columns); got {images.shape}.")
    rows, columns = images.shape[1] // grid_rows, images.shape[2] // grid_columns
    if not rows or not columns:
        raise ChirpmarkError(
            f"images must be at least {TILE_GRID} in size; got {images.shape[1:]}."
        )
    cropped = images[:, : grid_rows * rows, : grid_columns * columns]
    return cropped.reshape(len(images), grid_rows, rows, grid_columns, columns).swapaxes(2, 3)


def tile_features(images: ArrayLike) -> NDArray[np.float32]:
    """Compute 60 texture features for each of an image's 32 tiles (4 by 8, in row-major order).

    Parameters
    ----------
    images : uint8, shape (batch, row, column)
        At least 12 by 24, so that each tile has an interior.

    Returns
    -------
    float32, shape (batch, 32, 60)
        The normalized histogram of the 59 uniform local binary patterns of the tile's interior
        pixels (scikit-image's `nri_uniform`, P=8, R=1), then the tile's entropy in bits.
    """
    gray = np.asarray(images)
    if gray.dtype != np.uint8:
        raise ChirpmarkError(f"images must be uint8; got {gray.dtype}.")
    count, _, _, rows, columns = split_tiles(gray).shape
    if min(rows, columns) < 3:
        raise ChirpmarkError(f"images must be at least (12, 24) in size; got {gray.shape[1:]}.")
    features = np.empty((count, TILE_COUNT, LBP_CODES + 1), np.float32)
    counts = np.arange(rows * columns + 1)
    entropy_terms = counts / counts[-1] * np.log2(counts[-1] / np.maximum(counts, 1))
    chunk_size = max(1, _CHUNK_PIXELS // (gray.shape[1] * gray.shape[2]))

    def process_chunk(start: int) -> None:
        pixels = np.ascontiguousarray(gray[start : start + chunk_size]).reshape(-1, gray[0].size)
        pixels.flags.writeable = False  # Read-only memory maps then share one compiled signature.
        _compute_features(
            pixels, gray.shape[2], entropy_terms, features[start : start + chunk_size]
        )

    starts = range(0, count, chunk_size)
    list((parallel_map if len(starts) > 1 else map)(process_chunk, starts))
    return features


@intrinsic
def _compute_patterns(_: Any, pixels: Any, first: Any, width: Any, patterns: Any) -> Any:
    """Write the patterns of `_LANES` pixels of a flattened image, starting at index `first`.

    With the center subtracted, a bilinear diagonal sample has the sign of
    corner + (sqrt(2) - 1) * sides. The fixed-point factor 27146 / 2^16 gives the exact sign for all
    gray levels. Numba would widen these 16-bit sums to 64 bits, so they are emitted as LLVM IR.
    """
    byte, short, long = (ir.VectorType(ir.IntType(bits), _LANES) for bits in (8, 16, 32))

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        def get_pointer(array_type: Any, array: Any, down: int = 0, right: int = 0) -> Any:
            index_type = args[1].type
            offset = builder.add(builder.mul(args[2], index_type(down)), index_type(right))
            data = unpack_array(context, builder, array_type, array).data
            element = builder.gep(data, [builder.add(args[1], offset)])
            return builder.bitcast(element, byte.as_pointer())

        def load_pixels(down: int, right: int) -> Any:
            return builder.zext(
                builder.load(get_pointer(pixels, args[0], down, right), align=1), short
            )

        neighbors = [
            builder.sub(load_pixels(*offset), load_pixels(0, 0)) for offset in _NEIGHBOR_OFFSETS
        ]
        pattern = short(0)
        for bit, difference in enumerate(neighbors):
            if bit % 2:
                sides = builder.sext(
                    builder.add(neighbors[bit - 1], neighbors[(bit + 1) % 8]), long
                )
                scaled = builder.ashr(builder.mul(sides, long(27146)), long(16))
                difference = builder.add(difference, builder.trunc(scaled, short))
            is_negative = builder.ashr(difference, short(15))
            pattern = builder.or_(pattern, builder.and_(builder.not_(is_negative), short(1 << bit)))
        builder.store(builder.trunc(pattern, byte), get_pointer(patterns, args[3]), align=1)
        return context.get_dummy_value()

    return types.void(pixels, types.intp, types.intp, patterns), codegen


@subkernel
def _compute_histograms(
    values: Array, width: int, top: int, bottom: int, margin: int, counts: Array
) -> None:
    """Fill `counts` (tile, value) for one row of tiles, excluding `margin` pixels at each edge.

    The innermost loop is over tiles, which avoids consecutive updates of one counter. Unsigned
    indices skip Numba's wraparound check.
    """
    grid_columns = TILE_GRID[1]
    columns = width // grid_columns
    for i in range(counts.size):
        counts[i] = 0
    for row in range(top + margin, bottom - margin):
        for index in range(row * width + margin, row * width + columns - margin):
            for tile in range(grid_columns):
                counts[np.uint64(tile * _STRIDE + values[np.uint64(index + tile * columns)])] += 1


@kernel
def _compute_features(images: Array, width: int, entropy_terms: Array, features: Array) -> None:
    """Fill `features` from flattened images (image, pixel)."""
    count, height = len(images), images.shape[1] // width
    grid_rows, grid_columns = TILE_GRID
    rows, columns = height // grid_rows, width // grid_columns
    interior = (rows - 2) * (columns - 2)
    inverse_count = 1 / interior
    patterns = np.empty(height * width, np.uint8)
    counts = np.empty(grid_columns * _STRIDE, np.uint32)
    for image in range(count):
        pixels = images[image]
        # Patterns at the image's edge wrap around, and are not counted.
        last = pixels.size - width - 1 - _LANES
        for first in range(width + 1, last + _LANES, _LANES):
            _compute_patterns(pixels, min(first, last), width, patterns)
        for band in range(grid_rows):
            _compute_histograms(patterns, width, band * rows, (band + 1) * rows, 1, counts)
            for tile in range(grid_columns):
                out, histogram = (
                    features[image, band * grid_columns + tile],
                    counts[tile * _STRIDE :],
                )
                nonuniform_count = interior
                for code in range(LBP_CODES - 1):
                    out[code] = histogram[_UNIFORM_PATTERNS[code]] * inverse_count
                    nonuniform_count -= np.int64(histogram[_UNIFORM_PATTERNS[code]])
                out[LBP_CODES - 1] = nonuniform_count * inverse_count
            _compute_histograms(pixels, width, band * rows, (band + 1) * rows, 0, counts)
            for tile in range(grid_columns):
                histogram, entropy = counts[tile * _STRIDE :], 0.0
                for level in range(256):
                    entropy += entropy_terms[histogram[level]]
                features[image, band * grid_columns + tile, LBP_CODES] = entropy
