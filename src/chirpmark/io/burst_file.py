"""Reading the HDF5 file of extracted preambles. docs/formats.md specifies the format."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from chirpmark.core import limits
from chirpmark.core.arrays import Array, group_rows_by_label
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.text import get_natural_sort_key
from chirpmark.core.types import SAMPLES_PER_CHIP, Radio
from chirpmark.io.hdf5 import CheckedDataset, Hdf5Reader, get_local_dataset

VERSION = 1
VERSION_KEY = "chirpmark_burst_format"

ADDRESS_FLAG = "by_address"
"""In a burst's `flags`, marks that its label is a decoded address."""

BURST_DTYPE = np.dtype(
    [
        ("recording", "<i8"),
        ("first_sample", "<i8"),
        ("sf", "<i8"),
        ("bandwidth_hz", "<f8"),
        ("n_symbols", "<i8"),
        ("start_sample", "<f8"),
        ("offset_hz", "<f8"),
        ("cfo_hz", "<f8"),
        ("channel_hz", "<f8"),
        ("snr_db", "<f8"),
        ("time_s", "<f8"),
        ("flags", "S48"),
    ]
)


@dataclass(frozen=True)
class RecordingInfo:
    """The source recording of some bursts.

    `digest` is a hash of its samples, and `center_hz` is NaN if unknown. `offsets_chosen` is set
    if the user selected its packets by CFO, which disables the check for CFO clusters.
    """

    name: str
    label: str
    digest: str
    sample_rate_hz: float
    center_hz: float
    offsets_chosen: bool


@dataclass(frozen=True)
class BurstTable:
    """A `BURST_DTYPE` row for each burst, with the bursts' concatenated `samples`.

    `samples` is any object whose slices are complex64 arrays, so it can stay on disk.
    """

    recordings: list[RecordingInfo] = field(default_factory=list)
    table: Array = field(default_factory=lambda: np.empty(0, BURST_DTYPE))
    samples: Any = None

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: Array) -> BurstTable:
        return BurstTable(self.recordings, self.table[rows], self.samples)

    @staticmethod
    def join_tables(first: BurstTable, second: BurstTable) -> BurstTable:
        """Concatenate the metadata of two tables. The result has no samples."""
        table = np.concatenate([first.table, second.table])
        table["recording"][len(first) :] += len(first.recordings)
        return BurstTable(first.recordings + second.recordings, table)

    def has_flag(self, flag: str) -> Array:
        return np.asarray(np.strings.find(self.table["flags"], flag.encode()) >= 0)

    def group_rows_by_label(self) -> dict[str, Array]:
        """Return each label's ascending row indices, with the labels in natural sort order."""
        groups = group_rows_by_label(self.get_recording_field("label"))
        return {label: groups[label] for label in sorted(groups, key=get_natural_sort_key)}

    def get_recording_field(self, name: str) -> Array:
        """Return a field of `RecordingInfo` for each burst."""
        recording_indices, inverse = np.unique(self.table["recording"], return_inverse=True)
        return np.array([getattr(self.recordings[i], name) for i in recording_indices])[inverse]

    def read_samples(self, rows: Sequence[int] | Array, n_samples: int) -> Array:
        """Read the first `n_samples` of each burst in `rows`, as shape (burst, sample)."""
        offsets = self.table["first_sample"][rows]
        if np.all(np.diff(offsets) == n_samples):
            joined = self.samples[offsets[0] : offsets[-1] + n_samples]
            return np.asarray(joined).reshape(len(offsets), n_samples)
        return np.stack([self.samples[offset : offset + n_samples] for offset in offsets])


def create_preamble_radio(sf: int, bandwidth_hz: float, n_symbols: int) -> Radio:
    """Return the radio settings of an extracted preamble of `n_symbols` up-chirps."""
    return Radio(sf, bandwidth_hz, bandwidth_hz * SAMPLES_PER_CHIP, (0,) * n_symbols)


def get_row_radio(row: Any, max_symbols: int = limits.MAX_SYMBOLS) -> Radio:
    """Return the radio settings of a `BURST_DTYPE` row, truncated to `max_symbols` up-chirps."""
    return create_preamble_radio(row["sf"], row["bandwidth_hz"], min(row["n_symbols"], max_symbols))


def is_burst_file(path: Path) -> bool:
    with Hdf5Reader(path) as reader:
        return reader.read(lambda file: VERSION_KEY in file.attrs)


@contextmanager
def open_burst_file(path: Path) -> Iterator[BurstTable]:
    """Open a snapshot of the file: bursts appended while it is open are not visible."""
    with Hdf5Reader(path) as reader:
        yield reader.read(lambda file: _read_tables(reader, file))


def _read_tables(reader: Hdf5Reader, file: Any) -> BurstTable:
    check_version(path := reader.path, file)
    recordings, table, samples = (
        get_local_dataset(path, file, name) for name in ("recordings", "bursts", "samples")
    )
    _require_intact(
        path, recordings.ndim == table.ndim == samples.ndim == 1, "a dataset is not 1-D"
    )
    _require_intact(path, samples.dtype == np.complex64, "'samples' is not complex64")
    _require_intact(path, table.dtype == BURST_DTYPE, "'bursts' has unexpected fields")
    has_fields = _list_fields(recordings.dtype) == _list_fields(create_recording_dtype())
    _require_intact(path, has_fields, "'recordings' has unexpected fields")
    if len(table) > limits.MAX_BURSTS or recordings.nbytes > 16 * limits.MAX_METADATA_BYTES:
        raise ChirpmarkError(
            f"{path} lists {len(table):,} bursts and {recordings.nbytes:,} bytes of recordings; "
            f"the limits are {limits.MAX_BURSTS:,} and {16 * limits.MAX_METADATA_BYTES:,}."
        )
    infos = [_decode_recording(row) for row in recordings[()].tolist()]
    _require_intact(path, all(info.digest for info in infos), "a row of 'recordings' is empty")
    bursts = BurstTable(infos, table[()], CheckedDataset(reader, "samples", len(samples)))
    _check_rows(path, bursts)
    return bursts


def create_recording_dtype(name: int = 1, label: int = 1, digest: int = 1) -> np.dtype:
    texts = [("name", f"S{name}"), ("label", f"S{label}"), ("digest", f"S{digest}")]
    numbers = [("sample_rate_hz", "<f8"), ("center_hz", "<f8"), ("offsets_chosen", "?")]
    return np.dtype(texts + numbers)


def _list_fields(dtype: np.dtype) -> list[tuple[str, str]]:
    return [(name, dtype[name].kind) for name in dtype.names or ()]


def _decode_recording(row: tuple[Any, ...]) -> RecordingInfo:
    name, label, digest = (text.decode(errors="replace") for text in row[:3])
    return RecordingInfo(name, label, digest, *row[3:])


def compute_lengths(table: Array) -> Array:
    return np.asarray(table["n_symbols"] * SAMPLES_PER_CHIP << table["sf"])


def check_version(path: Path, file: Any) -> None:
    if VERSION_KEY not in file.attrs:
        raise ChirpmarkError(f"{path} is not a burst file. For Shen's files, use dataset=shen.")
    version = file.attrs[VERSION_KEY]
    _require_intact(
        path, isinstance(version, np.integer) and version >= 1, f"{VERSION_KEY} is invalid"
    )
    if version > VERSION:
        raise ChirpmarkError(
            f"{path} is a burst file of format {version}, and this chirpmark reads up to format "
            f"{VERSION}. Upgrade chirpmark."
        )


def _check_rows(path: Path, bursts: BurstTable) -> None:
    table = bursts.table
    for name, low, high in (
        ("recording", 0, len(bursts.recordings) - 1),
        ("first_sample", 0, len(bursts.samples)),
        ("sf", 5, 12),
        ("bandwidth_hz", 1e3, 2e6),
        ("n_symbols", 1, limits.MAX_SYMBOLS),
        *((name, -1e18, 1e18) for name in ("start_sample", "offset_hz", "cfo_hz", "snr_db")),
    ):
        for row in np.flatnonzero(~((low <= table[name]) & (table[name] <= high))):
            _require_intact(
                path, False, f"bursts[{row}].{name}={table[name][row]} is outside {[low, high]}"
            )
    ends = table["first_sample"] + compute_lengths(table)
    _require_intact(
        path, np.all(ends <= len(bursts.samples)), "n_symbols exceeds the stored samples"
    )
    _require_intact(path, np.all(ends[:-1] <= table["first_sample"][1:]), "its bursts overlap")


def _require_intact(path: Path, is_valid: object, cause: str) -> None:
    if not is_valid:
        raise ChirpmarkError(f"Corrupt burst file {path}: {cause}. Run chirpmark extract again.")
