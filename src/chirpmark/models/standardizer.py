"""Input standardization for networks."""

import numpy as np
import torch
from torch import Tensor

from chirpmark.core.arrays import Array, compute_chunk_size, group_rows_by_label, split_chunks
from chirpmark.models.base import Model
from chirpmark.models.closed_form import to_real_array

# A pixel is noise if its variance, in gray levels squared, exceeds this floor plus this multiple of
# its between-class variance.
_NOISE_VARIANCE, _NOISE_VARIANCE_RATIO = 300.0, 10.0
_FULL_WEIGHT_FRACTION = 0.6  # Of the 99th percentile of the pixels' discriminant weights.


class StandardizedModel(Model):
    """A network that subtracts the mean training input, and scales the rest to unit variance.

    All devices send the same waveform, so the mean is nearly all of an input's energy.

    Noise augmentation can leave most of a gray image's variance in pixels that contain only noise,
    which then dominates training. In that case `attenuate_noise` multiplies each pixel by
    the square of its diagonal discriminant weight, sqrt(between-class variance) / total variance,
    clipped at 1. Otherwise the weights would only discard context, and they are not applied.
    """

    mean_image: Tensor
    scale: Tensor

    def __init__(
        self, *, input_shape: tuple[int, ...], n_classes: int, attenuate_noise: bool = False
    ) -> None:
        super().__init__(input_shape=input_shape, n_classes=n_classes)
        self.register_buffer("mean_image", torch.zeros(input_shape))
        self.register_buffer("scale", torch.ones(input_shape if attenuate_noise else ()))
        self.attenuate_noise = attenuate_noise

    def prepare(self, train: np.ndarray) -> None:
        chunks = split_chunks(train, compute_chunk_size(train[0].nbytes))
        mean = sum(to_real_array(x).sum(axis=0, dtype=float) for x in chunks) / len(train)
        variance = sum(np.square(to_real_array(x) - mean).sum() for x in chunks)
        variance /= len(train) * self.mean_image.numel()
        self.mean_image.copy_(torch.from_numpy(np.asarray(mean)))
        self.scale.fill_(float(variance) ** -0.5 if variance > 0 else 1.0)

    def fit_arrays(self, inputs: Array, labels: Array) -> None:
        if not self.attenuate_noise or inputs.dtype != np.uint8:
            return
        mean, chunk_size = self.mean_image.numpy(), compute_chunk_size(inputs[0].nbytes)
        between_class, total = np.zeros((2, *mean.shape))
        for rows in group_rows_by_label(labels).values():
            class_sum = np.zeros(mean.shape)
            for chunk in split_chunks(rows, chunk_size):
                errors = to_real_array(inputs[chunk]) - mean
                class_sum += errors.sum(axis=0)
                total += np.square(errors).sum(axis=0) / len(inputs)
            between_class += class_sum**2 / len(rows) / len(inputs)
        is_noise = total > _NOISE_VARIANCE + _NOISE_VARIANCE_RATIO * between_class
        if total[is_noise].sum() <= total.sum() / 2:
            return
        # One gray level of variance keeps quantization from looking like a precise feature.
        weights = np.sqrt(between_class) / (total + 1) + 1e-30
        weights = np.minimum(weights / np.quantile(weights, 0.99) / _FULL_WEIGHT_FRACTION, 1) ** 2
        variance = np.mean(weights**2 * total) or 1.0
        self.scale.copy_(torch.from_numpy(weights / np.sqrt(variance)))

    def standardize(self, x: Tensor) -> Tensor:
        return (x - self.mean_image) * self.scale
