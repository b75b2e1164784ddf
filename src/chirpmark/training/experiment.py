"""One run, from a composed config to a finished run directory.

Modules that import torch are imported only for a network, after the other settings are validated.
"""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import chirpmark
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.threads import is_global_zero
from chirpmark.report.run_figures import preload_run_figures, submit_run_figures
from chirpmark.runs import run_directory as files
from chirpmark.runs.identity import describe_identity
from chirpmark.runs.summary import format_method_name
from chirpmark.runs.tracked_run import TrackedRun
from chirpmark.runs.tracking_store import resolve_uri
from chirpmark.training.config import ERROR_RATE_KEYS, ExperimentConfig
from chirpmark.training.data_description import describe_data
from chirpmark.training.fitting import enroll_split, reuse_bundle, train_bundle
from chirpmark.training.model_builder import is_torch_model, validate_model_settings
from chirpmark.training.splits import create_splits, require_radio
from chirpmark.training.testing import evaluate_robustness, evaluate_run, write_run


def run_experiment(
    settings: dict[str, Any],
    directory: Path,
    *,
    overrides: Sequence[str] = (),
    artifacts: Sequence[Path] = (),
    name: str | None = None,
    parent_run_id: str | None = None,
    can_launch_processes: bool = False,
) -> files.RunRecord | None:
    """Train or load a bundle, enroll, test, and record the run in `directory` and in MLflow.

    It reads no Hydra state, prints nothing, and does not change the working directory.

    Parameters
    ----------
    settings : dict
        `conf/config.yaml`, composed and resolved to plain containers.
    directory : Path
        The run directory. It must not contain a finished run.
    overrides : sequence of str, optional
        The overrides that gave `settings`, for `run.json`.
    artifacts : sequence of Path, optional
        Further files to upload to MLflow.
    name : str, optional
        The run's name. Defaults to a description of the method.
    parent_run_id : str, optional
        The MLflow run of the sweep that this job belongs to.
    can_launch_processes : bool, default=False
        Whether Lightning may run this process's command again, as a DDP worker.

    Returns
    -------
    RunRecord or None
        None in a DDP process whose rank is not 0.
    """
    if not is_global_zero() and _run_ddp_worker(ExperimentConfig(settings), directory):
        return None
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(directory / ".lock", timeout=0))
        except Timeout:
            raise ChirpmarkError(f"Run directory {directory} is in use by another run.") from None
        files.initialize_run_directory(directory)

        def start_tracking() -> TrackedRun:
            tags = {"folder": os.path.relpath(directory)}
            tags |= {"mlflow.parentRunId": parent_run_id} if parent_run_id else {}
            uri, experiment = settings["tracking"]["uri"], str(settings["tracking"]["experiment"])
            run = TrackedRun(
                resolve_uri(uri), experiment, name or format_method_name(settings), tags
            )
            preload_run_figures()
            return stack.enter_context(run)

        # Invalid settings are tracked as a failed run only in a sweep.
        tracked_run = start_tracking() if parent_run_id else None
        config = ExperimentConfig(settings)
        pretrained = chirpmark.load_model(config.bundle) if config.bundle else None
        if pretrained:
            stages = {k: stage.settings for k, stage in pretrained.stages.items() if k in settings}
            settings = settings | stages | {"model": pretrained.model.settings}
        default_rates = {key: getattr(pretrained or config, key) for key in ERROR_RATE_KEYS}
        settings = settings | default_rates | config.error_rates
        tracked_run = tracked_run or start_tracking()

        stack.enter_context(_isolate_model_state(settings["model"]))
        if pretrained:
            seen = pretrained.seen, pretrained.seen_signatures
            splits = create_splits(config, pretrained.devices, *seen)
        else:
            validate_model_settings(config)
            if config.fit:
                # Imported now, while the background process occupies another core with MLflow.
                import_module("chirpmark.training.trainer")
            splits = create_splits(config)
        radio = pretrained.radio if pretrained else splits["train"].radio
        require_radio(splits, radio)
        config.validate_stages(radio)

        name, data = name or format_method_name(settings), describe_data(config, splits)
        tags = {"data.simulated": str(data["simulated"]).lower(), "mlflow.runName": name}
        params = {key: value for key, value in settings.items() if key != "tracking"}
        tracked_run.log_batch(params=params, tags=tags)
        tracked_run.log_dataset(data["name"], data["digest"])

        if pretrained:
            fit = reuse_bundle(pretrained, splits, config)
        else:
            fit = train_bundle(
                config, splits, directory, tracked_run.log_epoch, can_launch_processes
            )
        if "enroll" in splits:
            fit = enroll_split(fit, splits["enroll"], config)
        fit.bundle.save(directory / files.MODEL_DIRECTORY)
        bundle = chirpmark.load_model(directory)
        result = evaluate_run(config, bundle, fit, splits)

        provenance = {"format": files.RUN_FORMAT_VERSION, "chirpmark": chirpmark.__version__}
        provenance |= {"name": name, "config": settings, "overrides": list(overrides)}
        provenance |= {"identity": describe_identity(settings), "data": data}
        figures = submit_run_figures(directory, result.record | provenance)
        if config.robustness:
            result = evaluate_robustness(result, bundle, config.cache)
        figures.result()
        run = write_run(directory, result, provenance | {"mlflow_run": tracked_run.run_id})
        tracked_run.log_batch(run.metrics)
        tracked_run.log_artifacts([*(directory / file for file in files.OUTPUT_NAMES), *artifacts])
        tracked_run.log_model(directory / files.MODEL_DIRECTORY, radio.burst_samples, run.metrics)
    return run


def _run_ddp_worker(config: ExperimentConfig, directory: Path) -> bool:
    """Take part in training only. Returns False if Lightning assigns this process rank 0."""
    from chirpmark.training.trainer import build_trainer, fit_network, isolate_lightning_state

    with _isolate_model_state(config.model), isolate_lightning_state():
        trainer = build_trainer(config, directory, can_launch_processes=True)
        if not trainer.is_global_zero and config.fit and not config.bundle:
            fit_network(config, create_splits(config), trainer)
    return not trainer.is_global_zero


def _isolate_model_state(model_settings: dict[str, Any]) -> AbstractContextManager[None]:
    if not is_torch_model(model_settings):
        return nullcontext()
    from chirpmark.training.torch_state import isolate_torch_state

    return isolate_torch_state()
