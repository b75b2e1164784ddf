"""Two-channel WAV and RF64 files, whose length fields may be wrong."""

import io
import re
import struct
from contextlib import suppress
from datetime import UTC, datetime
from math import nan
from pathlib import Path
from typing import BinaryIO

from chirpmark.core.errors import ChirpmarkError
from chirpmark.io.samples import Capture, Layout, require_format

_FORMATS = {"PCM_U8": "cu8", "PCM_16": "cs16", "PCM_32": "cs32", "FLOAT": "cf32", "DOUBLE": "cf64"}
_MAX_CHUNKS = 256
_MAX_HEADER_BYTES = 8192
_LENGTH_MODULUS = 1 << 32
# The start and stop times as Windows SYSTEMTIME, then the center frequency in Hz.
_AUXI = struct.Struct("<2H2x5H16xI")
_AUXI_XML_KEYS = (b"RadioCenterFreq", b"UTCSeconds")


def read_wav_layout(path: Path) -> Layout:
    import soundfile

    size = path.stat().st_size
    with path.open("rb") as file:
        chunks, offset, declared_bytes = _find_data_chunk(path, file)
        # In a finalized file only complete chunks follow the samples, even if the length wrapped.
        lengths = range(declared_bytes, size - offset + 1, _LENGTH_MODULUS)
        length = next((n for n in lengths if _is_chunk_list(file, offset + n, size)), size - offset)
        if b"auxi" not in chunks:
            file.seek(offset + length + length % 2)
            chunks = _read_chunks(file)[0] | chunks
    fmt = chunks[b"fmt "]
    try:
        # libsndfile trusts the length fields, so it parses only the format chunk.
        body = b"WAVEfmt " + struct.pack("<I", len(fmt)) + fmt + b"data" + bytes(4)
        info = soundfile.info(io.BytesIO(b"RIFF" + struct.pack("<I", len(body)) + body))
    except soundfile.SoundFileError:
        raise ChirpmarkError(f"{path} has a corrupt WAV header. Copy it again.") from None
    if info.channels != 2:
        raise ChirpmarkError(
            f"{path} has {info.channels} channel(s). Expected baseband IQ, with I and Q as two "
            "channels: record the baseband, not the demodulated audio."
        )
    if info.subtype not in _FORMATS:
        raise ChirpmarkError(
            f"{path} contains {info.subtype} samples. Expected 8, 16 or 32-bit integers, or floats."
        )
    capture = _parse_auxi(chunks.get(b"auxi", b""))
    warning = f"The header declares {declared_bytes:,} bytes of samples; all {length:,} are read."
    return Layout(
        path,
        ((offset, length),),
        require_format(_FORMATS[info.subtype]),
        float(info.samplerate),
        capture.center_hz,
        warnings=(warning,) if length != declared_bytes else (),
        captures=(capture,),
    )


def _parse_auxi(chunk: bytes) -> Capture:
    """Parse the binary chunk of SDR#, HDSDR, SDRuno and SDRangel, or the XML of SDR Console."""
    if (text := chunk.replace(b"\0", b"")).lstrip(b"\xff\xfe\xef\xbb\xbf").startswith(b"<"):
        center, time = (re.search(key + rb'="(\d{1,12})"', text) for key in _AUXI_XML_KEYS)
        return Capture(
            0, float(center[1]) or None if center else None, int(time[1]) if time else nan
        )
    if len(chunk) < _AUXI.size:
        return Capture()
    year, month, day, hour, minute, second, millisecond, center_hz = _AUXI.unpack_from(chunk)
    time_s = nan
    with suppress(ValueError):
        time_s = datetime(
            year, month, day, hour, minute, second, 1000 * millisecond, UTC
        ).timestamp()
    return Capture(0, float(center_hz) or None, time_s)


def _find_data_chunk(path: Path, file: BinaryIO) -> tuple[dict[bytes, bytes], int, int]:
    """Return the header's chunks, and the byte offset and declared length of the samples."""
    header = file.read(12)
    if header[:4] not in (b"RIFF", b"RF64", b"BW64") or header[8:] != b"WAVE":
        raise ChirpmarkError(
            f"{path} has no WAV header. If it contains raw samples, name it .iq and set `format`."
        )
    chunks, length = _read_chunks(file)
    if length is None or b"fmt " not in chunks:
        raise ChirpmarkError(f"{path} has a corrupt or truncated WAV header. Copy it again.")
    if length == _LENGTH_MODULUS - 1 and b"ds64" in chunks:
        length = int.from_bytes(chunks[b"ds64"][8:16], "little")
    return chunks, file.tell(), length


def _read_chunks(file: BinaryIO) -> tuple[dict[bytes, bytes], int | None]:
    """Read chunks up to the data chunk, and return them with its length, if there is one."""
    chunks: dict[bytes, bytes] = {}
    for _ in range(_MAX_CHUNKS):
        if len(header := file.read(8)) < 8:
            break
        name, length = struct.unpack("<4sI", header)
        if name == b"data":
            return chunks, length
        end = file.tell() + length + length % 2
        chunks[name] = file.read(min(length + length % 2, _MAX_HEADER_BYTES))
        file.seek(end)
    return chunks, None


def _is_chunk_list(file: BinaryIO, offset: int, size: int) -> bool:
    """Whether the file contains only complete RIFF chunks from `offset` to `size`."""
    for _ in range(_MAX_CHUNKS):
        if size in (offset, offset + offset % 2):
            return True
        file.seek(offset + offset % 2)
        header = file.read(8)
        if len(header) < 8 or not header[:4].replace(b" ", b"a").isalnum():
            return False
        offset = file.tell() + int.from_bytes(header[4:], "little")
    return False
