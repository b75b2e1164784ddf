"""The base class of models."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.models.closed_form import to_real_array


class Model(nn.Module):
    """Base class of networks that map the last stage's output to embeddings.

    A subclass implements `embed`, takes its JSON settings as further keyword arguments, and keeps
    all of its state in `state_dict`.

    Parameters
    ----------
    input_shape : tuple of int
        Shape of one burst's input.
    n_classes : int
        Number of training devices.

    Attributes
    ----------
    head : nn.Module or None
        Maps embeddings to class logits (batch, n_classes). If None, the gallery classifies.
    """

    head: nn.Module | None

    def __init__(self, *, input_shape: tuple[int, ...], n_classes: int) -> None:
        super().__init__()
        self.input_shape = tuple(input_shape)
        self.n_classes = n_classes
        self.head = None

    @staticmethod
    def check(**settings: Any) -> None:
        """Raise `ChirpmarkError` for invalid `settings`. Called before any preprocessing."""

    def prepare(self, train: np.ndarray) -> None:
        """Compute statistics of the training inputs (possibly memory-mapped), before training."""

    def embed(self, x: Tensor) -> Tensor:
        """Map (batch, *input_shape), uint8 or float32, to float32 (batch, dimension)."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the embeddings, and the class logits if there is a head."""
        embeddings = self.embed(x)
        return embeddings, None if self.head is None else self.head(embeddings)

    @property
    def has_head(self) -> bool:
        return self.head is not None

    def fit_arrays(self, inputs: Array, labels: Array) -> None:
        """Fit what needs no gradient descent on `inputs` and class indices, after `prepare`."""

    def predict_arrays(self, inputs: Array) -> tuple[Array, Array | None]:
        """Return float32 embeddings, and the class log-probabilities if there is a head."""
        device = next(self.parameters(), torch.empty(0)).device
        with torch.inference_mode():
            embeddings, logits = self(to_tensor(inputs).to(device))
        # Convert on the CPU: MPS has no float64.
        scores = None if logits is None else logits.cpu().double().log_softmax(1).numpy()
        return embeddings.float().cpu().numpy(), scores

    def get_arrays(self) -> dict[str, Array]:
        """Return `state_dict` as NumPy arrays."""
        return {name: value.cpu().numpy() for name, value in self.state_dict().items()}


def to_tensor(inputs: Array) -> Tensor:
    """Return `to_real_array(inputs)` as a tensor."""
    return torch.from_numpy(to_real_array(inputs))


def require_image(model: str, input_shape: tuple[int, ...], min_side: int) -> None:
    """Raise `ChirpmarkError` unless `input_shape` has two axes of at least `min_side` pixels."""
    if len(input_shape) != 2 or min(input_shape) < min_side:
        raise ChirpmarkError(
            f"model.name={model} requires images of at least {min_side}x{min_side}; got "
            f"input_shape={tuple(input_shape)}. Change spec, spec.ws or selector.keep."
        )
