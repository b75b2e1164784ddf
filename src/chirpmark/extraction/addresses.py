"""Checks that each decoded address stands for exactly one transmitter."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.extraction.cfo_clusters import RASTER_HZ, find_label_clusters, format_clusters
from chirpmark.extraction.selection import LabeledPacket
from chirpmark.io.burst_file import BurstTable

MIN_PACKETS = 10
"""The fewest packets that can be split into training, validation and test bursts."""

_MIN_COUNTER_REVERSALS = 3
_MAX_SNR_DIFFERENCE_DB = 3.0
_MIN_CFO_TOLERANCE_HZ = 3.0
_REJOIN_CFO_TOLERANCE_HZ = 50.0
_HANDOVER_PACKETS = 5
_MAX_LISTED = 50


@dataclass(frozen=True)
class AddressReview:
    """The addresses that are unfit as labels, and the pairs that appear to be one radio."""

    rare: dict[str, int]
    """The packet count of each address with fewer than `MIN_PACKETS`."""
    shared: dict[str, str]
    """The evidence for each address that several radios use."""
    aliases: list[tuple[str, str]]

    @property
    def excluded(self) -> set[str]:
        return {*self.rare, *self.shared}

    def format_messages(self, action: str, offsets_key: str) -> list[str]:
        """`action` is what happens to an unfit address, and `offsets_key` overrides it."""
        listing = ", ".join(f"{a} ({count})" for a, count in list(self.rare.items())[:_MAX_LISTED])
        if self.rare:
            more = ", ..." * (len(self.rare) > _MAX_LISTED)
            listing = f"{action}, with fewer than {MIN_PACKETS} packets: {listing}{more}."
        return [
            *([listing] if listing else []),
            *(
                f"{action}: {address} is shared by several radios. {evidence} To use it, "
                f"select a range or all with {offsets_key}."
                for address, evidence in self.shared.items()
            ),
            *(
                f"{first} and {second} have the same CFO and SNR, and may be one radio, as after "
                "a rejoin. A model cannot tell them apart if so."
                for first, second in self.aliases[:_MAX_LISTED]
            ),
        ]


class CounterTracker:
    """Detects two frame counter sequences that alternate under one address.

    Each switch to the lower sequence is a reversal that lands higher than the one before. A device
    that restarts lands on the same low value every time.
    """

    def __init__(self) -> None:
        self._previous: dict[tuple[str | None, str], int] = {}
        self._landings: dict[tuple[str | None, str], list[int]] = defaultdict(list)
        self.interleaved: set[str] = set()

    def add_packet(self, packet: LabeledPacket) -> None:
        decoded = packet.detection.decoded
        if not (decoded and packet.label) or (counter := decoded.link.frame_counter) is None:
            return
        key = (packet.detection.metadata.file, packet.label)
        if counter < self._previous.get(key, 0):
            landings = self._landings[key]
            landings[:] = [*landings[1 - _MIN_COUNTER_REVERSALS :], counter]
            is_rising = all(low < high for low, high in pairwise(landings))
            if is_rising and len(landings) == _MIN_COUNTER_REVERSALS:
                self.interleaved.add(packet.label)
        self._previous[key] = counter


def review_addresses(
    bursts: BurstTable, interleaved: Collection[str] = (), trusted: Collection[str] = ()
) -> AddressReview:
    """Review the labels of `bursts`, which are addresses.

    Parameters
    ----------
    bursts : BurstTable
        In time order. Its samples are not read.
    interleaved : collection of str
        The addresses that `CounterTracker` found.
    trusted : collection of str
        Addresses whose packets the user has selected by CFO. They are never reported as shared.
    """
    rare, shared, groups = {}, {}, {}
    for address, rows in bursts.group_rows_by_label().items():
        subset = bursts[rows]
        is_trusted = address in trusted or subset.get_recording_field("offsets_chosen").all()
        if len(rows) < MIN_PACKETS:
            rare[address] = len(rows)
        elif not is_trusted and (clusters := find_label_clusters(subset)):
            shared[address] = format_clusters(address, clusters)
        elif not is_trusted and address in interleaved:
            shared[address] = "Two frame counter sequences alternate."
        else:
            groups[address] = rows
    return AddressReview(rare, shared, _find_aliases(bursts.table, groups))


def _find_aliases(table: Array, groups: dict[str, Array]) -> list[tuple[str, str]]:
    """Find the pairs of addresses with the same SNR whose CFOs agree within the estimation error.

    If one address follows the other, the CFOs at the handover are compared, allowing for drift.
    """

    def wrap_hz(values_hz: Array) -> Array:
        return np.asarray((values_hz + RASTER_HZ / 2) % RASTER_HZ - RASTER_HZ / 2)

    statistics = []
    for rows in groups.values():
        first_hz = table["cfo_hz"][rows[0]]
        cfo_hz = first_hz + wrap_hz(table["cfo_hz"][rows] - first_hz)
        medians_hz = map(
            np.median, (cfo_hz, cfo_hz[:_HANDOVER_PACKETS], cfo_hz[-_HANDOVER_PACKETS:])
        )
        error_hz = 1.25 * cfo_hz.std(ddof=1) / np.sqrt(len(rows))  # Standard error of a median.
        statistics.append([*medians_hz, error_hz, np.median(table["snr_db"][rows]), *rows[[0, -1]]])
    if not statistics:
        return []
    median_hz, head_hz, tail_hz, error_hz, snr_db, first_row, last_row = np.transpose(statistics)
    addresses, pairs = list(groups), set()
    for i, address in enumerate(addresses):
        tolerance_hz = 3 * np.hypot(error_hz, error_hz[i]) + _MIN_CFO_TOLERANCE_HZ
        is_match = np.abs(wrap_hz(median_hz - median_hz[i])) < tolerance_hz
        is_continued = np.abs(wrap_hz(head_hz - tail_hz[i])) < _REJOIN_CFO_TOLERANCE_HZ
        is_match |= is_continued & (first_row > last_row[i])
        is_match &= np.abs(snr_db - snr_db[i]) < _MAX_SNR_DIFFERENCE_DB
        others = (addresses[j] for j in np.flatnonzero(is_match) if j != i)
        pairs |= {(min(address, other), max(address, other)) for other in others}
    return sorted(pairs)
