"""The record that describes a packet from detection to output."""

from dataclasses import dataclass
from datetime import UTC, datetime
from math import isfinite, nan
from typing import Any

import numpy as np

from chirpmark.io.burst_file import ADDRESS_FLAG, BURST_DTYPE

_ROW_FIELDS = set(BURST_DTYPE.names or ()) - {"recording", "first_sample", "n_symbols", "flags"}


@dataclass(frozen=True, slots=True)
class PacketMetadata:
    """The origin and the measured parameters of a packet or of a stored burst.

    An unknown number is NaN, or 0 for an integer. A burst that was stored without metadata has
    only `file` and `burst`, and one that was passed as an array has neither.

    Attributes
    ----------
    file : str or None
        The input's path as the user typed it.
    burst : int or None
        The row index in a file of several bursts.
    start_sample : float
        The fractional index of the first up-chirp in the recording.
    offset_hz : float
        The carrier frequency relative to the recording's center frequency.
    cfo_hz : float
        The carrier frequency offset from `channel_hz`, or `offset_hz` if the channel is unknown.
    snr_db : float
        The SNR within the bandwidth.
    center_hz : float
        The receiver's center frequency at `start_sample`.
    time_s : float
        The Unix time of `start_sample`.
    """

    file: str | None = None
    burst: int | None = None
    start_sample: float = nan
    sf: int = 0
    bandwidth_hz: float = nan
    offset_hz: float = nan
    cfo_hz: float = nan
    channel_hz: float = nan
    snr_db: float = nan
    time_s: float = nan
    n_upchirps: int = 0
    flags: tuple[str, ...] = ()
    center_hz: float = nan

    @classmethod
    def from_row(cls, row: Any, file: str, burst: int) -> PacketMetadata:
        """Create the record of a `BURST_DTYPE` row."""
        flags = tuple(row["flags"].decode(errors="replace").replace(ADDRESS_FLAG, "").split())
        return cls(file, burst, flags=flags, **{name: row[name].item() for name in _ROW_FIELDS})

    def to_row(self, n_symbols: int, *extra_flags: str) -> Any:
        """Return a `BURST_DTYPE` row, with `recording` and `first_sample` set to 0."""
        row: Any = np.zeros(1, BURST_DTYPE)[0]
        for name in _ROW_FIELDS:
            row[name] = getattr(self, name)
        row["n_symbols"], row["flags"] = n_symbols, " ".join(self.flags + extra_flags).encode()
        return row

    def to_dict(self, *, detailed: bool = False) -> dict[str, Any]:
        """Return the known fields, rounded for JSON. `detailed` adds the keys of `inspect`."""
        values: dict[str, Any] = {"file": self.file}
        if self.sf:
            has_time = 0 <= self.time_s < 1e11
            time = datetime.fromtimestamp(self.time_s, UTC) if has_time else None
            values |= {
                "start_sample": round(self.start_sample, 2),
                "sf": self.sf,
                "bandwidth_hz": self.bandwidth_hz,
                "snr_db": round(self.snr_db, 1),
                "cfo_hz": round(self.cfo_hz, 1),
                "channel_hz": self.channel_hz if isfinite(self.channel_hz) else None,
                "time": time and time.isoformat(timespec="milliseconds"),
                "flags": list(self.flags),
            }
        if detailed:
            values |= {"offset_hz": round(self.offset_hz, 1), "n_upchirps": self.n_upchirps}
        values["burst"] = self.burst
        return {key: value for key, value in values.items() if value is not None}
