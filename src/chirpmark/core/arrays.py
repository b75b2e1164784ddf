"""Chunking, subsampling and grouping of array rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]

CHUNK_BYTES = 4 << 20


def compute_chunk_size(row_bytes: int) -> int:
    """Return the rows per chunk: at most 128, since a stage may enlarge each row."""
    return min(128, max(1, CHUNK_BYTES // max(1, row_bytes)))


def split_chunks(rows: Array, chunk_size: int) -> list[Array]:
    """Split `rows` into consecutive views of `chunk_size` rows. The last may be shorter."""
    return [rows[start : start + chunk_size] for start in range(0, len(rows), chunk_size)]


def subsample_evenly(rows: Array, count: int) -> Array:
    """Return at most `count` of `rows`, evenly spaced."""
    return rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).round().astype(np.intp)]


def get_unique_labels(labels: Array) -> list[str]:
    """Return the distinct labels, in order of first appearance."""
    return list(dict.fromkeys(labels.tolist()))


def group_rows_by_label(labels: Array) -> dict[str, Array]:
    """Return each label's row indices, with the labels in order of first appearance."""
    rows: dict[str, list[int]] = {}
    for row, label in enumerate(labels.tolist()):
        rows.setdefault(label, []).append(row)
    return {label: np.array(indices) for label, indices in rows.items()}
