"""The steps of a run that produce its bundle: training or reuse, then enrollment."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from chirpmark.core.arrays import group_rows_by_label
from chirpmark.core.timing import record_timings, time_stage
from chirpmark.core.types import Batch
from chirpmark.evaluation.scoring import compute_validation_metrics
from chirpmark.inference.bundle import Bundle
from chirpmark.models.interface import AnyModel
from chirpmark.pipeline.preprocessor import Preprocessor
from chirpmark.pipeline.rejection import RejectedBurst
from chirpmark.training.calibration import build_bundle, calibrate_bundle
from chirpmark.training.config import ExperimentConfig
from chirpmark.training.model_builder import fit_closed_form_model
from chirpmark.training.preprocessing import preprocess_held_out_split, preprocess_training_splits
from chirpmark.training.recordings import Split

if TYPE_CHECKING:
    from chirpmark.training.checkpoints import EpochHook, EpochMetrics


@dataclass(frozen=True)
class FitResult:
    """A bundle, and the measurements of the steps that produced it.

    `reference_batches` are the original bursts that the confound baselines are fitted on.
    `history` and `val`, the preprocessed validation split, are None for a pretrained bundle.
    """

    bundle: Bundle
    reference_batches: list[Batch]
    metrics: dict[str, float] = field(default_factory=dict)
    seconds: Counter[str] = field(default_factory=Counter)
    rejected_bursts: list[RejectedBurst] = field(default_factory=list)
    history: list[EpochMetrics] | None = None
    val: Batch | None = None


def train_bundle(
    config: ExperimentConfig,
    splits: dict[str, Split],
    directory: Path,
    on_epoch: EpochHook,
    can_launch_processes: bool,
) -> FitResult:
    """Fit the stages, the model and the gallery. Checkpoints are written to `directory`."""
    model: AnyModel
    with record_timings() as model_seconds:
        if config.fit:
            # Lightning takes seconds to import, and a closed-form model does not need it.
            from chirpmark.training import trainer as lightning

            with lightning.isolate_lightning_state():
                trainer = lightning.build_trainer(config, directory, can_launch_processes)
                model, data, history = lightning.fit_network(config, splits, trainer, on_epoch)
        else:
            data, history = preprocess_training_splits(config, splits["train"], splits["val"]), []
            with time_stage("model"):
                model = fit_closed_form_model(config, data)
        bundle, calibration_seconds = build_bundle(config, model, data, splits)
    originals = data.train[: int(np.sum(data.train.columns["copy"] == 0))]
    metrics: dict[str, float] = {"train/bursts": len(originals), "train/epochs": len(history)}
    seconds = Counter(data.entry.seconds) + calibration_seconds + Counter(model_seconds)
    return FitResult(
        bundle, [originals], metrics, seconds, data.entry.rejected_bursts, history, data.val
    )


def reuse_bundle(bundle: Bundle, splits: dict[str, Split], config: ExperimentConfig) -> FitResult:
    """Wrap a pretrained bundle. A training split is only aligned, for the confound baselines."""
    bundle = replace(bundle, **config.error_rates)
    cache, seconds = config.cache, Counter[str]()
    if config.calibrate:
        bundle, seconds = calibrate_bundle(bundle, splits, cache)
        bundle = replace(bundle, extraction=config.dataset.get_extraction_settings())
    if "train" not in splits:
        return FitResult(bundle, [])
    aligner = Preprocessor({"align": bundle.stages["align"]})
    entry = aligner.transform_cached(splits["train"].to_source(bundle.radio), cache)
    return FitResult(bundle, [entry.batch], seconds=seconds)


def enroll_split(fit: FitResult, split: Split, config: ExperimentConfig) -> FitResult:
    """Return `fit` with the devices of `split` enrolled in its bundle, whose gallery classifies.

    With `dataset.enrolled_only`, the other devices are removed from the bundle.
    """
    bundle, references = fit.bundle, fit.reference_batches
    source = split.to_source(bundle.radio)
    entry = preprocess_held_out_split(Preprocessor(bundle.stages), source, config.cache)
    batch, rows_by_label = entry.batch, group_rows_by_label(entry.batch.columns["label"])
    with record_timings() as model_seconds, time_stage("model"):
        for label, rows in rows_by_label.items():
            bundle = bundle.enroll_batch(batch[rows], label)
        if config.dataset.enrolled_only:
            others = [label for label in bundle.devices if label not in rows_by_label]
            bundle, references = bundle.remove_devices(others), []
        elif fit.val is not None:
            bundle = replace(bundle, validation=compute_validation_metrics(bundle, fit.val))
    return replace(
        fit,
        bundle=bundle,
        reference_batches=[*references, batch],
        metrics=fit.metrics | {"enroll/bursts": len(batch)},
        seconds=fit.seconds + Counter(entry.seconds) + Counter(model_seconds),
        rejected_bursts=fit.rejected_bursts + entry.rejected_bursts,
    )
