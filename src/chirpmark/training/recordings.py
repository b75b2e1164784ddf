"""The usable bursts of a recording, and subsets of them."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from chirpmark.core.arrays import Array, compute_chunk_size, get_unique_labels, split_chunks
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.hashing import compute_code_digest, compute_digest
from chirpmark.core.types import Batch, Radio
from chirpmark.datasets import splitting
from chirpmark.dsp.resampling import resample_batch
from chirpmark.pipeline.alignment import validate_bursts
from chirpmark.pipeline.cache import Arrays, CacheEntry
from chirpmark.pipeline.preprocessor import BatchSource
from chirpmark.pipeline.rejection import RejectedBurst, drop_rejected
from chirpmark.training.config import ExperimentConfig
from chirpmark.training.duplicates import CONTENT_COLUMNS, find_duplicates
from chirpmark.training.loading import read_bursts

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    """A subset of the rows of a cached recording."""

    entry: CacheEntry
    rows: Array

    @property
    def radio(self) -> Radio:
        return self.entry.batch.radio

    @property
    def labels(self) -> list[str]:
        return get_unique_labels(self.get_column("label"))

    def get_content_columns(self) -> Arrays:
        return {name: self.get_column(name) for name in CONTENT_COLUMNS}

    def get_column(self, name: str) -> Array:
        return np.asarray(self.entry.batch.columns[name][self.rows])

    def select_rows(self, selection: Array) -> Split:
        """Return the rows at a Boolean mask or at indices into this split."""
        return Split(self.entry, self.rows[selection])

    def iter_chunks(self, radio: Radio) -> Iterator[Batch]:
        """Yield the bursts, resampled to the sample rate of `radio`."""
        for rows in split_chunks(self.rows, compute_chunk_size(self.entry.batch.data[:1].nbytes)):
            yield resample_batch(self.entry.batch[rows], radio)

    def to_source(self, radio: Radio) -> BatchSource:
        key = compute_digest(self.entry.key, self.rows, asdict(radio), compute_code_digest(Split))
        return BatchSource(key, len(self.rows), lambda: self.iter_chunks(radio))


def load_recording(config: ExperimentConfig, key: str, earlier: Sequence[Arrays] = ()) -> Split:
    """Return the valid, distinct bursts of `dataset.<key>`, within its limits.

    A burst that repeats one of `earlier`, which are content columns, is not distinct.
    """
    dataset, cache = config.dataset, config.cache
    entry = read_bursts(dataset, key, cache)
    labels = entry.batch.columns["label"]
    rows = np.arange(len(labels))
    if key == "path":
        devices = splitting.select_devices(dataset, labels) + dataset.unknown
        rows = np.flatnonzero(np.isin(labels, devices))
    entry, reasons = validate_bursts(entry, rows, config.preprocessor.stages["align"], cache)
    selected = Split(entry, rows)
    columns = {name: selected.get_column(name) for name in ("source", "label")}
    _, records = drop_rejected(Batch(rows, selected.radio, columns | {"reason": reasons}))
    selected = Split(replace(entry, rejected_bursts=records), rows)
    valid = selected.select_rows(reasons == "")
    missing = sorted(set(selected.labels) - set(valid.labels))
    if missing and not (key == "path" and dataset.has_address_labels() and len(valid.rows)):
        raise ChirpmarkError(
            f"dataset.{key} has no usable burst of {missing[:10]}.{explain_rejections(valid)}"
        )
    is_copy = find_duplicates(valid.get_content_columns(), earlier, valid.radio, cache)
    distinct = drop_duplicates(valid, is_copy, f"dataset.{key}")
    limit = dataset.test_bursts_per_device if key == "test_path" else dataset.bursts_per_device
    labels, sessions = map(distinct.get_column, ("label", "session"))
    return distinct.select_rows(splitting.limit_rows(labels, sessions, limit))


def list_rejected_bursts(splits: dict[str, Split]) -> list[RejectedBurst]:
    """Return the bursts that validation rejected before they could enter a split."""
    entries = {id(split.entry): split.entry for split in splits.values()}
    return [burst for entry in entries.values() for burst in entry.rejected_bursts]


def explain_rejections(split: Split) -> str:
    if not (rejected := split.entry.rejected_bursts):
        return ""
    reason = Counter(burst.reason for burst in rejected).most_common(1)[0][0]
    return (
        f" {len(rejected)} bursts were rejected, most often with the reason: {reason}. "
        f"Check that dataset.radio ({split.radio}) describes them."
    )


def drop_labels(split: Split, labels: list[str]) -> Split:
    return split.select_rows(~np.isin(split.get_column("label"), labels))


def drop_duplicates(split: Split, is_copy: Array, name: str) -> Split:
    distinct = split.select_rows(~is_copy)
    if missing := sorted(set(split.labels) - set(distinct.labels)):
        raise ChirpmarkError(
            f"Every burst of {missing[:10]} in {name} duplicates one that the model is fitted on. "
            "Use a different recording."
        )
    if is_copy.any():
        logger.warning(f"Dropped {is_copy.sum()} duplicate bursts from {name}.")
    return distinct
