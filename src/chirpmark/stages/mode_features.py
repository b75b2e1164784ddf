"""`spec` stages on the instantaneous amplitude, frequency and phase of modes or waveforms."""

from dataclasses import dataclass

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.registry import register
from chirpmark.core.types import Batch
from chirpmark.core.validation import require_int
from chirpmark.dsp.instantaneous import compute_hilbert_spectrum, compute_instantaneous_statistics
from chirpmark.stages.base import Stage

_FREQUENCY_SPAN = 1.25
"""The height of a Hilbert spectrum, in chirp bandwidths."""


@register("spec", "statistics")
@dataclass
class InstantaneousStatistics(Stage):
    """Variance, skewness and kurtosis of instantaneous amplitude, frequency and phase, per mode."""

    clock = "features"

    def transform(self, batch: Batch) -> Batch:
        statistics = [compute_instantaneous_statistics(modes) for modes in _get_modes(batch)]
        return batch.with_data(np.reshape(statistics, (len(batch), -1)))


@register("spec", "hilbert")
@dataclass
class HilbertSpectrum(Stage):
    """The Hilbert spectrum of the modes, as an 8-bit image of `rows` by `columns`."""

    clock = "spectrogram"

    rows: int = 64
    columns: int = 128

    def __post_init__(self) -> None:
        require_int("spec.rows", self.rows, 4, 4096)
        require_int("spec.columns", self.columns, 4, 4096)

    def transform(self, batch: Batch) -> Batch:
        max_frequency = _FREQUENCY_SPAN / 2 / batch.radio.samples_per_chip
        shape = self.rows, self.columns
        return batch.with_data(compute_hilbert_spectrum(_get_modes(batch), shape, max_frequency))


def _get_modes(batch: Batch) -> Array:
    """Return (burst, mode, sample). A waveform is a single mode."""
    if batch.data.ndim not in (2, 3) or not np.iscomplexobj(batch.data):
        raise ChirpmarkError(
            f"spec requires complex modes or waveforms, but preproc returns {batch.data.dtype} of "
            f"shape {batch.data.shape[1:]}. Set preproc=vmd_modes."
        )
    return batch.data.reshape(len(batch), -1, batch.data.shape[-1])
