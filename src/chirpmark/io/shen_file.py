"""The HDF5 files of Shen, Zhang, Marshall and Cavallaro's LoRa_RFFI_dataset."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from chirpmark.core import limits
from chirpmark.core.arrays import Array, compute_chunk_size, split_chunks
from chirpmark.core.errors import ChirpmarkError
from chirpmark.io.hdf5 import Hdf5Reader, get_local_dataset


@dataclass(frozen=True)
class ShenFile:
    """A file's columns, without its samples. `cfo_hz` is None if it has no `CFO` dataset."""

    path: Path
    burst_samples: int
    labels: Array
    cfo_hz: Array | None

    def iter_bursts(self, rows: Array) -> Iterator[tuple[Array, Array]]:
        """Yield chunks of the ascending `rows`, each with its complex64 bursts."""
        with Hdf5Reader(self.path) as reader:
            reader.read(lambda file: get_local_dataset(self.path, file, "data"))
            for chunk in split_chunks(rows, compute_chunk_size(16 * self.burst_samples)):
                # HDF5 reads a slice much faster than a list of rows.
                is_contiguous = chunk[-1] - chunk[0] == len(chunk) - 1
                selection = slice(chunk[0], chunk[-1] + 1) if is_contiguous else chunk
                components = reader.read(partial(_read_rows, selection))
                bursts = np.empty((len(chunk), self.burst_samples), np.complex64)
                with np.errstate(over="ignore", invalid="ignore"):
                    bursts.real, bursts.imag = np.hsplit(components, 2)
                yield chunk, bursts


def open_shen_file(path: Path) -> ShenFile:
    with Hdf5Reader(path) as reader:
        return reader.read(partial(_read_columns, path))


def _read_rows(selection: slice | Array, file: Any) -> Any:
    return file["data"][selection]


def _read_columns(path: Path, file: Any) -> ShenFile:
    if "data" not in list(file):
        raise ChirpmarkError(
            f"{path} has no 'data' dataset, so it is not in Shen's layout. "
            "If chirpmark extract wrote it, use dataset=bursts."
        )
    data = get_local_dataset(path, file, "data")
    if data.ndim != 2 or data.shape[1] % 2 or not data.size or data.dtype.kind not in "fi":
        raise ChirpmarkError(
            f"'data' in {path} is {data.dtype} of shape {data.shape}. Expected a row of real "
            "numbers for each burst: all of I, then all of Q."
        )
    burst_count, burst_samples = data.shape[0], data.shape[1] // 2
    if burst_count > limits.MAX_BURSTS or burst_samples > limits.MAX_BURST_SAMPLES:
        raise ChirpmarkError(
            f"{path} has {burst_count:,} bursts of {burst_samples:,} samples; the limits are "
            f"{limits.MAX_BURSTS:,} and {limits.MAX_BURST_SAMPLES:,}."
        )
    labels = _read_column(path, file, "label", burst_count)
    cfo_hz = _read_column(path, file, "CFO", burst_count) if "CFO" in list(file) else None
    if not np.all((np.abs(labels) < 2**31) & (labels == np.round(labels))):
        raise ChirpmarkError(f"'label' in {path} must contain integers, one for each device.")
    return ShenFile(path, burst_samples, labels.astype(np.int64), cfo_hz)


def _read_column(path: Path, file: Any, name: str, row_count: int) -> Array:
    column = get_local_dataset(path, file, name)
    shapes = ((row_count,), (1, row_count), (row_count, 1))
    if column.shape not in shapes or column.dtype.kind not in "fiu":
        raise ChirpmarkError(
            f"{name!r} in {path} is {column.dtype} of shape {column.shape}. Expected a number "
            f"for each of the {row_count} rows of 'data'."
        )
    return np.asarray(column[()], np.float64).ravel()
