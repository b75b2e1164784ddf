"""SigMF recordings and archives, including non-conforming metadata from early writers.

The sigmf package's reader rejects a recording for any invalid field, and hashes all samples
before it returns one, so it is not used here.
"""

import json
import tarfile
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from io import FileIO
from itertools import islice
from math import nan
from pathlib import Path
from typing import Any

from chirpmark.core import limits
from chirpmark.core.errors import ChirpmarkError
from chirpmark.io.samples import Capture, Layout, SampleFormat, find_format

type _Section = dict[str, Any]

DATA_SUFFIXES = (".sigmf-data", ".dat", ".bin", ".iq", ".raw")
_WAV_CONVERTER = "Official SigMF WAV converter"
_MAX_MEMBERS = 1000
_READ_BYTES = limits.MAX_METADATA_BYTES + 1


class _InvalidMetadataError(Exception):
    """Unusable metadata, which the read options can replace."""


def read_sigmf_layout(path: Path) -> Layout:
    """Read the layout of a SigMF recording from its metadata file, data file or archive."""
    if path.suffix.lower() == ".sigmf":
        return _read_archive_layout(path)
    is_meta = path.suffix.lower() == ".sigmf-meta"
    meta = path if is_meta else _find_sibling(path, ".sigmf-meta")
    data = _find_default_data(path) if is_meta else path
    try:
        if meta is None:
            raise _InvalidMetadataError("there is no .sigmf-meta file beside it")
        fields, captures = _read_metadata(meta)
        if is_meta and "core:dataset" in fields:
            data = _resolve_dataset(meta, fields["core:dataset"])
        return _apply_metadata(_create_raw_layout(path, data), fields, captures)
    except _InvalidMetadataError as error:
        return _ignore_metadata(_create_raw_layout(path, data), error)


def find_data_file(meta: Path) -> Path | None:
    """Find the file whose samples a `.sigmf-meta` file describes."""
    with suppress(_InvalidMetadataError, ChirpmarkError):
        if "core:dataset" in (fields := _read_metadata(meta)[0]):
            return _resolve_dataset(meta, fields["core:dataset"])
    return _find_default_data(meta)


def has_sigmf_meta(path: Path) -> bool:
    """Whether the `.sigmf-meta` file with the stem of `path` describes `path`."""
    data = (meta := _find_sibling(path, ".sigmf-meta")) and find_data_file(meta)
    return data is not None and data.samefile(path)


def _find_sibling(path: Path, suffix: str) -> Path | None:
    """Find the file with the stem of `path` and this suffix, in lower or upper case."""
    return next(filter(Path.is_file, map(path.with_suffix, (suffix, suffix.upper()))), None)


def _find_default_data(meta: Path) -> Path | None:
    return next(filter(None, (_find_sibling(meta, suffix) for suffix in DATA_SUFFIXES)), None)


def _read_metadata(meta: Path) -> tuple[_Section, list[_Section]]:
    with meta.open("rb") as file:
        return _parse_metadata(file.read(min(meta.stat().st_size, _READ_BYTES)))


def _create_raw_layout(meta: Path, data: Path | None) -> Layout:
    if data is None:
        raise ChirpmarkError(f"{meta} has no data file. Put {meta.stem}.sigmf-data beside it.")
    return Layout(data, ((0, data.stat().st_size),))


def _resolve_dataset(meta: Path, name: object) -> Path:
    if not isinstance(name, str) or Path(name).name != name or not (meta.parent / name).is_file():
        raise ChirpmarkError(
            f"core:dataset={name!r:.200} in {meta} is not a file in the same directory. "
            "Correct it, or specify the data file instead."
        )
    return meta.parent / name


def _ignore_metadata(layout: Layout, error: _InvalidMetadataError) -> Layout:
    return replace(layout, warnings=(f"The SigMF metadata is ignored: {error}.",))


def _read_archive_layout(path: Path) -> Layout:
    try:
        with _BoundedReadFile(path) as bounded, tarfile.open(fileobj=bounded, mode="r:") as archive:
            members = [m for m in islice(archive, _MAX_MEMBERS) if m.isreg() and not m.issparse()]
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise ChirpmarkError(
            f"{path} is truncated or is not an uncompressed tar archive ({error}). "
            "Unpack it with tar -xf, and specify the .sigmf-meta file."
        ) from None
    by_name = {m.name.lower(): m for m in members if not Path(m.name).name.startswith("._")}
    data_names = [name for name in by_name if name.endswith(".sigmf-data")]
    if len(data_names) != 1:
        raise ChirpmarkError(
            f"{path} contains {len(data_names)} recordings; expected 1. "
            "Unpack it with tar -xf, and specify the directory."
        )
    data, meta = by_name[data_names[0]], by_name.get(data_names[0].removesuffix("data") + "meta")
    layout = Layout(path, ((data.offset_data, max(0, data.size)),))
    try:
        if meta is None:
            raise _InvalidMetadataError("the archive has no .sigmf-meta member")
        with path.open("rb") as file:
            file.seek(meta.offset_data)
            text = file.read(min(max(0, meta.size), _READ_BYTES))
        return _apply_metadata(layout, *_parse_metadata(text))
    except _InvalidMetadataError as error:
        return _ignore_metadata(layout, error)


class _BoundedReadFile(FileIO):
    """Rejects large reads, since tarfile allocates whatever a long-name header declares."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= 1 << 16:
            raise tarfile.ReadError(f"a header of {size} bytes")
        return super().read(size)


def _parse_metadata(text: bytes) -> tuple[_Section, list[_Section]]:
    """Return the global fields and the captures, without null fields."""
    if len(text) > limits.MAX_METADATA_BYTES:
        raise _InvalidMetadataError(f"it exceeds {limits.MAX_METADATA_BYTES >> 20} MiB")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _InvalidMetadataError(f"it is not valid JSON ({error})") from None
    if isinstance(document, dict):
        document = document.get("_metadata", document)  # The wrapper of early SigMF writers.
    if not isinstance(document, dict) or not isinstance(document.get("global"), dict):
        raise _InvalidMetadataError('it has no "global" object')
    captures = document.get("captures") or []
    captures = captures if isinstance(captures, list) else [captures]
    if not all(isinstance(capture, dict) for capture in captures):
        raise _InvalidMetadataError('its "captures" are not objects')
    fields, *captures = (
        {key: value for key, value in section.items() if value is not None}
        for section in (document["global"], *captures)
    )
    return fields, captures


def _apply_metadata(raw: Layout, fields: _Section, sections: list[_Section]) -> Layout:
    format = _get_format(raw.path, fields)
    # In one file of a split recording, sample indices may start at `core:offset`.
    first_index = _get_count(fields, "core:offset")
    if any(_get_count(section, "core:sample_start") < first_index for section in sections):
        first_index = 0
    sections = [
        section | {"core:sample_start": _get_count(section, "core:sample_start") - first_index}
        for section in sections
    ]
    sections.sort(key=lambda section: section["core:sample_start"])
    captures = [
        Capture(s["core:sample_start"], _get_number(s, "core:frequency"), _get_time_s(s))
        for s in sections
    ]
    centers_hz = {capture.center_hz for capture in captures} - {None}
    return replace(
        raw,
        spans=_compute_spans(*raw.spans[0], format.sample_bytes, fields, sections),
        format=format,
        sample_rate_hz=_get_number(fields, "core:sample_rate"),
        center_hz=centers_hz.pop() if len(centers_hz) == 1 else None,
        captures=tuple(captures),
    )


def _get_format(path: Path, fields: _Section) -> SampleFormat:
    datatype = str(fields.get("core:datatype")).strip().lower()
    channel_count = _get_count(fields, "core:num_channels")
    # A converted WAV file has I and Q as two real channels.
    if datatype.startswith("r") and channel_count == 2:
        is_8_bit_wav = fields.get("core:recorder") == _WAV_CONVERTER and "i8" in datatype
        # The converter declares WAV's unsigned 8-bit samples as signed.
        datatype, channel_count = "cu8" if is_8_bit_wav else f"c{datatype[1:]}", 1
    if channel_count > 1:
        raise ChirpmarkError(
            f"{path} interleaves {channel_count} channels. Save one as a separate recording."
        )
    if (format := find_format(datatype)) is None:
        is_real = datatype.startswith("r") and find_format(f"c{datatype[1:]}")
        cause = "is real, but baseband IQ is required" if is_real else "is unknown"
        raise _InvalidMetadataError(f"core:datatype={datatype!r:.40} {cause}")
    return format


def _get_time_s(section: _Section) -> float:
    """Return `core:datetime` as Unix time, or NaN. SigMF specifies it in UTC."""
    try:
        time = datetime.fromisoformat(str(section.get("core:datetime")).strip())
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    except ValueError, OverflowError:
        return nan


def _compute_spans(
    offset: int, size: int, sample_bytes: int, fields: _Section, captures: list[_Section]
) -> tuple[tuple[int, int], ...]:
    """Return the byte ranges between the headers that the captures declare."""
    end = offset + size - _get_count(fields, "core:trailing_bytes")
    spans, sample_index = [], 0
    for capture in captures:
        if header_bytes := _get_count(capture, "core:header_bytes"):
            sample_count = max(0, _get_count(capture, "core:sample_start") - sample_index)
            spans.append((offset, min(sample_count * sample_bytes, end - offset)))
            offset += sample_count * sample_bytes + header_bytes
            sample_index += sample_count
    return tuple(span for span in [*spans, (offset, end - offset)] if span[1] > 0)


def _get_number(section: _Section, key: str) -> float | None:
    if key not in section:
        return None
    try:
        number = float(str(section[key]))
    except ValueError:
        number = float("nan")
    if not abs(number) < 2**63:
        raise _InvalidMetadataError(f"{key}={section[key]!r:.40} is not a finite number")
    return number


def _get_count(section: _Section, key: str) -> int:
    number = _get_number(section, key) or 0.0
    if number < 0 or not number.is_integer():
        raise _InvalidMetadataError(f"{key}={number:g} is not a non-negative integer")
    return int(number)
