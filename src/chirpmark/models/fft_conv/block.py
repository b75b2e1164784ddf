"""Convolution, batch norm, ReLU and pooling as one autograd function."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce
from math import ceil, prod
from operator import iadd
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from chirpmark.models.fft_conv import buffer_pool, pooling
from chirpmark.models.fft_conv.cells import CHANNELS
from chirpmark.models.fft_conv.convolution import Convolution
from chirpmark.models.fft_conv.spectra import Bands

_CHUNK_IMAGES = 16
_CHUNK_BYTES = 64 << 20
_MAX_SAVED_BYTES = 256 << 20  # the rest of a batch is convolved again in the backward pass


class FusedBlock(torch.autograd.Function):
    """Maps (batch, row, column, channel) tensors, and updates `norm`'s running statistics."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        gamma: Tensor,
        beta: Tensor,
        norm: nn.BatchNorm2d,
        convolution: Convolution,
        filters: Bands,
    ) -> Tensor:
        images, gains = _to_array(x), _to_array(gamma)
        batch, height, width, _ = images.shape
        shape = (batch, height // 2 - 1, width // 2 - 1, CHANNELS)
        pooled, out = buffer_pool.allocate(*shape), buffer_pool.allocate(*shape)
        argmax = buffer_pool.allocate(*shape, dtype=np.int8)
        signs = np.copysign(np.float32(1), gains)
        moments = np.empty((batch, 3, CHANNELS), np.float32)
        image_bytes = height * width * CHANNELS * 4
        saved = {}

        def forward_chunk(chunk: slice) -> None:
            tiles, y = convolution.forward(images[chunk], filters)
            pooling.pool_maxima(y, signs, pooled[chunk], argmax[chunk])
            if norm.training:
                pooling.compute_moments(y, moments[chunk])
                if chunk.stop * image_bytes <= _MAX_SAVED_BYTES:
                    saved[chunk.start] = tiles, y

        chunks = _split_batch(batch, image_bytes)
        _map_chunks(forward_chunk, chunks)
        mean, variance = _update_statistics(norm, moments, height * width)
        precision = (variance + norm.eps) ** -0.5
        terms = np.array([mean, gains * precision, _to_array(beta)], np.float32)
        _map_kernel(pooling.apply_norm_relu, chunks, terms, pooled, argmax, out)

        ctx.save_for_backward(x, weight, torch.from_numpy(pooled), torch.from_numpy(argmax))
        ctx.state = (convolution, filters, chunks, saved, terms, precision, norm.training)
        return torch.from_numpy(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_gradient: Tensor) -> tuple[Tensor | None, ...]:
        images, weight, pooled, argmax = map(_to_array, ctx.saved_tensors)
        convolution, filters, chunks, saved, terms, precision, training = ctx.state
        gradient = _to_array(out_gradient)
        sums = np.empty((len(images), 2, CHANNELS), np.float32)
        _map_kernel(pooling.sum_gradients, chunks, terms, gradient, pooled, argmax, sums)
        total, moment = sums.sum(0, dtype=np.float64)
        mean, gain, _ = terms
        # The batch's mean and variance depend on every pixel, which adds a gradient term.
        factor = -gain * training / prod(images.shape[:3])
        slope, offset = factor * moment * precision**2, factor * total
        coefficients = np.array([mean, gain, slope, offset], np.float32)
        x_gradient = buffer_pool.allocate(*images.shape)
        adjoint = convolution.transform_filters(weight, True) if ctx.needs_input_grad[0] else None

        def backward_chunk(chunk: slice) -> np.ndarray:
            # y is overwritten, so a second backward pass convolves again.
            tiles, y = saved.pop(chunk.start, None) or convolution.forward(images[chunk], filters)
            pooling.unpool_gradient(gradient[chunk], argmax[chunk], y, coefficients)
            return convolution.backward(tiles, y, adjoint, x_gradient[chunk])

        weight_gradient = reduce(iadd, _map_chunks(backward_chunk, chunks)).transpose(3, 0, 1, 2)
        gradients = [
            torch.from_numpy(np.ascontiguousarray(array, np.float32))
            for array in (x_gradient, weight_gradient, moment * precision, total)
        ]
        return (None if adjoint is None else gradients[0], *gradients[1:], None, None, None)


def _update_statistics(
    norm: nn.BatchNorm2d, moments: np.ndarray, pixels: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and variance for normalization. In training, update the running ones."""
    assert norm.running_mean is not None and norm.running_var is not None
    assert norm.num_batches_tracked is not None and norm.momentum is not None
    running_mean, running_variance = norm.running_mean.numpy(), norm.running_var.numpy()
    if not norm.training:
        return running_mean, running_variance
    pivots, totals, squares = moments.astype(np.float64).swapaxes(0, 1)
    means = pivots + totals / pixels
    mean = means.mean(0)
    variance = (squares / pixels - (totals / pixels) ** 2).mean(0) + means.var(0)
    count = len(moments) * pixels
    running_mean += norm.momentum * (mean - running_mean)
    running_variance += norm.momentum * (variance * count / (count - 1) - running_variance)
    norm.num_batches_tracked.add_(1)
    return mean, variance


def _to_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


def _split_batch(batch: int, image_bytes: int) -> list[slice]:
    """The chunks determine the summation order, so they must not depend on the thread count."""
    size = max(1, min(ceil(batch / 2), _CHUNK_IMAGES, _CHUNK_BYTES // image_bytes))
    return [slice(start, start + size) for start in range(0, batch, size)]


@cache
def _get_thread_pool(count: int, process_id: int) -> ThreadPoolExecutor:
    """Cached, since a call is shorter than thread startup. `process_id` separates forks."""
    return ThreadPoolExecutor(count)


def _map_kernel(kernel: Any, chunks: list[slice], terms: np.ndarray, *arrays: np.ndarray) -> None:
    _map_chunks(lambda chunk: kernel(terms, *(array[chunk] for array in arrays)), chunks)


def _map_chunks[T](function: Callable[[slice], T], chunks: list[slice]) -> list[T]:
    """Map in order on `torch.get_num_threads()` threads, including the calling thread."""
    threads = min(torch.get_num_threads(), len(chunks))
    size = ceil(len(chunks) / threads)

    def map_from(start: int) -> list[T]:
        return [function(chunk) for chunk in chunks[start : start + size]]

    pool = _get_thread_pool(max(1, torch.get_num_threads() - 1), os.getpid())
    futures = [pool.submit(map_from, start) for start in range(size, len(chunks), size)]
    return map_from(0) + [result for future in futures for result in future.result()]
