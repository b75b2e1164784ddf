"""SpecAugment-style time and frequency masking of training images."""

import torch
from torch import Tensor, nn

from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.validation import require_int


class Masks(nn.Module):
    """Mask fewer than `time` columns and `frequency` rows of each image, at random positions.

    Masked pixels take the batch's mean image, since a constant fill would be far larger than the
    differences between devices. A width of 0 disables that mask, and `eval()` disables both.
    """

    def __init__(self, *, time: int = 0, frequency: int = 0) -> None:
        super().__init__()
        require_int("augment.masks.time", time, 0, 1 << 20)
        require_int("augment.masks.frequency", frequency, 0, 1 << 20)
        self.time, self.frequency = time, frequency
        self.masks = nn.ModuleList()
        if not (time or frequency):
            return
        try:
            from torchaudio.transforms import FrequencyMasking, TimeMasking
        except (ImportError, OSError, RuntimeError) as error:
            raise ChirpmarkError(
                f"augment.masks requires torchaudio, which failed to import: {error}. Install "
                f"the version that matches torch {torch.__version__}, or set both widths to 0."
            ) from None
        self.masks.append(TimeMasking(time, iid_masks=True))
        self.masks.append(FrequencyMasking(frequency, iid_masks=True))

    def forward(self, images: Tensor) -> Tensor:
        """Map (batch, frequency, time) to a new tensor of the same shape and type."""
        if not (self.training and self.masks):
            return images
        if images.ndim != 3 or self.frequency > images.shape[1] or self.time > images.shape[2]:
            raise ChirpmarkError(
                f"augment.masks requires images of at least frequency={self.frequency} rows and "
                f"time={self.time} columns; got input_shape={tuple(images.shape[1:])}."
            )
        is_kept = torch.ones(images.shape, device=images.device)[:, None]
        for mask in self.masks:
            is_kept = mask(is_kept)
        mean_image = images.float().mean(0)
        mean_image = mean_image if images.is_floating_point() else mean_image.round()
        return torch.where(is_kept[:, 0] > 0, images, mean_image.to(images.dtype))
