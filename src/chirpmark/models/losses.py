"""Losses, each called as `loss(embeddings, scores, labels)`. Without a head, `scores` is None."""

import torch
from torch import Tensor
from torch.nn import functional

from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.registry import register
from chirpmark.core.validation import require_number


@register("loss", "cross_entropy")
class CrossEntropy:
    """Softmax cross-entropy of the head's logits."""

    def __call__(self, embeddings: Tensor, scores: Tensor | None, labels: Tensor) -> Tensor:
        if scores is None:
            raise ChirpmarkError("This model has no head: set model.fit.loss.name=triplet.")
        return functional.cross_entropy(scores, labels.long())


@register("loss", "triplet")
class Triplet:
    """max(0, |a - p|^2 - |a - n|^2 + margin), averaged over all triplets in the batch.

    This is the expected loss of a random triplet. A batch without triplets has a loss of zero.
    """

    def __init__(self, *, margin: float = 0.1) -> None:
        require_number("model.fit.loss.margin", margin, 0, 1e6)
        self.margin = margin

    def __call__(self, embeddings: Tensor, scores: Tensor | None, labels: Tensor) -> Tensor:
        norms = embeddings.square().sum(1)
        distances = norms[:, None] + norms - 2 * embeddings @ embeddings.T
        is_same_label = labels[:, None] == labels
        anchor, positive = torch.nonzero(is_same_label.clone().fill_diagonal_(False), as_tuple=True)
        hinge = (distances[anchor, positive, None] - distances[anchor] + self.margin).relu()
        is_negative = ~is_same_label[anchor]
        return (hinge * is_negative).sum() / is_negative.sum().clamp(min=1)
