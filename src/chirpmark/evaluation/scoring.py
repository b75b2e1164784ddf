"""Evaluation of a bundle on preprocessed bursts."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chirpmark.core.arrays import Array, subsample_evenly
from chirpmark.core.progress import track_progress
from chirpmark.core.timing import time_stage
from chirpmark.core.types import Batch
from chirpmark.evaluation import metrics
from chirpmark.evaluation.robustness import Curve, classify_inputs, evaluate_score_fusion
from chirpmark.extraction.channels import fit_channel_plan, remove_channel_offsets
from chirpmark.inference.bundle import Bundle
from chirpmark.inference.decision import Prediction
from chirpmark.runs.embeddings import MAX_BURSTS
from chirpmark.stages.align import get_burst_symbols
from chirpmark.stages.preproc import CorrectedBurst

_CONFOUND_COLUMNS = {"shortcut/power": "power_db", "shortcut/cfo": "cfo_hz"}


@dataclass(frozen=True)
class Evaluation:
    """The `test/` metrics, the rows of `predictions.csv`, and the data of three figures.

    `embeddings` are those of an even subsample of the test bursts, with `embedding_labels`.
    """

    metrics: dict[str, float]
    predictions: list[dict[str, Any]]
    confusion: Array
    score_fusion: Curve
    embeddings: Array
    embedding_labels: Array


def compute_validation_metrics(bundle: Bundle, val: Batch) -> dict[str, float]:
    """Return the classification metrics of the preprocessed bursts `val`."""
    y_true = metrics.encode_labels(val.columns["label"], bundle.devices)
    return metrics.compute_classification_metrics(y_true, classify_inputs(bundle, val.data))


def evaluate_test_split(bundle: Bundle, test: Batch) -> Evaluation:
    """Classify the preprocessed bursts `test`, with the same results as `identify`."""
    rule = bundle.create_decision_rule()
    embedding_rows = subsample_evenly(np.arange(len(test)), MAX_BURSTS)
    is_sampled = np.isin(np.arange(len(test)), embedding_rows)
    predictions: list[Prediction] = []
    score_chunks, embeddings = [], []
    # A warm-up call excludes JIT compilation from the model's time.
    next(bundle.iter_outputs(test.data[:1]))
    progress = track_progress("testing", len(test))
    with time_stage("model"), bundle.limit_threads(), progress as advance:
        for outputs, chunk in rule.iter_chunks(bundle.iter_outputs(test.data, exact=True), test):
            embeddings.append(outputs.embeddings[is_sampled[len(predictions) :][: len(chunk)]])
            score_chunks.append(outputs.scores)
            predictions += chunk
            advance(len(chunk))
    labels, scores = test.columns["label"], np.vstack(score_chunks)
    y_true, y_pred = metrics.encode_labels(labels, bundle.devices), scores.argmax(1)
    values = metrics.compute_classification_metrics(y_true, y_pred)
    decisions = np.array([prediction.decision for prediction in predictions])
    values |= metrics.compute_decision_rates(y_true, y_pred, decisions)
    if (is_unknown := y_true < 0).any():
        distances = np.array([prediction.distance for prediction in predictions])
        values |= metrics.compute_open_set_metrics(distances, is_unknown)
        values["strangers"] = int(is_unknown.sum())
    rows = zip(test.columns["source"].tolist(), labels.tolist(), predictions, strict=True)
    return Evaluation(
        {f"test/{name}": value for name, value in values.items()},
        [{"source": source, "label": label} | item.to_dict() for source, label, item in rows],
        metrics.compute_confusion_matrix(y_true, y_pred, len(bundle.devices)),
        evaluate_score_fusion(scores, y_true),
        np.vstack(embeddings),
        labels[embedding_rows],
    )


def score_confound_baselines(references: list[Batch], test: Batch) -> dict[str, float]:
    """Return the `shortcut/` metrics: received power or CFO alone, fitted on `references`."""
    scores = {}
    for key, column in _CONFOUND_COLUMNS.items() if references else ():
        names = column, "label"
        values, labels = (np.concatenate([b.columns[name] for b in references]) for name in names)
        test_values = test.columns[column]
        if column == "cfo_hz":
            plan = fit_channel_plan(values, labels)
            values, test_values = (remove_channel_offsets(v, plan) for v in (values, test_values))
        scores[key] = metrics.score_confound_baseline(
            values, labels, test_values, test.columns["label"]
        )
    return {key: score for key, score in scores.items() if score is not None}


def collect_stage_outputs(bundle: Bundle, burst: Batch) -> dict[str, Array]:
    """Return the arrays of `example.npz` for a batch of one burst.

    They are the aligned `burst`, each later stage's output, and `original`: the spectrogram of the
    aligned burst without decomposition.
    """
    (_, align), *later_stages = bundle.stages.items()
    batch = align.transform(burst)
    # With symbols=auto, the example is corrected with its own demodulated symbols.
    radio = replace(batch.radio, symbols=get_burst_symbols(batch)[0].tolist())
    corrected = CorrectedBurst().transform(batch.with_data(batch.data, radio))
    arrays = {"burst": corrected.data[0]}
    for kind, stage in later_stages:
        if stage.has_transform:
            batch = stage.transform(batch)
            arrays[kind] = batch.data[0]
    waveform = arrays.get("preproc", np.empty(0))
    if "spec" in arrays and waveform.shape == arrays["burst"].shape and np.iscomplexobj(waveform):
        arrays["original"] = bundle.stages["spec"].transform(corrected).data[0]
    return arrays
