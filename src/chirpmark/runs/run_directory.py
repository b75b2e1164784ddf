"""The run directory: its file names, its writers and its reader."""

import csv
import io
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.atomic import atomic_path
from chirpmark.core.errors import ChirpmarkError

RUN_FORMAT_VERSION = 2
METRICS_FILE, RECORD_FILE, ERROR_FILE = "metrics.json", "run.json", "error.txt"
PREDICTIONS_FILE, REJECTED_BURSTS_FILE = "predictions.csv", "set_aside.csv"
EXAMPLE_FILE, EMBEDDINGS_FILE, CHECKPOINT_FILE = "example.npz", "embeddings.npz", "last.ckpt"
MODEL_DIRECTORY, UNFINISHED_MARKER = "model", ".unfinished"
OUTPUT_NAMES = [METRICS_FILE, RECORD_FILE, EXAMPLE_FILE, ERROR_FILE, PREDICTIONS_FILE]
OUTPUT_NAMES += [REJECTED_BURSTS_FILE, EMBEDDINGS_FILE, MODEL_DIRECTORY]
OUTPUT_NAMES += ["confusion.png", "tiles.png"]
_LATEST_RUN_FILE = Path(".chirpmark/latest_run")
_REQUIRED_KEYS = ("name", "identity", "config", "data", "devices", "confusion")
_V1_DECISIONS = {"True": "accept", "False": "reject"}
_FORMULA_PREFIXES = tuple("=+-@\t\r")


@dataclass(frozen=True)
class RunRecord:
    """A finished run. `metrics.json` is written last, so its presence marks a complete directory.

    Attributes
    ----------
    directory : Path
    metrics : dict of str to float
        The content of `metrics.json`.
    record : dict
        The content of `run.json`: config, data set, confusion matrix and training history.
    """

    directory: Path
    metrics: dict[str, float]
    record: dict[str, Any]

    @property
    def seed(self) -> int:
        return int(self.record["config"]["seed"])

    @property
    def fold(self) -> int:
        return int(self.record["config"]["dataset"].get("fold") or 0)

    def read_arrays(self, file_name: str) -> dict[str, Array]:
        """Return the arrays of one of the run's NPZ files, or none if it has no such file."""
        file = self.directory / file_name
        if not file.exists():
            return {}
        with _report_corruption(file), np.load(file) as arrays:
            return dict(arrays)

    def read_predictions(self) -> dict[str, Array]:
        """Return the `label`, `device`, `distance` and `decision` of each test burst."""
        file = self.directory / PREDICTIONS_FILE
        with _report_corruption(file), file.open(newline="", encoding="utf-8") as text:
            rows = list(csv.DictReader(text))
            # Format 1 has one threshold, and stores only `known`.
            decisions = [row.get("decision") or _V1_DECISIONS[row["known"]] for row in rows]
            return {
                "label": np.array([_unescape_formula(row["label"]) for row in rows], str),
                "device": np.array([_unescape_formula(row["device"]) for row in rows], str),
                "distance": np.array([row["distance"] or "inf" for row in rows], np.float64),
                "decision": np.array(decisions, str),
            }


def check_directory_unused(directory: Path) -> None:
    """Raise if a run in `directory` would overwrite a finished run's files or a user's."""
    names = [METRICS_FILE] if (directory / UNFINISHED_MARKER).exists() else OUTPUT_NAMES
    if existing := [name for name in names if (directory / name).exists()]:
        raise ChirpmarkError(
            f"{directory} already contains {existing[0]}. Remove it, or choose another directory."
        )


def initialize_run_directory(directory: Path) -> None:
    """Mark `directory` as an unfinished run, and delete the outputs of an interrupted one."""
    check_directory_unused(directory)
    (directory / UNFINISHED_MARKER).touch()
    shutil.rmtree(directory / MODEL_DIRECTORY, ignore_errors=True)
    for name in OUTPUT_NAMES:
        (directory / name).unlink(missing_ok=True)


def read_run(directory: Path) -> RunRecord:
    """Read a finished run. A record of an earlier format is migrated in memory."""
    with _report_corruption(directory / METRICS_FILE):
        metrics = dict(json.loads((directory / METRICS_FILE).read_bytes()))
    with _report_corruption(directory / RECORD_FILE):
        record = json.loads((directory / RECORD_FILE).read_bytes())
        if (version := record["format"]) == 1:
            # Format 1 identifies the code only by its version, and a tested bundle by its path.
            record["identity"] = {"code": record["chirpmark"]}
        if version in range(1, RUN_FORMAT_VERSION + 1):
            for key in _REQUIRED_KEYS:
                if key not in record:
                    raise KeyError(key)
            return RunRecord(directory, metrics, record)
    raise ChirpmarkError(f"Unsupported format={version!r} in {directory}. Upgrade chirpmark.")


def record_latest_run(directory: Path) -> None:
    """Make a run's or a sweep's `directory` the default of `find_runs` in the working directory."""
    with atomic_path(_LATEST_RUN_FILE, durable=False) as partial:
        partial.write_bytes(os.fsencode(os.path.relpath(directory)))


def find_latest_directory() -> Path:
    """Return the run or sweep that finished last in the working directory."""
    started = [*Path("outputs").glob("*/*"), *Path("multirun").glob("*/*")]
    candidates = sorted(started, key=lambda path: path.parts[1:], reverse=True)
    if _LATEST_RUN_FILE.exists():
        candidates.insert(0, Path(os.fsdecode(_LATEST_RUN_FILE.read_bytes())))
    for directory in candidates:
        if _list_finished_runs(directory):
            return directory
    raise ChirpmarkError("No finished run in outputs/ or multirun/. Specify a run directory.")


def find_runs(directories: Sequence[Path]) -> list[RunRecord]:
    """Read the finished runs in and below `directories`. Defaults to the latest run or sweep."""
    by_resolved_path: dict[Path, Path] = {}
    for directory in directories or [find_latest_directory()]:
        if not (run_directories := _list_finished_runs(directory)):
            problem = "contains no finished run" if directory.exists() else "does not exist"
            raise ChirpmarkError(f"{directory} {problem}.")
        by_resolved_path |= {run.resolve(): run for run in run_directories}
    return [read_run(directory) for directory in by_resolved_path.values()]


def write_text(file: Path, text: str) -> None:
    with atomic_path(file) as partial:
        partial.write_bytes(text.encode())


def write_json(file: Path, value: object) -> None:
    write_text(file, json.dumps(value, indent=1) + "\n")


def format_csv(rows: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> str:
    text = io.StringIO()
    table = [columns, *(map(row.get, columns) for row in rows)]
    csv.writer(text).writerows(map(_escape_formula, cells) for cells in table)
    return text.getvalue()


def _escape_formula(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_PREFIXES)
    return f"'{value}" if is_formula else value


def _list_finished_runs(root: Path) -> list[Path]:
    runs = [
        file.parent for file in root.rglob(RECORD_FILE) if file.with_name(METRICS_FILE).exists()
    ]
    # MLflow's artifacts are copies of run directories.
    runs = [run for run in runs if "mlartifacts" not in run.relative_to(root).parts]
    return sorted(runs, key=lambda run: (run.parent, len(run.name), run.name))


def _unescape_formula(cell: str) -> str:
    return cell[1:] if _escape_formula(cell[1:]) == cell else cell


@contextmanager
def _report_corruption(file: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, EOFError, csv.Error, BadZipFile) as error:
        raise ChirpmarkError(f"Corrupt run file {file}: {error!r}.") from None
