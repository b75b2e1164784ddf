"""The identity of a run's data, by which the report groups runs."""

from typing import Any

import numpy as np

from chirpmark.core.hashing import compute_digest
from chirpmark.training.config import ExperimentConfig
from chirpmark.training.recordings import Split, drop_labels


def describe_data(config: ExperimentConfig, splits: dict[str, Split]) -> dict[str, Any]:
    """Return the `data` entry of run.json."""
    dataset = config.dataset
    path_lists = filter(None, map(dataset.get_paths, ("path", "test_path")))
    name = " to ".join(" + ".join(p.absolute().name for p in paths) for paths in path_lists)
    if dataset.fold_count > 1:
        # Each fold tests other bursts of the unknown devices, yet all folds need one digest.
        splits = {key: drop_labels(split, dataset.unknown) for key, split in splits.items()}
    digests, labels = (
        np.concatenate([split.get_column(column) for split in splits.values()]).tolist()
        for column in ("digest", "label")
    )
    return {
        "name": f"simulated {name}" if dataset.simulated else name,
        "simulated": dataset.simulated,
        # Sorted, so that every partition of the same bursts has one digest.
        "digest": compute_digest(sorted(zip(digests, labels, strict=True))),
        "split": dataset.split if dataset.path else None,
        "folds": dataset.fold_count if dataset.fold_count > 1 else None,
        "unknown": dataset.unknown,
        "enrolled": "enroll" in splits,
    }
