"""The paper's network: two convolution blocks, then self-attention over time."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from chirpmark.core.registry import register
from chirpmark.core.validation import require_choice
from chirpmark.models.base import require_image
from chirpmark.models.conv_block import ConvBlock, compute_pooled_size
from chirpmark.models.fft_conv.cells import CHANNELS
from chirpmark.models.standardizer import StandardizedModel

_HEADS = 8
_KEY_CHANNELS = 64
_MIN_SIDE = 10  # the smallest side that two poolings reduce to one pixel


@register("model", "attention_cnn")
class AttentionCNN(StandardizedModel):
    """The CNN with self-attention of Baldini and Bonavitacola, Electronics 13(10), 1925, 2024.

    The input is a (frequency, time) image. The embedding concatenates all tokens after attention,
    and the head is one linear layer.

    Parameters
    ----------
    conv : {"fast", "direct"}
        The convolution's implementation: FFT kernels, or `nn.Conv2d`. The weights are the same.
    attenuate_noise : bool, default=False
        Attenuate the pixels that contain only noise; see `StandardizedModel`.
    """

    def __init__(
        self,
        *,
        input_shape: tuple[int, ...],
        n_classes: int,
        conv: str = "fast",
        attenuate_noise: bool = False,
    ) -> None:
        super().__init__(
            input_shape=input_shape, n_classes=n_classes, attenuate_noise=attenuate_noise
        )
        require_image("attention_cnn", input_shape, _MIN_SIDE)
        self.check(conv=conv, attenuate_noise=attenuate_noise)
        self.first = ConvBlock(1, 32, fast=conv == "fast")
        self.second = ConvBlock(CHANNELS, 12, fast=conv == "fast")
        rows, columns = (compute_pooled_size(compute_pooled_size(side)) for side in input_shape)
        self.query_key_value = nn.Linear(rows * CHANNELS, 3 * _KEY_CHANNELS)
        self.output = nn.Linear(_KEY_CHANNELS, rows * CHANNELS)
        self.head = nn.Linear(columns * rows * CHANNELS, n_classes)

    @staticmethod
    def check(conv: str = "fast", attenuate_noise: bool = False, **_: Any) -> None:
        require_choice("model.attenuate_noise", attenuate_noise, True, False)
        require_choice("model.conv", conv, "fast", "direct")

    def embed(self, x: Tensor) -> Tensor:
        features = self.second(self.first(self.standardize(x)[..., None]))
        tokens = features.transpose(1, 2).flatten(2)  # (batch, time, frequency * channel)
        projected = self.query_key_value(tokens).unflatten(2, (3, _HEADS, -1))
        attended = functional.scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4))
        return (tokens + self.output(attended.transpose(1, 2).flatten(2))).flatten(1)
