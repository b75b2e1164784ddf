"""SDRangel's `.sdriq` recordings."""

import struct
import zlib
from pathlib import Path

import numpy as np

from chirpmark.core.errors import ChirpmarkError
from chirpmark.io.samples import Capture, Layout, SampleFormat, require_format

# Sample rate, center frequency, Unix time, bits per component, padding, and a CRC-32 of the rest.
_HEADER = struct.Struct("<IQQI4xI")
_FORMATS = {16: require_format("cs16"), 24: SampleFormat("cs32", np.dtype("<i4"), padding_bits=8)}
_MAX_TIMESTAMP_S = 1e11  # SDRangel counts milliseconds since version 6.16.2, and seconds before.


def read_sdriq_layout(path: Path) -> Layout:
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
    if len(header) < _HEADER.size:
        raise ChirpmarkError(f"{path} ends inside its {_HEADER.size}-byte header. Copy it again.")
    rate_hz, center_hz, timestamp, bits, checksum = _HEADER.unpack(header)
    spans = ((_HEADER.size, path.stat().st_size - _HEADER.size),)
    if checksum != zlib.crc32(header[:-4]) or bits not in _FORMATS:
        warning = "The header fails its CRC, and is ignored. SDRangel writes cs16 or cs32."
        return Layout(path, spans, warnings=(warning,))
    time_s = timestamp / 1e3 if timestamp > _MAX_TIMESTAMP_S else timestamp or np.nan
    capture = Capture(0, float(center_hz) or None, time_s)
    return Layout(path, spans, _FORMATS[bits], float(rate_hz), capture.center_hz, (), (capture,))
