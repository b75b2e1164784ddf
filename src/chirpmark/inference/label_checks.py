"""Checks that the bursts to enroll are from one transmitter, and that their label is right."""

import copy
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from chirpmark.core.arrays import Array, group_rows_by_label
from chirpmark.core.errors import ChirpmarkError
from chirpmark.extraction.cfo_clusters import RASTER_HZ, find_clusters, format_clusters
from chirpmark.galleries.base import Gallery
from chirpmark.galleries.thresholds import Thresholds
from chirpmark.inference.preparation import PreparedBurst

_SAME_CFO_HZ = 25.0  # The closest two real boards measured are 56 Hz apart.
_OTHER_CFO_HZ = 1500.0  # About twice the largest step observed between days.
_MIN_GROUP_BURSTS = 3


class LabelConflictError(ChirpmarkError):
    """The bursts or the enrolled labels contradict the label to enroll."""

    def __init__(self, evidence: str) -> None:
        super().__init__(f"{evidence} Correct `label` or the input, or override with `force`.")


def require_distinct_label(label: str, devices: list[str]) -> None:
    """Raise if a new `label` differs from an enrolled one only in case or outer spaces."""
    for device in () if label in devices else devices:
        if device.strip().casefold() == label.strip().casefold():
            raise LabelConflictError(f"{label!r} differs from {device!r} only in case or spaces.")


def require_one_cfo_cluster(label: str, bursts: list[PreparedBurst]) -> None:
    """A second transmitter enrolled by mistake would be accepted from then on."""
    packets = [burst.to_dict() for burst in bursts]
    table = {name: np.array([packet[name] for packet in packets]) for name in ("cfo_hz", "snr_db")}
    table["offset_hz"] = table["cfo_hz"] + [packet.get("channel_hz", 0.0) for packet in packets]
    _, recordings = np.unique([packet.get("file", "") for packet in packets], return_inverse=True)
    if clusters := find_clusters(table, recordings):
        raise ChirpmarkError(
            f"{format_clusters(label, clusters)} Select one by `offsets={clusters[0].cfo_range}`, "
            "or keep every cluster with `offsets=all`."
        )


def compute_median_cfo_hz(cfo_hz: Array) -> float:
    """Return the median CFO of packets that may hop over the channel raster."""
    return float(cfo_hz[0] + np.median(_wrap_to_raster(cfo_hz - cfo_hz[0])))


@dataclass(frozen=True)
class EnrollmentCheck:
    """Compares the bursts to enroll with the enrolled devices, and with each other.

    Attributes
    ----------
    gallery : Gallery
    thresholds : Thresholds or float
        As for `DecisionRule`.
    device_cfo_hz : ndarray, shape (device,)
        NaN where unknown.
    features : ndarray, shape (burst, dimension)
    columns : dict of str to ndarray
        The bursts' `snr_db` and `cfo_hz`.
    """

    gallery: Gallery
    thresholds: Thresholds | float
    device_cfo_hz: Array
    features: Array
    columns: dict[str, Array]

    def require_same_device(self, label: str) -> None:
        """Raise if the bursts are from another transmitter than the enrolled device `label`."""
        index = self.gallery.devices.index(label)
        if abs(cfo_error_hz := self._compute_cfo_errors_hz()[index]) > _OTHER_CFO_HZ:
            raise LabelConflictError(
                f"The bursts' CFO is {cfo_error_hz:+,.0f} Hz from that of {label!r}, which "
                "indicates another transmitter, or another receiver."
            )
        if evidence := self._describe_mismatch(self.gallery, index, slice(None)):
            raise LabelConflictError(f"The bursts do not match {label!r}: {evidence}.")

    def require_new_device(self, accepted_labels: list[str | None], is_seen: Array) -> None:
        """Raise if the bursts are from an enrolled device.

        `accepted_labels` has the device that each burst is accepted as, or None. `is_seen` marks
        the bursts that the bundle was fitted on.
        """
        cfo_errors_hz, count = np.abs(self._compute_cfo_errors_hz()), len(self.features)
        best_index = self.gallery.match_embeddings(self.features)[0].sum(axis=0).argmax()
        for index in {int(best_index), *np.flatnonzero(cfo_errors_hz < _SAME_CFO_HZ).tolist()}:
            device = self.gallery.devices[index]
            if cfo_errors_hz[index] > _OTHER_CFO_HZ or self._describe_mismatch(
                self.gallery, index, slice(None)
            ):
                continue
            if 2 * (accepted_count := accepted_labels.count(device)) >= count:
                evidence = f"{accepted_count} of {count} are accepted as that device"
            elif 2 * is_seen.sum() >= count:
                evidence = f"{is_seen.sum()} of {count} are already in the model"
            elif cfo_errors_hz[index] < _SAME_CFO_HZ:
                evidence = (
                    f"their fingerprint matches, and their CFO to {cfo_errors_hz[index]:.0f} Hz"
                )
            else:
                continue
            raise LabelConflictError(f"The bursts are from the enrolled {device!r}: {evidence}.")

    def require_matching_directories(self, files: list[str | None]) -> None:
        """Raise if the bursts of one directory do not match those of the largest."""
        directories = np.array([str(PurePath(file or "").parent) for file in files])
        groups = sorted(group_rows_by_label(directories).items(), key=lambda item: -len(item[1]))
        (first, first_rows), *others = groups
        if not (others := [item for item in others if len(item[1]) >= _MIN_GROUP_BURSTS]):
            return
        gallery = copy.copy(self.gallery)
        gallery.enroll(self.features[first_rows], "")
        for directory, rows in others:
            if evidence := self._describe_mismatch(gallery, len(gallery.devices) - 1, rows):
                raise LabelConflictError(
                    f"The bursts in {directory!r} do not match those in {first!r}: {evidence}."
                )

    def _compute_cfo_errors_hz(self) -> Array:
        return _wrap_to_raster(compute_median_cfo_hz(self.columns["cfo_hz"]) - self.device_cfo_hz)

    def _describe_mismatch(self, gallery: Gallery, index: int, rows: Array | slice) -> str | None:
        distances = gallery.select_devices(np.array([index])).match_embeddings(self.features[rows])[
            1
        ]
        limits: Array | Thresholds | float = self.thresholds
        if isinstance(limits, Thresholds):
            limits = limits.interpolate_curve(limits.mismatch, self.columns["snr_db"][rows])
        if np.mean(distances > limits) <= 0.5:
            return None
        return (
            f"their median distance is {np.median(distances):.3g}, and one transmitter's is at "
            f"most {np.median(limits):.3g}"
        )


def _wrap_to_raster(offset_hz: Array) -> Array:
    return np.asarray((offset_hz + RASTER_HZ / 2) % RASTER_HZ - RASTER_HZ / 2)
