"""The sample of test embeddings that a run stores for the report."""

from pathlib import Path

import numpy as np

from chirpmark.core.arrays import Array, subsample_evenly
from chirpmark.core.atomic import atomic_path
from chirpmark.runs.run_directory import EMBEDDINGS_FILE

MAX_BURSTS, _MAX_DIMENSIONS = 400, 32


def write_embeddings(directory: Path, embeddings: Array, labels: Array) -> None:
    """Store an even sample of `embeddings` (burst, dimension), with their true `labels`.

    The file's size is bounded: it has at most 400 bursts, and their first 32 principal components.
    """
    rows = subsample_evenly(np.argsort(labels, kind="stable"), MAX_BURSTS)
    points = np.asarray(embeddings[rows], np.float64)
    if points.shape[1] > _MAX_DIMENSIONS:
        points -= points.mean(axis=0)
        variances, axes = np.linalg.eigh(points @ points.T)
        points = (axes * np.sqrt(variances.clip(0)))[:, ::-1][:, :_MAX_DIMENSIONS]
    with atomic_path(directory / EMBEDDINGS_FILE) as partial, partial.open("wb") as file:
        np.savez(file, points=points.astype(np.float32), labels=np.asarray(labels[rows], str))
