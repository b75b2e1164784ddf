"""Tracking of each transmitter's carrier frequency across channels, and of the receiver's drift.

Carrier frequencies in a track have the receiver's drift removed. Channels lie on a raster, so after
a hop the carrier is compared modulo that raster, and no channel plan is needed.
"""

import math
from dataclasses import dataclass, field, replace

from chirpmark.monitor.measurement import Measurement

LONG_GAP_S = 86_400.0
"""The time that is assumed to have passed where the true gap is unknown."""

MAX_Z_SCORE = 4.5
SMALL_STEP_HZ = 200.0
"""A crystal, or its temperature compensation, may step by up to this much."""

_MAX_REORDERING_S = 60.0
_JITTER_HZ = 2.5
_RANDOM_WALK_HZ2_PER_S = 1.0
_MAX_DRIFT_HZ = 4000.0
_INITIAL_DRIFT_HZ_PER_S, _MIN_DRIFT_HZ_PER_S = 1.0, 0.05
_AVERAGING_GAIN = 0.1
# Another channel has another synthesizer rounding error, another spreading factor heats the crystal
# differently, and the crystal error scales with the channel's frequency.
_RETUNING_HZ, _CRYSTAL_ERROR = 30.0, 30e-6
# LoRaWAN's uplink channels are multiples of 100 kHz apart, except in IN865.
_RASTER_HZ, _FINE_RASTER_HZ = 100e3, 2.5e3

# Consecutive packets after which a small or a large step is relearned.
_SMALL_STEP_PACKETS, _LARGE_STEP_PACKETS = 3, 8
_CONTESTED_FACTOR = 16
_FORMER_TRACK_INTERVALS = 100

_RECEIVER_HZ2_PER_S, _MAX_RECEIVER_GAIN = 10.0, 0.2
_RECEIVER_STEP_ADDRESSES, _RECEIVER_STEP_WINDOW_S = 3, 3600.0


def get_elapsed_s(earlier_s: float, time_s: float) -> float:
    """Return the time since `earlier_s`. A clock that went back by much implies a long gap."""
    return abs(time_s - earlier_s) if time_s > earlier_s - _MAX_REORDERING_S else LONG_GAP_S


@dataclass(frozen=True)
class CfoComparison:
    """A carrier's error from a track's prediction, its expected variance, and the channel hop."""

    error_hz: float
    variance_hz2: float
    hop_hz: float

    @property
    def z_score(self) -> float:
        return abs(self.error_hz) / math.sqrt(self.variance_hz2)

    @property
    def is_consistent(self) -> bool:
        return self.z_score <= MAX_Z_SCORE


@dataclass(frozen=True)
class CfoTrack:
    """The last accepted packet's carrier, and the RMS rate at which it has been drifting."""

    time_s: float
    carrier_hz: float
    channel_hz: float
    variance_hz2: float
    sf: int
    drift_hz_per_s: float = _INITIAL_DRIFT_HZ_PER_S
    packet_count: int = 1

    def compare_carrier(
        self, packet: Measurement, time_s: float, raster_hz: float
    ) -> CfoComparison:
        change_hz = packet.carrier_hz - self.carrier_hz
        is_hop = abs(change_hz) > packet.bandwidth_hz / 2
        hop_hz = is_hop * round(change_hz / raster_hz) * raster_hz
        elapsed_s = get_elapsed_s(self.time_s, time_s)
        drift_hz2 = (self.drift_hz_per_s * elapsed_s) ** 2 + _RANDOM_WALK_HZ2_PER_S * elapsed_s
        variance_hz2 = self._compute_noise_hz2(packet, hop_hz) + min(drift_hz2, _MAX_DRIFT_HZ**2)
        return CfoComparison(change_hz - hop_hz, variance_hz2, hop_hz)

    def add_packet(self, packet: Measurement, time_s: float, comparison: CfoComparison) -> CfoTrack:
        """Return the track after `packet`."""
        excess_hz2 = comparison.error_hz**2 - self._compute_noise_hz2(packet, comparison.hop_hz)
        rate2 = max(excess_hz2, 0) / max(get_elapsed_s(self.time_s, time_s), 1) ** 2
        gain = max(1 / (self.packet_count + 1), _AVERAGING_GAIN)
        rate = math.sqrt((1 - gain) * self.drift_hz_per_s**2 + gain * rate2)
        return CfoTrack(
            time_s=time_s,
            carrier_hz=packet.carrier_hz,
            channel_hz=self.channel_hz + comparison.hop_hz,
            variance_hz2=packet.carrier_variance_hz2,
            sf=packet.sf,
            drift_hz_per_s=max(rate, _MIN_DRIFT_HZ_PER_S),
            packet_count=self.packet_count + 1,
        )

    def _compute_noise_hz2(self, packet: Measurement, hop_hz: float) -> float:
        noise_hz2 = 2 * _JITTER_HZ**2 + self.variance_hz2 + packet.carrier_variance_hz2
        is_retuned = hop_hz != 0 or packet.sf != self.sf
        return noise_hz2 + is_retuned * _RETUNING_HZ**2 + (_CRYSTAL_ERROR * hop_hz) ** 2


@dataclass
class CfoTracker:
    """One address's carrier frequency.

    Attributes
    ----------
    current : CfoTrack
        Follows every consistent packet, including those too weak to match.
    confirmed : CfoTrack
        As of the last matching packet, so that weak packets cannot lock the transmitter out.
    candidate : CfoTrack or None
        Consecutive packets at another frequency, which may be a lasting step.
    former : CfoTrack or None
        From before a relearned step. It is restored if it is heard again.
    is_contested : bool
        Whether two frequencies have alternated, so that a step needs many more packets.
    raster_hz : float
    interval_s : float
        The mean time between consistent packets.
    """

    current: CfoTrack
    confirmed: CfoTrack
    candidate: CfoTrack | None = None
    former: CfoTrack | None = None
    is_contested: bool = False
    raster_hz: float = _RASTER_HZ
    interval_s: float = 0.0

    @classmethod
    def from_measurement(cls, packet: Measurement, time_s: float) -> CfoTracker:
        """Start a tracker at an address's first packet."""
        channel_hz = round(packet.carrier_hz / _RASTER_HZ) * _RASTER_HZ
        track = CfoTrack(
            time_s, packet.carrier_hz, channel_hz, packet.carrier_variance_hz2, packet.sf
        )
        return cls(track, track)

    def compare_carrier(self, packet: Measurement, time_s: float) -> CfoComparison:
        return self.current.compare_carrier(packet, time_s, self.raster_hz)

    def learn_raster(self, packet: Measurement, time_s: float) -> None:
        """Switch to the fine raster if a trusted packet hopped off the usual one, as in IN865."""
        comparison = self.compare_carrier(packet, time_s)
        if comparison.hop_hz and abs(comparison.error_hz) > _FINE_RASTER_HZ / 2:
            self.raster_hz = _FINE_RASTER_HZ

    def restore_track(self, packet: Measurement, time_s: float) -> None:
        """Return to the confirmed or the former track, if `packet` is consistent with it."""
        max_age_s = _FORMER_TRACK_INTERVALS * self.interval_s
        if self.former and get_elapsed_s(self.former.time_s, time_s) > max_age_s:
            self.former = None
        for track in filter(None, (self.confirmed, self.former)):
            if track.compare_carrier(packet, time_s, self.raster_hz).is_consistent:
                self.current, self.former, self.is_contested = track, None, True
                return

    def accept_packet(self, packet: Measurement, time_s: float, *, is_confirmed: bool) -> None:
        gain = max(1 / self.current.packet_count, _AVERAGING_GAIN)
        self.interval_s += gain * (get_elapsed_s(self.current.time_s, time_s) - self.interval_s)
        self.current = self.current.add_packet(packet, time_s, self.compare_carrier(packet, time_s))
        if is_confirmed:
            self.confirmed = self.current
        self.is_contested |= bool(self.candidate and self.candidate.packet_count > 1)
        self.candidate = None

    def follow_step(self, packet: Measurement, time_s: float) -> bool:
        """Count an inconsistent packet toward a lasting step. Return whether that was relearned."""
        step = self.compare_carrier(packet, time_s)
        track = self.candidate or self.current
        comparison = track.compare_carrier(packet, time_s, self.raster_hz)
        if self.candidate and comparison.is_consistent:
            self.candidate = self.candidate.add_packet(packet, time_s, comparison)
        else:
            moved = self.current.add_packet(packet, time_s, replace(step, error_hz=0.0))
            self.candidate = replace(moved, packet_count=1)
        count = _SMALL_STEP_PACKETS if abs(step.error_hz) < SMALL_STEP_HZ else _LARGE_STEP_PACKETS
        count *= _CONTESTED_FACTOR if self.is_contested else 1
        silence_s = get_elapsed_s(self.current.time_s, time_s)
        if self.candidate.packet_count < count or silence_s < (count - 0.5) * self.interval_s:
            return False
        self.former, self.current = self.current, self.candidate
        self.candidate, self.is_contested = None, False
        return True


@dataclass
class ReceiverDrift:
    """The frequency drift that all addresses share.

    Attributes
    ----------
    offset_hz : float
        Subtracted from every measured carrier.
    time_s : float
        Of the last update.
    address : str or None
        Of the last update.
    step_votes : list of (address, time_s, error_hz, variance_hz2)
        The latest inconsistent carriers, of different addresses.
    """

    offset_hz: float = 0.0
    time_s: float = 0.0
    address: str | None = None
    step_votes: list[tuple[str, float, float, float]] = field(default_factory=list)

    def update_offset(self, address: str, time_s: float, comparison: CfoComparison) -> None:
        """Attribute a fraction of a consistent packet's error to the receiver."""
        if self.address not in (None, address):
            variance_hz2 = _RECEIVER_HZ2_PER_S * abs(time_s - self.time_s)
            gain = min(variance_hz2 / comparison.variance_hz2, _MAX_RECEIVER_GAIN)
            self.offset_hz += gain * comparison.error_hz
        self.time_s, self.address = time_s, address
        # This packet refutes the steps that it would have shown.
        self.step_votes = [
            vote
            for vote in self.step_votes
            if replace(comparison, error_hz=vote[2] - comparison.error_hz).is_consistent
        ]

    def vote_for_step(self, address: str, time_s: float, comparison: CfoComparison) -> None:
        """Shift `offset_hz` if several addresses in a row show the same inconsistent error."""
        error_hz, variance_hz2 = comparison.error_hz, comparison.variance_hz2
        self.step_votes = [
            (voter, vote_s, vote_hz, vote_hz2)
            for voter, vote_s, vote_hz, vote_hz2 in self.step_votes
            if voter != address
            and abs(time_s - vote_s) < _RECEIVER_STEP_WINDOW_S
            and CfoComparison(vote_hz - error_hz, vote_hz2 + variance_hz2, 0.0).is_consistent
        ]
        self.step_votes.append((address, time_s, error_hz, variance_hz2))
        if len(self.step_votes) >= _RECEIVER_STEP_ADDRESSES:
            self.offset_hz += sum(vote[2] for vote in self.step_votes) / len(self.step_votes)
            self.step_votes = []
