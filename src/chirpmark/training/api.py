"""Training and data loading from Python."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.types import Batch
from chirpmark.datasets.base import PATH_KEYS
from chirpmark.inference.bundle import Bundle, load_model
from chirpmark.pipeline.alignment import KEY_COLUMN, SECONDS_COLUMN
from chirpmark.runs.summary import format_run_summary
from chirpmark.runs.tracked_run import preload_tracking
from chirpmark.training.composition import AnyPath, compose_settings, quote_value
from chirpmark.training.config import ExperimentConfig
from chirpmark.training.hydra_app import run_single_job
from chirpmark.training.recordings import load_recording

_INTERNAL_COLUMNS = {"digest", "signature", "reason", KEY_COLUMN, SECONDS_COLUMN}


@dataclass(frozen=True)
class TrainingRun:
    """A finished run. `str(run)` is the summary that the command line prints.

    Attributes
    ----------
    directory : Path
        The run directory, as an absolute path.
    run_id : str
        The ID of its MLflow run.
    metrics : dict of str to float
        The content of `metrics.json`.
    model : Bundle
        The saved model, as `load_model` returns it.
    """

    directory: Path
    run_id: str
    metrics: dict[str, float] = field(repr=False)
    model: Bundle = field(repr=False)
    _summary: str = field(repr=False)

    def __str__(self) -> str:
        return self._summary


def train(
    *overrides: str, directory: AnyPath | None = None, config_directory: AnyPath | None = None
) -> TrainingRun:
    """Train and test a model in this process, exactly as `chirpmark train` does.

    The caller's random number generators, torch settings, logging, signal handlers, environment,
    working directory, and Hydra and MLflow state are left unchanged.

    Parameters
    ----------
    *overrides : str
        Hydra overrides of a single run, such as "experiment=phase" or "preproc.nm=3".
    directory : path, optional
        The run directory. Defaults to a new one under `outputs/`.
    config_directory : path, optional
        A directory of further YAML files.

    Returns
    -------
    TrainingRun

    Raises
    ------
    ChirpmarkError
        If a setting or the data is invalid.
    """
    preload_tracking()
    if directory is not None:
        overrides += (f"hydra.run.dir={quote_value(Path(directory).expanduser())}",)
    with _preserve_process_state():
        run = run_single_job(overrides, config_directory)
        model, summary = load_model(run.directory), format_run_summary(run)
    return TrainingRun(run.directory, run.record["mlflow_run"], run.metrics, model, summary)


def load_dataset(
    *overrides: str, path_key: str = "path", config_directory: AnyPath | None = None
) -> Batch:
    """Read the bursts that a run with these overrides would split, into memory.

    Invalid and duplicate bursts are dropped, and `dataset.devices` and the burst limits apply.

    Parameters
    ----------
    *overrides : str
        Hydra overrides, such as "dataset=folder" and "dataset.path=recordings".
    path_key : {"path", "test_path", "enroll_path"}, default="path"
        Which of the data set's paths to read.
    config_directory : path, optional
        A directory of further YAML files.

    Returns
    -------
    Batch
        `data` is the uncorrected bursts: complex64, shape (burst, sample). `columns` has `label`,
        `source`, `session` and the align stage's estimates, such as `cfo_hz` and `snr_db`.
    """
    with _preserve_process_state():
        config = ExperimentConfig(compose_settings(overrides, config_directory))
        if path_key not in PATH_KEYS or not config.dataset.get_paths(path_key):
            raise ChirpmarkError(f"path_key={path_key!r} must be one of {PATH_KEYS} that is set.")
        recording = load_recording(config, path_key)
    batch = recording.entry.batch[recording.rows]
    columns = {k: values for k, values in batch.columns.items() if k not in _INTERNAL_COLUMNS}
    return Batch(batch.data, batch.radio, columns)


@contextmanager
def _preserve_process_state() -> Iterator[None]:
    """Libraries set environment variables when imported, and plugins may draw random numbers."""
    environment, python_state = dict(os.environ), random.getstate()
    numpy_state = np.random.get_state(legacy=False)  # noqa: NPY002
    try:
        yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
