"""The public interface of a trained model."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.types import Batch
from chirpmark.core.validation import require_choice
from chirpmark.extraction.cfo_clusters import CfoRange
from chirpmark.inference import enrollment
from chirpmark.inference.bundle_format import read_bundle, write_bundle
from chirpmark.inference.classifier import Classifier
from chirpmark.inference.preparation import (
    AnyPath,
    BurstInput,
    join_inputs,
)
from chirpmark.inference.serialization import pack_classifier, unpack_classifier


class Bundle(Classifier):
    """A trained model, as `load_model` returns it. Immutable.

    Attributes
    ----------
    devices : list of str
        The enrolled labels, in class-index order.
    radio : Radio
        The LoRa settings, sample rate and symbols of the bursts that it classifies.
    false_alarm, false_accept : float
        The default false rejection rate and false acceptance rate.
    """

    def identify(
        self,
        bursts: BurstInput,
        *,
        false_alarm: float | None = None,
        false_accept: float | None = None,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """Classify each burst, and decide whether it is from an enrolled device.

        Parameters
        ----------
        bursts : complex array, Batch, path or list of paths
            An array has shape (burst, sample) or (sample,), and matches `radio`. A path names a
            recording, a burst file or a directory of them.
        false_alarm : float, optional
            The fraction of enrolled devices' bursts that may be rejected.
        false_accept : float, optional
            The fraction of unknown devices' bursts that may be accepted.
        **options
            Metadata that the files lack: `format`, `sample_rate_hz`, `center_hz`, `sf`,
            `bandwidth_hz` and `channels_hz`.

        Returns
        -------
        list of dict
            Each burst's metadata; the best-matching `device` and the `distance`, or None if it
            can't be classified; `decision`, which is "accept", "inconclusive" or "reject"; `known`,
            which is True, None or False to match; and the `reason` for an inconclusive decision.
        """
        rule = self.create_decision_rule(false_alarm, false_accept)
        predictions = self.iter_predictions(self.prepare_bursts(bursts, **options), rule)
        with self.limit_threads():
            return [burst.to_dict() | prediction.to_dict() for burst, prediction in predictions]

    def embed(self, bursts: BurstInput, **options: Any) -> Array:
        """Return the model's float32 embeddings, (burst, dimension), of bursts as for `identify`.

        The row of a burst that can't be classified is NaN.
        """
        zeros = np.zeros((1, *self.model.input_shape), np.float32)
        return self._stack_outputs(
            bursts, options, "embeddings", self.model.predict_arrays(zeros)[0]
        )

    def predict_proba(self, bursts: BurstInput, **options: Any) -> Array:
        """Return closed-set probabilities, (burst, device), of bursts as for `identify`.

        The columns follow `devices`. A row sums to 1 even for an unknown device, and is NaN for a
        burst that can't be classified.
        """
        scores = self._stack_outputs(bursts, options, "scores", np.empty((1, len(self.devices))))
        return np.exp(scores) if self.use_head else self.gallery.compute_probabilities(scores)

    def enroll(
        self,
        bursts: BurstInput,
        label: str,
        *,
        offsets: str | Sequence[float] | None = None,
        force: bool = False,
        **options: Any,
    ) -> Bundle:
        """Return a new bundle with `label` enrolled from `bursts`, without training.

        Parameters
        ----------
        bursts, **options
            As for `identify`.
        label : str
            A new label, or an enrolled one to add bursts to.
        offsets : (low_hz, high_hz) or "all", optional
            Use only the bursts with a CFO in this range. By default they must form one cluster.
        force : bool, default=False
            Enroll even if the bursts contradict `label`: they match another enrolled device, do not
            match `label` or each other, or `label` differs from an enrolled one only in case.
        """
        if offsets != "all" and offsets is not None and np.shape(offsets) != (2,):
            raise ChirpmarkError(f'offsets must be "all" or (low_hz, high_hz); got {offsets!r}.')
        cfo_range = CfoRange() if offsets == "all" else offsets and CfoRange(*map(float, offsets))
        prepared = self.prepare_bursts(bursts, **options)
        return enrollment.enroll_bursts(self, prepared, label, cfo_range or None, force=force)[0]

    def remove_devices(self, labels: str | Sequence[str]) -> Bundle:
        """Return a new bundle without `labels`. Its gallery classifies, in place of the head."""
        labels = [labels] if isinstance(labels, str) else list(labels)
        removed = [self._get_device_index(label) for label in labels]
        if not len(indices := np.setdiff1d(np.arange(len(self.devices)), removed)):
            raise ChirpmarkError("A model needs at least one device. Enroll another one first.")
        if not removed:
            return self
        gallery = self.gallery.select_devices(indices)
        calibration = self.calibration and self.calibration.select_devices(indices)
        return replace(
            self, gallery=gallery, calibration=calibration, use_head=False, validation={}
        )

    def rename_device(self, label: str, new_label: str) -> Bundle:
        """Return a new bundle in which the device `label` is called `new_label`."""
        index, new_label = self._get_device_index(label), enrollment.normalize_label(new_label)
        gallery = copy.copy(self.gallery)
        gallery.devices = [*self.devices[:index], *self.devices[index + 1 :]]
        if new_label.strip().casefold() in {name.strip().casefold() for name in gallery.devices}:
            raise ChirpmarkError(f"new_label={new_label!r} is already enrolled.")
        gallery.devices.insert(index, new_label)
        return replace(self, gallery=gallery)

    def save(self, directory: AnyPath) -> None:
        """Write the bundle to a new or empty directory."""
        write_bundle(Path(directory), *pack_classifier(self))

    def enroll_batch(self, batch: Batch, label: str) -> Bundle:
        """`enroll` for preprocessed bursts, without any check of `label`."""
        return enrollment.enroll_batch(self, batch, label)

    def _get_device_index(self, label: str) -> int:
        require_choice("The device", label := enrollment.normalize_label(label), *self.devices)
        return self.devices.index(label)

    def _stack_outputs(
        self, bursts: BurstInput, options: dict[str, Any], name: str, example: Array
    ) -> Array:
        with self.limit_threads():
            prepared = list(self.prepare_bursts(bursts, **options))
        rows = [row for row, burst in enumerate(prepared) if burst.inputs]
        stacked = np.full((len(prepared), example.shape[1]), np.nan, example.dtype)
        if rows:
            chunks = self.iter_outputs(join_inputs(prepared).data)
            stacked[rows] = np.vstack([getattr(outputs, name) for outputs in chunks])
        return stacked


def load_model(directory: AnyPath) -> Bundle:
    """Load a bundle. No code in it is ever executed.

    Parameters
    ----------
    directory : path
        A run's `model` directory, or the run directory itself.

    Returns
    -------
    Bundle
    """
    try:
        return unpack_classifier(Bundle, *read_bundle(Path(directory)))
    except OSError:
        raise
    except Exception as error:
        cause = error if isinstance(error, ChirpmarkError) else repr(error)
        raise ChirpmarkError(f"Can't load the model '{directory}': {cause}") from None
