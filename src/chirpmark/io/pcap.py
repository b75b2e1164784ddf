"""Capture files for Wireshark: pcap with LoRaTap headers (link type 270)."""

import struct
from pathlib import Path
from typing import BinaryIO

# Magic number, version, two reserved fields, snapshot length, link type.
_FILE_HEADER = struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, 65_535, 270)
# Seconds, microseconds, captured length, original length.
_RECORD_HEADER = struct.Struct("<IIII")
# Version 0: padding, header length, frequency, bandwidth, SF, three RSSIs, SNR, sync word.
_LORATAP_HEADER = struct.Struct(">2xHIBB3sbB")
_UNKNOWN_RSSI = b"\xff\xff\xff"
_BANDWIDTH_STEP_HZ = 125e3


def is_pcap_file(path: Path) -> bool:
    """Whether `path` is empty or starts like the files that `PcapWriter` writes."""
    with path.open("rb") as file:
        return _FILE_HEADER.startswith(file.read(4))


class PcapWriter:
    """Appends packets to a binary stream, and flushes each, so that a reader can follow it."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        stream.write(_FILE_HEADER)
        stream.flush()

    def write_packet(
        self,
        payload: bytes,
        *,
        time_s: float,
        frequency_hz: float,
        bandwidth_hz: float,
        sf: int,
        snr_db: float,
        sync_word: int,
    ) -> None:
        """Write one record. A frequency or bandwidth that LoRaTap cannot represent is stored as 0.

        The SNR is limited to [-32, 31.75] dB. `time_s` is Unix time.
        """
        bandwidth_steps = bandwidth_hz / _BANDWIDTH_STEP_HZ
        header = _LORATAP_HEADER.pack(
            _LORATAP_HEADER.size,
            round(frequency_hz) if 0 < frequency_hz < 2**32 - 1 else 0,
            int(bandwidth_steps) if bandwidth_steps.is_integer() else 0,
            sf,
            _UNKNOWN_RSSI,
            round(min(max(4 * snr_db, -128), 127)),
            sync_word,
        )
        seconds, microseconds = divmod(round(1e6 * min(max(time_s, 0), 2**32 - 1)), 1_000_000)
        length = len(header) + len(payload)
        self._stream.write(
            _RECORD_HEADER.pack(seconds, microseconds, length, length) + header + payload
        )
        self._stream.flush()
