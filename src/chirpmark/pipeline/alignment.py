"""Alignment of a data set's bursts when it is loaded, and the reuse of those estimates.

The estimates are stored as columns, with a key of the samples that they describe. The key no
longer matches once a burst is augmented or resampled, so the align stage then runs again.
"""

import time
from dataclasses import asdict, replace

import numpy as np

from chirpmark.core.arrays import Array, compute_chunk_size, split_chunks
from chirpmark.core.hashing import compute_code_digest, compute_digest, compute_row_digests
from chirpmark.core.progress import track_progress
from chirpmark.core.threads import parallel_map
from chirpmark.core.types import Batch
from chirpmark.pipeline.cache import Arrays, Cache, CacheEntry
from chirpmark.stages.base import Stage

KEY_COLUMN, SECONDS_COLUMN = "alignment_key", "alignment_s"


def validate_bursts(
    entry: CacheEntry, rows: Array, align: Stage, cache: Cache
) -> tuple[CacheEntry, Array]:
    """Align `rows` of `entry`.

    Returns
    -------
    CacheEntry
        `entry`, with the align stage's columns. They are zero outside `rows`.
    ndarray of str, shape (row,)
        Why each burst is rejected, or "".
    """
    batch = entry.batch

    def align_chunk(chunk_rows: Array) -> Arrays:
        chunk = batch[chunk_rows]
        start = time.perf_counter()
        columns = align.transform(chunk).columns
        burst_s = (time.perf_counter() - start) / len(chunk)
        estimates = {
            k: values for k, values in columns.items() if values is not chunk.columns.get(k)
        }
        keys = _compute_keys(align, chunk)
        return estimates | {KEY_COLUMN: keys, SECONDS_COLUMN: np.full(len(chunk), burst_s)}

    def align_rows() -> Arrays:
        # This first call also excludes JIT compilation from the stage's time.
        parts = [{name: values[:0] for name, values in align_chunk(np.arange(1)).items()}]
        chunks = split_chunks(rows, compute_chunk_size(batch.data[:1].nbytes))
        with track_progress("validating", len(rows)) as advance:
            for part in parallel_map(align_chunk, chunks):
                parts.append(part)
                advance(len(part[KEY_COLUMN]))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    code_digest = compute_code_digest(type(align), validate_bursts)
    key = compute_digest(entry.key, rows, align.settings, code_digest)
    arrays, _ = cache.get_arrays("validation", key, align_rows)
    columns = {k: np.zeros_like(v, shape=(len(batch), *v.shape[1:])) for k, v in arrays.items()}
    for name, values in arrays.items():
        columns[name][rows] = values
    return replace(entry, batch=batch.with_columns(**columns)), arrays["reason"]


def is_aligned(align: Stage, chunk: Batch) -> bool:
    """Whether the columns of `chunk` are what `align` would estimate from its samples."""
    keys = chunk.columns.get(KEY_COLUMN)
    return keys is not None and np.array_equal(keys, _compute_keys(align, chunk))


def _compute_keys(align: Stage, chunk: Batch) -> Array:
    context = compute_digest(align.settings, asdict(chunk.radio))
    return compute_row_digests(chunk.data) ^ np.uint64(int(context[:16], 16))
