"""The residual network of Shen, Zhang, Marshall and Cavallaro (2022)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from chirpmark.core.registry import register
from chirpmark.core.validation import require_int
from chirpmark.models.base import Model, require_image


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(in_channels, out_channels, 3, padding=1)
        self.second = nn.Conv2d(out_channels, out_channels, 3, padding=1)
        is_same_size = in_channels == out_channels
        self.shortcut = nn.Identity() if is_same_size else nn.Conv2d(in_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


@register("model", "shen_resnet")
class ShenResNet(Model):
    """Maps an image to a unit vector of length `dimension`. It has no head."""

    def __init__(
        self, *, input_shape: tuple[int, ...], n_classes: int, dimension: int = 512
    ) -> None:
        super().__init__(input_shape=input_shape, n_classes=n_classes)
        require_image("shen_resnet", input_shape, 3)
        self.check(dimension=dimension)
        self.features = nn.Sequential(
            nn.Conv2d(1, 32, 7, stride=2, padding=3),
            nn.ReLU(inplace=True),
            _ResidualBlock(32, 32),
            _ResidualBlock(32, 32),
            _ResidualBlock(32, 64),
            _ResidualBlock(64, 64),
            nn.AvgPool2d(2),
        )
        rows, columns = ((side + 1) // 4 for side in input_shape)
        self.dense = nn.Linear(64 * rows * columns, dimension)

    @staticmethod
    def check(dimension: int = 512, **_: Any) -> None:
        require_int("model.dimension", dimension, 1, 1 << 14)

    def embed(self, x: Tensor) -> Tensor:
        # The layout is set on activations, not weights: safetensors saves only contiguous tensors.
        stem = self.features[0](x.float()[:, None]).contiguous(memory_format=torch.channels_last)
        features = self.features[1:](stem)
        return functional.normalize(self.dense(features.permute(0, 2, 3, 1).flatten(1)))
