"""Recognition of packets that a burst file already contains."""

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.io.burst_file import BurstTable, RecordingInfo

# Other search options may move the estimates of a packet, but by far less than this.
_START_TOLERANCE_SAMPLES = 4096
_COMPARED_SAMPLES = 256
_MAX_RELATIVE_DIFFERENCE = 1e-4  # Below the noise of any recording.


class DuplicateIndex:
    """Matches a packet by its position in a recording with the same digest, or by its samples.

    The second rule covers a pipe, whose digest is unknown until it ends.
    """

    def __init__(self, bursts: BurstTable) -> None:
        self._bursts = bursts
        self._order = np.argsort(bursts.table["start_sample"], kind="stable")
        self._starts = bursts.table["start_sample"][self._order]
        self._digests = np.array([recording.digest for recording in bursts.recordings], str)

    def remove_duplicates(self, new: BurstTable) -> BurstTable:
        """Return `new` without the indexed packets. Raise if one has a different label."""
        is_new = np.ones(len(new), bool)
        for row in range(len(new) if len(self._bursts) else 0):
            if (match := self._find_row(new, row)) is not None:
                stored = self._bursts.recordings[self._bursts.table["recording"][match]]
                require_same_label(new.recordings[new.table["recording"][row]], stored)
                is_new[row] = False
        return new[is_new]

    def _find_row(self, new: BurstTable, row: int) -> int | None:
        packet = new.table[row]
        bounds = packet["start_sample"] + np.array([-1, 1]) * _START_TOLERANCE_SAMPLES
        rows = self._order[slice(*np.searchsorted(self._starts, bounds))]
        recording, table = new.recordings[packet["recording"]], self._bursts.table[rows]

        def is_within(name: str, tolerance: float) -> Array:
            return np.asarray(np.abs(table[name] - packet[name]) <= tolerance)

        symbol_samples = 2.0 ** packet["sf"] * recording.sample_rate_hz / packet["bandwidth_hz"]
        is_near = is_within("sf", 0) & is_within("bandwidth_hz", packet["bandwidth_hz"] / 100)
        is_near &= is_within("start_sample", symbol_samples / 2)
        is_near &= is_within("offset_hz", packet["bandwidth_hz"] / 4)
        for match in rows[is_near & (self._digests[table["recording"]] == recording.digest)]:
            return int(match)
        for match in rows[is_near & is_within("offset_hz", 0.5) & is_within("snr_db", 0.01)]:
            stored = self._bursts.read_samples([match], _COMPARED_SAMPLES)
            difference = stored - new.read_samples([row], _COMPARED_SAMPLES)
            if np.linalg.norm(difference) < _MAX_RELATIVE_DIFFERENCE * np.linalg.norm(stored):
                return int(match)
        return None


def require_same_label(new: RecordingInfo, stored: RecordingInfo) -> None:
    if new.label != stored.label:
        raise ChirpmarkError(
            f"Conflicting labels: {new.name} (label={new.label!r}) contains a packet that is "
            f"already stored from {stored.name} (label={stored.label!r}). Remove one recording or "
            "correct its label. To change a stored label, extract into a new burst file."
        )
