"""Convolution, batch norm, ReLU and max pooling."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from chirpmark.models.fft_conv.block import FusedBlock
from chirpmark.models.fft_conv.cells import CHANNELS
from chirpmark.models.fft_conv.convolution import Convolution
from chirpmark.models.fft_conv.spectra import Bands


def compute_pooled_size(side: int) -> int:
    """Return the length of a side after 4x4 pooling at stride 2."""
    return side // 2 - 1


class ConvBlock(nn.Module):
    """32 filters of even `kernel_size` on 1 or 32 channels, as (batch, row, column, channel).

    There is no bias, since batch norm would cancel it. With `fast`, float32 on a CPU uses the
    `fft_conv` kernels; all other inputs use torch's layers.
    """

    def __init__(self, in_channels: int, kernel_size: int, *, fast: bool) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, CHANNELS, kernel_size, bias=False)
        self.norm = nn.BatchNorm2d(CHANNELS)
        self.fast = fast
        self._cached_filters: tuple[torch.Size, np.ndarray, Convolution, Bands] | None = None

    def forward(self, x: Tensor) -> Tensor:
        weight, norm = self.conv.weight, self.norm
        if self.fast and self._supports_kernels(x):
            return FusedBlock.apply(x, weight, norm.weight, norm.bias, norm, *self._get_filters(x))
        half_size = weight.shape[-1] // 2
        padded = functional.pad(x.permute(0, 3, 1, 2), (half_size - 1, half_size) * 2)
        y = norm(self.conv(padded.to(memory_format=torch.channels_last)))
        return functional.max_pool2d(y, 4, 2).relu().permute(0, 2, 3, 1)

    def _supports_kernels(self, x: Tensor) -> bool:
        """The kernels check no bounds, and compute no input gradient for a single channel."""
        return (
            x.is_cpu
            and x.dtype == self.conv.weight.dtype == torch.float32
            and x.ndim == 4
            and len(x) > 0
            and min(x.shape[1:3]) >= 4
            and x.shape[3] == self.conv.in_channels
            and x.shape[3] in ((CHANNELS,) if x.requires_grad else (1, CHANNELS))
        )

    def _get_filters(self, x: Tensor) -> tuple[Convolution, Bands]:
        weight = self.conv.weight.detach().numpy()
        if self._cached_filters is not None:
            shape, cached_weight, convolution, filters = self._cached_filters
            # Values are compared: torch's version counter misses writes through `.data`.
            if shape == x.shape[1:] and np.array_equal(cached_weight, weight):
                return convolution, filters
        convolution = Convolution(x.shape[1:], weight.shape[-1])
        filters = convolution.transform_filters(weight)
        self._cached_filters = None
        if not self.training:
            filters = convolution.precompute_spectra(filters)
            self._cached_filters = x.shape[1:], weight.copy(), convolution, filters
        return convolution, filters
