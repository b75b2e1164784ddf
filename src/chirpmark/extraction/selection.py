"""The label of each detected packet, or the reason why it is rejected."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from math import isnan, nan
from typing import Any

from chirpmark.core.validation import require_choice
from chirpmark.extraction.cfo_clusters import CfoRange
from chirpmark.extraction.extractor import OPTIONAL_FLAGS, Detection, PacketExtractor
from chirpmark.io.burst_file import ADDRESS_FLAG


@dataclass(frozen=True)
class LabeledPacket:
    """A detection with its device. `reason` is None if its preamble is to be stored."""

    detection: Detection
    label: str | None
    reason: str | None
    row: Any
    """Its `BURST_DTYPE` row."""

    @property
    def center_hz(self) -> float:
        """If unknown, always the same NaN object, so that tuples that contain it compare equal."""
        return nan if isnan(center_hz := self.detection.metadata.center_hz) else center_hz


def iter_labeled_packets(
    extractor: PacketExtractor, label: str | None, keep: Collection[str], offsets: CfoRange | None
) -> Iterator[LabeledPacket]:
    """Yield every packet of `extractor`. If `label` is None, each is labeled with its address."""
    for flag in keep:
        require_choice("Each of `keep`", flag, *OPTIONAL_FLAGS)
    for detection in extractor:
        device, reason = label, detection.get_rejection_reason(keep)
        if label is None:
            device, address_reason = _get_address(detection)
            reason = reason or address_reason
        if not reason and offsets and not offsets.contains(detection.metadata.cfo_hz):
            reason = "the CFO is outside the selected range"
        row = detection.metadata.to_row(extractor.n_symbols, *[ADDRESS_FLAG] * (label is None))
        yield LabeledPacket(detection, device, reason, row)


def format_rejections(reasons: Counter[str], max_reasons: int = 20) -> list[str]:
    """Return a sentence for each of the most frequent reasons, and one that counts the rest."""
    lines = [f"Rejected {count:,}: {reason}." for reason, count in reasons.most_common(max_reasons)]
    other_count = sum(count for _, count in reasons.most_common()[max_reasons:])
    return lines + [f"Rejected {other_count:,} for other reasons."] * bool(other_count)


def _get_address(detection: Detection) -> tuple[str | None, str | None]:
    """Return the transmitter's address, or else None and the reason."""
    if (decoded := detection.decoded) is None:
        return None, "no address, since no valid PHY header was received"
    link = decoded.link
    if link.is_join_request:
        return None, f"a join request from DevEUI {link.address}, whose later address is unknown"
    if link.address:
        return link.address, None
    if not decoded.frame.crc_ok:
        return None, "no address, since the packet has no valid CRC"
    if link.protocol is None:
        return None, "no address, since the packet is neither LoRaWAN nor Meshtastic"
    return None, f"a {link.protocol} packet of type {link.message_type} names no transmitter"
