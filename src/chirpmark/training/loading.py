"""Reading a data set's recordings through the cache."""

import os
from collections.abc import Iterator
from itertools import batched, chain
from pathlib import Path

import numpy as np

from chirpmark.core import hashing
from chirpmark.core.hashing import compute_digest
from chirpmark.core.progress import track_progress
from chirpmark.core.threads import parallel_map
from chirpmark.core.types import Batch
from chirpmark.datasets.base import Dataset
from chirpmark.dsp.near_duplicates import compute_signatures
from chirpmark.pipeline.cache import Cache, CacheEntry
from chirpmark.pipeline.component_digest import compute_component_digest

_NON_CONTENT_SETTINGS = ("path", "test_path", "enroll_path", "unknown", "split", "folds", "fold")


def read_bursts(dataset: Dataset, path_key: str, cache: Cache) -> CacheEntry:
    """Read the recordings of `dataset.<path_key>` into one cache entry.

    The columns `digest` and `signature` identify a burst by its content, and `session` is the index
    of its path.
    """
    paths = dataset.get_paths(path_key)
    settings = vars(dataset)["settings"] | dict.fromkeys(_NON_CONTENT_SETTINGS)
    contents = [(_compute_path_digest(dataset, path), dataset.get_roles(path)) for path in paths]
    key = compute_digest(contents, settings, compute_component_digest(type(dataset), read_bursts))

    def iter_chunks() -> Iterator[Batch]:
        with track_progress("reading", None) as advance:
            for session, path in enumerate(paths):
                for chunk in parallel_map(_add_content_columns, dataset.read(path)):
                    if len(paths) > 1:
                        sources = np.strings.add(f"{session}:", chunk.columns["source"])
                        chunk = chunk.with_columns(source=sources)
                    if "group" in chunk.columns:
                        chunk = chunk.with_columns(
                            group=chunk.columns["group"] * len(paths) + session
                        )
                    yield chunk.with_columns(session=np.full(len(chunk), session))
                    advance(len(chunk))

    return cache.get_bursts("bursts", key, iter_chunks)


def _add_content_columns(chunk: Batch) -> Batch:
    digests = hashing.compute_row_digests(chunk.data)
    return chunk.with_columns(digest=digests, signature=compute_signatures(chunk.data))


def _compute_path_digest(dataset: Dataset, path: Path) -> str:
    files = dataset.files(path)
    # Relative names are part of each burst's `source`; the directory's location is not.
    names = [os.path.relpath(file, path) for file in files]
    # Grouped, since dispatching a small file to a thread costs more than reading it.
    groups = batched(files, 1 + len(files) // 64, strict=False)
    digests = parallel_map(lambda group: [*map(hashing.compute_file_digest, group)], groups)
    return compute_digest(path.name, names, [*chain(*digests)])
