"""A verifier's results, and its state as numeric arrays."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.monitor.cfo_tracker import CfoTrack, CfoTracker, ReceiverDrift
from chirpmark.monitor.step_filter import StepFilter

type Arrays = dict[str, Array]
type Status = Literal["learning", "match", "mismatch", "inconclusive"]

ALERT_THRESHOLD = 10.0

_TRACK_NAMES = "current", "confirmed", "candidate", "former"


@dataclass(frozen=True)
class Verification:
    """The result for one packet.

    Attributes
    ----------
    status : {"learning", "match", "mismatch", "inconclusive"}
        From this packet alone.
    alert : bool
        Whether the address's recent packets together indicate another transmitter.
    distance : float or None
        The RMS error from the profile, in standard deviations: about 1 or less for a genuine
        packet. None while learning, and for a packet that cannot be compared.
    reason : str
    cfo_hz, channel_hz : float or None
        The carrier without the receiver's drift, as an offset from a channel. The address's first
        channel is taken to be the nearest multiple of 100 kHz.
    frame_counter_status : {"repeated", "receding"} or None
        It affects neither `status` nor `alert`, since retransmissions and restarts cause both.
    """

    status: Status
    alert: bool
    distance: float | None
    reason: str
    cfo_hz: float | None = None
    channel_hz: float | None = None
    frame_counter_status: str | None = None


@dataclass
class Profile:
    """The state of one address.

    Attributes
    ----------
    bandwidth_hz : float
    step : StepFilter
    cfo : CfoTracker
    first_time_s, last_time_s : float
    packet_count : int
        Measured packets of any status.
    is_learned : bool
    evidence : float
        A cumulative sum of log-likelihood ratios for another transmitter, in nats.
    frame_counter : int or None
    """

    bandwidth_hz: float
    step: StepFilter
    cfo: CfoTracker
    first_time_s: float
    last_time_s: float
    packet_count: int = 1
    is_learned: bool = False
    evidence: float = 0.0
    frame_counter: int | None = None

    @property
    def alert(self) -> bool:
        return self.evidence >= ALERT_THRESHOLD

    def to_arrays(self) -> Arrays:
        """Return the state, and `cfo_hz` for display. The names are part of the file format."""
        arrays = _get_arrays(self) | _get_arrays(self.step, "step/") | _get_arrays(self.cfo, "cfo/")
        for name in _TRACK_NAMES:
            if track := getattr(self.cfo, name):
                arrays[f"cfo/{name}"] = np.array([*vars(track).values()], float)
        track = self.cfo.current
        return arrays | {"cfo_hz": np.array(track.carrier_hz - track.channel_hz)}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Profile:
        """Invert `to_arrays`."""
        values = _get_values(CfoTracker, arrays, "cfo/")
        for name in values.keys() & _TRACK_NAMES:
            pairs = zip(fields(CfoTrack), values[name].tolist(), strict=True)
            values[name] = CfoTrack(*(int(v) if item.type is int else v for item, v in pairs))
        step = StepFilter(**_get_values(StepFilter, arrays, "step/"))
        return cls(step=step, cfo=CfoTracker(**values), **_get_values(cls, arrays))


@dataclass
class SharedState:
    """The state that all addresses share. `gap_s` is the total of the gaps that were assumed."""

    drift: ReceiverDrift = field(default_factory=ReceiverDrift)
    gap_s: float = 0.0

    def to_arrays(self) -> Arrays:
        values = {"gap_s": self.gap_s, "offset_hz": self.drift.offset_hz}
        return {name: np.array(value) for name, value in values.items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> SharedState:
        """Invert `to_arrays`. No arrays give the initial state."""
        drift = ReceiverDrift(**_get_values(ReceiverDrift, arrays))
        return cls(drift, **_get_values(cls, arrays))


def _get_arrays(record: object, prefix: str = "") -> Arrays:
    """Return the numeric fields of a dataclass instance. None is omitted."""
    return {
        prefix + name: np.asarray(value)
        for name, value in vars(record).items()
        if isinstance(value, int | float | np.ndarray)
    }


def _get_values(record_type: Any, arrays: Arrays, prefix: str = "") -> dict[str, Any]:
    present = (item.name for item in fields(record_type) if prefix + item.name in arrays)
    values = {name: arrays[prefix + name] for name in present}
    return {name: value if value.ndim else value.item() for name, value in values.items()}
