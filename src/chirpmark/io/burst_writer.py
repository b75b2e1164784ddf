"""Atomic, in-place appends to a burst file."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np

from chirpmark.core import limits
from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.io import burst_file
from chirpmark.io.burst_file import BURST_DTYPE, BurstTable, open_burst_file
from chirpmark.io.duplicates import DuplicateIndex
from chirpmark.io.hdf5 import Hdf5Reader, update_hdf5
from chirpmark.io.journal import lock_file

_MTIME_KEY = "verified_mtime_ns"
_MAX_TEXT_BYTES = 4096
_TEXT_ALIGNMENT = 32
_ALWAYS_VERIFY_BYTES = 64 << 20
_VERIFY_SAMPLES = 1 << 20


@contextmanager
def open_output(path: Path, *, verify_samples: bool = True) -> Iterator[BurstTable]:
    """Open a snapshot of an output file, which may be missing. Raise if it cannot be appended to.

    `verify_samples` checks every checksum, except in a large file that only `commit_bursts` has
    modified since the last check.
    """
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        yield BurstTable()
        return
    if not os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
        raise ChirpmarkError(f"{path} is read-only. Make it writable, or choose another output.")
    with open_burst_file(path) as bursts:
        if verify_samples and not _is_verified(path):
            for offset in range(0, len(bursts.samples), _VERIFY_SAMPLES):
                bursts.samples[offset : offset + _VERIFY_SAMPLES]
        yield bursts


def append_bursts(path: Path, new: BurstTable) -> Array:
    """Append the bursts of `new` that the file lacks, all or none, and return their labels."""
    with _lock_output(path) as resolved:
        with open_output(resolved) as existing:
            new = DuplicateIndex(existing).remove_duplicates(new)
        if len(new):
            _commit_locked(resolved, new, {})
    return new.get_recording_field("label")


def commit_bursts(path: Path, new: BurstTable, digests: Mapping[str, str] | None = None) -> None:
    """Append `new` to a file that `open_output` has accepted, without reading its bursts.

    `digests` maps provisional recording digests to their final values.
    """
    with _lock_output(path) as resolved:
        _commit_locked(resolved, new, digests or {})


@contextmanager
def _lock_output(path: Path) -> Iterator[Path]:
    try:
        (resolved := path.resolve()).parent.mkdir(parents=True, exist_ok=True)
        with lock_file(resolved):
            yield resolved
    except OSError as error:
        raise ChirpmarkError(
            f"Could not append to {path}: {error.strerror or error}. Its earlier bursts are intact."
        ) from None


def _is_verified(path: Path) -> bool:
    with Hdf5Reader(path) as reader:
        verified_mtime_ns = reader.read(lambda file: file.attrs.get(_MTIME_KEY))
    stat = path.stat()
    is_unmodified = np.array_equal(verified_mtime_ns, stat.st_mtime_ns)
    return stat.st_size > _ALWAYS_VERIFY_BYTES and is_unmodified


def _commit_locked(path: Path, new: BurstTable, digests: Mapping[str, str]) -> None:
    is_new = not path.exists() or not path.stat().st_size
    if not is_new:
        with Hdf5Reader(path) as reader:
            reader.read(lambda file: _check_appendable(path, file, len(new)))
    mtime_ns = time.time_ns() // 100 * 100  # The resolution of NTFS.
    with update_hdf5(path) as file:
        if is_new:
            file.attrs[burst_file.VERSION_KEY] = burst_file.VERSION
            _create_dataset(file, "samples", np.empty(0, np.complex64), 8192)
            _create_dataset(file, "bursts", np.empty(0, BURST_DTYPE), 64)
        file.attrs.modify(_MTIME_KEY, mtime_ns)
        _write_bursts(file, new, _write_recordings(file, new, digests))
    with suppress(OSError):  # Only the file's owner may set it.
        os.utime(path, ns=(mtime_ns, mtime_ns))


def _check_appendable(path: Path, file: Any, burst_count: int) -> None:
    burst_file.check_version(path, file)
    if len(file["bursts"]) + burst_count > limits.MAX_BURSTS:
        raise ChirpmarkError(f"{path} would exceed {limits.MAX_BURSTS:,} bursts. Start another.")
    if any(file[name].maxshape != (None,) for name in ("samples", "bursts")):
        raise ChirpmarkError(f"The datasets in {path} are not resizable. Choose another output.")


def _create_dataset(file: Any, name: str, data: Array, chunk_size: int) -> None:
    file.create_dataset(name, data=data, maxshape=(None,), chunks=(chunk_size,), fletcher32=True)


def _write_bursts(file: Any, new: BurstTable, recording_rows: Array) -> None:
    table, samples, bursts = new.table.copy(), file["samples"], file["bursts"]
    lengths = burst_file.compute_lengths(table)
    table["first_sample"] = len(samples) + np.cumsum(lengths) - lengths
    table["recording"] = recording_rows
    samples.resize((len(samples) + lengths.sum(),))
    for row, (offset, length) in enumerate(zip(table["first_sample"], lengths, strict=True)):
        samples[offset : offset + length] = new.read_samples([row], length)[0]
    bursts.resize((len(bursts) + len(table),))
    bursts[len(bursts) - len(table) :] = table


def _write_recordings(file: Any, new: BurstTable, digests: Mapping[str, str]) -> Array:
    """Add the recordings that the file lacks, and return the row of each burst's recording."""
    dataset = file.get("recordings")
    old = np.empty(0, burst_file.create_recording_dtype()) if dataset is None else dataset[()]
    indices, inverse = np.unique(new.table["recording"], return_inverse=True)
    records = [
        (*(text.encode()[:_MAX_TEXT_BYTES] for text in values[:3]), *values[3:])
        for values in (astuple(new.recordings[index]) for index in indices)
    ]
    widths = (max([old.dtype[i].itemsize, *(len(r[i]) for r in records)]) for i in range(3))
    dtype = burst_file.create_recording_dtype(*(n + -n % _TEXT_ALIGNMENT for n in widths))

    # Rows are compared as bytes, since `center_hz` may be NaN.
    keys = [row.tobytes() for row in old.astype(dtype)]
    new_keys = [row.tobytes() for row in np.array(records, dtype)]
    rows = {key: row for row, key in enumerate(keys)}
    for key in new_keys:
        if rows.setdefault(key, len(keys)) == len(keys):
            keys.append(key)
    table = np.frombuffer(bytearray().join(keys), dtype)
    for provisional, final in digests.items():
        table["digest"][table["digest"] == provisional.encode()] = final.encode()

    if dataset is not None and dataset.dtype == dtype and dataset.maxshape == (None,):
        first_row = 0 if digests else len(old)
        dataset.resize(table.shape)
        dataset[first_row:] = table[first_row:]
    else:
        file.pop("recordings", None)
        _create_dataset(file, "recordings", table, 64)
    return np.array([rows[key] for key in new_keys], int)[inverse]
