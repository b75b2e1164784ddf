"""The Hydra application behind `train.py`, `chirpmark train` and `chirpmark.train`."""

import argparse
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

from hydra._internal.utils import _run_hydra, get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig

from chirpmark.core.errors import ChirpmarkError, format_error
from chirpmark.core.threads import is_global_zero
from chirpmark.runs import run_directory as files
from chirpmark.runs.tracking_store import reject_password
from chirpmark.training import composition, sweep
from chirpmark.training.composition import HydraPassthroughError

# Hydra instantiates its callbacks from the config, so they cannot return the sweep to the caller.
_active_sweeps: list[sweep.Sweep] = []


class RunSetupCallback(Callback):
    """Validation and sweep setup that must precede Hydra's first write to disk."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        try:
            reject_password(config.tracking._get_node("uri")._value())
            if config.hydra.mode == RunMode.MULTIRUN:
                _active_sweeps.append(sweep.Sweep(config))
            elif is_global_zero():
                sweep.reject_resumed_sweep(config.resume)
                files.check_directory_unused(Path(config.hydra.run.dir))
        except Exception as error:
            raise HydraPassthroughError from error

    on_multirun_start = on_run_start


def run_hydra(arguments: list[str]) -> files.RunRecord | sweep.SweepResult | None:
    """Run Hydra on command-line `arguments`. A config error raises `ChirpmarkError`.

    Returns None if this process ran no experiment, as for `--cfg job` or a DDP worker.
    """
    arguments = composition.prepare_arguments(arguments)
    # Makes Hydra raise errors instead of printing them.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # One of Hydra 1.3's help texts is not a string, which argparse rejects since Python 3.14.
    with patch.object(argparse.ArgumentParser, "_check_help"):
        parser = get_args_parser()
    parsed = parser.parse_intermixed_args(arguments)
    if parsed.experimental_rerun:
        raise ChirpmarkError("Hydra's experimental rerun is not supported: it loads a pickle.")
    values = dict(override.lstrip("+").partition("=")[::2] for override in parsed.overrides)
    if values.get("resume", "null") != "null" and "hydra.sweep.dir" not in values:
        # An interrupted sweep continues in its own directory.
        parsed.overrides.append(f"hydra.sweep.dir={values['resume']}")
    runs: list[files.RunRecord | None] = [None]

    def run_task(config: DictConfig) -> float:
        """Returns the objective of search sweepers such as Optuna. A failed job scores 0."""
        runs[0] = run = _run_job(config, can_launch_processes=True)
        return run.metrics.get("val/balanced_accuracy", 0.0) if run else 0.0

    try:
        with composition.isolate_hydra():
            _run_hydra(parsed, parser, run_task, str(composition.CONFIG_DIRECTORY), "config")
    except BaseException as error:
        if _active_sweeps:
            _active_sweeps.pop().finish_sweep(error)
        raise
    return _active_sweeps.pop().finish_sweep() if _active_sweeps else runs[0]


def run_single_job(
    overrides: Sequence[str], config_directory: composition.AnyPath | None
) -> files.RunRecord:
    """Run one experiment in this process, without changing its logging or its Hydra state."""
    with composition.isolate_hydra():
        hydra = composition.create_hydra(config_directory)
        if composition.compose_config(hydra, overrides).hydra.mode == RunMode.MULTIRUN:
            raise ChirpmarkError(
                "These overrides select a sweep. Add 'hydra.mode=RUN' to train one of its jobs."
            )
        arguments = composition.prepare_arguments(overrides)
        job = hydra.run("config", _run_job, arguments, with_log_configuration=False)
    if not isinstance(job.return_value, files.RunRecord):
        raise ChirpmarkError("This process is a DDP worker: RANK or LOCAL_RANK is not 0.")
    return job.return_value


def _run_job(config: DictConfig, *, can_launch_processes: bool = False) -> files.RunRecord | None:
    """A sweep's job reports a failure through `error.txt`, which works under every launcher."""
    hydra = HydraConfig.get()
    directory = Path(hydra.runtime.output_dir)
    # `hydra.job.chdir` and some launchers change the directory that users' paths are relative to.
    os.chdir(hydra.runtime.cwd)
    if job := sweep.describe_job(hydra) if hydra.mode == RunMode.MULTIRUN else {}:
        sweep.limit_job_threads(hydra)
    from chirpmark.training.experiment import run_experiment

    try:
        settings = composition.resolve_settings(config)
        if job and settings["resume"] is not None:
            if (directory / files.METRICS_FILE).exists():
                return sweep.read_finished_job(directory, settings)
            has_checkpoint = (directory / files.CHECKPOINT_FILE).exists()
            settings["resume"] = os.path.relpath(directory) if has_checkpoint else None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="(pytorch_lightning|lightning|torch)")
            run = run_experiment(
                settings,
                directory,
                overrides=hydra.overrides.task,
                artifacts=[directory / (hydra.output_subdir or "") / "config.yaml"],
                can_launch_processes=can_launch_processes and not job,
                **job,
            )
    except Exception as error:
        if not job:
            raise HydraPassthroughError from error
        files.write_text(directory / files.ERROR_FILE, f"{job['name']}: {format_error(error)}\n")
        return None
    if run:
        files.record_latest_run(Path(hydra.sweep.dir) if job else directory)
    return run
