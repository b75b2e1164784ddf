"""A one-dimensional CNN for IQ samples or spectra."""

from typing import Any

from torch import Tensor, nn

from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.registry import register
from chirpmark.core.validation import require_int
from chirpmark.models.standardizer import StandardizedModel

_MAX_POSITIONS = 32
"""Stride-2 blocks are added until the sequence is at most this long."""
_STEM_POSITIONS = 1024


@register("model", "cnn1d")
class Cnn1d(StandardizedModel):
    """Blocks of strided convolution, batch norm and ReLU, on inputs (channel, sample).

    The first block's stride reduces the input to at most 1,024 positions, and each further block
    halves it. The embedding is the last block's output, and the head is one linear layer.

    Parameters
    ----------
    channels : int, default=32
        Number of filters in each block.
    """

    def __init__(self, *, input_shape: tuple[int, ...], n_classes: int, channels: int = 32) -> None:
        if len(input_shape) != 2:
            raise ChirpmarkError(
                "model.name=cnn1d requires complex sequences or (channel, sample) arrays; got "
                f"input_shape={tuple(input_shape)}. Set spec=none or spec=fft."
            )
        super().__init__(input_shape=input_shape, n_classes=n_classes)
        self.check(channels=channels)
        in_channels, length = input_shape
        stride = -(-length // _STEM_POSITIONS)
        self.features = nn.Sequential()
        while not self.features or length > _MAX_POSITIONS:
            padding = max(stride, 2)
            convolution = nn.Conv1d(
                in_channels, channels, 2 * padding + 1, stride, padding, bias=False
            )
            self.features.extend([convolution, nn.BatchNorm1d(channels), nn.ReLU(inplace=True)])
            in_channels, length, stride = channels, -(-length // stride), 2
        self.head = nn.Linear(channels * length, n_classes)

    @staticmethod
    def check(channels: int = 32, **_: Any) -> None:
        require_int("model.channels", channels, 1, 4096)

    def embed(self, x: Tensor) -> Tensor:
        return self.features(self.standardize(x)).flatten(1)
