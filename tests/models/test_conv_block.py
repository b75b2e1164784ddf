import copy
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from chirpmark.models.conv_block import ConvBlock
from chirpmark.models.fft_conv import block as fused

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")

LAYERS = [(1, 32), (32, 12)]


def create_block(in_channels, size, *, fast=True):
    torch.manual_seed(0)
    block = ConvBlock(in_channels, size, fast=fast)
    with torch.no_grad():
        block.norm.weight.normal_()  # a negative gain makes pooling pick the smallest value
        block.norm.bias.normal_(0, 0.3)
        block.norm.running_mean.normal_(0, 0.1)
        block.norm.running_var.uniform_(0.2, 1)
    return block


class ReferenceBlock(nn.Module):
    """The paper's layers in the paper's order, in float64, with a block's weights."""

    def __init__(self, block):
        super().__init__()
        self.conv = nn.Conv2d(
            block.conv.in_channels, 32, block.conv.kernel_size, padding="same", bias=False
        )
        self.norm = nn.BatchNorm2d(32)
        self.load_state_dict(block.state_dict())
        self.double().train(block.training)

    def forward(self, x):
        y = self.norm(self.conv(x.permute(0, 3, 1, 2))).relu()
        return nn.functional.max_pool2d(y, 4, 2).permute(0, 2, 3, 1)


def compute_results(block, x):
    """Return the output, every gradient and the running statistics."""
    x = x.clone().requires_grad_(x.shape[3] > 1)
    y = block(x)
    weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    leaves = [*block.parameters(), x] if x.requires_grad else [*block.parameters()]
    return [y.detach(), *torch.autograd.grad(y, leaves, weights.to(y.dtype)), *block.buffers()]


def assert_matches_reference(block, x):
    references = compute_results(ReferenceBlock(block), x.double())
    for actual, expected in zip(compute_results(block, x), references, strict=True):
        assert actual.shape == expected.shape
        assert (actual - expected).abs().max() <= 2e-5 * expected.abs().max()


@given(
    layer=st.sampled_from(LAYERS),
    batch=st.integers(1, 3),
    height=st.integers(4, 40),
    width=st.integers(4, 24),
    training=st.booleans(),
)
@example(layer=LAYERS[0], batch=1, height=128, width=32, training=True)
@example(layer=LAYERS[1], batch=1, height=63, width=15, training=True)
@example(layer=LAYERS[0], batch=35, height=10, width=11, training=True)
@example(layer=LAYERS[1], batch=35, height=4, width=5, training=True)
@example(layer=LAYERS[0], batch=1, height=10, width=531, training=True)  # several FFTs a side
@example(layer=LAYERS[0], batch=1, height=531, width=10, training=True)
@example(layer=LAYERS[1], batch=2, height=4, width=301, training=True)
@example(layer=LAYERS[1], batch=2, height=301, width=4, training=False)
def test_fast_block_matches_reference(layer, batch, height, width, training):
    block = create_block(*layer).train(training)
    assert_matches_reference(block, torch.randn(batch, height, width, layer[0]) + 0.5)


@pytest.mark.parametrize("layer", LAYERS)
def test_direct_block_matches_reference(layer):
    block = create_block(*layer, fast=False)
    assert_matches_reference(block, torch.randn(3, 13, 10, layer[0]))


@pytest.mark.parametrize("layer", LAYERS)
def test_recomputed_convolution_matches_reference(layer, monkeypatch):
    monkeypatch.setattr(fused, "_MAX_SAVED_BYTES", 0)
    monkeypatch.setattr(fused, "_CHUNK_BYTES", 0)
    block = create_block(*layer)
    assert_matches_reference(block, torch.randn(3, 13, 10, layer[0]))


def test_second_backward_pass_gives_same_gradient():
    block = create_block(32, 12)
    loss = block(torch.randn(2, 9, 8, 32)).square().sum()
    (first,) = torch.autograd.grad(loss, block.conv.weight, retain_graph=True)
    (second,) = torch.autograd.grad(loss, block.conv.weight)
    assert torch.equal(first, second)


@pytest.mark.parametrize("layer", LAYERS)
def test_result_is_bitwise_independent_of_thread_count(layer):
    block, x = create_block(*layer), torch.randn(37, 12, 10, layer[0])
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(compute_results(copy.deepcopy(block), x))
    finally:
        torch.set_num_threads(before)
    for other in results[1:]:
        assert all(map(torch.equal, results[0], other, strict=True))


@pytest.mark.parametrize("layer", LAYERS)
def test_filter_cache_is_invalidated_by_weights_and_shape(layer):
    block = create_block(*layer).eval()
    for shape in [(12, 10), (12, 10), (30, 11)]:
        x = torch.randn(1, *shape, layer[0])
        with torch.inference_mode():
            torch.testing.assert_close(block(x), ReferenceBlock(block)(x.double()).float())
        block.conv.weight.data.neg_()


def test_concurrent_evaluation_matches_sequential():
    block = create_block(32, 12).eval().requires_grad_(False)
    inputs = [torch.randn(1 + i % 2, 20 + i % 3 * 9, 9, 32) for i in range(48)]
    with ThreadPoolExecutor(4) as pool:
        batched = list(pool.map(block, inputs))
    assert all(map(torch.equal, batched, map(block, inputs), strict=True))


def test_unsupported_inputs_use_torch_layers():
    block = create_block(1, 32)
    assert block(torch.randn(0, 12, 10, 1)).shape == (0, 5, 4, 32)
    gray = torch.randn(2, 12, 10, 1, requires_grad=True)
    (actual,) = torch.autograd.grad(block(gray).sum(), gray)
    (expected,) = torch.autograd.grad(ReferenceBlock(block)(gray.double()).sum(), gray)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert block.double()(gray.double()).dtype == torch.float64
    assert block.to("meta", torch.float32)(gray.to("meta")).is_meta


def test_nan_propagates():
    x = torch.randn(1, 12, 10, 1)
    x[0, 5, 5] = torch.nan
    assert create_block(1, 32).eval()(x).isnan().any()


def test_backward_releases_activations():
    x = torch.randn(2, 9, 8, 32)
    loss = create_block(32, 12)(x).sum()
    storage = weakref.ref(x.untyped_storage())
    loss.backward()
    del x
    assert storage() is None
