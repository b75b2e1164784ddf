"""An MLflow run, logged asynchronously by the background process."""

import logging
import os
import re
import socket
import time
import uuid
from collections.abc import Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from chirpmark import __version__
from chirpmark.runs.artifact_relocation import PROCESS_TAG
from chirpmark.runs.identity import compute_package_digest, flatten_config
from chirpmark.runs.tracking_store import is_remote
from chirpmark.runs.worker import submit_call

logger = logging.getLogger(__name__)

_MODULE = "chirpmark.runs.mlflow_run"


def preload_tracking() -> None:
    """Start importing MLflow in the background process."""
    submit_call(f"{_MODULE}:preload_modules")


class TrackedRun:
    """A context manager that ends its run as FINISHED, FAILED (an error) or KILLED (a signal).

    Only `run_id` and `end_run` wait for MLflow. If the run cannot be created, a `ChirpmarkError` is
    raised: by the constructor for a server, and otherwise by the first call after the failure.
    Later errors log one warning, and training continues.
    """

    def __init__(self, uri: str, experiment: str, name: str, tags: Mapping[str, str]) -> None:
        self._handle, self._has_warned = uuid.uuid4().hex, False
        tags = {
            **tags,
            "code.version": __version__,
            "code.digest": compute_package_digest(),
            "mlflow.source.name": "chirpmark",
            "mlflow.source.type": "LOCAL",
            PROCESS_TAG: f"{socket.gethostname()} {os.getpid()}",
        }
        arguments = self._handle, uri, experiment, name, tags, _get_time_ms()
        self._run_id: Future[str] = submit_call(f"{_MODULE}:create_run", *arguments)
        if is_remote(uri):
            self._run_id.result()
        self.terminate_orphans()

    @property
    def run_id(self) -> str:
        return self._run_id.result()

    def __enter__(self) -> TrackedRun:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        has_failed = error_type and issubclass(error_type, Exception)
        self.end_run("FAILED" if has_failed else "KILLED" if error_type else "FINISHED")

    def end_run(self, status: str) -> None:
        """Set the final status, and wait until everything has been logged."""
        if not self._run_id.exception():
            wait([self._submit_method("end_run", status)])

    def log_batch(
        self,
        metrics: Mapping[str, float] = {},
        *,
        params: Mapping[str, Any] = {},
        tags: Mapping[str, str] = {},
        step: int = 0,
        run_id: str | None = None,
    ) -> None:
        """Log in one request. Nested `params` get dotted keys; `run_id` selects another run."""
        texts = {_sanitize_key(k): str(value) for k, value in flatten_config(params).items()}
        batch = _encode_metrics(metrics), step, _get_time_ms(), texts, dict(tags), run_id
        self._submit_method("log_batch", *batch)

    def log_epoch(self, epoch_index: int, metrics: Mapping[str, float]) -> None:
        """Log a metric such as `val_loss` or `val/loss` as the curve `val/loss_by_epoch`."""
        # MLflow's comparison page plots the first metric logged, so losses go last.
        keys = sorted(metrics, key=lambda key: "loss" in key)
        curves = {re.sub("[_/]", "/", key, count=1) + "_by_epoch": metrics[key] for key in keys}
        self._submit_method("log_epoch", _encode_metrics(curves), epoch_index + 1, _get_time_ms())

    def log_dataset(self, name: str, digest: str) -> None:
        self.log_batch(tags={"data.digest": digest})
        self._submit_method("log_dataset", name, digest)

    def log_artifacts(self, paths: list[Path]) -> None:
        """Upload those of the files and directories that exist."""
        self._submit_method("log_artifacts", [str(path) for path in paths if path.exists()])

    def log_model(
        self, bundle_directory: Path, burst_samples: int, metrics: Mapping[str, float]
    ) -> None:
        """Log a bundle as the run's MLflow model `model`, with its validation and test `metrics`.

        `burst_samples` is the length of a burst in the model's signature.
        """
        scores = {key: value for key, value in metrics.items() if key.startswith(("val/", "test/"))}
        self._submit_method(
            "log_model", str(bundle_directory), burst_samples, _encode_metrics(scores)
        )

    def terminate_orphans(self, *, include_children: bool = False) -> None:
        """Mark as KILLED the runs whose local process has exited, and optionally our child runs."""
        self._submit_method("terminate_orphans", include_children)

    def _submit_method(self, method: str, *arguments: Any) -> Future[None]:
        if self._run_id.done():
            self._run_id.result()
        future = submit_call(f"{_MODULE}:call_method", self._handle, method, arguments)
        future.add_done_callback(self._warn_on_failure)
        return future

    def _warn_on_failure(self, future: Future[None]) -> None:
        if (error := future.exception()) and not (self._has_warned or self._run_id.exception()):
            self._has_warned = True
            logger.warning(f"Tracking failed: {error}. The run continues.")


def _get_time_ms() -> int:
    return time.time_ns() // 1_000_000


def _encode_metrics(metrics: Mapping[str, float]) -> dict[str, float]:
    return {_sanitize_key(key): float(value) for key, value in metrics.items()}


def _sanitize_key(key: str) -> str:
    return re.sub(r"[^\w./ -]", "_", key)
