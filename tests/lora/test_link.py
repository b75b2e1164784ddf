"""LoRaWAN and Meshtastic headers, on frames laid out byte by byte."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chirpmark.lora.link import LinkHeader, parse_link_header

MIC = "a1a2a3a4"


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        ("40 32085f01 00 2100 02 8a" + MIC, ("unconfirmed_uplink", "015F0832", 33)),
        ("80 33221100 82 ffff 0307" + MIC, ("confirmed_uplink", "00112233", 65535)),
        (
            "00 0102030405060708 efcdab8967452301 0100" + MIC,
            ("join_request", "0123456789ABCDEF", None),
        ),
        ("60 32085f01 00 2100 02 8a" + MIC, ("unconfirmed_downlink", None, None)),
        ("a0 32085f01 00 2100 02 8a" + MIC, ("confirmed_downlink", None, None)),
        ("20" + "5a" * 16, ("join_accept", None, None)),
        ("e0" + "5a" * 16, ("proprietary", None, None)),
    ],
)
def test_only_lorawan_uplinks_and_join_requests_have_an_address(frame, expected):
    assert parse_link_header(bytes.fromhex(frame), 0x34, None) == LinkHeader("lorawan", *expected)


@pytest.mark.parametrize(
    "frame",
    [
        "",
        "40 32085f01 00 2100 a1a2a3",  # The MIC is incomplete.
        "40 32085f01 05 2100 02 8a" + MIC,  # FOptsLen exceeds the frame.
        "41 32085f01 00 2100 02 8a" + MIC,  # Major version 1.
        "00" + "5a" * 23,  # A join request has 23 bytes.
    ],
)
def test_malformed_lorawan_frames_have_no_protocol(frame):
    assert parse_link_header(bytes.fromhex(frame), 0x34, None) == LinkHeader()


@pytest.mark.parametrize(
    ("hop_start", "hop_limit", "via_mqtt", "message_type", "address"),
    [
        (3, 3, 0, "direct", "DA639B00"),
        (3, 2, 0, "relayed", None),
        (3, 3, 1, "relayed", None),
        (0, 0, 0, "unknown_hops", None),
        (0, 3, 0, "unknown_hops", None),
    ],
)
def test_only_direct_meshtastic_packets_have_an_address(
    hop_start, hop_limit, via_mqtt, message_type, address
):
    flags = hop_start << 5 | via_mqtt << 4 | 0x08 | hop_limit
    frame = bytes.fromhex(f"ffffffff 009b63da 78563412 {flags:02x} 08 00 00 c0ffee")
    assert parse_link_header(frame, 0x2B, None) == LinkHeader("meshtastic", message_type, address)


def test_private_sync_word_is_parsed_only_with_a_protocol():
    frame = bytes.fromhex("40 32085f01 00 2100 02 8a" + MIC)
    assert parse_link_header(frame, 0x12, None) == LinkHeader()
    assert parse_link_header(frame, 0x12, "lorawan").address == "015F0832"


@settings(max_examples=300)
@given(st.sampled_from([b"", b"\x00", b"\x40"]), st.binary(), st.sampled_from([0x34, 0x2B]))
def test_parsers_accept_arbitrary_bytes(prefix, body, sync_word):
    address = parse_link_header(prefix + body, sync_word, None).address
    assert address is None or re.fullmatch("[0-9A-F]{8}|[0-9A-F]{16}", address)
