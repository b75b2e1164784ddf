"""The parts of a bundle, and the steps that every use of it shares."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from chirpmark.core.arrays import Array
from chirpmark.core.types import Batch, Radio
from chirpmark.dsp.near_duplicates import SIGNATURE_LENGTH
from chirpmark.galleries.base import Gallery
from chirpmark.galleries.calibration import Calibration
from chirpmark.galleries.thresholds import compute_thresholds
from chirpmark.inference.decision import DecisionRule, Prediction
from chirpmark.inference.embedding import ModelOutputs, iter_features, iter_outputs
from chirpmark.inference.preparation import (
    BurstInput,
    PreparedBurst,
    iter_prepared_bursts,
    read_chunks,
)
from chirpmark.io.read_options import ExtractionSettings, ReadOptions
from chirpmark.models.closed_form import ClosedFormModel
from chirpmark.models.interface import AnyModel
from chirpmark.pipeline.preprocessor import Preprocessor, Stages


@dataclass(frozen=True, eq=False)
class Classifier:
    """The fitted stages, model, gallery and calibration. `Bundle` adds the public methods.

    Attributes
    ----------
    radio : Radio
        The LoRa settings, sample rate and symbols of the bursts that it classifies.
    stages : dict of str to Stage
    model : Model or ClosedFormModel
    gallery : Gallery
    use_head : bool
        Whether the model's head classifies. Otherwise the gallery does.
    false_alarm, false_accept : float
        The default false rejection rate and false acceptance rate.
    simulated : bool
        Whether it was trained on simulated devices.
    validation : dict of str to float
        Validation metrics from training. Empty once devices were enrolled or removed.
    extraction : ExtractionSettings
        How its training packets were extracted from their recordings.
    calibration : Calibration or None
        Without it, as in format 1, no burst is accepted.
    seen, seen_signatures : ndarray
        Digests and noise signatures of the training and enrollment bursts, which are never tested.
    probe : complex64 ndarray of shape (1, sample), or None
        A training burst, by which a change in a plugin's behavior is detected.
    """

    radio: Radio
    stages: Stages
    model: AnyModel
    gallery: Gallery
    use_head: bool
    false_alarm: float = 0.01
    false_accept: float = 0.01
    simulated: bool = False
    validation: dict[str, float] = field(default_factory=dict)
    extraction: ExtractionSettings = field(default_factory=ExtractionSettings)
    calibration: Calibration | None = field(default=None, repr=False)
    seen: Array = field(default_factory=lambda: np.empty(0, np.uint64), repr=False)
    seen_signatures: Array = field(
        default_factory=lambda: np.empty((0, SIGNATURE_LENGTH), np.float16), repr=False
    )
    probe: Array | None = field(default=None, repr=False)

    @property
    def devices(self) -> list[str]:
        """The enrolled labels, in class-index order."""
        return self.gallery.devices

    def limit_threads(self) -> AbstractContextManager[Any]:
        """Limit BLAS and OpenMP to one thread: between single bursts, idle threads would spin."""
        return self._thread_pools.limit(limits=1)

    def prepare_bursts(self, bursts: BurstInput, **options: Any) -> Iterator[PreparedBurst]:
        """Lazily read and preprocess `bursts`, given as for `identify`."""
        chunks = read_chunks(bursts, ReadOptions(**options), self.radio, self.extraction)
        return iter_prepared_bursts(chunks, Preprocessor(self.stages), self.radio)

    def create_decision_rule(
        self, false_alarm: float | None = None, false_accept: float | None = None
    ) -> DecisionRule:
        """Compute the thresholds for these error rates, by default the bundle's."""
        rates = (
            self.false_alarm if false_alarm is None else false_alarm,
            self.false_accept if false_accept is None else false_accept,
        )
        # Tabulating the thresholds costs more than classifying a burst.
        is_default = rates == (self.false_alarm, self.false_accept)
        return self._default_rule if is_default else self._compute_rule(*rates)

    def iter_predictions(
        self, bursts: Iterable[PreparedBurst], rule: DecisionRule
    ) -> Iterator[tuple[PreparedBurst, Prediction]]:
        """Yield each burst with its prediction, as soon as it is read."""
        for burst in bursts:
            if inputs := burst.inputs:
                yield burst, rule.predict(next(self.iter_outputs(inputs.data)), inputs.columns)[0]
            else:
                yield burst, Prediction(reason=burst.rejection_reason)

    def iter_outputs(self, inputs: Array, *, exact: bool = False) -> Iterator[ModelOutputs]:
        """Run preprocessed bursts through the model and the gallery, a chunk at a time."""
        return iter_outputs(self.model, self.gallery, inputs, use_head=self.use_head, exact=exact)

    def extract_features(self, batch: Batch) -> Array:
        """Return the (burst, dimension) gallery features of preprocessed bursts."""
        return np.vstack([*iter_features(self.model, self.gallery, batch.data)])

    def _compute_rule(self, false_alarm: float, false_accept: float) -> DecisionRule:
        if self.calibration:
            is_network = not isinstance(self.model, ClosedFormModel)
            thresholds = compute_thresholds(
                self.gallery,
                self.calibration,
                false_alarm,
                false_accept,
                has_learned_features=is_network and self.gallery.features == "embeddings",
            )
            return DecisionRule(self.devices, thresholds)
        return DecisionRule(self.devices, self.gallery.compute_threshold(false_alarm))

    @cached_property
    def _default_rule(self) -> DecisionRule:
        return self._compute_rule(self.false_alarm, self.false_accept)

    @cached_property
    def _thread_pools(self) -> ThreadpoolController:
        return ThreadpoolController()
