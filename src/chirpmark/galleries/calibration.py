"""The held-out distances from which a bundle's open-set thresholds are computed."""

from dataclasses import dataclass, replace

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.galleries.base import Gallery

_MAX_IMPOSTOR_GROUPS = 32
_DEVICE_FIELDS = "burst_counts", "acceptance_scales", "cfo_hz"


@dataclass(frozen=True)
class Calibration:
    """Distances of validation bursts and their noisy copies. The names are in the bundle format.

    Attributes
    ----------
    snr_db, genuine, impostor : ndarray, shape (burst,)
        Each burst's SNR, and its distance from the gallery with and without its own device.
    shifted_snr_db, shifted : ndarray, shape (shifted burst,)
        SNR and distance of the copies that also passed through a multipath channel. May be empty.
    device_count : ndarray, shape ()
        The devices in the gallery at calibration.
    burst_counts : ndarray, shape (device,)
        The distinct bursts that each device is enrolled from.
    acceptance_scales : ndarray, shape (device,)
        Multiplies the acceptance threshold: 1 for a calibrated device, and at most 1 for another.
    cfo_hz : ndarray, shape (device,)
        Each device's median CFO, or NaN. Only the checks of enrollment use it.
    """

    snr_db: Array
    genuine: Array
    impostor: Array
    shifted_snr_db: Array
    shifted: Array
    device_count: Array
    burst_counts: Array
    acceptance_scales: Array
    cfo_hz: Array

    def select_devices(self, indices: Array) -> Calibration:
        return replace(self, **{name: getattr(self, name)[indices] for name in _DEVICE_FIELDS})

    def add_bursts(self, index: int, count: int, scale: float, cfo_hz: float) -> Calibration:
        """Record an enrollment. A device keeps its first CFO, and its highest acceptance scale."""
        padding = 0, int(index == len(self.burst_counts))
        arrays = {name: np.pad(getattr(self, name), padding) for name in _DEVICE_FIELDS}
        arrays["burst_counts"][index] += count
        arrays["acceptance_scales"][index] = max(scale, arrays["acceptance_scales"][index])
        if padding[1] or np.isnan(arrays["cfo_hz"][index]):
            arrays["cfo_hz"][index] = cfo_hz
        return replace(self, **arrays)


def compute_impostor_distances(gallery: Gallery, features: Array, class_indices: Array) -> Array:
    """Return each burst's distance from the gallery without its own device.

    Beyond 32 devices, they are left out in 32 groups, which bounds the cost.
    """
    groups = np.arange(len(gallery.devices)) % _MAX_IMPOSTOR_GROUPS
    distances = np.empty(len(features))
    for group in np.unique(groups[class_indices]):
        rows = np.flatnonzero(groups[class_indices] == group)
        others = np.flatnonzero(groups != group)
        distances[rows] = gallery.estimate_unknown_distances(features[rows], others)
    return distances
