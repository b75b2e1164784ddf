"""The MLflow calls behind `TrackedRun`. Only the background process imports this module."""

import atexit
import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, LoggedModelOutput, Metric, Param, RunTag

from chirpmark.core.errors import ChirpmarkError
from chirpmark.runs.artifact_relocation import PROCESS_TAG
from chirpmark.runs.run_directory import MODEL_DIRECTORY
from chirpmark.runs.tracking_store import connect_store, get_root_cause, redact_passwords

# With its default retries and timeout, MLflow blocks for minutes on an unreachable server.
_REQUEST_TIMEOUT_S, _UPLOAD_TIMEOUT_S = 15, 600
_TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_MODEL_TAGS = ("mlflow.source.", "code.", "data.")
_active_runs: dict[str, MlflowRun] = {}


class MlflowRun:
    def __init__(self, client: MlflowClient, experiment_id: str, run_id: str) -> None:
        self.client, self.experiment_id, self.run_id = client, experiment_id, run_id
        self.has_failed = False
        self.metric_times_ms: dict[str, int] = {}

    def end_run(self, status: str) -> None:
        self.client.set_terminated(self.run_id, status)

    def log_batch(
        self,
        metrics: dict[str, float],
        step: int,
        time_ms: int,
        params: dict[str, str] = {},  # noqa: B006
        tags: dict[str, str] = {},  # noqa: B006
        run_id: str | None = None,
    ) -> None:
        self.metric_times_ms |= dict.fromkeys(metrics, time_ms)
        self.client.log_batch(
            run_id or self.run_id,
            [Metric(key, value, time_ms, step) for key, value in metrics.items()],
            [Param(key, value[:6000]) for key, value in params.items()],
            [RunTag(key, value[:5000]) for key, value in tags.items()],
        )

    def log_epoch(self, metrics: dict[str, float], step: int, time_ms: int) -> None:
        # Skipped after a failure, so that timeouts do not accumulate over the epochs.
        if not self.has_failed:
            self.log_batch(metrics, step, time_ms)

    def log_dataset(self, name: str, digest: str) -> None:
        dataset = Dataset(name[:500], digest[:8], "local", "{}")
        self.client.log_inputs(self.run_id, [DatasetInput(dataset)])

    def log_artifacts(self, paths: list[str]) -> None:
        # An unresponsive server fails here, within the shorter timeout.
        self.client.get_run(self.run_id)
        with _extend_timeout():
            for path in map(Path, paths):
                if path.is_dir():
                    self.client.log_artifacts(self.run_id, str(path), path.name)
                else:
                    self.client.log_artifact(self.run_id, str(path))

    def log_model(self, directory: str, burst_samples: int, metrics: dict[str, float]) -> None:
        from chirpmark.runs.pyfunc import write_model_metadata

        client, run_id = self.client, self.run_id
        run = client.get_run(run_id)
        tags = {key: value for key, value in run.data.tags.items() if key.startswith(_MODEL_TAGS)}
        model = client.create_logged_model(
            self.experiment_id, MODEL_DIRECTORY, run_id, tags, run.data.params
        )
        with tempfile.TemporaryDirectory() as metadata_directory, _extend_timeout():
            write_model_metadata(Path(metadata_directory), model, burst_samples)
            client.log_model_artifacts(model.model_id, metadata_directory)
            client.log_model_artifacts(model.model_id, directory)
        client.finalize_logged_model(model.model_id, "READY")
        client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step=0)])
        owner = {"model_id": model.model_id}
        for item in run.inputs.dataset_inputs if run.inputs else ():
            owner |= {"dataset_name": item.dataset.name, "dataset_digest": item.dataset.digest}
        # With the run's own timestamps, its metric histories get no second point.
        times_ms = {key: self.metric_times_ms.get(key, run.info.start_time) for key in metrics}
        client.log_batch(
            run_id, [Metric(k, v, times_ms[k], 0, **owner) for k, v in metrics.items()]
        )

    def terminate_orphans(self, include_children: bool) -> None:
        for run in self.client.search_runs([self.experiment_id], "attributes.status = 'RUNNING'"):
            tags, run_id = run.data.tags, run.info.run_id
            is_child = include_children and tags.get("mlflow.parentRunId") == self.run_id
            if is_child or _is_process_dead(tags.get(PROCESS_TAG, "")):
                self.client.set_terminated(run_id, "KILLED")


def preload_modules() -> None:
    """Import what a run will need. Resolving this function has already imported MLflow."""
    import mlflow.store.tracking.sqlalchemy_store  # noqa: F401


def create_run(
    handle: str, uri: str, experiment: str, name: str, tags: dict[str, str], start_ms: int
) -> str:
    """Create a run that `call_method` can address as `handle`, and return its ID."""
    _configure_requests()
    client, experiment_id = connect_store(uri, experiment)
    try:
        run_id = client.create_run(
            experiment_id, start_ms, tags | _get_git_tags(), name
        ).info.run_id
    except Exception as error:
        message = f"Cannot create an MLflow run at tracking.uri={uri}: {get_root_cause(error)}."
        raise ChirpmarkError(redact_passwords(message)) from None
    _active_runs[handle] = MlflowRun(client, experiment_id, run_id)
    return str(run_id)


def call_method(handle: str, method: str, arguments: list[Any]) -> None:
    _configure_requests()
    if not (
        run := _active_runs.pop(handle, None) if method == "end_run" else _active_runs.get(handle)
    ):
        raise ChirpmarkError("the MLflow run is not active")
    try:
        getattr(run, method)(*arguments)
    except Exception as error:
        run.has_failed = True
        raise ChirpmarkError(get_root_cause(error)) from None


@atexit.register
def _terminate_active_runs() -> None:
    """A run is still active at exit only if the parent process was killed."""
    for run in _active_runs.values():
        with suppress(Exception):
            run.end_run("KILLED")


def _configure_requests() -> None:
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.environ.setdefault(_TIMEOUT_VARIABLE, str(_REQUEST_TIMEOUT_S))


@contextmanager
def _extend_timeout() -> Iterator[None]:
    """MLflow has one timeout, for both metadata requests and uploads."""
    timeout_s = os.environ[_TIMEOUT_VARIABLE]
    os.environ[_TIMEOUT_VARIABLE] = str(max(int(timeout_s), _UPLOAD_TIMEOUT_S))
    try:
        yield
    finally:
        os.environ[_TIMEOUT_VARIABLE] = timeout_s


def _is_process_dead(process_tag: str) -> bool:
    host, _, pid = process_tag.rpartition(" ")
    if host == socket.gethostname() and os.name == "posix":
        try:
            os.kill(int(pid), 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False


def _get_git_tags() -> dict[str, str]:
    """Return the commit of chirpmark's checkout, if it runs from one."""
    checkout = Path(__file__).parents[3]
    if (checkout / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "-C", str(checkout), "rev-parse", "HEAD"]
            return {"mlflow.source.git.commit": subprocess.check_output(command, text=True).strip()}
    return {}
