"""Kernels that transform images of cells, and multiply their spectra.

A cell's 32 real channels go through one complex FFT, as 16 complex ones. An FFT follows a `plan`
from `plans.py`. Between kernels, images are held in `Bands`: transformed down the columns only.
"""

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.models.fft_conv.butterflies import run_butterflies
from chirpmark.models.fft_conv.cells import get_address, kernel, splat, store
from chirpmark.models.fft_conv.spectral_matmul import multiply_matrix, separate_channels

type Bands = tuple[Array, int, Array]
"""Cells as (vertical frequency, item * column, channel); the items; the plan along a row.

With an empty plan, the rows are transformed too, and each band is laid out as a slab.
"""

type Lines = tuple[int, int, int]
"""The first cell's address, then in cells the step along a line and the step between lines.

An address, unlike an array, costs no reference counting in the inner loops.
"""

_BLOCK_LINES = 16
_PADDING_CELLS = 2


def count_workspace_cells(length: int) -> int:
    """Return the size of the workspace for FFTs of up to `length` points."""
    return _PADDING_CELLS + length * (_BLOCK_LINES | 1)


@kernel
def _compute_fft(plan: Array, source: Lines, target: Lines, lines: int, workspace: Array) -> None:
    n, padding = plan.shape[1], get_address(workspace, 0)
    store(workspace, 0, splat(0))
    for first in range(0, lines, _BLOCK_LINES):
        count = min(_BLOCK_LINES, lines - first)
        intermediate = (get_address(workspace, _PADDING_CELLS), count | 1, 1)
        for stage in range(2):
            read, written = (intermediate, target) if stage else (source, intermediate)
            first_read, first_written = (0, first) if stage else (first, 0)
            radix = plan[4, stage]
            for entry in range(2 * stage * n, (2 * stage + 1) * n, radix):
                run_butterflies(
                    radix, count, plan, padding,
                    read[0], read[1], read[2], first_read, entry,
                    written[0], written[1], written[2], first_written, entry + n,
                )  # fmt: skip


@kernel
def transform_columns(
    images: Array,
    first_column: int,
    columns: int,
    bands: Bands,
    plan: Array,
    inverse: bool,
    workspace: Array,
) -> None:
    """Fill `bands` from some columns of `images`, or those columns from `bands` if `inverse`."""
    cells, items, _ = bands
    _, height, width, _ = images.shape
    one = np.intp(1)
    for item in range(items):
        pixels = (get_address(images, item * height * width + first_column), width, one)
        bins = (get_address(cells, item * (cells.shape[1] // items)), cells.shape[1], one)
        source, target = (bins, pixels) if inverse else (pixels, bins)
        _compute_fft(plan, source, target, columns, workspace)


@kernel
def transform_band(bands: Bands, band: int, slab: Array, inverse: bool, workspace: Array) -> None:
    """Transform a band's rows into `slab` (horizontal frequency, item | 1, channel), or back."""
    cells, items, plan = bands
    one = np.intp(1)
    rows = (get_address(cells, band * cells.shape[1]), one, cells.shape[1] // items)
    bins = (get_address(slab, 0), items | 1, one)
    _compute_fft(plan, bins if inverse else rows, rows if inverse else bins, items, workspace)


@kernel
def multiply_spectra(
    x: Bands,
    b: Bands,
    out: Bands,
    steps: tuple[int, int],
    sign: float,
    slabs: Array,
    workspace: Array,
) -> None:
    """out[r] = 2 sum over d of x[r, d] b[d], in the spectrum; with a `sign` of -1, conjugate x.

    r and d count the items of `out` and `b`. x[r, d] is one real channel of one item: `steps` are
    the strides of r and d, where the next channel is 1 away and the next item 2 * CHANNELS. A band
    is transformed along its rows, multiplied and transformed back while it is in the cache.
    """
    bands, n = len(x[0]), x[2].shape[1]
    products, scalars = slabs[3], slabs[4]
    forward, inverse = np.bool_(False), np.bool_(True)
    for band in range(bands // 2 + 1):
        pair = band, (bands - band) % bands
        for side in range(2):
            transform_band(x, pair[side], slabs[side], forward, workspace)
        for side in range(1 if pair[0] == pair[1] else 2):
            current, mirror = slabs[side], slabs[1 - side]
            factors, first = b[0].reshape(-1), pair[side] * b[0].shape[1]
            if b[2].size:
                transform_band(b, pair[side], slabs[2], forward, workspace)
                factors, first = slabs[2], 0
            for k in range(n):
                positive = get_address(current, k * (x[1] | 1))
                negative = get_address(mirror, (n - k if k else 0) * (x[1] | 1))
                separate_channels(positive, negative, x[1], sign, scalars)
                factor = get_address(factors, first + k * (b[1] | 1))
                product = get_address(products, k * (out[1] | 1))
                multiply_matrix(scalars, steps[0], steps[1], factor, b[1], product, out[1])
            transform_band(out, pair[side], products, inverse, workspace)
