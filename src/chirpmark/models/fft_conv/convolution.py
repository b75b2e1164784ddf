"""Convolution to 32 channels by FFT, and its gradients, on (batch, row, column, channel)."""

from itertools import product

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.models.fft_conv import spectra
from chirpmark.models.fft_conv.buffer_pool import allocate
from chirpmark.models.fft_conv.cells import CHANNELS
from chirpmark.models.fft_conv.plans import Window, plan_axis
from chirpmark.models.fft_conv.spectra import Bands

_NEXT_ITEM, _NEXT_CHANNEL = 2 * CHANNELS, 1


class Convolution:
    """`same` convolution of images of one shape, with 1 or 32 channels, by filters of even size.

    Weights are laid out as `nn.Conv2d`'s. With 1 channel, a call takes at most 32 images.
    """

    def __init__(self, shape: tuple[int, ...], size: int) -> None:
        height, width, self.in_channels = shape
        self.size = size
        self.rows = plan_axis(height, size, vertical=True)
        self.columns = plan_axis(width, size, vertical=False)
        self.tiles = [
            ((rows[0], columns[0]), (rows[1], columns[1]))
            for rows, columns in product(self.rows.spans, self.columns.spans)
        ]
        self.scale = np.float32(0.5 / (self.rows.length * self.columns.length))
        # Single-channel images are packed into the channels of one item, to share one FFT.
        self.steps = (_NEXT_CHANNEL, 0) if self.in_channels == 1 else (_NEXT_ITEM, _NEXT_CHANNEL)

    def transform_filters(self, weight: Array, adjoint: bool = False) -> Bands:
        """Return the filters for `forward` or, if `adjoint`, for the input gradient."""
        taps = allocate(self.in_channels, self.size, self.size, CHANNELS)
        np.multiply(weight.transpose(0 if adjoint else 1, 2, 3, int(adjoint)), self.scale, out=taps)
        if adjoint:
            return self._transform_images(taps, self.rows.reversed_taps, self.columns.reversed_taps)
        return self._transform_images(taps, self.rows.taps, self.columns.taps)

    def precompute_spectra(self, filters: Bands) -> Bands:
        """Return `filters` with the rows transformed too: larger, but faster to apply."""
        _, items, plan = filters
        cells = allocate(self.rows.length, self.columns.length * (items | 1), CHANNELS)
        for band, slab in enumerate(cells):
            spectra.transform_band(filters, band, slab.ravel(), False, self._allocate_workspace())
        return cells, items, plan[:, :0].copy()

    def forward(self, images: Array, filters: Bands) -> tuple[list[Bands], Array]:
        """Return the transformed tiles of the input (for `backward`) and the convolution."""
        out = allocate(*images.shape[:3], CHANNELS)
        if self.in_channels == 1:
            packed = allocate(1, *out.shape[1:])
            packed.fill(0)
            packed[..., : len(images)] = images.swapaxes(0, 3)
            images = packed
        tiles = [self._transform_images(images, *read) for read, _ in self.tiles]
        for tile, (_, written) in zip(tiles, self.tiles, strict=True):
            self._multiply_bands(tile, filters, self.steps, 1.0, out, *written)
        return tiles, out

    def backward(
        self, tiles: list[Bands], gradient: Array, adjoint: Bands | None, out: Array
    ) -> Array:
        """Return the weight gradient, as (input channel, row, column, output channel).

        With the `adjoint` filters, also fill `out` with the input's gradient.
        """
        shape = self.in_channels, self.size, self.size, CHANNELS
        total, tap_windows = None, (self.rows.taps, self.columns.taps)
        for tile, (read, written) in zip(tiles, self.tiles, strict=True):
            bands, taps = self._transform_images(gradient, *written), allocate(*shape)
            self._multiply_bands(tile, bands, self.steps[::-1], -1.0, taps, *tap_windows)
            total = taps if total is None else np.add(total, taps, out=total)
            if adjoint is not None:
                # A single tile has no overlap, so its transform is reused.
                bands = self._transform_images(gradient, *read) if len(tiles) > 1 else bands
                self._multiply_bands(bands, adjoint, self.steps, 1.0, out, *written)
        assert total is not None
        return np.multiply(total, self.scale, out=total)

    def _allocate_bands(self, items: int, columns: Window, plan: Array) -> Bands:
        # An odd stride keeps a column's cells out of each other's cache sets.
        return allocate(self.rows.length, items * columns.count | 1, CHANNELS), items, plan

    def _allocate_workspace(self) -> Array:
        length = max(self.rows.length, self.columns.length)
        return allocate(spectra.count_workspace_cells(length) * CHANNELS)

    def _transform_images(self, images: Array, rows: Window, columns: Window) -> Bands:
        bands = self._allocate_bands(len(images), columns, columns.forward)
        span, workspace = (columns.start, columns.count), self._allocate_workspace()
        spectra.transform_columns(images, *span, bands, rows.forward, False, workspace)
        return bands

    def _multiply_bands(
        self,
        x: Bands,
        other: Bands,
        steps: tuple[int, int],
        sign: float,
        out: Array,
        rows: Window,
        columns: Window,
    ) -> None:
        bands = self._allocate_bands(len(out), columns, columns.inverse)
        span, workspace = (columns.start, columns.count), self._allocate_workspace()
        items = max(x[1], other[1], len(out)) | 1
        slabs = allocate(5, self.columns.length * items * CHANNELS)
        spectra.multiply_spectra(x, other, bands, steps, sign, slabs, workspace)
        spectra.transform_columns(out, *span, bands, rows.inverse, True, workspace)
