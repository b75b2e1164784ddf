"""A transformer encoder over the frames of a spectrogram."""

from typing import Any

import torch
from torch import Tensor, nn

from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.registry import register
from chirpmark.core.validation import require_int
from chirpmark.models.base import require_image
from chirpmark.models.standardizer import StandardizedModel

_HEADS = 4
_MAX_TOKENS = 64


@register("model", "transformer")
class FrameTransformer(StandardizedModel):
    """A pre-norm transformer encoder with learned positions, on (frequency, time) images.

    A token is a linear projection of one frame, or of several adjacent frames if there are more
    than 64. The embedding is the mean of the encoded tokens, and the head is one linear layer.

    Parameters
    ----------
    dimension : int, default=64
        Width of a token, a multiple of the 4 attention heads.
    layers : int, default=2
        Number of encoder layers.
    """

    def __init__(
        self, *, input_shape: tuple[int, ...], n_classes: int, dimension: int = 64, layers: int = 2
    ) -> None:
        require_image("transformer", input_shape, 3)
        super().__init__(input_shape=input_shape, n_classes=n_classes)
        self.check(dimension=dimension, layers=layers)
        rows, frames = input_shape
        patch_frames = -(-frames // _MAX_TOKENS)
        self.projection = nn.Conv1d(rows, dimension, patch_frames, patch_frames)
        self.positions = nn.Parameter(0.02 * torch.randn(frames // patch_frames, dimension))
        options: dict[str, Any] = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        encoder_layers = (
            nn.TransformerEncoderLayer(dimension, _HEADS, 2 * dimension, **options)
            for _ in range(layers)
        )
        self.encoder = nn.Sequential(*encoder_layers, nn.LayerNorm(dimension))
        self.head = nn.Linear(dimension, n_classes)

    @staticmethod
    def check(dimension: int = 64, layers: int = 2, **_: Any) -> None:
        require_int("model.dimension", dimension, _HEADS, 4096)
        require_int("model.layers", layers, 1, 64)
        if dimension % _HEADS:
            raise ChirpmarkError(
                f"model.dimension must be a multiple of {_HEADS}; got {dimension}."
            )

    def embed(self, x: Tensor) -> Tensor:
        tokens = self.projection(self.standardize(x)).transpose(1, 2) + self.positions
        return self.encoder(tokens).mean(1)
