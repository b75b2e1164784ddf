"""Enrollment: adding a device to a trained model, or bursts to a device."""

import copy
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.text import normalize_unicode
from chirpmark.core.types import Batch
from chirpmark.extraction.cfo_clusters import CfoRange
from chirpmark.galleries.thresholds import Thresholds
from chirpmark.inference import label_checks
from chirpmark.inference.classifier import Classifier
from chirpmark.inference.preparation import PreparedBurst, join_inputs

_MAX_NEIGHBORS = 16


class NoUsablePacketsError(ChirpmarkError):
    """The input was valid, and contained no usable packet."""


def enroll_bursts[T: Classifier](
    bundle: T, bursts: Iterable[PreparedBurst], label: str, offsets: CfoRange | None, *, force: bool
) -> tuple[T, list[PreparedBurst]]:
    """`Bundle.enroll`, which also returns every burst, with the reason if it was not used."""
    label = normalize_label(label)
    if not force:
        label_checks.require_distinct_label(label, bundle.devices)
    excluded = bundle.seen if label in bundle.devices else bundle.seen[:0]
    with bundle.limit_threads():
        selected = select_enrollment_bursts(bursts, label, excluded, offsets)
    usable = [burst for burst in selected if burst.inputs]
    batch = join_inputs(usable)
    if not force:
        if not offsets:
            label_checks.require_one_cfo_cluster(label, usable)
        _check_label(bundle, batch, label, [burst.metadata.file for burst in usable])
    return enroll_batch(bundle, batch, label), selected


def enroll_batch[T: Classifier](bundle: T, batch: Batch, label: str) -> T:
    """Return a copy with preprocessed bursts added to the gallery, which then classifies."""
    gallery, features = copy.copy(bundle.gallery), bundle.extract_features(batch)
    gallery.enroll(features, label)
    thresholds, calibration = bundle.create_decision_rule().thresholds, bundle.calibration
    if calibration and isinstance(thresholds, Thresholds):
        # These bursts' own distances limit acceptance. Few bursts lie closer to their mean.
        index = gallery.devices.index(label)
        distances = gallery.select_devices(np.array([index])).match_embeddings(features)[1]
        expected = thresholds.interpolate_curve(thresholds.genuine, batch.columns["snr_db"])
        scale = min(1.0, float(np.median(distances / expected)))
        cfo_hz = label_checks.compute_median_cfo_hz(batch.columns["cfo_hz"])
        calibration = calibration.add_bursts(index, len(batch), scale, cfo_hz)
        enrolled = replace(bundle, gallery=gallery, calibration=calibration)
        scales = _compute_overlap_scales(enrolled, index, features, batch.columns["snr_db"])
        calibration = replace(calibration, acceptance_scales=calibration.acceptance_scales * scales)
    return replace(
        bundle,
        gallery=gallery,
        calibration=calibration,
        use_head=False,
        validation={},
        seen=np.union1d(bundle.seen, batch.columns["digest"]),
        seen_signatures=np.vstack([bundle.seen_signatures, batch.columns["signature"]]),
    )


def select_enrollment_bursts(
    bursts: Iterable[PreparedBurst], label: str, excluded: Array, offsets: CfoRange | None
) -> list[PreparedBurst]:
    """Return every burst, with a `rejection_reason` on those unfit for enrollment.

    `excluded` has the digests of bursts that `label` may already be enrolled from.
    """
    digests, selected = set(excluded.tolist()), []
    for burst in bursts:
        if burst.inputs:
            digest, reason = int(burst.inputs.columns["digest"][0]), None
            if digest in digests:
                reason = "it duplicates an enrolled burst"
            elif burst.inputs.columns["is_overlapped"][0]:
                reason = "another signal overlaps it"
            elif offsets and not offsets.contains(burst.to_dict()["cfo_hz"]):
                reason = f"its CFO is outside {offsets}"
            digests.add(digest)
            burst = replace(burst, inputs=None, rejection_reason=reason) if reason else burst
        selected.append(burst)
    if not any(burst.inputs for burst in selected):
        reasons = "; ".join(dict.fromkeys(str(burst.rejection_reason) for burst in selected))
        raise NoUsablePacketsError(f"No usable packet for label={label!r}: {reasons or 'none'}.")
    return selected


def normalize_label(label: object) -> str:
    """Return `label` in NFC form. It must be a non-empty string."""
    if not isinstance(label, str) or not label.strip():
        raise ChirpmarkError(f"`label` must be a non-empty string; got {label!r}.")
    return normalize_unicode(label)


def _compute_overlap_scales(
    bundle: Classifier, index: int, features: Array, snr_db: Array
) -> Array:
    """Return factors for the acceptance thresholds that keep device `index` apart from the others.

    Its bursts are impostors that calibration never saw. Their distances from a neighbor bound that
    neighbor's threshold and, by symmetry, its own.
    """
    gallery, thresholds = bundle.gallery, bundle.create_decision_rule().thresholds
    assert isinstance(thresholds, Thresholds)
    scales = np.ones(len(gallery.devices))
    ranking = np.argsort(-gallery.match_embeddings(features)[0].sum(axis=0))
    for neighbor in ranking[ranking != index][:_MAX_NEIGHBORS]:
        distances = gallery.select_devices(np.array([neighbor])).match_embeddings(features)[1]
        for device in neighbor, index:
            accept = thresholds.interpolate_curve(thresholds.accept[device], snr_db).clip(1e-12)
            scales[device] = min(
                scales[device], np.quantile(distances / accept, bundle.false_accept)
            )
    # Few bursts rarely include the closest ones.
    return np.where(scales < 1, scales * len(features) / (len(features) + 1), 1)


def _check_label(bundle: Classifier, batch: Batch, label: str, files: list[str | None]) -> None:
    rule = bundle.create_decision_rule()
    cfo_hz = (
        bundle.calibration.cfo_hz if bundle.calibration else np.full(len(bundle.devices), np.nan)
    )
    check = label_checks.EnrollmentCheck(
        bundle.gallery, rule.thresholds, cfo_hz, bundle.extract_features(batch), batch.columns
    )
    check.require_matching_directories(files)
    if label in bundle.devices:
        check.require_same_device(label)
    else:
        predictions = (
            p
            for _, chunk in rule.iter_chunks(bundle.iter_outputs(batch.data), batch)
            for p in chunk
        )
        accepted_labels = [p.device if p.known else None for p in predictions]
        check.require_new_device(accepted_labels, np.isin(batch.columns["digest"], bundle.seen))
