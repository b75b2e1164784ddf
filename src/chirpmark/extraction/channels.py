"""The channel from which a packet's carrier frequency offset (CFO) is measured."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isnan, nan

import numpy as np

from chirpmark.core.arrays import Array, group_rows_by_label
from chirpmark.core.errors import ChirpmarkError
from chirpmark.extraction.cfo_clusters import RASTER_HZ
from chirpmark.io.read_options import ExtractionSettings
from chirpmark.io.recordings import Recording

_MAX_CFO_HZ = 50e3  # 50 ppm at 1 GHz.
_MAX_RELATIVE_CHANNEL_HZ = 125e6  # Half of the highest sample rate.
_MIN_CHANNEL_SPACING_HZ = 80e3
_PRIOR_WEIGHT = 1e-7


@dataclass(frozen=True)
class ChannelMap:
    """Converts a carrier's offset from the receiver's center frequency to a CFO.

    Parameters
    ----------
    channels_hz : sequence of float
        The user's channels, which restrict the search. An unknown `center_hz` is NaN.
    nyquist_hz : float
        A channel of smaller magnitude is an offset from the center frequency.
    trained : ExtractionSettings
        A model's reference, which applies without `channels_hz` and restricts nothing.
    """

    channels_hz: Sequence[float] = ()
    nyquist_hz: float = _MAX_RELATIVE_CHANNEL_HZ
    trained: ExtractionSettings = field(default_factory=ExtractionSettings)

    @property
    def has_reference(self) -> bool:
        return bool(self.channels_hz or self.trained.channels_hz or self.trained.center_hz)

    def list_offsets(self, center_hz: float) -> dict[float, float]:
        """Return the user's channels that lie in the band, keyed by offset from `center_hz`."""
        center_hz = self._resolve_center(center_hz)
        offsets = {}
        for channel_hz in self.channels_hz:
            if abs(channel_hz - center_hz) < self.nyquist_hz:
                offsets[channel_hz - center_hz] = channel_hz
            elif abs(channel_hz) < self.nyquist_hz:
                offsets[channel_hz] = channel_hz
        return offsets

    def locate_carrier(self, offset_hz: float, center_hz: float) -> tuple[float, float]:
        """Return the CFO of a carrier at `offset_hz`, and its channel or NaN."""
        channels = self.list_offsets(center_hz)
        if not self.channels_hz:
            center_hz = self._resolve_center(center_hz)
            shift_hz = center_hz - self.trained.center_hz if self.trained.center_hz else 0.0
            if not (channels := self._list_trained_offsets(center_hz, shift_hz)):
                return offset_hz + shift_hz, nan
        nearest_hz = min(channels, key=lambda hz: abs(hz - offset_hz), default=0.0)
        return offset_hz - nearest_hz, channels.get(nearest_hz, nan)

    def is_searched(self, offset_hz: float, center_hz: float, bandwidth_hz: float) -> bool:
        """Whether a carrier is on one of the user's channels, or there are none."""
        max_distance_hz = max(bandwidth_hz / 2, _MAX_CFO_HZ)
        offsets_hz = self.list_offsets(center_hz)
        return not self.channels_hz or any(
            abs(offset_hz - hz) <= max_distance_hz for hz in offsets_hz
        )

    def check_recording(self, recording: Recording) -> tuple[list[float], list[str]]:
        """Return the offsets to search, over all captures, and warnings about other channels."""
        if not self.channels_hz:
            return [], []
        captures = map(recording.find_capture, [0, *(c.start_sample for c in recording.captures)])
        centers_hz = {nan if c.center_hz is None else c.center_hz for c in captures}
        offsets = [self.list_offsets(center_hz) for center_hz in centers_hz]
        covered = {channel_hz for channels in offsets for channel_hz in channels.values()}
        searched_hz = sorted({offset_hz for channels in offsets for offset_hz in channels})
        if not (missing := [f"{hz / 1e6:.9g}" for hz in self.channels_hz if hz not in covered]):
            return searched_hz, []
        if not (known_hz := [hz for hz in map(self._resolve_center, centers_hz) if not isnan(hz)]):
            raise ChirpmarkError(
                f"Missing center frequency for {recording.name}, which `channels_hz` requires. "
                "Set it, such as `center_hz=868.3e6`."
            )
        low_hz, high_hz = min(known_hz) - self.nyquist_hz, max(known_hz) + self.nyquist_hz
        warning = (
            f"`channels_hz` at {', '.join(missing)} MHz are outside the recorded band, "
            f"{low_hz / 1e6:.9g} to {high_hz / 1e6:.9g} MHz."
        )
        if not covered:
            raise ChirpmarkError(f"{recording.name}: {warning} Check `center_hz`.")
        return searched_hz, [warning]

    def _resolve_center(self, center_hz: float) -> float:
        return self.trained.center_hz or nan if isnan(center_hz) else center_hz

    def _list_trained_offsets(self, center_hz: float, shift_hz: float) -> dict[float, float]:
        offsets = {}
        for channel_hz in self.trained.channels_hz or ():
            if abs(channel_hz) < _MAX_RELATIVE_CHANNEL_HZ:
                offsets[channel_hz - shift_hz] = channel_hz - shift_hz
            elif not isnan(center_hz):
                offsets[channel_hz - center_hz] = channel_hz
        return offsets


def fit_channel_plan(cfo_hz: Array, labels: Array) -> Array:
    """Estimate the channels that labeled packets hop over, from their carrier offsets alone.

    Offsets more than 50 kHz apart are on different channels. The model ``cfo = device + channel``
    is fitted by least squares to each device's median on each channel. Channels that no device
    connects are assumed to lie on the 100 kHz raster.

    Parameters
    ----------
    cfo_hz : float ndarray, shape (burst,)
    labels : str ndarray, shape (burst,)

    Returns
    -------
    float64 ndarray, shape (channel, 3)
        The lowest and highest offset on each channel, and the channel's frequency relative to the
        one nearest the center, all in Hz. Without hopping, it is one row that ends in 0.
    """
    sorted_hz = np.sort(np.asarray(cfo_hz, float))
    clusters = np.split(sorted_hz, np.flatnonzero(np.diff(sorted_hz) > _MAX_CFO_HZ) + 1)
    bounds_hz = np.array([cluster[[0, -1]] for cluster in clusters])
    middles_hz = bounds_hz.mean(axis=1)
    distances_hz = middles_hz - middles_hz[reference := np.argmin(np.abs(middles_hz))]
    prior_hz = np.round(distances_hz / RASTER_HZ) * RASTER_HZ
    prior_hz[np.abs(distances_hz) < _MIN_CHANNEL_SPACING_HZ] = 0.0

    channel = np.searchsorted(bounds_hz[:, 0], cfo_hz, side="right") - 1
    normal, target = _PRIOR_WEIGHT * np.eye(len(clusters)), np.zeros(len(clusters))
    for rows in group_rows_by_label(labels).values():
        used = np.unique(channel[rows])
        residuals_hz = [np.median(cfo_hz[rows[channel[rows] == c]]) - prior_hz[c] for c in used]
        centering = np.eye(len(used)) - 1 / len(used)  # Eliminates the device's own CFO.
        normal[np.ix_(used, used)] += centering
        target[used] += centering @ residuals_hz
    channels_hz = prior_hz + np.linalg.solve(normal, target)
    return np.column_stack([bounds_hz, channels_hz - channels_hz[reference]])


def remove_channel_offsets(cfo_hz: Array, plan: Array) -> Array:
    """Return each CFO relative to its channel in `plan`, the result of `fit_channel_plan`.

    A packet on a channel that the plan lacks is assumed to be on the raster of the nearest one.
    """
    low_hz, high_hz, channels_hz = plan.T
    distances_hz = np.maximum(low_hz - cfo_hz[:, None], cfo_hz[:, None] - high_hz)
    nearest = distances_hz.argmin(axis=1)
    steps = np.round((cfo_hz - (low_hz + high_hz)[nearest] / 2) / RASTER_HZ)
    steps[distances_hz.min(axis=1) <= 0] = 0
    return np.asarray(cfo_hz - channels_hz[nearest] - RASTER_HZ * steps)
