"""The base class of open-set classifiers over embeddings."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, softmax

from chirpmark.core import limits
from chirpmark.core.arrays import Array, group_rows_by_label, split_chunks, subsample_evenly
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.validation import require_choice, require_int, require_number

_CHUNK_VALUES = 1 << 22
_MAX_CALIBRATION_BURSTS = 10_000

type Match = tuple[NDArray[np.float64], NDArray[np.float64]]


@dataclass
class Gallery(ABC):
    """Base class of open-set classifiers over embeddings.

    Parameters
    ----------
    elsewhere : bool, default=True
        Calibrate the rejection threshold for channel shift, on validation bursts augmented with
        Rician multipath and AWGN. Subclasses with `models_channel_shift` add an analytic margin.
    margin : float, default=1.0
        Multiplier of the rejection threshold, in [0.1, 100].
    features : {"embeddings", "inputs"}, default="embeddings"
        Whether a bundle passes it the model's embeddings, or the model's flattened inputs.
    acceptance_spreads : float, default=1.5
        The most that the acceptance threshold exceeds the median of the genuine squared errors, in
        steps from that median to their 90th percentile.

    Attributes
    ----------
    devices : list of str
        Enrolled labels, in class-index order.
    state : dict of str to ndarray
        Fitted arrays. The keys are part of the bundle format.
    """

    models_channel_shift: ClassVar[bool] = False
    channel_shift_margin: ClassVar[float] = 1.0
    """How much further than simulated channels a real change of location moves a burst."""
    is_batch_invariant: ClassVar[bool] = False
    """Whether a distance is the same in any batch, to well beyond six significant digits."""

    elsewhere: bool = True
    margin: float = 1.0
    features: str = "embeddings"
    acceptance_spreads: float = 1.5
    devices: list[str] = field(default_factory=list, init=False)
    state: dict[str, Array] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        require_choice("gallery.elsewhere", self.elsewhere, True, False)
        require_number("gallery.margin", self.margin, 0.1, 100)
        require_number("gallery.acceptance_spreads", self.acceptance_spreads, 0, 1000)
        require_choice("gallery.features", self.features, "embeddings", "inputs")

    def fit(self, embeddings: Array, labels: Array) -> None:
        """Fit on (burst, dimension) embeddings, with each label's bursts in time order."""
        require_int("The number of labels", len(labels), max(1, len(embeddings)), len(embeddings))
        rows_by_label = group_rows_by_label(np.asarray(labels, str))
        require_int("The number of devices", len(rows_by_label), 1, limits.MAX_DEVICES)
        self.state = self._fit_state(embeddings, list(rows_by_label.values()))
        self.devices = list(rows_by_label)

    def calibrate(self, embeddings: Array, labels: Array) -> None:
        """Store the distances of enrolled devices' bursts that were held out of `fit`."""
        rows = np.flatnonzero(np.isin(labels, self.devices))
        if not len(rows):
            raise ChirpmarkError("Calibration failed: no validation burst has an enrolled label.")
        chunks = split_rows(subsample_evenly(rows, _MAX_CALIBRATION_BURSTS), embeddings.shape[1])
        distances = [self.match_embeddings(embeddings[chunk])[1] for chunk in chunks]
        self.state["calibration"] = np.sort(np.concatenate(distances))

    def compute_threshold(self, false_alarm: float) -> float:
        """Return the rejection threshold of the bursts given to `calibrate`, whatever their SNR."""
        require_number("false_alarm", false_alarm, 1e-9, 1 - 1e-9)
        quantile = compute_tail_quantile(self.state["calibration"], false_alarm)
        return float(self.add_margin(quantile, false_alarm))

    def add_margin(self, quantiles: Array, false_alarm: float, scale: Array | float = 1.0) -> Array:
        """Turn quantiles of genuine distances into rejection thresholds, widened by `scale`."""
        return self.margin * quantiles * scale

    def compute_acceptance_limits(self, genuine: Array) -> Array:
        """Return the highest acceptance thresholds, given (node, burst) genuine squared errors."""
        median, upper = np.quantile(genuine, [0.5, 0.9], axis=1)
        return np.asarray(median + self.acceptance_spreads * (upper - median))

    def convert_to_squared_errors(self, distances: Array) -> Array:
        """Map distances to a scale that is quadratic in a burst's offset from a device's mean."""
        return distances**2

    def convert_to_distances(self, squared_errors: Array) -> Array:
        """The inverse of `convert_to_squared_errors`."""
        return np.asarray(np.sqrt(squared_errors))

    def compute_probabilities(self, scores: Array) -> Array:
        """Turn (burst, device) scores into probabilities, with equal priors."""
        return np.asarray(softmax(scores, axis=1))

    def select_devices(self, indices: Array) -> Self:
        """Return a gallery of the devices at ascending `indices`, with the same metric."""
        selected = copy.copy(self)
        selected.state = self.state | self._select_state(indices)
        selected.devices = [self.devices[index] for index in indices]
        return selected

    def estimate_unknown_distances(self, embeddings: Array, indices: Array) -> Array:
        """Return other devices' distances, had only the devices at `indices` been fitted."""
        return self.select_devices(indices).match_embeddings(embeddings)[1]

    def enroll(self, embeddings: Array, label: str) -> None:
        """Add a device, or more bursts of an enrolled one. The threshold is unchanged."""
        require_int("The number of enrollment bursts", len(embeddings), 1, limits.MAX_BURSTS)
        devices = self.devices if label in self.devices else [*self.devices, str(label)]
        require_int("The number of devices", len(devices), 1, limits.MAX_DEVICES)
        self.state = self.state | self._enroll_device(embeddings, devices.index(label))
        self.devices = devices

    def match_embeddings(self, embeddings: Array) -> Match:
        """Score (burst, dimension) embeddings against every device.

        Returns
        -------
        scores : ndarray, shape (burst, device)
            Higher is more likely. The scores of several packets may be summed.
        distances : ndarray, shape (burst,)
            Distance to the nearest device.
        """
        scores = np.empty((len(embeddings), len(self.devices)))
        distances = np.empty(len(embeddings))
        row_size = max(embeddings.shape[1], 100 * len(self.devices))
        for rows in split_rows(np.arange(len(embeddings)), row_size):
            scores[rows], distances[rows] = self._match_chunk(load_embeddings(embeddings, rows))
        return scores, distances

    @abstractmethod
    def _fit_state(self, embeddings: Array, device_rows: list[Array]) -> dict[str, Array]:
        """Return the state, given the row indices of each device."""

    @abstractmethod
    def _enroll_device(self, embeddings: Array, index: int) -> dict[str, Array]:
        """Return the state entries that change. A new device has `index == len(self.devices)`."""

    @abstractmethod
    def _select_state(self, indices: Array) -> dict[str, Array]:
        """Return the state entries that depend on the devices, for those at `indices`."""

    @abstractmethod
    def _match_chunk(self, embeddings: Array) -> Match:
        """`match_embeddings` for one chunk that is in memory."""


def compute_tail_quantile(distances: Array, probability: float) -> Array:
    """Return the distance that is exceeded with `probability`, along the last axis.

    It is the larger of the empirical quantile and that of a fitted log-normal distribution, which
    extrapolates to probabilities that the sample is too small to resolve.
    """
    logs = np.log(distances.clip(1e-12))
    fitted = logs.mean(axis=-1) - logs.std(axis=-1) * ndtri(probability)
    return np.asarray(np.exp(np.maximum(fitted, np.quantile(logs, 1 - probability, axis=-1))))


def split_rows(rows: Array, row_size: int) -> list[Array]:
    """Split row indices into chunks that fit in memory, at `row_size` values a row."""
    return split_chunks(rows, max(1, _CHUNK_VALUES // row_size))


def load_embeddings(embeddings: Array, rows: Array) -> NDArray[np.float32]:
    """Return a float32 copy of `embeddings[rows]`, which must be finite."""
    loaded = np.asarray(embeddings[rows], np.float32)
    if not np.isfinite(loaded).all():
        raise ChirpmarkError(
            "An embedding is not finite. If training diverged, lower model.fit.lr."
        )
    return loaded
