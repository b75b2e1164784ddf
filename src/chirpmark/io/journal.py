"""Crash-safe, in-place updates of a large file, through a redo journal.

A transaction writes bytes past the file's committed size directly, since nothing refers to them
yet, and buffers the few writes inside it as patches. To commit, it syncs the file, atomically
writes the patches to the journal, applies them, and deletes the journal. If the process dies in
between, the next one to open the file applies the journal.
"""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from chirpmark.core.atomic import PARTIAL_SUFFIX, atomic_path
from chirpmark.core.errors import ChirpmarkError

_VERSION = 1

type _Patches = list[tuple[int, bytes]]


class PatchedFile(FileIO):
    """A file whose reads include `patches`, a list of (offset, bytes) that are not on disk.

    Writes below `committed_size` become patches. A write error is stored in `error` and not
    raised, since HDF5 cannot close a file after one, and crashes at exit.
    """

    def __init__(self, path: Path, mode: str) -> None:
        super().__init__(path, mode)
        self.path, self.committed_size = path, 0
        self.patches: _Patches = []
        self.error: OSError | None = None

    def readinto(self, buffer: Any, /) -> int:
        size = super().readinto(buffer) or 0
        if self.patches:
            view, start = memoryview(buffer).cast("B"), self.tell() - size
            for offset, data in self.patches:
                low, high = max(start, offset), min(start + size, offset + len(data))
                if low < high:
                    view[low - start : high - start] = data[low - offset : high - offset]
        return size

    def write(self, data: Any, /) -> int:
        view, offset = memoryview(data).cast("B"), self.tell()
        if patch := bytes(view[: max(0, self.committed_size - offset)]):
            self.patches.append((offset, patch))
        try:
            if not self.error:
                _write_at(self, offset + len(patch), view[len(patch) :])
        except OSError as error:
            self.error = error
        return len(view)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(max(size or 0, self.committed_size))
        except OSError as error:
            self.error = self.error or error
            return 0

    def load_journal(self) -> None:
        """Recover an interrupted commit, or read through its journal if the file is locked."""
        if get_journal_path(self.path).exists():
            with suppress(OSError), lock_file(self.path, timeout_s=0):
                pass
        self.patches = _read_journal(self)


def get_journal_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.journal")


@contextmanager
def lock_file(path: Path, timeout_s: float = -1) -> Iterator[None]:
    """Exclude other writers of the resolved `path`, and complete the commit of a killed one."""
    from filelock import FileLock

    journal = get_journal_path(path)
    with FileLock(path.with_name(f".{path.name}.lock"), timeout_s):
        if journal.exists() and path.exists():
            with FileIO(path, "r+") as file:
                _apply_patches(file, _read_journal(file))
        journal.unlink(missing_ok=True)
        for name in (path.name, journal.name):
            for stale in path.parent.glob(f".{glob.escape(name)}.????????{PARTIAL_SUFFIX}"):
                stale.unlink()
        yield


@contextmanager
def update_file(path: Path, committed_size: int) -> Iterator[PatchedFile]:
    """Open a transaction, under `lock_file`. If `committed_size` is 0, it creates the file."""
    if not committed_size:
        with atomic_path(path) as partial, _open_transaction(partial, "x+", 0) as file:
            yield file
        return
    with _open_transaction(path, "r+", committed_size) as file:
        yield file
    with FileIO(path, "r+") as raw_file:
        _apply_patches(raw_file, file.patches)
    get_journal_path(path).unlink()


@contextmanager
def _open_transaction(path: Path, mode: str, committed_size: int) -> Iterator[PatchedFile]:
    """Yield the file, and then write the journal. On an error, remove the appended bytes."""
    with PatchedFile(path, mode) as file:
        file.committed_size = committed_size
        file.truncate()
        try:
            try:
                yield file
            finally:
                if file.error:
                    raise file.error
            if committed_size:
                _write_journal(file)
        except BaseException:
            get_journal_path(path).unlink(missing_ok=True)
            file.truncate()
            raise


def _write_journal(file: PatchedFile) -> None:
    os.fsync(file.fileno())
    ranges = [(offset, len(data)) for offset, data in file.patches]
    old_bytes, new_bytes = b"".join(_read_at(file, *r) for r in ranges), bytearray()
    # Patches may overlap, so each range is recorded with its final content.
    for offset, size in ranges:
        file.seek(offset)
        file.readinto(buffer := bytearray(size))
        new_bytes += buffer
    with atomic_path(get_journal_path(file.path)) as partial, partial.open("wb") as journal:
        np.savez(
            journal,
            version=_VERSION,
            file_size=file.seek(0, os.SEEK_END),
            ranges=np.array(ranges, np.int64).reshape(-1, 2),
            old=np.frombuffer(old_bytes, np.uint8),
            new=np.frombuffer(new_bytes, np.uint8),
        )
    if os.name == "posix":  # The rename must reach the disk before any patch does.
        directory = os.open(file.path.parent, os.O_RDONLY)
        with suppress(OSError):  # Some network file systems cannot sync a directory.
            os.fsync(directory)
        os.close(directory)
    file.patches = _split_patches(ranges, bytes(new_bytes))


def _read_journal(file: FileIO) -> _Patches:
    """Return the journal's patches, or none if the file was replaced after it was written."""
    path = get_journal_path(Path(str(file.name)))
    try:
        with path.open("rb") as stream, np.load(stream) as journal:
            if journal["version"] != _VERSION:
                raise ValueError(f"its version is {journal['version']}")
            ranges, old, new = journal["ranges"].tolist(), journal["old"], journal["new"]
            if file.seek(0, os.SEEK_END) < journal["file_size"]:
                return []
        current = np.frombuffer(b"".join(_read_at(file, *r) for r in ranges), np.uint8)
        is_match = np.all((current == old) | (current == new))
    except FileNotFoundError:
        return []
    except (BadZipFile, ValueError, KeyError, EOFError) as error:
        raise ChirpmarkError(f"Could not read the journal {path}: {error}.") from None
    return _split_patches(ranges, new.tobytes()) if is_match else []


def _split_patches(ranges: list[tuple[int, int]], data: bytes) -> _Patches:
    ends = np.cumsum([size for _, size in ranges], dtype=int).tolist()
    return [(start, data[end - n : end]) for (start, n), end in zip(ranges, ends, strict=True)]


def _apply_patches(file: FileIO, patches: _Patches) -> None:
    for offset, data in patches:
        _write_at(file, offset, memoryview(data))
    os.fsync(file.fileno())


def _read_at(file: FileIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return FileIO.read(file, size)


def _write_at(file: FileIO, offset: int, data: memoryview) -> None:
    file.seek(offset)
    while data:
        data = data[FileIO.write(file, data) :]
