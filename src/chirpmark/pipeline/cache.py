"""A content-addressed disk cache with checksums, file locks and LRU eviction."""

import json
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock, Timeout

from chirpmark.core.arrays import Array
from chirpmark.core.atomic import PARTIAL_SUFFIX, atomic_path
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.hashing import compute_digest, compute_file_digest
from chirpmark.core.timing import record_timings
from chirpmark.core.types import Batch, Radio
from chirpmark.core.validation import require_number
from chirpmark.pipeline.rejection import RejectedBurst, drop_rejected

_FORMAT = 2
_ENTRY_NAME = re.compile(rf"\.?(\w+-[0-9a-f]{{32}})(\.[0-9a-f]{{8}}{PARTIAL_SUFFIX})?")

type Arrays = dict[str, Array]
type Metadata = dict[str, Any]
type _Writer = Callable[[Path], tuple[Metadata, Arrays]]


@dataclass(frozen=True)
class CacheEntry:
    """A memory-mapped batch, the seconds by stage that computed it, and the bursts rejected."""

    key: str
    batch: Batch
    seconds: dict[str, float]
    rejected_bursts: list[RejectedBurst]


@dataclass(frozen=True)
class TimedBatch(Batch):
    """A chunk of a cache entry, with the seconds by stage that computed it."""

    seconds: dict[str, float] = field(default_factory=dict)


class Cache:
    """A directory of entries, shared between processes. A corrupt entry is recomputed.

    Parameters
    ----------
    directory : Path
    limit_gb : float, default=20
        The least recently used entries are evicted above this size.

    Attributes
    ----------
    misses : list of str
        The name of each entry that this instance computed.
    """

    def __init__(self, directory: Path, limit_gb: float = 20) -> None:
        require_number("cache_limit_gb", limit_gb, 0, 1e9)
        self.directory = directory
        self.limit_bytes = limit_gb * 1e9
        self.misses: list[str] = []

    def get_bursts(self, name: str, key: str, compute: Callable[[], Iterable[Batch]]) -> CacheEntry:
        """Return the entry for `key`. On a miss, concatenate the chunks that `compute` yields."""
        with self._open_entry(name, key, lambda path: _write_bursts(path, compute())) as opened:
            path, metadata, columns = opened
            dtype, shape = metadata["dtype"], tuple(metadata["shape"])
            # An empty file cannot be memory-mapped.
            data = np.memmap(path / "data", dtype, "r", 0, shape) if shape[0] else np.empty(shape)
        batch = Batch(np.asarray(data, dtype), Radio(**metadata["radio"]), columns)
        rejected_bursts = [RejectedBurst(*fields) for fields in metadata["rejected_bursts"]]
        return CacheEntry(key, batch, metadata["seconds"], rejected_bursts)

    def get_arrays(
        self, name: str, key: str, compute: Callable[[], Arrays]
    ) -> tuple[Arrays, dict[str, float]]:
        """Return the cached result of `compute`, and the seconds by stage that it took."""
        with self._open_entry(name, key, lambda _: ({}, compute())) as (_, metadata, arrays):
            return arrays, metadata["seconds"]

    def get_entry_sizes(self) -> dict[Path, int]:
        """Return each entry's size in bytes, least recently used first. Other files are skipped."""
        entries = []
        for path in self.directory.glob("*-*"):
            # Another process may evict the entry concurrently.
            with suppress(FileNotFoundError):
                if _ENTRY_NAME.fullmatch(path.name) and path.is_dir():
                    size = sum(file.stat().st_size for file in path.iterdir())
                    entries.append((path.stat().st_mtime_ns, path, size))
        return {path: size for _, path, size in sorted(entries)}

    def evict_entries(self) -> None:
        """Remove partial entries and those above the size limit, unless they are locked."""
        sizes = self.get_entry_sizes()
        total_bytes = sum(sizes.values())
        for path, size in sizes.items():
            if total_bytes > self.limit_bytes or path.suffix == PARTIAL_SUFFIX:
                with suppress(Timeout), self._get_lock(_ENTRY_NAME.sub(r"\1", path.name), 0):
                    shutil.rmtree(path, ignore_errors=True)
                    total_bytes -= size

    def _get_lock(self, name: str, timeout_s: float = -1) -> FileLock:
        return FileLock(self.directory / ".locks" / name, timeout=timeout_s)

    @contextmanager
    def _open_entry(
        self, name: str, key: str, write: _Writer
    ) -> Iterator[tuple[Path, Metadata, Arrays]]:
        prefix = re.sub(r"[^a-zA-Z0-9]", "_", name)
        path = self.directory / f"{prefix}-{compute_digest(_FORMAT, key)}"
        with self._get_lock(path.name):
            metadata = _read_verified_metadata(path)
            if is_miss := not metadata:
                shutil.rmtree(path, ignore_errors=True)
                # No fsync: the checksums detect an entry that a power failure truncated.
                with atomic_path(path, durable=False) as partial_path:
                    metadata = _write_entry(partial_path, write)
                self.misses.append(name)
            os.utime(path, ns=(time.time_ns(),) * 2)
            with np.load(path / "arrays.npz") as arrays:
                yield path, metadata, dict(arrays)
        if is_miss:
            self.evict_entries()


def _write_entry(path: Path, write: _Writer) -> Metadata:
    path.mkdir()
    with record_timings() as seconds:
        metadata, arrays = write(path)
    np.savez(path / "arrays.npz", allow_pickle=False, **arrays)
    metadata.setdefault("files", {})["arrays.npz"] = compute_file_digest(path / "arrays.npz")
    metadata.setdefault("seconds", dict(seconds))
    (path / "meta.json").write_text(json.dumps([metadata, compute_digest(metadata)]))
    return metadata


def _read_verified_metadata(path: Path) -> Metadata:
    """Return an entry's metadata, or an empty dict if the entry is missing or corrupt."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        metadata, checksum = json.loads((path / "meta.json").read_bytes())
        if compute_digest(metadata) == checksum and all(
            compute_file_digest(path / name) == digest for name, digest in metadata["files"].items()
        ):
            return dict(metadata)
    return {}


def _write_bursts(path: Path, chunks: Iterable[Batch]) -> tuple[Metadata, Arrays]:
    hasher, row_count, rejected_bursts = xxhash.xxh3_128(), 0, []
    layouts: set[tuple[Any, ...]] = set()
    columns: list[Arrays] = []
    seconds: Counter[str] = Counter()
    with (path / "data").open("wb") as file:
        for computed in chunks:
            seconds.update(computed.seconds if isinstance(computed, TimedBatch) else {})
            chunk, records = drop_rejected(computed)
            layouts.add((chunk.data.dtype.str, chunk.data.shape[1:], chunk.radio))
            if len(layouts) > 1:
                raise ChirpmarkError(f"Bursts differ in dtype, shape or radio: {layouts}.")
            block = np.ascontiguousarray(chunk.data).reshape(-1).view(np.uint8).data
            file.write(block)
            hasher.update(block)
            row_count += len(chunk)
            rejected_bursts += records
            columns.append(chunk.columns)
    if not layouts:
        raise ChirpmarkError("The input contains no bursts.")
    dtype, shape, radio = layouts.pop()
    metadata = {"dtype": dtype, "shape": [row_count, *shape], "radio": asdict(radio)}
    metadata |= {"rejected_bursts": rejected_bursts, "files": {"data": hasher.hexdigest()}}
    metadata["seconds"] = dict(seconds)
    return metadata, {key: np.concatenate([part[key] for part in columns]) for key in columns[0]}
