"""The unencrypted link-layer headers of LoRaWAN and Meshtastic."""

import struct
from dataclasses import dataclass

PROTOCOL_SYNC_WORDS = {"lorawan": 0x34, "meshtastic": 0x2B}

_LORAWAN_MESSAGE_TYPES = (
    "join_request",
    "join_accept",
    "unconfirmed_uplink",
    "unconfirmed_downlink",
    "confirmed_uplink",
    "confirmed_downlink",
    "rejoin_request",
    "proprietary",
)
# MHDR, DevAddr, FCtrl, FCnt.
_LORAWAN_DATA_HEADER = struct.Struct("<BIBH")
_LORAWAN_MIC_BYTES = 4
# MHDR, JoinEUI, DevEUI, DevNonce, MIC.
_LORAWAN_JOIN_REQUEST = struct.Struct("<x8xQ2x4x")
# Destination, sender, packet ID, flags, channel hash, next hop, relay node.
_MESHTASTIC_HEADER = struct.Struct("<4xI4xB3x")
_MESHTASTIC_VIA_MQTT = 0x10


@dataclass(frozen=True)
class LinkHeader:
    """What a payload states about its transmitter.

    Attributes
    ----------
    protocol : {"lorawan", "meshtastic"} or None
    message_type : str or None
        The LoRaWAN MType, or for Meshtastic "direct", "relayed" or "unknown_hops".
    address : str or None
        The transmitter's DevAddr, DevEUI (join requests) or node number, in upper-case hexadecimal.
    frame_counter : int or None
        The low 16 bits of a LoRaWAN uplink's FCnt.
    """

    protocol: str | None = None
    message_type: str | None = None
    address: str | None = None
    frame_counter: int | None = None

    @property
    def is_join_request(self) -> bool:
        return self.message_type == "join_request"


def parse_link_header(payload: bytes, sync_word: int | None, protocol: str | None) -> LinkHeader:
    """Parse any `payload` as `protocol`, or if that is None, as the protocol of `sync_word`."""
    for name, parse in (("lorawan", _parse_lorawan), ("meshtastic", _parse_meshtastic)):
        if name == protocol or (protocol is None and sync_word == PROTOCOL_SYNC_WORDS[name]):
            return parse(payload)
    return LinkHeader()


def build_lorawan_uplink(address: str, frame_counter: int, body: bytes) -> bytes:
    """Return an unconfirmed uplink. `body` is FPort, FRMPayload and the 4-byte MIC."""
    return _LORAWAN_DATA_HEADER.pack(0x40, int(address, 16), 0, frame_counter & 0xFFFF) + body


def _parse_lorawan(payload: bytes) -> LinkHeader:
    minimum_length = _LORAWAN_DATA_HEADER.size + _LORAWAN_MIC_BYTES
    # The low five bits of MHDR are the major version and reserved bits, all zero.
    if len(payload) < minimum_length or payload[0] & 0x1F:
        return LinkHeader()
    message_type = _LORAWAN_MESSAGE_TYPES[payload[0] >> 5]
    if message_type == "join_request":
        if len(payload) != _LORAWAN_JOIN_REQUEST.size:
            return LinkHeader()
        (device_eui,) = _LORAWAN_JOIN_REQUEST.unpack(payload)
        return LinkHeader("lorawan", message_type, f"{device_eui:016X}")
    if not message_type.endswith("uplink"):
        return LinkHeader("lorawan", message_type)
    _, address, frame_control, frame_counter = _LORAWAN_DATA_HEADER.unpack_from(payload)
    options_length = frame_control & 15
    if len(payload) < minimum_length + options_length:
        return LinkHeader()
    return LinkHeader("lorawan", message_type, f"{address:08X}", frame_counter)


def _parse_meshtastic(payload: bytes) -> LinkHeader:
    """A relay repeats the originator's node number, and decrements `hop_limit`."""
    if len(payload) < _MESHTASTIC_HEADER.size:
        return LinkHeader()
    sender, flags = _MESHTASTIC_HEADER.unpack_from(payload)
    if sender in (0, 0xFFFFFFFF):
        return LinkHeader()
    hop_limit, hop_start = flags & 7, flags >> 5
    if flags & _MESHTASTIC_VIA_MQTT or hop_limit < hop_start:
        return LinkHeader("meshtastic", "relayed")
    # Older firmware leaves hop_start at 0.
    if hop_start == 0 or hop_limit > hop_start:
        return LinkHeader("meshtastic", "unknown_hops")
    return LinkHeader("meshtastic", "direct", f"{sender:08X}")
