"""A k-nearest-neighbors classifier."""

from typing import Any

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.registry import register
from chirpmark.core.validation import require_int
from chirpmark.models.closed_form import FeatureClassifier

_PSEUDOCOUNT = 0.1
"""Added to each class's votes, so that log-probabilities are finite and add over packets."""


@register("model", "knn")
class NearestNeighbors(FeatureClassifier):
    """A majority vote by Euclidean distance, as scikit-learn's `KNeighborsClassifier`.

    Parameters
    ----------
    k : int, default=15
        Number of training bursts that vote.
    """

    def __init__(self, *, input_shape: tuple[int, ...], n_classes: int, k: int = 15) -> None:
        super().__init__(input_shape=input_shape, n_classes=n_classes)
        self.check(k=k)
        self.k = k

    @staticmethod
    def check(k: int = 15, **_: Any) -> None:
        require_int("model.k", k, 1, 10_000)

    def fit_head(self, features: Array, labels: Array) -> dict[str, Array]:
        squared_norms = np.square(features).sum(axis=1, dtype=float)
        return {"points": features, "squared_norms": squared_norms, "labels": labels}

    def compute_logits(self, features: Array) -> Array:
        points = self.state["points"]
        # The squared distances minus |features|^2, which does not affect their order.
        distances = self.state["squared_norms"] - 2 * (features.astype(np.float32) @ points.T)
        k = min(self.k, len(points))
        neighbor_labels = self.state["labels"][np.argpartition(distances, k - 1)[:, :k]]
        votes = [np.bincount(row, minlength=self.n_classes) for row in neighbor_labels]
        return np.asarray(np.log(np.array(votes) + _PSEUDOCOUNT))
