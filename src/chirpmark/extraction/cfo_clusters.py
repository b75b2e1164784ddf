"""Detection of several transmitters under one label, by clustering carrier frequency offsets.

One transmitter's CFO drifts, and steps between days, but it neither jumps far nor alternates
between two values. Frequency hopping moves its carrier by multiples of the channel raster.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.io.burst_file import BurstTable

RASTER_HZ = 100e3
"""LoRaWAN's channels lie on this raster, and a crystal's error is under half of it."""

_FINE_RASTER_HZ = 12.5e3
_FINEST_RASTER_HZ = 2.5e3  # Every channel of the LoRaWAN regional parameters lies on it.
_IN865_SPACINGS_HZ = (340e3, 582.5e3, 922.5e3)
_MAX_SNR_SPREAD_DB = 3.0
_SAME_CHANNEL_HZ = 80e3
_MAX_STEP_HZ = 1500.0  # About twice the largest step observed between days.
_MAX_DRIFT_HZ = 150.0  # Three times the largest warm-up drift observed.
_JITTER_FACTOR = 10
_SMALL_SAMPLE_COUNT = 16
_CRYSTAL_TOLERANCE = 50e-6


@dataclass(frozen=True)
class CfoRange:
    """The CFOs from `low_hz` to `high_hz`, on any channel of the raster."""

    low_hz: float = -RASTER_HZ
    high_hz: float = RASTER_HZ

    def contains(self, cfo_hz: Any) -> Any:
        return (cfo_hz - self.low_hz) % RASTER_HZ <= self.high_hz - self.low_hz

    def __str__(self) -> str:
        return f"{self.low_hz:.0f}:{self.high_hz:.0f}"


@dataclass(frozen=True)
class CfoCluster:
    """The packets of one transmitter. `cfo_range` contains them and no other cluster's."""

    count: int
    median_hz: float
    snr_db: float
    cfo_range: CfoRange

    def __str__(self) -> str:
        packets = "1 packet" if self.count == 1 else f"{self.count} packets"
        return f"{packets} near {self.median_hz:+.0f} Hz at {self.snr_db:.0f} dB SNR"


def find_label_clusters(bursts: BurstTable) -> list[CfoCluster]:
    """Apply `find_clusters` to the bursts of one label.

    Offsets from different center frequencies are not comparable, so each is clustered separately.
    """
    table, center_hz = bursts.table, np.nan_to_num(bursts.get_recording_field("center_hz"))
    recording = np.unique(bursts.get_recording_field("digest"), return_inverse=True)[1]
    center_hz[np.isfinite(table["channel_hz"])] = np.inf  # These CFOs don't depend on the center.
    for tuning_hz in np.unique(center_hz):
        rows = center_hz == tuning_hz
        if clusters := find_clusters(table[rows], recording[rows]):
            return clusters
    return []


def find_clusters(table: Array | dict[str, Array], recording: Array) -> list[CfoCluster]:
    """Split packets at the gaps in their sorted CFOs that one transmitter cannot explain.

    Parameters
    ----------
    table : structured array or dict of arrays of shape (packet,)
        The columns `cfo_hz`, `offset_hz` and `snr_db`, in time order.
    recording : int ndarray, shape (packet,)
        The index of each packet's recording.

    Returns
    -------
    list of CfoCluster
        In descending order of size. Empty if there is only one cluster.
    """
    cfo_hz = _wrap_to_raster(table["cfo_hz"])
    # The crystal's error scales with the carrier frequency, so it differs between channels.
    tolerance_hz = _CRYSTAL_TOLERANCE * np.ptp(table["offset_hz"])
    # The jitter estimate is unreliable with few packets.
    jitter_factor = _JITTER_FACTOR * (1 + _SMALL_SAMPLE_COUNT / len(cfo_hz))
    min_gap_hz = max(_MAX_DRIFT_HZ, jitter_factor * _estimate_jitter_hz(cfo_hz)) + tolerance_hz
    order = np.argsort(cfo_hz)
    gaps_hz = np.diff(cfo_hz[order])

    def is_boundary(gap: int) -> bool:
        if gaps_hz[gap] > _MAX_STEP_HZ + tolerance_hz:
            return True
        is_crossing = np.diff(cfo_hz > cfo_hz[order[gap]]) & (np.diff(recording) == 0)
        return bool(np.bincount(recording[1:][is_crossing], minlength=1).max() >= 2)

    wide_gaps = np.flatnonzero(gaps_hz > min(min_gap_hz, _MAX_STEP_HZ + tolerance_hz))
    groups = np.split(order, [gap + 1 for gap in wide_gaps.tolist() if is_boundary(gap)])
    if len(groups) == 1 or _is_hopping(table, cfo_hz, groups, tolerance_hz):
        return []

    edges_hz = [(cfo_hz[low[-1]] + cfo_hz[high[0]]) / 2 for low, high in pairwise(groups)]
    clusters = []
    for rows, (low_hz, high_hz) in zip(groups, pairwise([-np.inf, *edges_hz, np.inf]), strict=True):
        # Undo the wrapping, so that the CFO is shown as measured on the most central channel.
        central_row = rows[np.argmin(np.abs(table["cfo_hz"][rows]))]
        shift_hz = round(table["cfo_hz"][central_row] - cfo_hz[central_row])
        cfo_range = CfoRange(
            shift_hz + round(max(low_hz, cfo_hz[rows[0]] - _MAX_STEP_HZ / 2)),
            shift_hz + round(min(high_hz, cfo_hz[rows[-1]] + _MAX_STEP_HZ / 2)),
        )
        median_hz = shift_hz + float(np.median(cfo_hz[rows]))
        snr_db = np.median(table["snr_db"][rows])
        clusters.append(CfoCluster(len(rows), median_hz, snr_db, cfo_range))
    return sorted(clusters, key=lambda cluster: -cluster.count)


def format_clusters(label: str, clusters: list[CfoCluster]) -> str:
    listing = "; ".join(f"{cluster} ({cluster.cfo_range})" for cluster in clusters[:8])
    return (
        f"The CFOs of {label!r} form {len(clusters)} separate clusters, which indicates more than "
        f"one transmitter: {listing}{'; ...' if clusters[8:] else '.'}"
    )


def _wrap_to_raster(cfo_hz: Array) -> Array:
    """Return offsets from the nearest raster frequency, wrapped where no cluster is split."""
    wrapped_hz = (cfo_hz + RASTER_HZ / 2) % RASTER_HZ - RASTER_HZ / 2
    sorted_hz = np.sort(wrapped_hz)
    if np.ptp(sorted_hz) < RASTER_HZ - 2 * _MAX_STEP_HZ:
        return np.asarray(wrapped_hz)
    gap_start_hz = sorted_hz[np.argmax(np.diff(sorted_hz))]
    return np.where(wrapped_hz <= gap_start_hz, wrapped_hz + RASTER_HZ, wrapped_hz)


def _estimate_jitter_hz(cfo_hz: Array) -> float:
    """Return the median distance from a packet's CFO to the nearest of the previous four."""
    steps_hz = np.full((4, len(cfo_hz)), np.inf)
    for lag, row in enumerate(steps_hz, start=1):
        row[lag:] = np.abs(cfo_hz[lag:] - cfo_hz[:-lag])
    return float(np.median(steps_hz.min(axis=0)[1:])) if len(cfo_hz) > 1 else 0.0


def _is_hopping(
    table: Array | dict[str, Array], cfo_hz: Array, groups: list[Array], tolerance_hz: float
) -> bool:
    """Whether the groups share no channel, and are better explained by an irregular channel plan.

    Two groups must be spaced as a known plan is. Three or more may be on any plan, if they have
    the same SNR: otherwise as many transmitters would each be on a channel of its own.
    """
    group = np.empty(len(cfo_hz), int)
    for index, rows in enumerate(groups):
        group[rows] = index
    order = np.argsort(offset_hz := table["offset_hz"])
    if np.any((np.diff(offset_hz[order]) < _SAME_CHANNEL_HZ) & (np.diff(group[order]) != 0)):
        return False
    steps_hz = np.diff([np.median(cfo_hz[rows]) for rows in groups])

    def is_on_raster(raster_hz: float, origin_hz: float = 0.0) -> bool:
        errors_hz = (steps_hz - origin_hz + raster_hz / 2) % raster_hz - raster_hz / 2
        return bool(np.all(np.abs(errors_hz) < 2 * _MAX_DRIFT_HZ + tolerance_hz))

    if len(groups) > 2:
        snr_spread_db = np.ptp([np.median(table["snr_db"][rows]) for rows in groups])
        return is_on_raster(_FINEST_RASTER_HZ) or bool(snr_spread_db < _MAX_SNR_SPREAD_DB)
    spacings_hz = (sign * spacing_hz for spacing_hz in _IN865_SPACINGS_HZ for sign in (-1, 1))
    return is_on_raster(_FINE_RASTER_HZ) or any(is_on_raster(RASTER_HZ, hz) for hz in spacings_hz)
