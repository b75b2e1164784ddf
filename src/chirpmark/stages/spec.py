"""Spectrogram and spectrum stages."""

from dataclasses import dataclass

import numpy as np
from scipy.fft import fft, fftshift

from chirpmark.core import limits
from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.registry import register
from chirpmark.core.types import Batch, Radio
from chirpmark.core.validation import require_choice, require_int, require_number
from chirpmark.dsp.spectrogram import (
    compute_gray_spectrogram,
    compute_stft_power,
    estimate_peak_magnitude,
)
from chirpmark.stages.base import Stage, get_original_bursts

register("spec", "none")(Stage)


@dataclass
class _WindowedStage(Stage):
    clock = "spectrogram"
    _min_windows = 1.0

    ws: int = 256

    def __post_init__(self) -> None:
        require_int("spec.ws", self.ws, 4, limits.MAX_BURST_SAMPLES)

    def check_radio(self, radio: Radio) -> None:
        self._require_length(radio.burst_samples)

    def _require_length(self, burst_samples: int) -> None:
        if self.ws * self._min_windows > burst_samples:
            raise ChirpmarkError(
                f"spec.ws={self.ws} is too large for bursts of {burst_samples} samples."
            )

    def _get_waveforms(self, batch: Batch) -> Array:
        _require_waveforms(batch)
        self._require_length(batch.data.shape[1])
        return batch.data


@register("spec", "stft")
@dataclass
class GraySpectrogram(_WindowedStage):
    """The paper's spectrogram: a Gaussian window of `ws` samples, 50% overlap, 256 gray levels.

    With `scale="absolute"`, mid-gray is the median peak of the training images.
    """

    scale: str = "linear"
    range_db: float = 80.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("spec.scale", self.scale, "db", "linear", "absolute")
        require_number("spec.range_db", self.range_db, 1, 300)

    @property
    def requires_fit(self) -> bool:
        return self.scale == "absolute"

    def fit(self, train: Batch) -> None:
        if self.requires_fit:
            x = self._get_waveforms(get_original_bursts(train))
            self.state = {"reference": np.array([estimate_peak_magnitude(x, self.ws)])}

    def transform(self, batch: Batch) -> Batch:
        x = self._get_waveforms(batch)
        reference = float(self.state["reference"][0]) if self.requires_fit else 1.0
        images = compute_gray_spectrogram(
            x, self.ws, scale=self.scale, range_db=self.range_db, reference=reference
        )
        return batch.with_data(images)


@register("spec", "ratio")
@dataclass
class RatioSpectrogram(_WindowedStage):
    """Shen's channel-independent spectrogram: log10 of the power ratio of consecutive frames.

    The ratio cancels a static channel. `middle_share` is the fraction of frequency bins kept.
    """

    _min_windows = 1.5

    middle_share: float = 0.4

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("spec.middle_share", self.middle_share, 2 / self.ws, 1)

    def transform(self, batch: Batch) -> Batch:
        power = compute_stft_power(self._get_waveforms(batch), np.ones(self.ws), self.ws // 2, 0)
        margin = round(self.ws * (1 - self.middle_share) / 2)
        log_power = np.log10(power[:, margin : self.ws - margin] + np.float32(1e-20))
        return batch.with_data(np.diff(log_power, axis=2).astype(np.float32))


@register("spec", "fft")
@dataclass
class Spectrum(Stage):
    """The central `middle_share` of the whole burst's two-sided DFT, in ascending frequency.

    The output is complex (bin,) or, with `magnitude`, real (1, bin).
    """

    clock = "spectrogram"

    middle_share: float = 0.25
    magnitude: bool = False

    def __post_init__(self) -> None:
        require_number("spec.middle_share", self.middle_share, 0.01, 1)
        require_choice("spec.magnitude", self.magnitude, False, True)

    def transform(self, batch: Batch) -> Batch:
        _require_waveforms(batch)
        bin_count = batch.data.shape[1]
        margin = int(bin_count * (1 - self.middle_share) / 2)
        spectra = fftshift(fft(batch.data, norm="ortho"), axes=1)[:, margin : bin_count - margin]
        return batch.with_data(np.abs(spectra)[:, None] if self.magnitude else spectra.copy())


def _require_waveforms(batch: Batch) -> None:
    if batch.data.ndim != 2 or not np.iscomplexobj(batch.data):
        raise ChirpmarkError(
            f"spec requires complex waveforms, but preproc returns {batch.data.dtype} of shape "
            f"{batch.data.shape[1:]}. For features, set spec=none selector=none model=lda, as "
            "experiment=phase does. For modes, set spec=statistics or spec=hilbert."
        )
