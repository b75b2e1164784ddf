"""Base classes of models that are fitted without gradient descent. They do not import torch."""

from typing import Any

import numpy as np
from scipy.special import log_softmax

from chirpmark.core.arrays import Array


def to_real_array(inputs: Array) -> Array:
    """Copy to a model's input: uint8 unchanged, complex as (burst, 2, ...), else float32."""
    if np.iscomplexobj(inputs):
        inputs = np.stack([inputs.real, inputs.imag], axis=1)
    return np.array(inputs, np.uint8 if inputs.dtype == np.uint8 else np.float32)


class ClosedFormModel:
    """A model on NumPy arrays, with the same array methods as `Model`.

    Its embedding is the flattened input. The keys of `state` are part of the bundle format.
    """

    has_head = False
    settings: dict[str, Any]

    def __init__(self, *, input_shape: tuple[int, ...], n_classes: int) -> None:
        self.input_shape = tuple(input_shape)
        self.n_classes = n_classes
        self.state: dict[str, Array] = {}

    @staticmethod
    def check(**settings: Any) -> None:
        """Raise `ChirpmarkError` for invalid `settings`. Called before any preprocessing."""

    def prepare(self, train: Array) -> None:
        """Do nothing: `fit_arrays` receives the training inputs."""

    def fit_arrays(self, inputs: Array, labels: Array) -> None:
        """Fit the head on `inputs` (burst, ...) and class indices `labels` (burst,)."""

    def predict_arrays(self, inputs: Array) -> tuple[Array, Array | None]:
        """Return float32 embeddings, and the class log-probabilities if there is a head."""
        return _flatten_inputs(inputs), None

    def get_arrays(self) -> dict[str, Array]:
        return self.state


class FeatureClassifier(ClosedFormModel):
    """A classifier on standardized features, which are also its embedding."""

    has_head = True

    def fit_arrays(self, inputs: Array, labels: Array) -> None:
        from sklearn.preprocessing import StandardScaler

        scaler = StandardScaler().fit(_flatten_inputs(inputs))
        self.state = {"mean": scaler.mean_, "scale": scaler.scale_}
        self.state |= self.fit_head(self._standardize_inputs(inputs), np.asarray(labels))

    def predict_arrays(self, inputs: Array) -> tuple[Array, Array | None]:
        features = self._standardize_inputs(inputs)
        return features, log_softmax(self.compute_logits(features.astype(float)), axis=1)

    def fit_head(self, features: Array, labels: Array) -> dict[str, Array]:
        """Return the classifier's arrays, for standardized `features` (burst, feature)."""
        raise NotImplementedError

    def compute_logits(self, features: Array) -> Array:
        """Map standardized `features` (burst, feature) to logits (burst, class)."""
        raise NotImplementedError

    def _standardize_inputs(self, inputs: Array) -> Array:
        return ((_flatten_inputs(inputs) - self.state["mean"]) / self.state["scale"]).astype(
            np.float32
        )


def _flatten_inputs(inputs: Array) -> Array:
    return to_real_array(inputs).reshape(len(inputs), -1).astype(np.float32, copy=False)
