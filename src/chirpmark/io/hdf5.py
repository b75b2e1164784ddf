"""HDF5 access that tolerates corruption, concurrent appends and crashes, and follows no link."""

import atexit
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from chirpmark.core.errors import ChirpmarkError
from chirpmark.io.filenames import require_path
from chirpmark.io.journal import PatchedFile, get_journal_path, update_file

_MAX_COMPRESSION_RATIO = 1100  # Deflate's limit is 1032 to 1.
_MAX_CHUNK_BYTES = 1 << 28
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HDF5_ERRORS = (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError)


class Hdf5Reader:
    """A context manager for reading a file that `update_hdf5` may be appending to. Takes no lock.

    The file is opened through a Python file object, so it shares no cache and no locking mode with
    the caller's own h5py handles.
    """

    def __init__(self, path: Path) -> None:
        require_path(path)
        if not path.is_file():
            raise ChirpmarkError(f"{path} is a directory or a device. Expected an HDF5 file.")
        _flush_open_handles(path)
        self.path, self._raw_file = path, PatchedFile(path.resolve(), "r")
        self._file: Any = None
        # HDF5 closes leftover files after the interpreter has gone, and would call into it.
        atexit.register(self._close_hdf5)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_hdf5()
        atexit.unregister(self._close_hdf5)
        self._raw_file.close()

    def read[T](self, operation: Callable[[Any], T]) -> T:
        """Return `operation(h5py_file)`, or raise `ChirpmarkError` if the file is corrupt.

        A concurrent commit invalidates checksums and cached metadata, so a failed operation is
        repeated on the reopened file, until it fails although the file has not changed.
        """
        import h5py

        failed_state = None
        while True:
            try:
                if self._file is None:
                    self._raw_file.load_journal()
                    self._file = h5py.File(self._raw_file, "r", locking=False)
                return operation(self._file)
            except _HDF5_ERRORS as error:
                self._close_hdf5()
                stat, journal = self.path.stat(), get_journal_path(self._raw_file.path)
                state = (stat.st_size, stat.st_mtime_ns, journal.exists())
                if state != failed_state:
                    failed_state = state
                elif isinstance(error, ChirpmarkError):
                    raise
                else:
                    message = f"{self.path} is corrupt, truncated or not HDF5 ({error})."
                    raise ChirpmarkError(message) from None

    def _close_hdf5(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None


class CheckedDataset:
    """Slices of the first `length` items of a 1-D dataset, read through `Hdf5Reader.read`."""

    def __init__(self, reader: Hdf5Reader, name: str, length: int) -> None:
        self._reader, self._name, self._length = reader, name, length
        self._file = self._dataset = self._chunk_shape = None

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, items: slice) -> Any:
        return self._reader.read(lambda file: self._read_slice(file, items))

    def _read_slice(self, file: Any, items: slice) -> Any:
        if file is not self._file:
            dataset = get_local_dataset(self._reader.path, file, self._name)
            self._file, self._dataset, self._chunk_shape = file, dataset, dataset.chunks
        assert self._dataset is not None
        values = self._dataset[items]
        # The chunk index has no checksum, and HDF5 returns zeros for a chunk that it has lost.
        for size in self._chunk_shape or ():
            for offset in range(items.start - items.start % size, items.start + len(values), size):
                if not values[max(0, offset - items.start)]:
                    self._dataset.id.read_direct_chunk((offset,))  # Raises if it is missing.
        return values


def get_local_dataset(path: Path, group: Any, name: str) -> Any:
    """Return the dataset `name`, unread, after checking that this file contains all of it."""
    import h5py

    link = group.get(name, getlink=True)
    if link is None:
        raise ChirpmarkError(f"{path} has no {name!r} dataset. Copy or create the file again.")
    dataset = group[name] if isinstance(link, h5py.HardLink) else None
    if not isinstance(dataset, h5py.Dataset) or dataset.external or dataset.is_virtual:
        raise ChirpmarkError(f"{name!r} in {path} is a link or a group. Expected a local dataset.")
    stored_bytes = min(dataset.id.get_storage_size(), path.stat().st_size)
    filter_count = dataset.id.get_create_plist().get_nfilters()
    ratio = _MAX_COMPRESSION_RATIO if filter_count > dataset.fletcher32 + dataset.shuffle else 1
    chunk_bytes = math.prod(dataset.chunks or ()) * dataset.dtype.itemsize
    declared_bytes = math.prod(dataset.shape or ()) * dataset.dtype.itemsize
    if declared_bytes > stored_bytes * ratio or chunk_bytes > _MAX_CHUNK_BYTES:
        raise ChirpmarkError(
            f"{name!r} in {path} declares {max(declared_bytes, chunk_bytes):,} bytes, but the "
            f"file stores {stored_bytes:,}. Copy or create it again."
        )
    return dataset


@contextmanager
def update_hdf5(path: Path) -> Iterator[Any]:
    """Open or create `path` for one atomic, in-place update. Call it under `lock_file`."""
    import h5py

    size = _read_allocated_size(path) if path.exists() else 0
    with (
        update_file(path, size) as raw_file,
        # Since HDF5 1.8, the format has checksums on most of its own structures.
        h5py.File(raw_file, "r+" if size else "w", libver=("v108", "latest")) as file,
    ):
        yield file


def _read_allocated_size(path: Path) -> int:
    """Return the superblock's end-of-file address, which excludes what a killed writer appended."""
    with path.open("rb") as file:
        header = file.read(36)
    # Superblock versions 2 and 3, with 8-byte offsets, no user block and a checksum.
    if header.startswith(_SIGNATURE) and header[8:10] in (b"\x02\x08", b"\x03\x08"):
        return int.from_bytes(header[28:], "little")
    return path.stat().st_size


def _flush_open_handles(path: Path) -> None:
    """Write out what the caller has stored in `path` through h5py, and not yet flushed."""
    from h5py import h5f

    for handle in h5f.get_obj_ids(types=h5f.OBJ_FILE):
        with suppress(OSError, ValueError):
            if handle.get_intent() & h5f.ACC_RDWR and path.samefile(handle.name.decode()):
                h5f.flush(handle)
