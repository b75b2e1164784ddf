"""Fitting of the gallery, and calibration of the open-set thresholds on validation bursts."""

import logging
import math
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from chirpmark.core.arrays import Array, group_rows_by_label, subsample_evenly
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.hashing import compute_code_digest, compute_digest
from chirpmark.core.progress import track_progress
from chirpmark.core.registry import build_component
from chirpmark.core.timing import time_stage
from chirpmark.core.types import Batch
from chirpmark.datasets.augmentation import Augmentation
from chirpmark.evaluation.metrics import encode_labels
from chirpmark.evaluation.scoring import compute_validation_metrics
from chirpmark.galleries.base import Gallery
from chirpmark.galleries.calibration import Calibration, compute_impostor_distances
from chirpmark.inference.bundle import Bundle
from chirpmark.inference.embedding import iter_features
from chirpmark.inference.label_checks import compute_median_cfo_hz
from chirpmark.models.interface import AnyModel
from chirpmark.pipeline.cache import Cache, CacheEntry
from chirpmark.pipeline.preprocessor import BatchSource, Preprocessor
from chirpmark.training.config import ExperimentConfig
from chirpmark.training.preprocessing import TrainingData
from chirpmark.training.recordings import Split

logger = logging.getLogger(__name__)

# Shen et al.'s ranges for indoor channels.
_GALLERY_AUGMENTATION = Augmentation(snr_db=[20, 80], multipath=True)
_MIN_GALLERY_COPIES = 1000
_CLEAN_BURSTS, _NOISY_COPIES, _SHIFTED_COPIES = 200, 600, 400
_SNR_MARGIN_DB = 10.0  # The added noise spans this much beyond the validation bursts' own SNRs.


def build_bundle(
    config: ExperimentConfig, model: AnyModel, data: TrainingData, splits: dict[str, Split]
) -> tuple[Bundle, Counter[str]]:
    """Fit a gallery for the trained `model`, and calibrate it on the validation split.

    Also returns the seconds by stage that preprocessing the augmented bursts took.
    """
    gallery: Gallery = build_component("gallery", config.gallery)
    train, seconds, cache = splits["train"], Counter[str](), config.cache
    columns = train.get_content_columns(), splits["val"].get_content_columns()
    bundle = Bundle(
        train.radio,
        config.preprocessor.stages,
        model,
        gallery,
        use_head=model.has_head,
        false_alarm=config.false_alarm,
        false_accept=config.false_accept,
        simulated=config.dataset.simulated,
        extraction=config.dataset.get_extraction_settings(),
        seen=np.unique(data.entry.batch.columns["digest"]),
        seen_signatures=np.vstack([split["signature"] for split in columns]),
    )
    batches = [data.train]
    # Augmented bursts add channel variation to the within-class covariance. Without a head, the
    # gallery is also the classifier, and only `augment` may change its training data.
    has_multipath = config.augment.copies and config.augment.multipath
    if _needs_shifted_copies(gallery) and model.has_head and not has_multipath:
        count = min(len(train.rows), max(_MIN_GALLERY_COPIES, len(train.rows) // 4))
        entry = _augment_split(bundle, train, _GALLERY_AUGMENTATION, count, cache)
        batches.append(entry.batch)
        seconds.update(entry.seconds)
    with time_stage("model"):
        for step, step_batches in (gallery.fit, batches), (gallery.calibrate, [data.val]):
            with _extract_features(bundle, step_batches, cache.directory) as features:
                step(features, np.concatenate([b.columns["label"] for b in step_batches]))
        bundle = replace(bundle, validation=compute_validation_metrics(bundle, data.val))
    bundle, calibration_seconds = calibrate_bundle(bundle, splits, cache, data.val)
    return bundle, seconds + calibration_seconds


def calibrate_bundle(
    bundle: Bundle, splits: dict[str, Split], cache: Cache, clean: Batch | None = None
) -> tuple[Bundle, Counter[str]]:
    """Return `bundle` with a calibration from the validation split. No distance changes.

    `clean` is that split after the bundle's stages, if the caller has it. Also returns the seconds
    by stage that preprocessing took.
    """
    train, val, gallery = splits["train"], splits["val"], bundle.gallery
    val = val.select_rows(np.isin(val.get_column("label"), bundle.devices))
    if len(bundle.devices) < 2 or not len(val.rows):
        raise ChirpmarkError(
            "Calibration needs at least 2 enrolled devices, and validation bursts of one of them. "
            f"The model has {bundle.devices[:10]}, and dataset.path has {train.labels[:10]}."
        )
    if missing := sorted(set(bundle.devices) - set(val.labels)):
        logger.warning(f"dataset.path has no burst of {missing[:10]}: they will not be accepted.")
    low_db, high_db = np.quantile(val.get_column("snr_db"), [0.05, 0.95])
    snr_range_db = [
        max(-30, math.floor(min(0, low_db - _SNR_MARGIN_DB))),
        math.ceil(high_db + _SNR_MARGIN_DB),
    ]
    # Every device needs some copies, however many devices there are.
    scale = math.ceil(len(bundle.devices) / 200)
    entries = [
        _augment_split(bundle, val, Augmentation(snr_db=snr_range_db), scale * _NOISY_COPIES, cache)
    ]
    if clean is None:
        entries.append(
            Preprocessor(bundle.stages).transform_cached(val.to_source(bundle.radio), cache)
        )
        clean = entries[-1].batch
    unshifted = [
        clean[subsample_evenly(np.arange(len(clean)), scale * _CLEAN_BURSTS)],
        entries[0].batch,
    ]
    shifted_snr_db = shifted = np.empty(0)
    if _needs_shifted_copies(gallery):
        channel = Augmentation(snr_db=snr_range_db, multipath=True)
        entries.append(_augment_split(bundle, val, channel, scale * _SHIFTED_COPIES, cache))
        with time_stage("model"):
            _, shifted_snr_db, shifted, _ = _measure_distances(bundle, [entries[-1].batch])
    with time_stage("model"):
        labels, snr_db, genuine, features = _measure_distances(bundle, unshifted)
        impostor = compute_impostor_distances(
            gallery, features, encode_labels(labels, bundle.devices)
        )

    device_rows, cfo_hz = group_rows_by_label(train.get_column("label")), train.get_column("cfo_hz")
    rows = [device_rows.get(device, np.empty(0, np.intp)) for device in bundle.devices]
    calibration = Calibration(
        snr_db,
        genuine,
        impostor,
        shifted_snr_db,
        shifted,
        device_count=np.array(len(bundle.devices)),
        burst_counts=np.array([max(1, len(indices)) for indices in rows]),
        acceptance_scales=np.isin(bundle.devices, val.labels).astype(float),
        cfo_hz=np.array(
            [compute_median_cfo_hz(cfo_hz[indices]) if len(indices) else np.nan for indices in rows]
        ),
    )
    probe = next(train.select_rows(np.arange(1)).iter_chunks(bundle.radio)).data
    seconds = sum((Counter(entry.seconds) for entry in entries), Counter[str]())
    return replace(bundle, calibration=calibration, probe=probe), seconds


def _needs_shifted_copies(gallery: Gallery) -> bool:
    return gallery.elsewhere and not gallery.models_channel_shift


def _measure_distances(bundle: Bundle, batches: list[Batch]) -> tuple[Array, Array, Array, Array]:
    """Return the labels, SNRs, distances and gallery features of bursts that are not overlapped."""
    batches = [batch[~batch.columns["is_overlapped"]] for batch in batches]
    labels, snr_db = (np.concatenate([b.columns[k] for b in batches]) for k in ("label", "snr_db"))
    if not len(labels):
        raise ChirpmarkError("Calibration failed: another signal overlaps every validation burst.")
    chunks = (iter_features(bundle.model, bundle.gallery, batch.data) for batch in batches)
    features = np.vstack([chunk for batch_chunks in chunks for chunk in batch_chunks])
    return labels, snr_db, bundle.gallery.match_embeddings(features)[1], features


def _augment_split(
    bundle: Bundle, split: Split, augmentation: Augmentation, count: int, cache: Cache
) -> CacheEntry:
    """Pass `count` bursts, repeated if need be, through random channels and the bundle's stages."""
    rows = split.rows[np.linspace(0, len(split.rows), count, endpoint=False).astype(np.intp)]
    clean = Split(split.entry, rows).to_source(bundle.radio)

    def iter_chunks() -> Iterator[Batch]:
        # Splits are disjoint, so this seed gives training and validation different channels.
        rng = np.random.default_rng([rows[0], count])
        return (augmentation.augment_batch(chunk, rng) for chunk in clean.iter_chunks())

    def require_bursts(entry: CacheEntry) -> None:
        if not len(entry.batch):
            raise ChirpmarkError(
                f"Calibration failed: alignment rejected all {count} bursts after augmentation "
                f"(snr_db={augmentation.snr_db}, multipath={augmentation.multipath}). "
                "Add bursts with a higher SNR."
            )

    key = compute_digest(clean.key, asdict(augmentation), compute_code_digest(_augment_split))
    source = BatchSource(key, count, iter_chunks)
    return Preprocessor(bundle.stages).transform_cached(source, cache, validate=require_bursts)


@contextmanager
def _extract_features(bundle: Bundle, batches: list[Batch], directory: Path) -> Iterator[Array]:
    """Yield memory-mapped gallery features, which can be several times the size of the inputs."""
    count = sum(map(len, batches))
    with tempfile.TemporaryFile(dir=directory) as file, track_progress("gallery", count) as advance:
        for batch in batches:
            for features in iter_features(bundle.model, bundle.gallery, batch.data):
                file.write(np.ascontiguousarray(features).data)
                advance(len(features))
        file.flush()
        yield np.asarray(np.memmap(file, features.dtype, "r")).reshape(count, -1)
