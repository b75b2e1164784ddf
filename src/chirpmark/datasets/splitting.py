"""Selection of devices and bursts, and their assignment to splits."""

from collections.abc import Iterator

import numpy as np

from chirpmark.core import limits
from chirpmark.core.arrays import Array, get_unique_labels, group_rows_by_label
from chirpmark.core.errors import ChirpmarkError
from chirpmark.datasets.base import Dataset

MIN_BURSTS = 10
"""The minimum that a 70/10/20 split can divide."""


def select_devices(dataset: Dataset, labels: Array) -> list[str]:
    """Return the labels that `dataset.devices` selects."""
    present = get_unique_labels(labels)
    if not isinstance(dataset.devices, list):
        devices = present[: dataset.devices]
    elif missing := [name for name in dataset.devices if name not in present]:
        raise ChirpmarkError(f"dataset.devices lists {missing}, but {dataset.path} has {present}.")
    else:
        devices = [name for name in present if name in dataset.devices]
    if len(devices) > limits.MAX_DEVICES:
        raise ChirpmarkError(
            f"There are {len(devices)} devices; the limit is {limits.MAX_DEVICES}."
        )
    return devices


def limit_rows(labels: Array, sessions: Array, limit: int | None) -> Array:
    """Return the first `limit` rows of each device in each session, grouped by device."""
    selected = [np.empty(0, np.intp)]
    for device_rows in group_rows_by_label(labels).values():
        indices = group_rows_by_label(sessions[device_rows]).values()
        selected += [device_rows[session_indices[:limit]] for session_indices in indices]
    return np.concatenate(selected)


def assign_splits(
    dataset: Dataset, columns: dict[str, Array], rows: Array, seed: int
) -> dict[str, Array]:
    """Assign `rows` to "train", "val" and "test", as `dataset.split` specifies.

    Each device's test rows are its last fifth (`ordered`), a random fifth, one contiguous block
    (`kfold`), one session, or none if `dataset.test_path` is set.
    """
    if dataset.split in ("ordered", "random"):
        shuffle, hold_test = dataset.split == "random", not dataset.test_path
        return split_rows(columns, rows, shuffle=shuffle, seed=seed, hold_test=hold_test)
    folds = columns["session"].copy()
    if dataset.split == "kfold":
        for _, device_rows, ranks in _iter_group_ranks(columns, rows):
            folds[device_rows] = ranks * dataset.fold_count // (ranks.max() + 1)
    is_test = folds[rows] == dataset.fold
    splits = split_rows(columns, rows[~is_test], shuffle=False, seed=seed, hold_test=False)
    return splits | {"test": rows[is_test]}


def split_rows(
    columns: dict[str, Array], rows: Array, *, shuffle: bool, seed: int, hold_test: bool
) -> dict[str, Array]:
    """Split each device's `rows` 70/10/20, or 70/10 without `hold_test`.

    Rows with one value of the `group` column are copies, and stay together. Each split is in
    recording order.
    """
    fractions = np.array([0.7, 0.8]) / (1.0 if hold_test else 0.8)
    splits = {name: [np.empty(0, np.intp)] for name in ("train", "val", "test")}
    for label, device_rows, ranks in _iter_group_ranks(columns, rows):
        order = np.arange(ranks.max() + 1)
        if shuffle:
            # Seeded by label, so that excluding a device does not change the others' splits.
            order = np.random.default_rng([seed, *label.encode()]).permutation(order)
        boundaries = np.floor(fractions * len(order) + 0.501).astype(int)
        for split, split_ranks in zip(splits.values(), np.split(order, boundaries), strict=True):
            split.append(device_rows[np.isin(ranks, split_ranks)])
    return {name: np.concatenate(split) for name, split in splits.items()}


def _iter_group_ranks(columns: dict[str, Array], rows: Array) -> Iterator[tuple[str, Array, Array]]:
    """Yield each label, its rows, and the rank of each row's group by first appearance."""
    groups = columns.get("group", np.arange(len(columns["label"])))
    for label, indices in group_rows_by_label(columns["label"][rows]).items():
        _, first, inverse = np.unique(groups[rows[indices]], return_index=True, return_inverse=True)
        yield label, rows[indices], first.argsort().argsort()[inverse]
