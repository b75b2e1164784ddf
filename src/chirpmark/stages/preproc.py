"""Waveform stages: the corrected burst, its modes, and the residual of a mode decomposition."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from chirpmark.core import limits
from chirpmark.core.arrays import Array
from chirpmark.core.registry import register
from chirpmark.core.timing import time_stage
from chirpmark.core.types import SAMPLES_PER_CHIP, Batch, Radio
from chirpmark.core.validation import require_int, require_number
from chirpmark.dsp.decomposition.emd import MAX_SIFTS, compute_emd_residual
from chirpmark.dsp.decomposition.ewt import MAX_BANDS, compute_ewt_residual
from chirpmark.dsp.decomposition.svmd import ALPHA_RANGE, compute_svmd_residual
from chirpmark.dsp.decomposition.vmd import check_vmd_settings, vmd, vmd_residual
from chirpmark.stages.align import corrected, require_fixed_symbols
from chirpmark.stages.base import Stage, Step
from chirpmark.stages.mode_selection import MODE_COUNTS, sample_bursts, select_mode_count


@register("preproc", "none")
@dataclass
class CorrectedBurst(Stage):
    """The burst with CFO, delay and phase removed, at unit RMS and 8 samples per chip."""

    clock = "align"

    def check_radio(self, radio: Radio) -> Radio:
        require_fixed_symbols(radio)
        return radio.at_samples_per_chip(SAMPLES_PER_CHIP)

    def transform(self, batch: Batch) -> Batch:
        return batch.with_data(corrected(batch), self.check_radio(batch.radio))


@dataclass
class DecompositionStage(CorrectedBurst):
    """Base class of stages that decompose the corrected burst. A subclass implements `decompose`.

    Parameters
    ----------
    nm : int or "auto", default=4
        Number of modes. With "auto", it is selected on a sample of the training bursts.
    """

    nm: int | str = 4

    def __post_init__(self) -> None:
        if not self.requires_fit:
            require_int("preproc.nm (if not auto)", self.nm, 1, limits.MAX_MODES)

    def decompose(self, waveforms: Array, n_modes: int) -> Array:
        """Return the stage's output for `waveforms` (burst, sample)."""
        raise NotImplementedError

    @property
    def requires_fit(self) -> bool:
        return self.nm == "auto"

    @property
    def uses_downstream(self) -> bool:
        return self.requires_fit

    @property
    def n_modes(self) -> int:
        return int(self.state["n_modes"][0] if self.requires_fit else self.nm)

    def get_summary(self) -> dict[str, Any]:
        return {"n_modes": self.n_modes}

    def fit(self, train: Batch) -> None:
        self.fit_in_pipeline(train, ())

    def fit_in_pipeline(self, train: Batch, downstream: Sequence[Stage]) -> None:
        sample = sample_bursts(train)
        # Compilation is excluded from the stage's time.
        with time_stage(None):
            self.decompose(corrected(sample[:1]), min(MODE_COUNTS))
        with time_stage(CorrectedBurst.clock):
            sample = super().transform(sample)
        n_modes = select_mode_count(sample, self.decompose, downstream)
        self.state["n_modes"] = np.array([n_modes])

    def transform(self, batch: Batch) -> Batch:
        return self._decompose_batch(super().transform(batch))

    def split_steps(self) -> list[Step]:
        return [(CorrectedBurst.clock, super().transform), (self.clock, self._decompose_batch)]

    def _decompose_batch(self, batch: Batch) -> Batch:
        return batch.with_data(self.decompose(batch.data, self.n_modes))


@register("preproc", "vmd")
@dataclass
class VmdResidual(DecompositionStage):
    """The corrected burst minus its `nm` VMD modes. The other settings are those of `vmd`."""

    clock = "vmd"

    alpha: float = 2000.0
    tau: float = 0.01
    max_sweeps: int = 500
    tol: float = 5e-3
    init: str = "peaks"
    exact: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_vmd_settings(1, **self._options)

    @property
    def _options(self) -> dict[str, Any]:
        names = "alpha", "tau", "max_sweeps", "tol", "init", "exact"
        return {name: getattr(self, name) for name in names}

    def decompose(self, waveforms: Array, n_modes: int) -> Array:
        return vmd_residual(waveforms, n_modes, **self._options)


@register("preproc", "vmd_modes")
@dataclass
class VmdModes(VmdResidual):
    """The `nm` VMD modes of the corrected burst, as (burst, mode, sample)."""

    def decompose(self, waveforms: Array, n_modes: int) -> Array:
        return np.ascontiguousarray(vmd(waveforms, n_modes, **self._options).modes)


@register("preproc", "emd")
@dataclass
class EmdResidual(DecompositionStage):
    """The corrected burst minus the `nm` strongest intrinsic mode functions of I and of Q."""

    clock = "emd"

    sifts: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        require_int("preproc.sifts", self.sifts, 1, MAX_SIFTS)

    def decompose(self, waveforms: Array, n_modes: int) -> Array:
        return compute_emd_residual(waveforms, n_modes, self.sifts)


@register("preproc", "ewt")
@dataclass
class EwtResidual(DecompositionStage):
    """The corrected burst minus the `nm` strongest of its `bands` empirical wavelet modes."""

    clock = "ewt"

    bands: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        max_modes = max(MODE_COUNTS) if self.requires_fit else self.n_modes
        require_int("preproc.bands", self.bands, max_modes + 1, MAX_BANDS)

    def decompose(self, waveforms: Array, n_modes: int) -> Array:
        return compute_ewt_residual(waveforms, n_modes, self.bands)


@register("preproc", "svmd")
@dataclass
class SvmdResidual(DecompositionStage):
    """The corrected burst minus the modes of successive VMD, of which there are at most `nm`."""

    clock = "svmd"

    alpha: float = 2000.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("preproc.alpha", self.alpha, *ALPHA_RANGE)

    def decompose(self, waveforms: Array, n_modes: int) -> Array:
        return compute_svmd_residual(waveforms, n_modes, self.alpha)
