"""Temporary on-disk storage of the preambles of recorded files, until they are validated."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.text import escape_control_characters
from chirpmark.extraction.extractor import PacketExtractor
from chirpmark.extraction.selection import LabeledPacket
from chirpmark.io.burst_file import BURST_DTYPE, BurstTable, RecordingInfo
from chirpmark.io.duplicates import require_same_label

logger = logging.getLogger(__name__)

_SAMPLE_BYTES = 8


class BurstSpool:
    """A context manager that collects bursts in a temporary file, without duplicates."""

    def __init__(self, directory: Path | None = None) -> None:
        self._directory = directory or Path(tempfile.gettempdir())
        self._recordings: list[RecordingInfo] = []
        self._rows: list[tuple[Any, ...]] = []
        self._pending: list[tuple[Any, str, float]] = []
        self._sources: dict[tuple[str, float, float], RecordingInfo] = {}

    def __enter__(self) -> BurstSpool:
        with self._translate_write_errors():
            self._directory.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._directory)
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # Closing retries a failed write.
            self._file.close()

    def __getitem__(self, samples: slice) -> Array:
        self._file.seek(samples.start * _SAMPLE_BYTES)
        raw = self._file.read((samples.stop - samples.start) * _SAMPLE_BYTES)
        return np.frombuffer(raw, np.complex64).copy()

    def add_packet(self, packet: LabeledPacket) -> int:
        """Store the preamble, and return its `first_sample`, which identifies its row."""
        row = packet.row.copy()
        row["first_sample"] = self._file.seek(0, 2) // _SAMPLE_BYTES
        with self._translate_write_errors():
            self._file.write(
                np.ascontiguousarray(packet.detection.packet.samples, np.complex64).data
            )
            self._file.flush()
        self._pending.append((row, packet.label or "", packet.center_hz))
        return int(row["first_sample"])

    def finish_recording(self, extractor: PacketExtractor, name: str, offsets_chosen: bool) -> None:
        """Attribute the packets added since the last call to the finished `extractor`."""
        digest, rate_hz = extractor.digest, extractor.recording.sample_rate_hz
        indices: dict[tuple[str, float], int] = {}
        original = None
        for row, label, center_hz in self._pending:
            info = RecordingInfo(name, label, digest, rate_hz, center_hz, offsets_chosen)
            source = self._sources.setdefault((digest, row["start_sample"], row["offset_hz"]), info)
            if source is not info:
                require_same_label(info, original := source)
                continue
            row["recording"] = indices.setdefault((label, center_hz), len(self._recordings))
            if row["recording"] == len(self._recordings):
                self._recordings.append(info)
            self._rows.append(row.item())
        self._pending = []
        if original:
            message = f"Skipped {name}: it has the same samples as {original.name}."
            logger.warning(escape_control_characters(message))

    def pop_bursts(self) -> BurstTable:
        """Return the bursts finished since the last call. Their samples stay in the spool."""
        bursts = BurstTable(self._recordings, np.array(self._rows, BURST_DTYPE), self)
        self._recordings, self._rows = [], []
        return bursts

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ChirpmarkError(
                f"Could not write in {self._directory}: {error.strerror}."
            ) from None
