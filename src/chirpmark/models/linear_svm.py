"""A linear support vector machine."""

from typing import Any

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.registry import register
from chirpmark.core.validation import require_number
from chirpmark.models.closed_form import FeatureClassifier


@register("model", "linear_svm")
class LinearSvm(FeatureClassifier):
    """scikit-learn's one-vs-rest `LinearSVC`, stored as its weights and intercepts.

    The logits are the decision values, so the probabilities are not calibrated.

    Parameters
    ----------
    c : float, default=1.0
        Inverse regularization strength.
    """

    def __init__(self, *, input_shape: tuple[int, ...], n_classes: int, c: float = 1.0) -> None:
        super().__init__(input_shape=input_shape, n_classes=n_classes)
        self.check(c=c)
        self.c = c

    @staticmethod
    def check(c: float = 1.0, **_: Any) -> None:
        require_number("model.c", c, 1e-9, 1e9)

    def fit_head(self, features: Array, labels: Array) -> dict[str, Array]:
        from sklearn.svm import LinearSVC

        svm = LinearSVC(C=self.c, random_state=0).fit(features, labels)
        # With two classes, scikit-learn has one decision function, for the second class.
        signs = np.array([-0.5, 0.5]) if self.n_classes == 2 else 1.0
        return {
            "weights": np.ascontiguousarray(svm.coef_.T * signs),
            "bias": svm.intercept_ * signs,
        }

    def compute_logits(self, features: Array) -> Array:
        return np.asarray(features @ self.state["weights"] + self.state["bias"])
