"""Partitioning of a data set into disjoint splits."""

import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.types import Radio
from chirpmark.datasets import splitting
from chirpmark.dsp.resampling import get_radio_mismatch
from chirpmark.training.config import ExperimentConfig
from chirpmark.training.duplicates import find_duplicates, find_fitted_bursts
from chirpmark.training.recordings import (
    Split,
    drop_duplicates,
    drop_labels,
    explain_rejections,
    load_recording,
)

logger = logging.getLogger(__name__)


def create_splits(
    config: ExperimentConfig,
    known_devices: Sequence[str] | None = None,
    fitted_digests: Array | None = None,
    fitted_signatures: Array | None = None,
) -> dict[str, Split]:
    """Load the data set and partition it into disjoint splits.

    Invalid and duplicate bursts are removed first, then the limits apply, then the rest is split.

    Parameters
    ----------
    config : ExperimentConfig
    known_devices : sequence of str, optional
        Labels enrolled in a pretrained bundle. Defaults to the training labels.
    fitted_digests, fitted_signatures : ndarray, optional
        The bursts that the bundle was fitted on. Their copies are dropped from "enroll" and "test".

    Returns
    -------
    dict of str to Split
        "test"; "train" and "val" if `dataset.path` is set; "enroll" if `dataset.enroll_path` is.
    """
    dataset, cache = config.dataset, config.cache
    splits = _split_primary_recording(config) if dataset.path else {}
    enrolled = list(known_devices or splits["train"].labels)
    if conflicts := sorted(set(enrolled) & set(dataset.unknown)):
        raise ChirpmarkError(f"dataset.unknown lists {conflicts}, which the bundle has enrolled.")
    for name in "enroll", "test":
        if getattr(dataset, f"{name}_path"):
            earlier = [splits[k].get_content_columns() for k in splits if k != "test"]
            splits[name] = load_recording(config, f"{name}_path", earlier)
        if name in splits and fitted_digests is not None:
            split = splits[name]
            content = split.get_content_columns()
            is_copy = find_fitted_bursts(
                content, fitted_digests, fitted_signatures, split.radio, cache
            )
            splits[name] = drop_duplicates(split, is_copy, f"the {name} split")
        if name == "enroll" and name in splits:
            splits[name] = split = drop_labels(splits[name], dataset.unknown)
            enrolled = split.labels + ([] if dataset.enrolled_only else enrolled)
    excluded: set[str] = set()
    if train := splits.get("train"):
        excluded = set(train.entry.batch.columns["label"].tolist()) - set(train.labels)
    if "enroll" in splits and not dataset.test_path:
        content, earlier = (
            splits["test"].get_content_columns(),
            [splits["enroll"].get_content_columns()],
        )
        is_copy = find_duplicates(content, earlier, splits["test"].radio, cache)
        splits["test"] = drop_duplicates(splits["test"], is_copy, "the test split")
    splits["test"] = _select_test_devices(splits["test"], enrolled, dataset.unknown, excluded)
    return splits


def require_radio(splits: dict[str, Split], radio: Radio) -> None:
    for name, split in splits.items():
        if reason := get_radio_mismatch(split.radio, radio):
            raise ChirpmarkError(f"Cannot use the {name} split: {reason}.")


def _split_primary_recording(config: ExperimentConfig) -> dict[str, Split]:
    dataset, recording = config.dataset, load_recording(config, "path")
    if dataset.has_address_labels():
        usable_counts = Counter(recording.get_column("label").tolist())
        if sparse := [name for name, n in usable_counts.items() if n < splitting.MIN_BURSTS]:
            logger.warning(f"Left out {sparse}: under {splitting.MIN_BURSTS} usable bursts each.")
            recording = drop_labels(recording, sparse)
    entry = recording.entry
    rows_by_split = splitting.assign_splits(
        dataset, entry.batch.columns, recording.rows, config.seed
    )
    splits = {name: Split(entry, rows) for name, rows in rows_by_split.items()}
    for name in "train", "val":
        splits[name] = drop_labels(splits[name], dataset.unknown)
    if dataset.test_path:
        del splits["test"]
    devices = [label for label in recording.labels if label not in dataset.unknown]
    counts = [Counter(split.get_column("label").tolist()) for split in splits.values()]
    counts_by_device = {label: [count[label] for count in counts] for label in devices}
    insufficient = {
        label: numbers
        for label, numbers in counts_by_device.items()
        if sum(numbers) < splitting.MIN_BURSTS or not all(numbers)
    }
    if insufficient or len(devices) < 2:
        listed = list((insufficient or counts_by_device).items())[:20]
        summary = ", ".join(f"{label}: {'/'.join(map(str, n))}" for label, n in listed) or "none"
        raise ChirpmarkError(
            f"Training needs at least 2 devices with {splitting.MIN_BURSTS} usable bursts each, "
            f"and some in every split. Bursts in {'/'.join(splits)}: {summary}."
            + explain_rejections(recording)
        )
    return splits


def _select_test_devices(
    test: Split, enrolled: list[str], unknown: list[str], excluded: set[str]
) -> Split:
    present = test.labels
    if missing := [name for name in unknown if name not in present]:
        raise ChirpmarkError(f"dataset.unknown lists {missing}, but the test split has {present}.")
    if unexpected := [name for name in present if name not in {*enrolled, *unknown, *excluded}]:
        raise ChirpmarkError(
            f"The test split contains {unexpected}, which are not enrolled. Enroll them with "
            "dataset.enroll_path, list them in dataset.unknown, or set dataset.enrolled_only=false."
        )
    if untested := [name for name in enrolled if name not in present]:
        logger.warning(f"The test split has no burst of {len(untested)} devices: {untested[:10]}")
    return test.select_rows(np.isin(test.get_column("label"), enrolled + unknown))
