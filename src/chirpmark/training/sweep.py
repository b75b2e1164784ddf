"""The parent run of a Hydra sweep. Jobs communicate with it through their run directories."""

import json
import logging
import os
import shlex
import shutil
import threading
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from textwrap import indent
from typing import Any

from hydra.conf import HydraConf
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, read_write

from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.threads import get_core_count
from chirpmark.core.timing import compute_shared_unit_s, compute_time_metrics, get_stage_seconds
from chirpmark.report.results import summarize_best_group
from chirpmark.runs import run_directory as files
from chirpmark.runs.identity import IGNORED_KEY, flatten_config
from chirpmark.runs.summary import format_sweep_summary
from chirpmark.runs.tracked_run import TrackedRun
from chirpmark.runs.tracking_store import resolve_uri
from chirpmark.training.config import ERROR_RATE_KEYS

logger = logging.getLogger(__name__)

_SWEEP_FILE = "sweep.json"
# Prefixes of the keys that may differ when a sweep is resumed.
_CHANGEABLE_KEYS = "paths.", "tracking.", "cache_limit_gb", "trainer.callbacks", "trainer.logger"
_SHORT_KEYS = {"preproc.nm": "nm", "spec.ws": "ws"}


@dataclass(frozen=True)
class SweepResult:
    """A sweep's finished runs, and the number of jobs that failed."""

    directory: Path
    runs: list[files.RunRecord]
    failure_count: int


class Sweep:
    """Owns the parent MLflow run, and logs each job's completion or failure as it occurs."""

    def __init__(self, config: DictConfig) -> None:
        self._directory = directory = Path(config.hydra.sweep.dir).absolute()
        params, overrides = config.hydra.sweeper.get("params") or {}, config.hydra.overrides.task
        overrides = [text for text in overrides if not text.lstrip("+").startswith("resume=")]
        if config.resume is not None:
            _prepare_resume(Path(str(config.resume)).expanduser(), directory, overrides)
        elif any(directory.rglob(files.METRICS_FILE)):
            raise ChirpmarkError(
                f"hydra.sweep.dir={directory} contains runs. Choose another, or continue that "
                "sweep with resume=."
            )
        for marker in [
            *directory.rglob(files.UNFINISHED_MARKER),
            *directory.rglob(files.METRICS_FILE),
        ]:
            marker.with_name(files.ERROR_FILE).unlink(missing_ok=True)
        _configure_optuna(config.hydra.sweeper)
        arguments = [*(f"{key}={value}" for key, value in params.items()), *overrides]
        parsed = {o.key_or_group: o for o in OverridesParser.create().parse_overrides(arguments)}
        swept = [key for key, override in parsed.items() if override.is_sweep_override()]
        name = "sweep of " + (", ".join(_SHORT_KEYS.get(key, key) for key in swept) or "one job")
        tracking, tags = config.tracking, {"folder": os.path.relpath(directory)}
        self._run = TrackedRun(resolve_uri(tracking.uri), str(tracking.experiment), name, tags)
        self._run.log_batch(params={"overrides": shlex.join(overrides)})
        # The jobs' imports overlap the creation of the MLflow run, which `run_id` waits for.
        if config.hydra.launcher["_target_"].endswith("BasicLauncher"):
            import_module(
                f"chirpmark.training.{'trainer' if config.model.get('fit') else 'experiment'}"
            )
        record = {"mlflow_run": self._run.run_id, "swept": swept, "overrides": overrides}
        files.write_json(directory / _SWEEP_FILE, record)
        self._logged_files: set[Path] = set()
        self._stop_event = threading.Event()
        self._poller = threading.Thread(target=self._poll_jobs, daemon=True)
        self._poller.start()

    def finish_sweep(self, error: BaseException | None = None) -> SweepResult:
        """Rescale the jobs' `time_norm/` metrics to one shared unit, and end the parent run."""
        self._stop_event.set()
        self._poller.join()
        self._log_ended_jobs()
        names = [file.name for file in self._logged_files]
        runs = files.find_runs([self._directory]) if files.METRICS_FILE in names else []
        if runs:
            unit_s = compute_shared_unit_s([run.metrics for run in runs])
            for run in runs:
                run.metrics.update(compute_time_metrics(get_stage_seconds(run.metrics), unit_s))
                files.write_json(run.directory / files.METRICS_FILE, run.metrics)
                normalized = {k: v for k, v in run.metrics.items() if k.startswith("time_norm/")}
                # A resumed sweep adopts the jobs that finished under the interrupted one.
                tags = {"mlflow.parentRunId": self._run.run_id}
                self._run.log_batch(normalized, tags=tags, run_id=run.record["mlflow_run"])
            if best := summarize_best_group(runs):
                self._run.log_batch(best[1], tags={"best_setting": best[0]})
            summary = format_sweep_summary(runs)
            self._run.log_batch(tags={"mlflow.note.content": indent(summary, "    ")})
            if error:
                logger.info(summary)
        if failure_count := names.count(files.ERROR_FILE):
            logger.warning(f"{failure_count} of {failure_count + len(runs)} jobs failed.")
        self._run.terminate_orphans(include_children=True)
        self._run.__exit__(type(error) if error else Exception if failure_count else None)
        return SweepResult(self._directory, runs, failure_count)

    def _poll_jobs(self) -> None:
        while not self._stop_event.wait(0.3):
            self._log_ended_jobs()

    def _log_ended_jobs(self) -> None:
        for directory, _, names in sorted(self._directory.walk()):
            markers = {
                directory / name for name in {files.ERROR_FILE, files.METRICS_FILE} & {*names}
            }
            for file in sorted(markers - self._logged_files):
                self._logged_files.add(file)
                if file.name == files.ERROR_FILE:
                    logger.warning(f"Failed: {file.read_text(encoding='utf-8').strip()}")
                else:
                    logger.info(f"Finished: {files.read_run(directory).record['name']}")


def describe_job(hydra: HydraConf) -> dict[str, str]:
    """Return a job's `name`, such as `nm=4 ws=256`, and its `parent_run_id`."""
    sweep = json.loads(Path(hydra.runtime.cwd, hydra.sweep.dir, _SWEEP_FILE).read_bytes())
    values = dict(override.lstrip("+~").partition("=")[::2] for override in hydra.overrides.task)
    pairs = [f"{_SHORT_KEYS.get(k, k)}={values[k]}" for k in sweep["swept"] if k in values]
    return {"name": " ".join(pairs) or "the job", "parent_run_id": sweep["mlflow_run"]}


def read_finished_job(directory: Path, settings: dict[str, Any]) -> files.RunRecord:
    """Return the run in `directory` for a resumed sweep, if it was made with `settings`."""
    run = files.read_run(directory)
    recorded = flatten_config(run.record["config"])
    # A run records the stages and the model of a pretrained bundle instead of the configured ones.
    prefixes = ("dataset.", "bundle") if settings["bundle"] else ""
    for key, value in flatten_config(settings).items():
        is_ignored = IGNORED_KEY.fullmatch(key) and key not in ("seed", "dataset.fold")
        is_default_rate = key in ERROR_RATE_KEYS and value is None
        if is_ignored or is_default_rate or key.startswith(_CHANGEABLE_KEYS):
            continue
        if key.startswith(prefixes) and value != recorded.get(key):
            raise ChirpmarkError(
                f"{directory} finished with {key}={recorded.get(key)!r}, not {value!r}. Restore "
                "that setting, or omit resume."
            )
    return run


def reject_resumed_sweep(resume: object) -> None:
    if resume is not None and (Path(str(resume)).expanduser() / _SWEEP_FILE).exists():
        raise ChirpmarkError(f"resume={resume} is a sweep. Repeat its arguments, as a multirun.")


def limit_job_threads(hydra: HydraConf) -> None:
    """Divide the cores among Submitit's local jobs, which all start at once.

    The joblib and Ray launchers set `OMP_NUM_THREADS` themselves.
    """
    if hydra.launcher["_target_"].endswith("LocalLauncher"):
        jobs = [*Path(hydra.launcher["submitit_folder"]).parent.glob("*_submitted.pkl")]
        os.environ.setdefault("OMP_NUM_THREADS", str(get_core_count() // max(1, len(jobs)) or 1))


def _prepare_resume(resume: Path, directory: Path, overrides: list[str]) -> None:
    """Verify that `resume` is a sweep over `overrides`. Copy it if `directory` is another one."""
    if not (resume / _SWEEP_FILE).is_file():
        raise ChirpmarkError(f"resume={resume} is not the directory of a sweep.")
    recorded = json.loads((resume / _SWEEP_FILE).read_bytes()).get("overrides", overrides)
    if _select_overrides(recorded) != _select_overrides(overrides):
        raise ChirpmarkError(f"resume={resume} needs the same overrides: {shlex.join(recorded)}")
    if resume.resolve() != directory.resolve():
        if any(directory.glob("*")) or directory.resolve().is_relative_to(resume.resolve()):
            raise ChirpmarkError(f"hydra.sweep.dir={directory} must be empty and outside resume.")
        shutil.copytree(resume, directory, dirs_exist_ok=True)


def _select_overrides(overrides: list[str]) -> list[str]:
    return sorted(text for text in overrides if not text.lstrip("+").startswith(_CHANGEABLE_KEYS))


def _configure_optuna(sweeper: DictConfig) -> None:
    """The sweeper's default is to minimize the objective, which is an accuracy."""
    if sweeper["_target_"].endswith("OptunaSweeper"):
        if sweeper.storage is not None:
            raise ChirpmarkError(
                "hydra.sweeper.storage must be null: Optuna 2, which Hydra's plugin requires, "
                "does not work with SQLAlchemy 2. MLflow records every trial."
            )
        with read_write(sweeper):
            sweeper.direction = "maximize"
