"""Accuracy under AWGN and Rician multipath, and with score fusion over several packets."""

from collections.abc import Iterator

import numpy as np

from chirpmark.core.arrays import Array, group_rows_by_label, subsample_evenly
from chirpmark.core.hashing import compute_code_digest, compute_digest
from chirpmark.core.progress import track_progress
from chirpmark.core.threads import parallel_map
from chirpmark.core.types import Batch
from chirpmark.datasets.augmentation import replace_samples
from chirpmark.dsp.channel import add_multipath, add_noise
from chirpmark.evaluation.metrics import compute_balanced_accuracy, encode_labels
from chirpmark.inference.bundle import Bundle
from chirpmark.pipeline.cache import Cache
from chirpmark.pipeline.preprocessor import BatchSource, Preprocessor

CONDITIONS = [("snr_db", level) for level in (10, 20, 30, 40, 50)]
CONDITIONS += [("delay_spread_ns", level) for level in (30, 100, 300)]
TRACKED_SNRS_DB = (30, 20, 10)
PACKET_COUNTS = (1, 2, 5, 10, 20)
_BURST_BUDGET = 120
_REFERENCE_SAMPLES = 8192
_K_FACTOR = 5.0

type Curve = list[dict[str, float]]


def classify_inputs(bundle: Bundle, inputs: Array) -> Array:
    """Return the predicted class index of each preprocessed burst."""
    return np.concatenate([chunk.scores.argmax(axis=1) for chunk in bundle.iter_outputs(inputs)])


def get_noise_metrics(curves: dict[str, Curve]) -> dict[str, float]:
    """Return the metrics `test/accuracy_30db` and so on, if `curves` has them."""
    accuracies = {point["level"]: point["accuracy"] for point in curves.get("snr_db", [])}
    return {f"test/accuracy_{db}db": accuracies[db] for db in TRACKED_SNRS_DB if accuracies}


def select_robustness_rows(bundle: Bundle, labels: Array) -> Array:
    """Return about 120 rows of known devices, evenly spaced per device; fewer for long bursts."""
    groups = [rows for name, rows in group_rows_by_label(labels).items() if name in bundle.devices]
    burst_samples = max(_REFERENCE_SAMPLES, bundle.radio.burst_samples)
    rows_per_device = max(2, _BURST_BUDGET * _REFERENCE_SAMPLES // burst_samples // len(groups))
    return np.concatenate([subsample_evenly(rows, rows_per_device) for rows in groups])


def evaluate_channel_robustness(
    bundle: Bundle, source: BatchSource, labels: Array, stages_key: str, cache: Cache
) -> dict[str, Curve]:
    """Measure balanced accuracy under each of `CONDITIONS`. A rejected burst counts as an error.

    Parameters
    ----------
    bundle : Bundle
    source : BatchSource
        Raw bursts of known devices.
    labels : ndarray of shape (burst,)
        Their labels.
    stages_key : str
        A digest that covers the settings, state and code of `bundle.stages`.
    cache : Cache

    Returns
    -------
    dict of str to Curve
        For `snr_db` and `delay_spread_ns`, points with `level`, `accuracy` and `trials`.
    """

    def preprocess_chunk(job: tuple[int, int, Batch]) -> Batch:
        condition, seed, chunk = job
        chunk = _apply_channel(chunk, *CONDITIONS[condition], np.random.default_rng(seed))
        chunk = chunk.with_columns(condition=np.full(len(chunk), condition))
        return Preprocessor(bundle.stages).transform(chunk)[0]

    def iter_inputs() -> Iterator[Batch]:
        indices = range(len(CONDITIONS))
        jobs = ((index, *item) for index in indices for item in enumerate(source.iter_chunks()))
        with track_progress("robustness", len(CONDITIONS) * source.count) as advance:
            for chunk in filter(len, parallel_map(preprocess_chunk, jobs)):
                yield chunk
                advance(len(chunk))

    key = compute_digest(stages_key, source.key, compute_code_digest(evaluate_channel_robustness))
    batch = cache.get_bursts("robustness", key, iter_inputs).batch
    y_true = encode_labels(batch.columns["label"], bundle.devices)
    is_correct = classify_inputs(bundle, batch.data) == y_true
    class_sizes = np.bincount(encode_labels(labels, bundle.devices))
    curves: dict[str, Curve] = {}
    for condition, (name, level) in enumerate(CONDITIONS):
        correct_classes = y_true[is_correct & (batch.columns["condition"] == condition)]
        accuracy = float(np.sum(1 / class_sizes[correct_classes]) / np.count_nonzero(class_sizes))
        point = {"level": level, "accuracy": accuracy, "trials": source.count}
        curves.setdefault(name, []).append(point)
    return curves


def evaluate_score_fusion(scores: Array, y_true: Array) -> Curve:
    """Measure balanced accuracy with `scores` summed over disjoint groups of consecutive bursts.

    `scores` has shape (burst, device). Each point's `level` is a group size from `PACKET_COUNTS`.
    """
    device_rows = [np.flatnonzero(y_true == device) for device in np.unique(y_true[y_true >= 0])]
    curve: Curve = []
    for size in (count for count in PACKET_COUNTS if count <= min(map(len, device_rows))):
        groups = np.concatenate([rows[: len(rows) // size * size] for rows in device_rows])
        groups = groups.reshape(-1, size)
        accuracy = compute_balanced_accuracy(y_true[groups[:, 0]], scores[groups].sum(1).argmax(1))
        curve.append({"level": size, "accuracy": accuracy, "trials": len(groups)})
    return curve


def _apply_channel(batch: Batch, name: str, level: float, rng: np.random.Generator) -> Batch:
    radio = batch.radio
    if name == "snr_db":
        data = add_noise(batch.data, level, samples_per_chip=radio.samples_per_chip, rng=rng)
    else:
        channel = {"delay_spread_s": level * 1e-9, "k_factor": _K_FACTOR, "doppler_hz": 0.0}
        data = add_multipath(batch.data, sample_rate_hz=radio.sample_rate_hz, rng=rng, **channel)
    return replace_samples(batch, data)
