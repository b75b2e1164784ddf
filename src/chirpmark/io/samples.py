"""Interleaved I/Q samples: their formats, and their location in a file."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from math import nan
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chirpmark.core.errors import ChirpmarkError

CHUNK_SAMPLES = 1 << 19

COMMON_FORMATS = "cu8 (rtl_sdr), cs8 (hackrf_transfer), cs16 (UHD) or cf32 (GNU Radio)"

_ALIASES = {
    "cfile": "cf32",
    "complex64": "cf32",
    "fc32": "cf32",
    "complex128": "cf64",
    "fc64": "cf64",
    "sc16": "cs16",
    "sc8": "cs8",
    # Universal Radio Hacker counts the bits of both components.
    "complex": "cf32",
    "complex16s": "cs8",
    "complex16u": "cu8",
    "complex32s": "cs16",
    "complex32u": "cu16",
}


@dataclass(frozen=True)
class SampleFormat:
    """The encoding of a complex sample.

    `dtype` is the type of each of its I and Q components, whose `padding_bits` most significant
    bits only extend the sign.
    """

    name: str
    dtype: np.dtype
    padding_bits: int = 0

    @property
    def sample_bytes(self) -> int:
        return 2 * self.dtype.itemsize

    @property
    def clip_level(self) -> float | None:
        """The largest decoded component, or None for a floating-point format."""
        if self.dtype.kind == "f":
            return None
        return (
            (np.iinfo(self.dtype).max >> self.padding_bits) - self._zero_level
        ) / self._full_scale

    @property
    def _zero_level(self) -> float:
        return np.iinfo(self.dtype).max / 2 if self.dtype.kind == "u" else 0.0

    @property
    def _full_scale(self) -> float:
        return self._zero_level or -float(np.iinfo(self.dtype).min >> self.padding_bits)

    def decode_samples(self, raw: Any) -> NDArray[np.complex64]:
        """Decode the complete samples in `raw`. Integers are scaled to a full scale of 1."""
        stored = np.frombuffer(raw, self.dtype, 2 * (len(raw) // self.sample_bytes))
        with np.errstate(over="ignore", invalid="ignore"):
            components = stored.astype(np.float32, copy=not stored.flags.writeable)
        if self.dtype.kind == "u":
            components -= np.float32(self._zero_level)
        if self.dtype.kind != "f":
            components *= np.float32(1 / self._full_scale)
        return components.view(np.complex64)

    def encode_samples(self, samples: NDArray[np.complex64]) -> bytes:
        """Invert `decode_samples`. It is exact for cf32, and for integers of up to 24 bits."""
        components = samples.view(np.float32)
        if self.dtype.kind != "f":
            components = np.rint(components * np.float64(self._full_scale) + self._zero_level)
        with np.errstate(invalid="ignore"):
            return components.astype(self.dtype).tobytes()

    def decode_blocks(self, blocks: Iterable[bytes]) -> Iterator[NDArray[np.complex64]]:
        """Decode a stream, reassembling any sample that is split between two blocks."""
        remainder = b""
        for block in blocks:
            block = remainder + block
            remainder = block[len(block) - len(block) % self.sample_bytes :]
            if len(block) >= self.sample_bytes:
                yield self.decode_samples(block)


@cache
def find_format(name: str) -> SampleFormat | None:
    """Look a format up by its common name (`cs16`), SigMF name (`ci16_le`) or extension."""
    name = name.strip().lower()
    match = re.fullmatch(r"c([siu](?:8|16|32)|f(?:32|64))(_le|_be)?", _ALIASES.get(name, name))
    if not match:
        return None
    kind, bits, big_endian = match[1][0].replace("s", "i"), int(match[1][1:]), match[2] == "_be"
    common_name = f"c{kind.replace('i', 's')}{bits}{'_be' if big_endian and bits > 8 else ''}"
    return SampleFormat(common_name, np.dtype(f"{'>' if big_endian else '<'}{kind}{bits // 8}"))


def require_format(name: str) -> SampleFormat:
    if (format := find_format(str(name))) is None:
        raise ChirpmarkError(f"Unknown `format={name}`. Use {COMMON_FORMATS}.")
    return format


@dataclass(frozen=True)
class Capture:
    """The center frequency and Unix time of a recording at `start_sample`, until the next one."""

    start_sample: int = 0
    center_hz: float | None = None
    time_s: float = nan


@dataclass(frozen=True)
class Layout:
    """The location of a file's samples, and the metadata in its header or name.

    `spans` contains (byte offset, byte count) for each contiguous range of samples in `path`.
    For a container that compresses its samples, `decode_container` yields them instead.
    `center_hz` is None if it is unknown, or if it differs between the ascending `captures`.
    """

    path: Path
    spans: tuple[tuple[int, int], ...]
    format: SampleFormat | None = None
    sample_rate_hz: float | None = None
    center_hz: float | None = None
    warnings: tuple[str, ...] = ()
    captures: tuple[Capture, ...] = ()
    decode_container: Callable[[], Iterator[NDArray[np.complex64]]] | None = None

    @property
    def n_samples(self) -> int:
        assert self.format is not None
        return sum(size // self.format.sample_bytes for _, size in self.spans)

    def iter_chunks(self) -> Iterator[NDArray[np.complex64]]:
        assert self.format is not None
        if self.decode_container:
            yield from self.decode_container()
            return
        chunk_bytes = CHUNK_SAMPLES * self.format.sample_bytes
        with self.path.open("rb", buffering=0) as file:
            for offset, size in self.spans:
                file.seek(offset)
                while size > 0 and (block := file.read(min(chunk_bytes, size))):
                    size -= len(block)
                    if len(block) >= self.format.sample_bytes:
                        yield self.format.decode_samples(block)
