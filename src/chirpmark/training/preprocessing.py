"""Cached preprocessing of a run's splits. It imports no Lightning, unlike `BurstDataModule`."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import numpy as np

from chirpmark.core.arrays import get_unique_labels
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.hashing import compute_code_digest, compute_digest
from chirpmark.core.threads import is_global_zero
from chirpmark.core.types import Batch
from chirpmark.datasets.augmentation import Augmentation
from chirpmark.pipeline.cache import Cache, CacheEntry
from chirpmark.pipeline.preprocessor import BatchSource, Preprocessor, get_training_rows
from chirpmark.training.config import ExperimentConfig
from chirpmark.training.recordings import Split

logger = logging.getLogger(__name__)

_MIN_TRAINING_BURSTS = 3


@dataclass(frozen=True)
class TrainingData:
    """Preprocessed bursts: `train` and `val` are views of `entry`. `devices` is in class order."""

    entry: CacheEntry
    train: Batch
    val: Batch
    devices: list[str]


def preprocess_training_splits(config: ExperimentConfig, train: Split, val: Split) -> TrainingData:
    """Fit the stages on `train` and its augmented copies, and transform them and `val`."""
    initial_counts = Counter(train.get_column("label").tolist())

    def require_enough_bursts(entry: CacheEntry) -> None:
        columns = entry.batch.columns
        counts = Counter(columns["label"][columns["train"] & (columns["copy"] == 0)].tolist())
        depleted = [device for device in initial_counts if counts[device] < _MIN_TRAINING_BURSTS]
        if depleted or columns["train"].all():
            details = ", ".join(f"{d}: {counts[d]} of {initial_counts[d]}" for d in depleted[:10])
            raise ChirpmarkError(
                f"Too few bursts remain for training ({details or 'validation: 0'}). Check that "
                f"dataset.radio ({entry.batch.radio}) matches them.{_describe_rejections(entry)}"
            )

    source = _create_fit_source(train, val, config.augment, config.seed)
    entry = config.preprocessor.transform_cached(
        source, config.cache, fit=True, validate=require_enough_bursts
    )
    inputs = get_training_rows(entry.batch)
    devices = get_unique_labels(inputs.columns["label"])
    if is_global_zero():
        logger.info(f"Training on {len(inputs):,} bursts of {len(devices)} devices.")
    return TrainingData(entry, inputs, entry.batch[len(inputs) :], devices)


def preprocess_held_out_split(
    preprocessor: Preprocessor, source: BatchSource, cache: Cache, devices: list[str] | None = None
) -> CacheEntry:
    """Transform test or enrollment bursts one at a time, exactly as `identify` does.

    `devices` is given for the test split, which must retain a burst of one of them.
    """

    def require_usable_burst(entry: CacheEntry) -> None:
        labels = entry.batch.columns["label"]
        if not np.isin(labels, devices or labels).any():
            subset = "of a known device in the test" if devices else "in the test or enroll"
            raise ChirpmarkError(f"No usable burst {subset} split.{_describe_rejections(entry)}")

    return preprocessor.transform_cached(
        source, cache, per_burst=True, validate=require_usable_burst
    )


def _create_fit_source(train: Split, val: Split, augment: Augmentation, seed: int) -> BatchSource:
    """Concatenate the training bursts, their augmented copies and the validation bursts."""

    def iter_chunks() -> Iterator[Batch]:
        for split, copy in [(train, copy) for copy in range(augment.copies + 1)] + [(val, 0)]:
            for index, chunk in enumerate(split.iter_chunks(train.radio)):
                if copy:
                    chunk = augment.augment_batch(chunk, np.random.default_rng([seed, copy, index]))
                yield chunk.with_columns(
                    train=np.full(len(chunk), split is train), copy=np.full(len(chunk), copy)
                )

    augment_key = (
        [asdict(augment), seed, compute_code_digest(_create_fit_source)] if augment.copies else None
    )
    key = compute_digest(train.to_source(train.radio).key, val.rows, augment_key)
    return BatchSource(key, len(train.rows) * (augment.copies + 1) + len(val.rows), iter_chunks)


def _describe_rejections(entry: CacheEntry) -> str:
    reasons = Counter(burst.reason for burst in entry.rejected_bursts).most_common(1)
    return f" Most frequent rejection reason: {reasons[0][0]}." if reasons else ""
