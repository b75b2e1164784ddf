"""The base class of preprocessing stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from chirpmark.core.arrays import Array
from chirpmark.core.types import Batch, Radio

type Step = tuple[str | None, Callable[[Batch], Batch]]
"""A part of a stage's transform, with the clock that its time is reported under."""


@dataclass
class Stage:
    """Base class of the preprocessing steps between a burst and a model.

    A subclass's dataclass fields are its YAML settings. The base class is the identity transform.

    Attributes
    ----------
    clock : str or None
        Class attribute. The stage's time is reported as the metric `time/<clock>_s`.
    state : dict of str to ndarray
        The numeric arrays that `fit` computes. The cache and the bundle store them.
    settings : dict
        The registered name and the arguments, including defaults.
    """

    clock: ClassVar[str | None] = None

    state: dict[str, Array] = field(default_factory=dict, init=False, repr=False, compare=False)
    settings: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def requires_fit(self) -> bool:
        """Whether `fit` must be called before `transform`."""
        return type(self).fit is not Stage.fit

    @property
    def has_transform(self) -> bool:
        """Whether the class overrides `transform`."""
        return type(self).transform is not Stage.transform

    @property
    def uses_downstream(self) -> bool:
        """Whether the fitted state depends on the later stages, through `fit_in_pipeline`."""
        return False

    def check_radio(self, radio: Radio) -> Radio | None:
        """Raise `ChirpmarkError` if a setting is invalid for waveforms of `radio`.

        Called before any preprocessing. Returns the output's radio if the output is known to be
        waveforms, and None otherwise.
        """
        return None if self.has_transform else radio

    def get_summary(self) -> dict[str, Any]:
        """Return JSON values that describe the fitted state, for the report."""
        return {}

    def fit(self, train: Batch) -> None:
        """Compute `state` from the training bursts. `train.data` may be larger than memory."""

    def fit_in_pipeline(self, train: Batch, downstream: Sequence[Stage]) -> None:
        """Call `fit`. An override may also use the later stages, but must not modify them."""
        self.fit(train)

    def split_steps(self) -> list[Step]:
        """Return separately timed steps whose composition is `transform`."""
        return [(self.clock, self.transform)]

    def transform(self, batch: Batch) -> Batch:
        """Return `batch.with_data(...)` for a chunk of bursts.

        May be called from several threads. Each output row must depend only on its input row, and
        `batch` must not be modified. A setting that is invalid for the data raises
        `ChirpmarkError`.
        """
        return batch


def get_original_bursts(train: Batch) -> Batch:
    """Return a view of the training bursts without their augmented copies, which follow them."""
    return train[: int((train.columns["copy"] == 0).sum())] if "copy" in train.columns else train
