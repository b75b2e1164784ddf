"""The test step of a run, and the files that it writes."""

import logging
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.atomic import atomic_path
from chirpmark.core.timing import compute_time_metrics, record_timings
from chirpmark.evaluation import robustness, scoring
from chirpmark.inference.bundle import Bundle
from chirpmark.pipeline.cache import Cache
from chirpmark.pipeline.preprocessor import Preprocessor
from chirpmark.pipeline.rejection import RejectedBurst
from chirpmark.runs import run_directory as files
from chirpmark.runs.embeddings import write_embeddings
from chirpmark.training.config import BEST_CHECKPOINT_FILE, ExperimentConfig
from chirpmark.training.fitting import FitResult
from chirpmark.training.preprocessing import preprocess_held_out_split
from chirpmark.training.recordings import Split, list_rejected_bursts

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResult:
    """The contents of the run directory's JSON, NPZ and CSV files.

    `tested` is the bursts that no stage rejected. `inputs_key` identifies their model inputs.
    """

    metrics: dict[str, float]
    record: dict[str, Any]
    example: dict[str, Array]
    evaluation: scoring.Evaluation
    rejected_bursts: list[RejectedBurst]
    tested: Split
    inputs_key: str


def evaluate_run(
    config: ExperimentConfig, bundle: Bundle, fit: FitResult, splits: dict[str, Split]
) -> RunResult:
    """Test `bundle`, the reloaded copy of `fit.bundle`, on the test split."""
    cache, radio, split = config.cache, bundle.radio, splits["test"]
    preprocessor = Preprocessor(bundle.stages)
    test = preprocess_held_out_split(preprocessor, split.to_source(radio), cache, bundle.devices)
    with record_timings() as model_seconds:
        evaluation = scoring.evaluate_test_split(bundle, test.batch)
    rejected_bursts = list_rejected_bursts(splits) + fit.rejected_bursts + test.rejected_bursts
    metrics = fit.metrics | {f"val/{name}": value for name, value in bundle.validation.items()}
    seconds = fit.seconds + Counter(test.seconds) + Counter(model_seconds)
    metrics |= evaluation.metrics | compute_time_metrics(dict(seconds))
    metrics["data/set_aside"] = len(rejected_bursts)
    metrics |= scoring.score_confound_baselines(fit.reference_batches, test.batch)

    usable = split.select_rows(np.isin(split.get_column("digest"), test.batch.columns["digest"]))
    stages = bundle.stages
    record = {
        "confusion": evaluation.confusion.tolist(),
        "robustness": {"packets": evaluation.score_fusion},
        "devices": bundle.devices,
        "radio": asdict(radio),
        "stages": {kind: stage.settings for kind, stage in stages.items()},
        "model": bundle.model.settings,
        "learned": {k: v for stage in stages.values() for k, v in stage.get_summary().items()},
        "computed": cache.misses,
    } | ({} if fit.history is None else {"history": fit.history})
    example = scoring.collect_stage_outputs(bundle, next(usable.iter_chunks(radio))[:1])
    return RunResult(metrics, record, example, evaluation, rejected_bursts, usable, test.key)


def evaluate_robustness(result: RunResult, bundle: Bundle, cache: Cache) -> RunResult:
    """Return `result` with the accuracy under added noise and multipath."""
    tested = result.tested
    sample = tested.select_rows(
        robustness.select_robustness_rows(bundle, tested.get_column("label"))
    )
    source, labels = sample.to_source(bundle.radio), sample.get_column("label")
    curves = robustness.evaluate_channel_robustness(
        bundle, source, labels, result.inputs_key, cache
    )
    return replace(
        result,
        metrics=result.metrics | robustness.get_noise_metrics(curves),
        record=result.record | {"robustness": result.record["robustness"] | curves},
    )


def write_run(directory: Path, result: RunResult, provenance: dict[str, Any]) -> files.RunRecord:
    """Write the run's files. `metrics.json` is last, since it marks the run as finished."""
    run = files.RunRecord(directory, result.metrics, result.record | provenance)
    evaluation = result.evaluation
    write_embeddings(directory, evaluation.embeddings, evaluation.embedding_labels)
    text = files.format_csv(evaluation.predictions, list(evaluation.predictions[0]))
    files.write_text(directory / files.PREDICTIONS_FILE, text)
    if rejected := result.rejected_bursts:
        text = files.format_csv(map(RejectedBurst._asdict, rejected), ("source", "label", "reason"))
        files.write_text(directory / files.REJECTED_BURSTS_FILE, text)
        listed = "; ".join(f"{burst.source!r} ({burst.reason})" for burst in rejected[:3])
        logger.warning(f"Rejected {len(rejected)} bursts ({files.REJECTED_BURSTS_FILE}): {listed}")
    with atomic_path(directory / files.EXAMPLE_FILE) as path, path.open("wb") as file:
        np.savez(file, allow_pickle=False, **result.example)
    files.write_json(directory / files.RECORD_FILE, run.record)
    files.write_json(directory / files.METRICS_FILE, run.metrics)
    for name in files.UNFINISHED_MARKER, files.CHECKPOINT_FILE, BEST_CHECKPOINT_FILE:
        (directory / name).unlink(missing_ok=True)
    return run
