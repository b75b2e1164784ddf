from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from chirpmark.core.errors import ChirpmarkError
from chirpmark.models.losses import CrossEntropy, Triplet


@given(st.lists(st.integers(0, 2), min_size=1, max_size=9))
def test_triplet_loss_is_mean_over_all_triplets(labels):
    torch.manual_seed(0)
    embeddings = functional.normalize(torch.randn(len(labels), 4)).requires_grad_()
    triplets = [
        [a, p, n]
        for a, p, n in product(range(len(labels)), repeat=3)
        if a != p and labels[a] == labels[p] != labels[n]
    ]
    expected = embeddings.sum() * 0
    if triplets:
        expected = functional.triplet_margin_with_distance_loss(
            *embeddings[torch.tensor(triplets)].unbind(1),
            distance_function=lambda a, b: (a - b).square().sum(1),
            margin=0.3,
        )
    loss = Triplet(margin=0.3)(embeddings, None, torch.tensor(labels))
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, embeddings) for x in (loss, expected)))


def test_cross_entropy_is_negative_log_probability():
    scores, labels = torch.tensor([[1.0, 3.0]]).log(), torch.tensor([0], dtype=torch.int32)
    assert CrossEntropy()(scores, scores, labels).exp() == pytest.approx(4)


def test_cross_entropy_requires_head():
    with pytest.raises(ChirpmarkError, match="triplet"):
        CrossEntropy()(torch.ones(1, 2), None, torch.tensor([0]))
